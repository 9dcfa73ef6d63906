// Forward. A block owns 128 queries at a time and walks their keys, 128 a step, with a running
// softmax. One ring carries q, then k and v for each step. The consumers take q into registers, so
// the producer runs ahead into the next tile of queries while they finish this one.

namespace flash {

constexpr int kStepKeys = 128;
constexpr int kSlots = kHeadSize == 128 ? 5 : 10;

struct ForwardShared {
  union Note {
    Task task;                        ///< Beside q.
    Visibility<kStepKeys> visibility; ///< Beside k.
    Bits<4> kept[kTileRows];          ///< Beside v.
  };

  HeadTile<kTileRows> tiles[kSlots];
  StagingBuffer staging[kConsumerWarps];
  Note notes[kSlots];
  Ring<kSlots> ring;

  DEVICE void initialize() { ring.initialize(kProducerWarps); }
};

DEVICE void produce(const Forward& parameters, ForwardShared& shared) {
  const Problem& problem = parameters.problem;
  Cursor<kSlots> cursor;
  // Starts a load into the next slot, which is sent once its note is written.
  const auto load = [&](const TensorMap& map, Place place) {
    const int slot = cursor.next_empty(shared.ring);
    if (is_loader()) shared.tiles[slot].load(map, place, shared.ring.full[slot]);
    return slot;
  };

  for_each_tile(problem.schedule, [&](u32 line, int rank) {
    const int batch = line / problem.query_heads;
    const u32 head = line % problem.query_heads;
    const int first = (problem.schedule.tiles - 1 - rank) * kTileRows;
    const int last = min(first + kTileRows, problem.queries) - 1;
    Span steps = covering_tiles(keys_seen(problem, batch, first, last), kStepKeys);
    const auto is_spare = [&](int step) {
      return steps.end - steps.begin > 1 && key_mask_hides_tile(problem, batch, step * kStepKeys);
    };
    while (is_spare(steps.end - 1)) --steps.end;
    while (is_spare(steps.begin)) ++steps.begin;

    const Task task{{first, int(head), batch}, steps.end - steps.begin};
    const int q_slot = load(parameters.q, task.place);
    if (is_loader()) shared.notes[q_slot].task = task;
    shared.ring.full[q_slot].arrive();

    // Rows past the end copy the last query's mask, so that they make no tile need one.
    const int query = min(first + int(threadIdx.x), last);
    const Span seen = keys_seen(problem, batch, query, query);
    const Dropout dropout(problem, batch, head);
    const int key_head = head / problem.group;
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      const Place place{step * kStepKeys, key_head, batch};
      Bits<4> bits;
      if (kKeyMask) bits = key_mask_bits(problem, batch, place.row);
      const int k_slot = load(parameters.k, place);
      shared.notes[k_slot].visibility.write(seen, place.row, kKeyMask ? &bits : nullptr);
      shared.ring.full[k_slot].arrive();

      const int v_slot = load(parameters.v, place);
#pragma unroll 2
      for (int word = 0; kDropout && word < 4; ++word)
        shared.notes[v_slot].kept[threadIdx.x].words[word] =
            dropout.kept(problem.threshold, query, 4 * step + word);
      shared.ring.full[v_slot].arrive();
    }
  });

  const int slot = cursor.next_empty(shared.ring);
  if (is_loader()) shared.notes[slot].task.steps = 0;
  shared.ring.full[slot].arrive();
}

using Scores = float[kStepKeys / 2];
using Weights = u32[kStepKeys / 4];

/// The running softmax of a thread's two rows, in base 2.
class Softmax {
public:
  /// `scale` is positive.
  DEVICE explicit Softmax(float scale) : scale_(scale * kLog2E) {}

  /// Turns scores into their exponentials, relative to the largest score so far.
  DEVICE void exponentiate(Scores& scores) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top[2] = {top_[row], scores[2 * row + 1]};
#pragma unroll
      for (int i = 2 * row; i < kStepKeys / 2; i += 4) {
        top[0] = fmaxf(top[0], scores[i]);
        if (i >= 4) top[1] = fmaxf(top[1], scores[i + 1]);
      }
      float largest = fmaxf(top[0], top[1]);
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      // A row that has seen no key yet must not subtract one infinity from another.
      const float offset = largest == minus_infinity() ? 0 : __fmul_rn(largest, scale_);
      correction_[row] = fast_exp2(__fmul_rn(top_[row], scale_) - offset);
      top_[row] = largest;
      float sums[2] = {sum_[row] * correction_[row], 0};
#pragma unroll
      for (int i = 0; i < kStepKeys / 4; ++i) {
        float& score = scores[i / 2 * 4 + 2 * row + i % 2];
        score = fast_exp2(fmaf(score, scale_, -offset));
        sums[i % 2] = i == 1 ? score : sums[i % 2] + score;
      }
      sum_[row] = sums[0] + sums[1];
    }
  }

  /// Brings what was accumulated before the last `exponentiate` to the new largest score.
  DEVICE void correct(float (&out)[kHeadSize / 2]) const {
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; ++i) out[i] *= correction_[i / 2 % 2];
  }

  /// The sum of a whole row, which four lanes share.
  DEVICE float total(int row) const {
    const float half = sum_[row] + __shfl_xor_sync(kAllLanes, sum_[row], 1);
    return half + __shfl_xor_sync(kAllLanes, half, 2);
  }

  DEVICE float log_sum_exp(int row, float total) const {
    return (__fmul_rn(top_[row], scale_) + __log2f(total)) * (1 / kLog2E);
  }

