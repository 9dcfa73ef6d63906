#include "templates/attention/hopper.h"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "cuda/arch/hopper.h"
#include "support/error.h"

namespace hotpass::cuda {
namespace {

#include "templates/attention/parameters.cuh"

constexpr std::string_view kParametersText =
#include "templates/attention/parameters.cuh.inc"
    ;
constexpr std::string_view kPipelineText =
#include "templates/attention/pipeline.cuh.inc"
    ;
constexpr std::string_view kMasksText =
#include "templates/attention/masks.cuh.inc"
    ;
constexpr std::string_view kForwardText =
#include "templates/attention/forward.cuh.inc"
    ;
constexpr std::string_view kBackwardText =
#include "templates/attention/backward.cuh.inc"
    ;
constexpr std::string_view kSumsText =
#include "templates/attention/sums.cuh.inc"
    ;

/// The kernels count rows, and groups of rows over all heads, in 32 bits.
constexpr int64_t kMaxLength = int64_t{1} << 29;
constexpr int64_t kMaxTiles = int64_t{1} << 26;

/// Backward splits a group of query heads among blocks until it has this many tiles: a few for each
/// multiprocessor of any Hopper card, since the workspace must not depend on the device.
constexpr int64_t kEnoughTiles = 256;

int64_t tiles_in(int64_t rows) { return divide_up(rows, flash::kTileRows); }

void check(const AttentionVariant& variant) {
  HOTPASS_CHECK(variant.element != DType::f32, "flash attention needs float16 or bfloat16");
  HOTPASS_CHECK(variant.head_size == 64 || variant.head_size == 128,
                "flash attention needs a head size of 64 or 128, not ", variant.head_size);
}

void check_sizes(const AttentionProblem& a) {
  for (const int64_t size : {a.batch, a.query_heads, a.key_heads, a.queries, a.keys})
    HOTPASS_CHECK(size >= 1 && size <= kMaxLength, "flash attention cannot take a size of ", size);
  HOTPASS_CHECK(a.query_heads % a.key_heads == 0, "attention has ", a.query_heads,
                " query heads, which is not a multiple of its ", a.key_heads, " key heads");
  HOTPASS_CHECK(a.batch * a.query_heads <= kMaxTiles / tiles_in(std::max(a.queries, a.keys)),
                "flash attention cannot take ", a.batch * a.query_heads, " heads of length ",
                std::max(a.queries, a.keys));
}

void check(const AttentionVariant& variant, const AttentionProblem& a) {
  check_sizes(a);
  HOTPASS_CHECK(a.lse, "flash attention needs a buffer for its log-sum-exp");
  HOTPASS_CHECK(!variant.key_mask || a.key_mask, "flash attention was given no key mask");
  HOTPASS_CHECK(!variant.documents || (a.documents && a.queries == a.keys),
                "attention within documents needs their ids, and as many queries as keys");
  HOTPASS_CHECK(!variant.dropout || a.seed, "attention with dropout needs a seed");
  HOTPASS_CHECK(!variant.dropout || (a.dropout >= 0 && a.dropout <= 1),
                "the dropout probability must be between 0 and 1, not ", a.dropout);
}

/// The queries' side of a problem, or the keys'.
struct Side {
  int64_t batch, heads, rows;
  int head_size;
  Queue* queue = nullptr;

  flash::Strided strided(const Heads& tensor) const {
    // The stride of a dimension of size 1 means nothing.
    const auto stride = [&](int64_t size, int64_t given) { return size == 1 ? head_size : given; };
    const flash::Strided result{static_cast<unsigned short*>(tensor.data),
                                stride(batch, tensor.batch_stride),
                                stride(heads, tensor.head_stride), stride(rows, tensor.row_stride)};
    const int64_t bits = result.batch_stride | result.head_stride | result.row_stride;
    HOTPASS_CHECK(tensor.data && reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && bits >= 0 &&
                      bits % 8 == 0,
                  "flash attention needs every row of its tensors aligned to 16 bytes");
    return result;
  }

  TensorMap map(const Heads& tensor, int box_rows) const {
    const flash::Strided view = strided(tensor);
    return queue->map_tensor({tensor.data,
                              {head_size, rows, heads, batch},
                              {2 * view.row_stride, 2 * view.head_stride, 2 * view.batch_stride},
                              box_rows});
  }

  /// The floats in this side's `flash::Sums`, which cover whole tiles.
  int64_t sum_count() const {
    return batch * heads * tiles_in(rows) * flash::kTileRows * head_size;
  }

  flash::Sums sums(float* data) const {
    return {data, static_cast<int>(heads),
            static_cast<int>(tiles_in(rows) * (flash::kTileRows / flash::kWarpRows))};
  }

