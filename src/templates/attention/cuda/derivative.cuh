// Backward's arithmetic between its matmuls.
//
// A pass by keys keeps the gradients of k and v in registers. Its scores are transposed, a row for
// each key, so that the weights and their gradients feed the next matmuls straight from registers.
// It may add up the gradient of q as well, atomically. Where registers do not suffice or the result
// must be reproducible, a pass by queries computes that instead.

namespace flash {

/// Whether the pass gives the gradient of its own rows' q or k.
constexpr bool kGivesOwn = kByKeys ? kGivesK : kGivesQ;
constexpr bool kAddsToQ = kByKeys && kGivesQ;

/// Adds the terms of one strip to the gradients of captured tensors, in a pass by keys. The terms
/// that share an address are summed in registers first. A score that does not exist has no valid
/// address, but its terms are zero.
class CapturedGradients {
public:
  using Terms = Term[kSums + 1];

  /// `half` tells which of the thread's two keys the terms belong to.
  DEVICE void add(const Terms& terms, int half, bool counts) {
    EACH(k, kSums) {
      float value = counts ? terms[k].value : 0;
      if (!(kSumsByQuery >> k & 1)) {
        held_[k][half] = {terms[k].address, held_[k][half].value + value};
        continue;
      }
      if (!(kSumsByKey >> k & 1)) value = sum_down(value);
      if (!kIsFloat32) {
        add_unless_zero(terms[k].address, value);
        continue;
      }
      // Float32 would show the rounding of many atomic additions to one entry of a table.
      Term& run = held_[k][0];
      const bool goes_on = run.address == terms[k].address;
      add_unless_zero(run.address, goes_on ? 0 : run.value);
      run = {terms[k].address, (goes_on ? run.value : 0) + value};
    }
  }

  DEVICE void flush() {
    EACH(k, kSums) {
      const Term(&held)[2] = held_[k];
      if (kSumsByQuery >> k & 1) {
        if (kIsFloat32) add_unless_zero(held[0].address, sum_of_equals(held[0]));
      } else if (kSumsByKey >> k & 1) {
        EACH(half, 2) add_unless_zero(held[half].address, sum_across(held[half].value));
      } else {
        add_unless_zero(held[0].address, sum_down(sum_across(held[0].value + held[1].value)));
      }
    }
  }

private:
  // Both leave the sum in the first lane of those that share it, and zero in the others.
  static DEVICE float sum_across(float value) {
    EACH(k, 2) value += __shfl_xor_sync(kWholeWarp, value, 1 << k);
    return lane() % 4 == 0 ? value : 0;
  }
  static DEVICE float sum_down(float value) {
    EACH(k, 3) value += __shfl_xor_sync(kWholeWarp, value, 4 << k);
    return lane() < 4 ? value : 0;
  }

  /// Of two lanes that meet with one address, the lower takes the other's value.
  static DEVICE float sum_of_equals(Term term) {
    const u64 address = reinterpret_cast<u64>(term.address);
    EACH(k, 5) {
      const float other = __shfl_xor_sync(kWholeWarp, term.value, 1 << k);
      if (__shfl_xor_sync(kWholeWarp, address, 1 << k) == address)
        term.value = lane() >> k & 1 ? 0 : term.value + other;
    }
    return term.value;
  }

  Term held_[kSums + 1][2] = {};
};

class Derivative {
public:
  /// `place` is the first of the warp's 16 rows.
  DEVICE Derivative(const Problem& problem, Place place) {
    if (kByKeys) return;
    EACH(half, 2) {
      const Place query{place.row + 8 * half + lane() / 4, place.head, place.batch};
      const Statistics statistics = Statistics::load(problem, query).usable();
      lse_.values[half] = statistics.lse;
      peaks_.values[half] = statistics.peak;
      delta_.values[half] = statistics.delta;
    }
  }

  /// Turns the scores into the softmax's weights. With `score_mod` that is left to `differentiate`,
  /// which needs the scores themselves, and this only marks those that are hidden.
  DEVICE void weigh(Scores& scores, const Strip& strip) const {
    if (kScoreMod) return strip.hide(scores, minus_infinity());
    const float scale = strip.arguments.problem.scale * kLog2E;
    EACH(sixteen, kStripColumns / 16) {
      const Four<float> lse = kByKeys ? strip.note.lse.read(in_tile(strip, sixteen)) : lse_;
      EACH(i, 8) {
        float& score = scores[8 * sixteen + i];
        score = flushed_exp2(fmaf(score, scale, -lse.values[query_of(i)]));
      }
    }
    strip.hide(scores, 0);
  }

