// Forward's arithmetic between its two matmuls.

namespace flash {

/// The running softmax of a thread's two rows. Without `score_mod` the scale is folded into the
/// exponent's multiply-add. With it, a score may be as low as the lowest float, so the largest is
/// subtracted first, and is kept apart from the logarithm of the sum.
class Softmax {
public:
  /// `place` is the first of a warp's 16 rows.
  DEVICE void start(const Problem& problem, Place place) {
    scale_ = (kScoreMod ? 1 : problem.scale) * kLog2E;
    EACH(row, 2) {
      top_[row] = minus_infinity();
      sum_[row] = rounded_sum_[row] = 0;
      if (!kSinks) continue;
      const int query = min(place.row + 8 * row + lane() / 4, problem.queries - 1);
      const float sink = *row_at(problem.sinks, {query, place.head, place.batch});
      top_[row] = kScoreMod ? sink : sink * recip(problem.scale);
      if (lane() % 4 == 0 && sink != minus_infinity())
        sum_[row] = kScoreMod ? 1 : flushed_exp2(fmaf(sink, kLog2E, -offset_of(top_[row])));
      rounded_sum_[row] = sum_[row];
    }
  }

  /// Turns scores into their exponentials, relative to the largest score so far.
  DEVICE void exponentiate(Scores& scores) {
    EACH(row, 2) {
      float top[2] = {top_[row], scores[2 * row + 1]};
#pragma unroll
      for (int i = 2 * row; i < kColumns / 2; i += 4) {
        top[0] = fmaxf(top[0], scores[i]);
        if (i >= 4) top[1] = fmaxf(top[1], scores[i + 1]);
      }
      float largest = fmaxf(top[0], top[1]);
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 2));
      // A row that has seen no key yet must not subtract one infinity from another.
      const float offset = largest == minus_infinity() ? 0 : offset_of(largest);
      correction_[row] = flushed_exp2((offset_of(top_[row]) - offset) * (kScoreMod ? kLog2E : 1));
      top_[row] = largest;
      float sums[2] = {sum_[row] * correction_[row], 0};
      EACH(i, kColumns / 4) {
        float& score = scores[i / 2 * 4 + 2 * row + i % 2];
        score = flushed_exp2(kScoreMod ? (score - offset) * kLog2E : fmaf(score, scale_, -offset));
        sums[i % 2] = i == 1 ? score : sums[i % 2] + score;
      }
      sum_[row] = sums[0] + sums[1];
      rounded_sum_[row] *= correction_[row];
    }
  }

  /// Takes note of the weights that the last `exponentiate` led to.
  DEVICE void add_rounded(const Pairs& weights) {
    if (!kDividesByRoundedSum) return;
    EACH(i, kColumns / 4) rounded_sum_[i % 2] += sum_of(weights[i]);
  }

  /// Brings what was accumulated before the last `exponentiate` to the new largest score.
  template <int kValues> DEVICE void correct(float (&out)[kValues]) const {
    EACH(i, kValues) out[i] *= correction_[i / 2 % 2];
  }

  /// Gives what each row of the result must be multiplied by, and may store the rows' statistics.
  DEVICE float2 finish(const Problem& problem, Place place, bool stores = true) const {
    float factors[2];
    EACH(row, 2) {
      const float total = sum_over_row(sum_[row]);
      const float divisor = kDividesByRoundedSum ? sum_over_row(rounded_sum_[row]) : total;
      factors[row] = total == 0 ? 0 : problem.inverse_keep * recip(divisor);
      const Place query{place.row + 8 * row + lane() / 4, place.head, place.batch};
      if (!stores || lane() % 4 != 0 || query.row >= problem.queries) continue;
      const u64 index = query_index(problem, query);
      problem.lse[index] = ((kScoreMod ? 0 : offset_of(top_[row])) + __log2f(total)) * (1 / kLog2E);
      if (kScoreMod) problem.peaks[index] = top_[row];
    }
    return {factors[0], factors[1]};
  }

private:
  /// Makes the result a true average of the values, for the reason given at `keep_remainder`.
  /// Dropout's own noise is far larger than what this removes.
  static constexpr bool kDividesByRoundedSum = kScoreMod && !kDropout && !kIsFloat32;

  DEVICE static float sum_over_row(float part) {
    part += __shfl_xor_sync(kWholeWarp, part, 1);
    return part + __shfl_xor_sync(kWholeWarp, part, 2);
  }

  DEVICE float offset_of(float top) const { return kScoreMod ? top : __fmul_rn(top, scale_); }

  float scale_;
  float top_[2], sum_[2], rounded_sum_[2], correction_[2];
};

/// Leaves of the result what rounding it to 16 bits has lost.
///
/// Backward subtracts dot(out, d_out) from each weight's gradient. Where the values have much in
/// common, the two nearly cancel, and the rounding of `out` is then most of what is left. Torch's
/// kernels have that error too, but with a function of the scores eager often works in float32.
template <int kValues> DEVICE void keep_remainder(float (&out)[kValues], float2 factors) {
  EACH(i, kValues) {
    const float value = __fmul_rn(out[i], i / 2 % 2 ? factors.y : factors.x);
    out[i] = value - Element::round(value);
  }
}

/// Rounds the exponentials for the matmul with v, and zeroes those that dropout drops.
DEVICE void make_weights(Pairs& weights, const Scores& scores, const ValueNote& note, int strip) {
  EACH(row, 2) {
    Bits<kColumns> bits;
    if (kDropout) bits = note.kept_by_queries[kWarpRows * strip + 8 * row + lane() / 4];
    EACH(block, kColumns / 8) {
      const int i = 2 * block + row;
      weights[i] = pair_of(scores[2 * i], scores[2 * i + 1]);
      if (kDropout)
        weights[i] = masked(weights[i], Dropout::pair_mask(bits.words[block / 4], block % 4));
    }
  }
}

} // namespace flash