  flash::Finish::Gradient gradient(const flash::Sums& from, const Heads& to, float scale) const {
    const int64_t per_block = int64_t{flash::kFinishFragments} * flash::kWarpRows * 64;
    return {from, strided(to), static_cast<int>(rows), scale,
            from.data ? static_cast<unsigned>(sum_count() / per_block) : 0};
  }
};

Side query_side(const AttentionVariant& variant, const AttentionProblem& a,
                Queue* queue = nullptr) {
  return {a.batch, a.query_heads, a.queries, variant.head_size, queue};
}

Side key_side(const AttentionVariant& variant, const AttentionProblem& a, Queue* queue = nullptr) {
  return {a.batch, a.key_heads, a.keys, variant.head_size, queue};
}

/// How backward divides its work, and the floats of workspace that follow from that.
struct BackwardPlan {
  BackwardPlan(const AttentionVariant& variant, const AttentionProblem& a) {
    const int64_t group = a.query_heads / a.key_heads;
    const int64_t tiles = a.batch * a.query_heads * tiles_in(a.keys);
    heads_per_line = std::clamp<int64_t>(tiles / kEnoughTiles, 1, group);
    while (group % heads_per_line != 0) --heads_per_line;
    if (tiles_in(a.keys) > 1) query_sums = query_side(variant, a).sum_count();
    if (heads_per_line < group) key_sums = key_side(variant, a).sum_count();
    deltas = a.batch * a.query_heads * a.queries;
  }

  int64_t sums() const { return query_sums + 2 * key_sums; }

