// Which scores of a tile the built-in masks hide. They are worked out as bits, once for each row,
// so applying them costs the same for every kind of mask, and nothing for a tile that needs none.
//
// A pass keeps `kRows` rows in shared memory and walks their columns, `kColumns` at a time. The
// rows are queries and the columns keys, or the other way round if `kByKeys`. A warp computes the
// scores of a strip, which is 16 rows and `kStripColumns` of those columns.

namespace flash {

DEVICE int row_count(const Problem& problem) { return kByKeys ? problem.keys : problem.queries; }
DEVICE int column_count(const Problem& problem) { return kByKeys ? problem.queries : problem.keys; }

/// The positions from `begin` up to `end`. Empty if `end` is not larger.
struct Span {
  int begin, end;
};

/// The columns that the band and the documents leave visible in any row from `first` to `last`.
DEVICE Span visible_columns(const Problem& problem, int batch, int first, int last) {
  const int before = kByKeys ? problem.lookahead : problem.lookback;
  const int after = kByKeys ? problem.lookback : problem.lookahead;
  Span span{max(first - before, 0), min(last + after + 1, column_count(problem))};
  if (!kDocuments) return span;
  const u64 line = u64(batch) * problem.queries;
  return {max(span.begin, problem.document_starts[line + first]),
          min(span.end, problem.document_ends[line + last])};
}

DEVICE bool key_is_visible(const Problem& problem, int batch, int key) {
  return key < problem.keys && (!kKeyMask || problem.key_mask[u64(batch) * problem.keys + key]);
}

template <int kCount> struct alignas(4 * ((kCount + 31) / 32)) Bits {
  static constexpr int kWords = (kCount + 31) / 32;
  u32 words[kWords];

  /// `first` is a multiple of `kSome`.
  template <int kSome> DEVICE Bits<kSome> part(u32 first) const {
    if constexpr (kSome == kCount) {
      return *this;
    } else {
      static_assert(kSome <= 32);
      return {words[first / 32] >> first % 32};
    }
  }
};

/// The key mask over a tile of keys. Called by a whole warp.
template <int kKeys>
DEVICE Bits<kKeys> key_mask_bits(const Problem& problem, int batch, int first) {
  bool visible[Bits<kKeys>::kWords];
  EACH(word, Bits<kKeys>::kWords)
  visible[word] = key_is_visible(problem, batch, first + 32 * word + lane());
  Bits<kKeys> bits;
  EACH(word, bits.kWords) bits.words[word] = __ballot_sync(kWholeWarp, visible[word]);
  return bits;
}

template <int kKeys> DEVICE bool key_mask_hides_tile(const Problem& problem, int batch, int first) {
  if (!kKeyMask) return false;
  const Bits<kKeys> bits = key_mask_bits<kKeys>(problem, batch, first);
  u32 any = 0;
  EACH(word, bits.kWords) any |= bits.words[word];
  return any == 0;
}

/// A word whose lowest `count` bits are set, for any count.
DEVICE u32 low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

/// Which scores of a tile are visible. Thread r describes row r.
struct Visibility {
  static constexpr int kWriters = (kRows + 31) / 32 * 32;
  Bits<kColumns> rows[kWriters];
  int hides_any[kWriters / 32]; ///< For each 32 rows. Where it is false, `rows` is not written.

  /// This thread's row sees `span`, less the columns that `allowed` clears if it is given.
  DEVICE void write(Span span, int first_column, const Bits<kColumns>* allowed) {
    if (kWriters < kLoaders && threadIdx.x >= kWriters) return;
    const int begin = span.begin - first_column, end = span.end - first_column;
    bool hides = begin > 0 || end < kColumns;
    EACH(word, kColumns / 32) hides |= allowed && allowed->words[word] != ~0u;
    hides = __any_sync(kWholeWarp, hides);
    if (lane() == 0) hides_any[threadIdx.x / 32] = hides;
    if (!hides) return;
    Bits<kColumns> bits;
    EACH(word, kColumns / 32) {
      bits.words[word] = low_bits(end - 32 * word) & ~low_bits(begin - 32 * word) &
                         (allowed ? allowed->words[word] : ~0u);
    }
    rows[threadIdx.x] = bits;
  }

  DEVICE bool affects(int strip) const { return hides_any[strip / 2]; }

  /// Replaces the hidden ones among the values of a strip that begins at `column`.
  DEVICE void apply(float (&values)[kStripColumns / 2], int strip, u32 column, float hidden) const {
    EACH(half, 2) {
      const auto bits =
          rows[kWarpRows * strip + 8 * half + lane() / 4].template part<kStripColumns>(column);
      EACH(i, kStripColumns / 4) {
        const u32 mine = bits.words[i / 8] >> lane() % 4 * 2;
        float& value = values[i / 2 * 4 + 2 * half + i % 2];
        value = mine & 1u << (i % 8 / 2 * 8 + i % 2) ? value : hidden;
      }
    }
  }
};

} // namespace flash
