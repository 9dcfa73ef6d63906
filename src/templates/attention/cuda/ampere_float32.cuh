// Float32 matmuls on the tensor cores. A value is the exact sum of three bfloat16 parts, and six of
// the nine products of parts are large enough to show in a float32 sum.

namespace flash {

/// The three parts of four pairs, from the largest to the smallest.
struct Parts {
  u32 words[3][4];

  DEVICE void set(int k, Pair pair) {
    EACH(part, 3) {
      const u32 low = bit_cast<u32>(pair.x) & 0xffff0000, high = bit_cast<u32>(pair.y) & 0xffff0000;
      words[part][k] = low >> 16 | high;
      pair = {pair.x - bit_cast<f32>(low), pair.y - bit_cast<f32>(high)};
    }
  }
};

/// The terms from `term` on of an operand's row or column `line`.
template <int kPanelBytes, bool kDownRows>
DEVICE Pair pair_in(Operand<kPanelBytes, kDownRows> tile, int line, int term) {
  constexpr u32 kAcross = kRowBytes / sizeof(float);
  const char* first =
      dynamic_shared_memory() + (tile.first_row - address_of(dynamic_shared_memory()));
  const auto at = [&](u32 row, u32 column) {
    const u32 within = column % kAcross * sizeof(float) ^ row % 8 * 16;
    return first + (column / kAcross * kPanelBytes + row * kRowBytes + within);
  };
  if (!kDownRows) return *reinterpret_cast<const Pair*>(at(line, term));
  return {*reinterpret_cast<const float*>(at(term, tile.column + line)),
          *reinterpret_cast<const float*>(at(term + 1, tile.column + line))};
}

/// Register `i` of the left operand's four for one step of 16 terms.
template <int kPanelBytes, bool kDownRows>
DEVICE Pair left_pair(Operand<kPanelBytes, kDownRows> tile, int step, int i) {
  return pair_in(tile, lane() / 4 + i % 2 * 8, 16 * step + i / 2 * 8 + lane() % 4 * 2);
}

template <int kPairs> DEVICE Pair left_pair(const Pair (&pairs)[1][kPairs], int step, int i) {
  return pairs[0][4 * step + i];
}

/// Like `multiply`, for one strip. The tensor cores round their sums towards zero, so each step's
/// is added outside them.
template <int kTerms, int kValues, class A, class B>
DEVICE void multiply_float32(float (&d)[1][kValues], const A& a, B b) {
  b.first_row = unhoisted(b.first_row);
  EACH(step, kTerms / 16) {
    Parts left;
    EACH(i, 4) left.set(i, left_pair(a, step, i));
    // Two blocks of 8 columns at a time, since each one's products wait for each other.
    EACH(square, kValues / 8) {
      Parts right;
      EACH(i, 4) {
        const int term = 16 * step + i % 2 * 8 + lane() % 4 * 2;
        right.set(i, pair_in(b, 16 * square + i / 2 * 8 + lane() / 4, term));
      }
      float sums[8] = {};
      EACH(larger, 3) EACH(k, 3 - larger) EACH(half, 2) {
        mma_sync<Element>(sums + 4 * half, left.words[k], right.words[2 - larger - k] + 2 * half);
      }
      EACH(i, 8) d[0][8 * square + i] += sums[i];
    }
  }
}

} // namespace flash