  int64_t heads_per_line;
  int64_t query_sums = 0, key_sums = 0, deltas; ///< In this order; keys' sums twice, for k and v.
};

flash::Schedule schedule_for(const AttentionVariant& variant, int64_t lines, int64_t rows,
                             int multiprocessors) {
  const int64_t tiles = tiles_in(rows);
  bool paired = variant.causal && tiles > 1 && lines * tiles > multiprocessors;
  const int64_t units = paired ? divide_up(tiles, 2) : tiles;
  return {static_cast<int>(tiles), static_cast<int>(units), static_cast<int>(lines * units),
          paired};
}

Dim grid_for(const flash::Schedule& schedule, int multiprocessors) {
  return {static_cast<unsigned>(std::min(schedule.units, multiprocessors))};
}

double keep_probability(const AttentionVariant& variant, const AttentionProblem& a) {
  return variant.dropout ? 1.0 - a.dropout : 1.0;
}

flash::Threshold threshold_for(double keep) {
  constexpr uint64_t kOne = uint64_t{1} << 40;
  const uint64_t bits = std::min(static_cast<uint64_t>(keep * kOne), kOne - 1);
  flash::Threshold threshold{};
  for (int plane = 0; plane < 8; ++plane)
    threshold.planes[plane] = (bits >> (32 + plane) & 1) != 0 ? ~0U : 0;
  threshold.rest = static_cast<unsigned>(bits);
  return threshold;
}

flash::Problem problem_for(const AttentionVariant& variant, const AttentionProblem& a,
                           const flash::Schedule& schedule) {
  const double keep = keep_probability(variant, a);
  return {.query_heads = static_cast<int>(a.query_heads),
          .group = static_cast<int>(a.query_heads / a.key_heads),
          .queries = static_cast<int>(a.queries),
          .keys = static_cast<int>(a.keys),
          .window = static_cast<int>(std::clamp(a.window, -a.keys, a.queries)),
          .scale = a.scale,
          .inverse_keep = keep > 0 ? static_cast<float>(1 / keep) : 0,
          .threshold = threshold_for(keep),
          .stream_id = a.stream_id,
          .seed = reinterpret_cast<const long long*>(a.seed),
          .key_mask = a.key_mask,
          .documents = a.documents,
          .lse = a.lse,
          .schedule = schedule};
}

void launch_forward(const AttentionVariant& variant, const AttentionProblem& a, int multiprocessors,
                    Queue& queue) {
  const Side queries = query_side(variant, a, &queue);
  const Side keys = key_side(variant, a, &queue);
  const flash::Schedule schedule =
      schedule_for(variant, a.batch * a.query_heads, a.queries, multiprocessors);
  flash::Forward forward{.q = queries.map(a.q, flash::kTileRows),
                         .k = keys.map(a.k, flash::kTileRows),
                         .v = keys.map(a.v, flash::kTileRows),
                         .out = queries.map(a.out, flash::kWarpRows),
                         .problem = problem_for(variant, a, schedule)};
  queue.submit(dependent_call(queue.function(0), grid_for(schedule, multiprocessors),
                              flash::kThreads, flash::kSharedBytes, forward));
}

void launch_backward(const AttentionVariant& variant, const AttentionProblem& a,
                     int multiprocessors, Queue& queue) {
  HOTPASS_CHECK(a.workspace && reinterpret_cast<uintptr_t>(a.workspace) % 16 == 0,
                "the backward of flash attention needs a workspace aligned to 16 bytes");
  const Side queries = query_side(variant, a, &queue);
  const Side keys = key_side(variant, a, &queue);
  const BackwardPlan plan(variant, a);
  auto* const workspace = static_cast<float*>(a.workspace);
  const auto part = [&](int64_t offset, int64_t count) {
    return count > 0 ? workspace + offset : nullptr;
  };

  const int64_t blocks_per_head = divide_up(a.queries, flash::kPrepareRows);
  const int64_t prepare_blocks = a.batch * a.query_heads * blocks_per_head;
  flash::Prepare prepare{.out = queries.strided(a.out),
                         .d_out = queries.strided(a.d_out),
                         .delta = workspace + plan.sums(),
                         .keep = static_cast<float>(keep_probability(variant, a)),
                         .heads = static_cast<int>(a.query_heads),
                         .rows = static_cast<int>(a.queries),
                         .blocks_per_head = static_cast<int>(blocks_per_head),
                         .zeros = workspace,
                         .zero_vectors = plan.sums() / 4,
                         // Whole cache lines for each block.
                         .zero_vectors_per_block = 8 * divide_up(plan.sums() / 32, prepare_blocks)};

  const flash::Schedule schedule =
      schedule_for(variant, a.batch * a.query_heads / plan.heads_per_line, a.keys, multiprocessors);
  const int step_rows = flash::kStepValues / variant.head_size;
  flash::Backward backward{.q = queries.map(a.q, step_rows),
                           .k = keys.map(a.k, flash::kTileRows),
                           .v = keys.map(a.v, flash::kTileRows),
                           .d_out = queries.map(a.d_out, step_rows),
                           .d_q = queries.map(a.d_q, flash::kWarpRows),
                           .d_k = keys.map(a.d_k, flash::kWarpRows),
                           .d_v = keys.map(a.d_v, flash::kWarpRows),
                           .problem = problem_for(variant, a, schedule),
                           .delta = prepare.delta,
                           .q_sums = queries.sums(part(0, plan.query_sums)),
                           .k_sums = keys.sums(part(plan.query_sums, plan.key_sums)),
                           .v_sums =
                               keys.sums(part(plan.query_sums + plan.key_sums, plan.key_sums)),
                           .heads_per_line = static_cast<int>(plan.heads_per_line)};

  const float inverse_keep = backward.problem.inverse_keep;
  flash::Finish finish{queries.gradient(backward.q_sums, a.d_q, a.scale * inverse_keep),
                       keys.gradient(backward.k_sums, a.d_k, a.scale * inverse_keep),
                       keys.gradient(backward.v_sums, a.d_v, inverse_keep)};

  queue.submit(dependent_call(queue.function(1), {static_cast<unsigned>(prepare_blocks)},
                              flash::kSmallThreads, 0, prepare));
  queue.submit(dependent_call(queue.function(0), grid_for(schedule, multiprocessors),
                              flash::kThreads, flash::kSharedBytes, backward));
  if (const unsigned blocks = finish.q.blocks + finish.k.blocks + finish.v.blocks; blocks > 0)
    queue.submit(dependent_call(queue.function(2), {blocks}, flash::kSmallThreads, 0, finish));
}

} // namespace

std::vector<Routine> attention_routines(const AttentionVariant& variant, bool backward,
                                        Device device) {
  check(variant);
  const std::string common =
      str(hopper_source(variant.element), "constexpr int kHeadSize = ", variant.head_size, ";\n",
          "constexpr bool kCausal = ", variant.causal, ", kWindowed = ", variant.windowed,
          ", kKeyMask = ", variant.key_mask, ", kDocuments = ", variant.documents,
          ", kDropout = ", variant.dropout, ";\n", kParametersText, kPipelineText, kMasksText);
  if (!backward) return {{"hotpass_flash_forward", str(common, kForwardText), device, true}};
  const std::string text = str(common, kBackwardText, kSumsText);
  return {{"hotpass_flash_backward", text, device, true},
          {"hotpass_flash_prepare", text, device, true},
          {"hotpass_flash_finish", text, device, true}};
}

size_t attention_workspace(const AttentionVariant& variant, const AttentionProblem& arguments) {
  check_sizes(arguments);
  const BackwardPlan plan(variant, arguments);
  return sizeof(float) * static_cast<size_t>(plan.sums() + plan.deltas);
}

void launch_attention(const AttentionVariant& variant, bool backward,
                      const AttentionProblem& arguments, int multiprocessors, Queue& queue) {
  check(variant, arguments);
  (backward ? launch_backward : launch_forward)(variant, arguments, multiprocessors, queue);
}

} // namespace hotpass::cuda
