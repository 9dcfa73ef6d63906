// Which scores are visible and which weights dropout keeps. The producer works both out as bits, so
// the consumers' cost is the same for every kind of mask, and nothing for a tile that needs none.

namespace flash {

/// The positions from `begin` up to `end`. Empty if `end` is not larger.
struct Span {
  int begin, end;
};

/// From the start of the document at position `first` to the end of the one at `last`.
DEVICE Span document_span(const Problem& problem, int batch, int first, int last) {
  const int length = problem.queries;
  const int* ids = problem.documents + u64(batch) * length;
  const int first_id = ids[first], last_id = ids[last];
  Span span{0, 0};
  for (int stride = 1 << (31 - __clz(length)); stride > 0; stride /= 2) {
    if (span.begin + stride <= length && ids[span.begin + stride - 1] < first_id)
      span.begin += stride;
    if (span.end + stride <= length && ids[span.end + stride - 1] <= last_id) span.end += stride;
  }
  return span;
}

/// The keys that any query from `first` to `last` sees, the key mask aside.
DEVICE Span keys_seen(const Problem& problem, int batch, int first, int last) {
  Span span = kDocuments ? document_span(problem, batch, first, last) : Span{0, problem.keys};
  if (kCausal) span.end = min(span.end, last + 1);
  if (kWindowed) span.begin = max(span.begin, first - problem.window + 1);
  return span;
}

/// The queries that see any key from `first` to `last`, the key mask aside.
DEVICE Span queries_seeing(const Problem& problem, int batch, int first, int last) {
  Span span = kDocuments ? document_span(problem, batch, first, last) : Span{0, problem.queries};
  if (kCausal) span.begin = max(span.begin, first);
  if (kWindowed) span.end = min(span.end, last + problem.window);
  return span;
}

/// The tiles of `size` positions that cover `span`. An empty span gets one tile, in which all is
/// masked, so that the consumers produce its zeros with no special case.
DEVICE Span covering_tiles(Span span, int size) {
  if (span.begin >= span.end) return {0, 1};
  return {int(u32(span.begin) / size), int(u32(span.end + size - 1) / size)};
}

DEVICE bool key_is_visible(const Problem& problem, int batch, int key) {
  return key < problem.keys && (!kKeyMask || problem.key_mask[u64(batch) * problem.keys + key]);
}

template <int kWords> struct alignas(4 * kWords) Bits {
  u32 words[kWords];
};

/// The key mask over a tile of keys. Called by a whole warp.
DEVICE Bits<4> key_mask_bits(const Problem& problem, int batch, int first_key) {
  bool visible[4];
#pragma unroll
  for (int word = 0; word < 4; ++word)
    visible[word] = key_is_visible(problem, batch, first_key + 32 * word + lane());
  Bits<4> bits;
#pragma unroll
  for (int word = 0; word < 4; ++word) bits.words[word] = __ballot_sync(kAllLanes, visible[word]);
  return bits;
}

DEVICE bool key_mask_hides_tile(const Problem& problem, int batch, int first_key) {
  if (!kKeyMask) return false;
  const Bits<4> bits = key_mask_bits(problem, batch, first_key);
  return (bits.words[0] | bits.words[1] | bits.words[2] | bits.words[3]) == 0;
}

/// A word whose lowest `count` bits are set, for any count.
DEVICE u32 low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

/// Which scores of a tile are visible. Producer thread r describes row r.
template <int kColumns> struct Visibility {
  static constexpr int kWords = kColumns / 32;
  Bits<kWords> rows[kTileRows];
  int hides_any[kProducerWarps]; ///< For each 32 rows. Where it is false, `rows` is not written.

  /// This thread's row sees `span`, less the columns that `allowed` clears if it is given.
  DEVICE void write(Span span, int first_column, const Bits<kWords>* allowed = nullptr) {
    const int begin = span.begin - first_column, end = span.end - first_column;
    bool hides = begin > 0 || end < kColumns;
#pragma unroll
    for (int word = 0; allowed && word < kWords; ++word) hides |= allowed->words[word] != ~0u;
    hides = __any_sync(kAllLanes, hides);
    if (lane() == 0) hides_any[threadIdx.x / 32] = hides;
    if (!hides) return;
    Bits<kWords> bits;
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      bits.words[word] = low_bits(end - 32 * word) & ~low_bits(begin - 32 * word) &
                         (allowed ? allowed->words[word] : ~0u);
    rows[threadIdx.x] = bits;
  }

  DEVICE bool affects(int warp) const { return hides_any[warp / 2]; }

  /// Replaces the hidden ones among a consumer warp's values.
  DEVICE void apply(float (&values)[kColumns / 2], int warp, float hidden) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Bits<kWords> bits = rows[kWarpRows * warp + 8 * half + lane() / 4];
#pragma unroll
      for (int i = 0; i < kColumns / 4; ++i) {
        const u32 mine = bits.words[i / 8] >> lane() % 4 * 2;
        float& value = values[i / 2 * 4 + 2 * half + i % 2];
        value = mine & 1u << (i % 8 / 2 * 8 + i % 2) ? value : hidden;
      }
    }
  }
};