  /// Gives the weights after dropout, still to be multiplied by `inverse_keep`, and the gradient of
  /// the scores, still to be multiplied by `gradient_scale`.
  DEVICE void differentiate(Pairs& kept_weights, Pairs& d_scores, const Scores& weighed,
                            const Scores& d_weights, const Strip& strip,
                            const ValueNote& note) const {
    const u64* words = strip.arguments.hook_words;
    CapturedGradients captured;
    EACH(sixteen, kStripColumns / 16) {
      const u32 at = in_tile(strip, sixteen);
      const Four<float> lse = kByKeys ? strip.note.lse.read(at) : lse_;
      const Four<float> peaks = kByKeys ? strip.note.peaks.read(at) : peaks_;
      const Four<float> delta = kByKeys ? note.delta.read(at) : delta_;
      const Four<u32> kept = kept_words(note, strip, at);
      float used[8], gradient[8];
      EACH(i, 8) {
        const int query = query_of(i);
        const Site site = strip.site_of(2 * sixteen + i / 4, i % 4);
        const float score = weighed[8 * sixteen + i];
        const bool is_seen = score != minus_infinity();
        float weight = score;
        if (kScoreMod) {
          const float above = score_mod(words, site, score) - peaks.values[query];
          weight = flushed_exp2(fmaf(above, kLog2E, -lse.values[query]));
          weight = is_seen ? weight : 0;
        }
        used[i] = !kDropout || kept.values[query] & kept_bit(strip, i) ? weight : 0;
        if (!kGivesOwn) continue;
        const float d_weight = d_weights[8 * sixteen + i];
        gradient[i] = kDropout ? fmaf(used[i], d_weight, -weight * delta.values[query])
                               : weight * (d_weight - delta.values[query]);
        if (!kScoreMod) continue;
        if (kDropout) gradient[i] *= strip.arguments.problem.inverse_keep;
        CapturedGradients::Terms terms;
        const float through = score_mod_backward(words, site, score, gradient[i], terms);
        gradient[i] = is_seen ? through : 0;
        captured.add(terms, i / 2 % 2, is_seen);
      }
      EACH(i, 4) {
        if (kGivesV) kept_weights[4 * sixteen + i] = pair_of(used[2 * i], used[2 * i + 1]);
        if (kGivesOwn) d_scores[4 * sixteen + i] = pair_of(gradient[2 * i], gradient[2 * i + 1]);
      }
    }
    captured.flush();
  }

private:
  /// Which 16 columns of the tile are these of the strip.
  static DEVICE u32 in_tile(const Strip& strip, int sixteen) {
    return u32(strip.first_column) / 16 + sixteen;
  }

  /// Which of a `Four` goes with value `i` of a thread's eight in 16 columns.
  static DEVICE int query_of(int i) { return kByKeys ? i / 4 * 2 + i % 2 : i / 2 % 2; }

  /// By queries, the words are shifted so that `kept_bit` is the same for all lanes and blocks.
  static DEVICE Four<u32> kept_words(const ValueNote& note, const Strip& strip, u32 sixteen) {
    Four<u32> kept{};
    if (kDropout && kByKeys) kept = note.kept_by_keys[strip.number / 2].read(sixteen);
    if (!kDropout || kByKeys) return kept;
    EACH(half, 2) {
      const auto& bits = note.kept_by_queries[kWarpRows * strip.number + 8 * half + lane() / 4];
      kept.values[half] = bits.words[sixteen / 2] << (lane() % 4 * 2 + sixteen % 2);
    }
    return kept;
  }

  static DEVICE u32 kept_bit(const Strip& strip, int i) {
    const u32 strips_before = kRows >= 32 ? strip.number : strip.row / kWarpRows;
    return 1u << (kByKeys ? Dropout::bit_of(strips_before % 2 * 2 + i / 2 % 2, lane() / 4)
                          : Dropout::bit_of(i / 4, i % 2));
  }

  Four<float> lse_{}, peaks_{}, delta_{}; ///< By queries: of the thread's two rows.
};

} // namespace flash
