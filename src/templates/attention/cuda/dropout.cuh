// Which weights dropout keeps. The bits depend on positions alone, and not on the tiling, so every
// pass draws the same ones.

namespace flash {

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
  Dropout() = default;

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
    return spread_signs(word << (lane() % 4 * 2 + block / 2), block % 2);
  }

private:
  static constexpr u32 kKeyLow = 0xA4093822, kKeyHigh = 0x299F31D0;

  uint2 nonce_;
};

} // namespace flash