/// The low and the high word of a product.
DEVICE uint2 multiply_wide(u32 a, u32 b) {
  uint2 product;
  asm("{ .reg .u64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
      : "=r"(product.x), "=r"(product.y)
      : "r"(a), "r"(b));
  return product;
}

/// Philox 4x32 with seven rounds, the fewest that its authors found to pass BigCrush.
DEVICE uint4 philox(uint4 x, u32 key_low, u32 key_high) {
#pragma unroll
  for (u32 round = 0; round < 7; ++round) {
    const uint2 a = multiply_wide(x.x, 0xD2511F53), b = multiply_wide(x.z, 0xCD9E8D57);
    x = make_uint4(b.y ^ x.y ^ (key_low + round * 0x9E3779B9u), b.x,
                   a.y ^ x.w ^ (key_high + round * 0xBB67AE85u), a.x);
  }
  return x;
}

/// The dropout mask of one head, as one word for each query and 32 keys.
class Dropout {
public:
  /// The seed goes into the counter and not the key, so that the round keys take no registers.
  DEVICE Dropout(const Problem& problem, int batch, int head) {
    if (!kDropout) return;
    const u64 seed = *problem.seed;
    const uint4 mixed = philox(make_uint4(batch, head, problem.stream_id, 0), seed, seed >> 32);
    nonce_ = make_uint2(mixed.x, mixed.y);
  }

  /// Compares 32 random bytes with the threshold at once, one bit plane at a time: each plane
  /// halves the probability so far and adds half of the threshold's bit. The 1 in 256 that tie
  /// share one draw against the rest of the threshold, which makes the probability exact at a
  /// quarter of the random bits, for a correlation below 1/256 (0.00004 at a rate of 0.1).
  DEVICE u32 kept(const Threshold& threshold, int query, int key_word) const {
    u32 bits = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 random =
          philox(make_uint4(query, 2 * key_word + half, nonce_.x, nonce_.y), kKeyLow, kKeyHigh);
      if (half == 0) bits = random.x * 0x9E3779B9u < threshold.rest ? ~0u : 0;
      const u32* planes = threshold.planes + 4 * half;
      bits = majority(majority(bits, random.x, planes[0]), random.y, planes[1]);
      bits = majority(majority(bits, random.z, planes[2]), random.w, planes[3]);
    }
    return bits;
  }

  /// The bit of a word that stands for its key 8 * block + column. In this order, a shift brings
  /// four of a forward thread's bits to the tops of the four bytes.
  static DEVICE int bit_of(int block, int column) {
    return 16 * (block % 2) + 8 * (column % 2) + 7 - (column & 6) - block / 2;
  }

  /// All ones in each half whose weight is kept, for a forward thread's pair of keys in `block`.
  static DEVICE u32 pair_mask(u32 word, int block) {
    const u32 shifted = word << (lane() % 4 * 2 + block / 2);
    u32 mask;
    // A selector with its top bit set spreads the sign of its byte.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(mask) : "r"(shifted), "r"(block % 2 ? 0xBBAA : 0x9988));
    return mask;
  }

private:
  static constexpr u32 kKeyLow = 0xA4093822, kKeyHigh = 0x299F31D0;

  static DEVICE u32 majority(u32 a, u32 b, u32 c) {
    asm("lop3.b32 %0, %0, %1, %2, 0xE8;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }

  uint2 nonce_;
};

} // namespace flash