private:
  float scale_;
  float top_[2] = {minus_infinity(), minus_infinity()};
  float sum_[2] = {0, 0};
  float correction_[2];
};

/// Rounds the exponentials for the product with v, and zeroes those that dropout drops.
DEVICE void make_weights(Weights& weights, const Scores& scores, const Bits<4>* kept, int warp) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    Bits<4> bits;
    if (kDropout) bits = kept[kWarpRows * warp + 8 * row + lane() / 4];
#pragma unroll
    for (int block = 0; block < kStepKeys / 8; ++block) {
      const int i = 2 * block + row;
      weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
      if (kDropout) weights[i] &= Dropout::pair_mask(bits.words[block / 4], block % 4);
    }
  }
  pin(weights);
}

/// The softmax needs a positive scale, so any other moves into q. Returns the scale to use.
DEVICE float absorb_sign(u32 (&q)[kHeadSize / 4], float scale) {
  if (scale > 0) return scale;
#pragma unroll
  for (int i = 0; i < kHeadSize / 4; ++i) q[i] = scale == 0 ? 0 : q[i] ^ 0x80008000;
  return scale == 0 ? 1 : -scale;
}

DEVICE void consume(const Forward& parameters, ForwardShared& shared) {
  const Problem& problem = parameters.problem;
  const int warp = consumer_warp();
  Ring<kSlots>& ring = shared.ring;
  Cursor<kSlots> cursor;
  Turns turns(warp / 4);

  while (true) {
    const int q_slot = cursor.next_full(ring);
    const Task task = shared.notes[q_slot].task;
    const int steps = uniform(task.steps);
    if (steps == 0) break;
    u32 q[kHeadSize / 4];
    load_rows(q, shared.tiles[q_slot].address(0, kWarpRows * warp),
              HeadTile<kTileRows>::kPanelBytes);
    Softmax softmax(absorb_sign(q, problem.scale));
    pin(q);
    ring.empty[q_slot].arrive();

    float out[kHeadSize / 2] = {};
    Weights weights;
    int v_slot;
    // A step's softmax runs while the tensor cores multiply the previous step's weights with v.
    const auto run_step = [&](bool is_first) {
      Scores scores;
      const int k_slot = cursor.next_full(ring);
      const Visibility<kStepKeys>& visibility = shared.notes[k_slot].visibility;
      const bool is_masked = visibility.affects(warp);
      turns.take();
      start_mma<kHeadSize>(scores, q, across_columns(shared.tiles[k_slot]), false);
      if (!is_first) start_mma<kStepKeys>(out, weights, down_rows(shared.tiles[v_slot]), true);
      turns.pass();
      is_first ? await_mma<0>(scores) : await_mma<1>(scores);
      if (is_masked) visibility.apply(scores, warp, minus_infinity());
      ring.empty[k_slot].arrive();
      softmax.exponentiate(scores);
      pin(scores);
      const int previous_v_slot = v_slot;
      v_slot = cursor.next_full(ring);
      if (!is_first) {
        await_mma<0>(out);
        pin(scores);
        ring.empty[previous_v_slot].arrive();
        softmax.correct(out);
      }
      make_weights(weights, scores, shared.notes[v_slot].kept, warp);
    };
    run_step(true);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) run_step(false);
    start_mma<kStepKeys>(out, weights, down_rows(shared.tiles[v_slot]), true);

    const Place place{task.place.row + kWarpRows * warp, task.place.head, task.place.batch};
    float* lse =
        problem.lse + u64(place.batch * problem.query_heads + place.head) * problem.queries;
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = softmax.total(row);
      factors[row] = total == 0 ? 0 : __fdividef(problem.inverse_keep, total);
      const int query = place.row + 8 * row + lane() / 4;
      if (lane() % 4 == 0 && query < problem.queries) lse[query] = softmax.log_sum_exp(row, total);
    }
    await_mma<0>(out);
    ring.empty[v_slot].arrive();
    shared.staging[warp].store(out, factors[0], factors[1], parameters.out, place);
  }
  shared.staging[warp].drain();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hotpass_flash_forward(const __grid_constant__ Forward parameters) {
  run_block<ForwardShared, kProducerRegisters>(parameters);
}

} // namespace flash
