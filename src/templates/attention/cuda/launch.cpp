#include <bit>

#include "cuda/codegen/codegen.h"
#include "kernel/lower.h"
#include "templates/attention/cuda/source.h"

namespace hotpass {
namespace cuda {
namespace {

/// The kernels count rows, and strips of rows over all heads, in 32 bits.
constexpr int64_t kMaxLength = int64_t{1} << 29;
constexpr int64_t kMaxTiles = int64_t{1} << 26;
/// A task by keys walks two heads, or as many as have this many queries, unless each multiprocessor
/// would still get many tasks with whole groups.
constexpr int64_t kMostQueriesOfTask = 4096, kManyTasksEach = 8;
constexpr int64_t kCounterFloats = 64; ///< At the start of the workspace.

int64_t squares_in(int64_t rows) { return divide_up(rows, flash::kLargestTile); }

void check_sizes(const AttentionProblem& a) {
  for (const int64_t size : {a.batch, a.query_heads, a.key_heads, a.queries, a.keys})
    HOTPASS_CHECK(size >= 1 && size <= kMaxLength, "flash attention cannot take a size of ", size);
  HOTPASS_CHECK(a.batch * a.query_heads <= kMaxTiles / squares_in(std::max(a.queries, a.keys)),
                "flash attention cannot take ", a.batch * a.query_heads, " heads of length ",
                std::max(a.queries, a.keys));
}

template <class T> flash::Strided<T> strided(const Heads& tensor) {
  return {static_cast<T*>(tensor.data), tensor.batch_stride, tensor.head_stride, tensor.row_stride};
}

/// The sizes of q, k or v, and of what is shaped like it.
struct Extent {
  int64_t batch, heads, rows, width;
  int64_t units; ///< Of 16 bits, in a value. The kernels' strides count these.

  flash::Heads checked(const Heads& tensor) const {
    // A tensor map needs a stride even along an axis of size 1.
    const auto stride = [&](int64_t size, int64_t given) {
      return units * (size == 1 ? width : given);
    };
    const flash::Heads result{static_cast<unsigned short*>(tensor.data),
                              stride(batch, tensor.batch_stride), stride(heads, tensor.head_stride),
                              stride(rows, tensor.row_stride)};
    const int64_t bits = result.batch_stride | result.head_stride | result.row_stride;
    HOTPASS_CHECK(tensor.data && reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && bits >= 0 &&
                      bits % 8 == 0,
                  "flash attention needs every row of its tensors aligned to 16 bytes");
    return result;
  }

  void describe(flash::Heads& result, const Heads& tensor, int, Queue&) const {
    result = checked(tensor);
  }
  void describe(TensorMap& result, const Heads& tensor, int box_rows, Queue& queue) const {
    const flash::Heads view = checked(tensor);
    result = queue.map_tensor({tensor.data,
                               {width, rows, heads, batch},
                               {2 * view.row_stride, 2 * view.head_stride, 2 * view.batch_stride},
                               box_rows});
  }

  /// The floats in its `flash::Sums`, which cover whole tiles.
  int64_t sum_count() const {
    return batch * heads * squares_in(rows) * flash::kLargestTile * width;
  }

  flash::Sums sums(float* data) const {
    return {data, static_cast<int>(heads),
            static_cast<int>(squares_in(rows) * (flash::kLargestTile / warp::kWarpRows))};
  }

  flash::Finish::Gradient gradient(const flash::Sums& from, const Heads& to, float scale) const {
    const int64_t blocks = divide_up(sum_count(), int64_t{16} * flash::kSmallThreads);
    return {from,
            checked(to),
            static_cast<int>(batch),
            static_cast<int>(rows),
            scale,
            from.data != nullptr ? static_cast<unsigned>(blocks) : 0};
  }
};

struct Extents {
  Extents(const AttentionProblem& a, int units)
      : q{a.batch, a.query_heads, a.queries, a.qk_width, units},
        k{a.batch, a.key_heads, a.keys, a.qk_width, units},
        v{a.batch, a.key_heads, a.keys, a.value_width, units},
        out{a.batch, a.query_heads, a.queries, a.value_width, units} {}
  Extent q, k, v, out;
};

flash::Threshold threshold_for(double keep) {
  constexpr uint64_t kOne = uint64_t{1} << 40;
  const uint64_t bits = std::min(static_cast<uint64_t>(keep * kOne), kOne - 1);
  flash::Threshold threshold{};
  for (int plane = 0; plane < 8; ++plane)
    threshold.planes[plane] = (bits >> (32 + plane) & 1) != 0 ? ~0U : 0;
  threshold.rest = static_cast<unsigned>(bits);
  return threshold;
}

flash::Problem problem_for(const AttentionProblem& a) {
  const double keep = 1.0 - a.dropout;
  const float inverse_keep = keep > 0 ? static_cast<float>(1 / keep) : 0;
  return {.query_heads = static_cast<int>(a.query_heads),
          .group = static_cast<int>(a.query_heads / a.key_heads),
          .heads_per_task = 1,
          .queries = static_cast<int>(a.queries),
          .keys = static_cast<int>(a.keys),
          .lookback = static_cast<int>(a.lookback),
          .lookahead = static_cast<int>(a.lookahead),
          .scale = a.scale,
          // `score_mod_backward` is given true gradients.
          .gradient_scale = a.peaks != nullptr ? 1 : a.gradient_scale * inverse_keep,
          .inverse_keep = inverse_keep,
          .threshold = threshold_for(keep),
          .stream_id = a.stream_id,
          .seed = reinterpret_cast<const long long*>(a.seed),
          .key_mask = a.key_mask,
          .document_starts = a.document_starts,
          .document_ends = a.document_ends,
          .classes = strided<const signed char>(a.classes),
          .sinks = strided<const float>(a.sinks),
          .lse = a.lse,
          .peaks = a.peaks};
}

class CudaAttention : public AttentionKernels {
public:
  CudaAttention(const AttentionVariant& variant, const Target& target)
      : is_backward_(variant.is_backward), is_deterministic_(variant.is_deterministic),
        units_(size_of(variant.element) / 2), multiprocessors_(target.processors) {
    HOTPASS_CHECK(
        (is_half(variant.element) || variant.element == DType::f32) &&
            variant.qk_width.constant() && variant.value_width.constant() &&
            proves_multiple(variant.qk_width, 8) && proves_multiple(variant.value_width, 8),
        "flash attention needs floats of 16 or 32 bits, and heads whose widths divide by 8");
    Expr magnitude = 0;
    for (const auto* hook :
         {&variant.hooks.mask_mod, &variant.hooks.score_mod, &variant.hooks.score_mod_backward}) {
      if (*hook) magnitude = max(magnitude, index_magnitude(**hook));
    }
    scalars = {magnitude};
    const auto shared = std::make_shared<const AttentionVariant>(variant);
    for (const AttentionPass& pass : choose_passes(variant, target)) {
      HookSource hooks = print_hooks(variant.hooks, pass, false);
      Routine routine = attention_routine(variant, pass, hooks);
      routine.write = [shared, pass](Variant) {
        return attention_routine(*shared, pass, print_hooks(shared->hooks, pass, true)).text;
      };
      routines.push_back(std::make_shared<const Routine>(std::move(routine)));
      passes_.push_back({pass, scalars.size(), hooks.sizes.size(), std::move(hooks.aligned)});
      std::ranges::copy(hooks.sizes, std::back_inserter(scalars));
    }
    is_tuned = has_wgmma() &&
               std::max(variant.qk_width.hint(), variant.value_width.hint()) <= kWidestInOneWarp;
    if (!is_backward_) return;
    for (auto* make : {prepare_routine, finish_routine})
      routines.push_back(std::make_shared<const Routine>(make(variant, has_wgmma())));
  }

  size_t workspace_bytes(const AttentionProblem& a) const override {
    check_sizes(a);
    const int64_t floats = is_backward_ ? workspace_for(a).end : 0;
    return sizeof(float) * static_cast<size_t>(std::max(floats, has_wgmma() ? kCounterFloats : 0));
  }

  void launch(const AttentionProblem& a, Queue& queue) const override {
    if (is_backward_) return launch_backward(a, queue);
    launch_pass(0, a, problem_for(a), queue);
  }

private:
  struct CompiledPass : AttentionPass {
    size_t first_scalar, scalar_count;
    std::vector<int> aligned;
  };

  /// Where the parts of backward's workspace begin, in floats.
  struct Workspace {
    int64_t heads_per_task;
    int64_t q_sums, k_sums, v_sums, delta, end;
  };

  bool has_wgmma() const { return passes_[0].has_wgmma; }

  /// How many query heads of a group one block takes in a pass by keys. With all of them, the
  /// gradients of k and v need no sums in memory. But long tasks leave the last multiprocessors
  /// idle, and drift apart until they no longer share their queries in the L2 cache.
  int64_t heads_per_task(const AttentionProblem& a, int64_t tiles) const {
    const int64_t group = a.query_heads / a.key_heads, tasks = a.batch * a.query_heads * tiles;
    if (is_deterministic_ || tasks / group >= kManyTasksEach * multiprocessors_) return group;
    const int64_t most = std::max<int64_t>(kMostQueriesOfTask / a.queries, 2);
    int64_t heads =
        std::clamp<int64_t>(std::min(2 * tasks / (3 * multiprocessors_), most), 1, group);
    while (group % heads != 0) --heads;
    return heads;
  }

  Workspace workspace_for(const AttentionProblem& a) const {
    const AttentionPass& by_keys = passes_[0];
    const int64_t group = a.query_heads / a.key_heads, tiles = divide_up(a.keys, by_keys.rows);
    Workspace w{heads_per_task(a, tiles)};
    const Extents extents(a, units_);
    const bool sums_q = by_keys.gives_q && (tiles > 1 || !by_keys.can_store_q());
    w.q_sums = kCounterFloats;
    w.k_sums = w.q_sums + (sums_q ? extents.q.sum_count() : 0);
    w.v_sums = w.k_sums + (w.heads_per_task < group ? extents.k.sum_count() : 0);
    w.delta = w.v_sums + (w.heads_per_task < group ? extents.v.sum_count() : 0);
    w.end = w.delta + a.batch * a.query_heads * a.queries;
    return w;
  }

  void launch_backward(const AttentionProblem& a, Queue& queue) const {
    const Extents extents(a, units_);
    const Workspace w = workspace_for(a);
    auto* const floats = static_cast<float*>(a.workspace);
    const auto part = [&](int64_t begin, int64_t end) {
      return end > begin ? floats + begin : nullptr;
    };
    flash::Problem problem = problem_for(a);
    problem.heads_per_task = static_cast<int>(w.heads_per_task);
    problem.delta = floats + w.delta;
    problem.q_sums = extents.q.sums(part(w.q_sums, w.k_sums));
    problem.k_sums = extents.k.sums(part(w.k_sums, w.v_sums));
    problem.v_sums = extents.v.sums(part(w.v_sums, w.delta));

    const int64_t blocks_per_head = divide_up(a.queries, flash::kPrepareRows);
    const int64_t blocks = a.batch * a.query_heads * blocks_per_head, zeros = w.delta - w.q_sums;
    const flash::Prepare prepare{.out = extents.out.checked(a.out),
                                 .d_out = extents.out.checked(a.d_out),
                                 .remainder = a.remainder.data != nullptr
                                                  ? extents.out.checked(a.remainder)
                                                  : flash::Heads{},
                                 .d_lse = a.d_lse,
                                 .delta = floats + w.delta,
                                 .counters = static_cast<unsigned*>(a.workspace),
                                 .keep = static_cast<float>(1 - a.dropout),
                                 .heads = static_cast<int>(a.query_heads),
                                 .rows = static_cast<int>(a.queries),
                                 .blocks_per_head = static_cast<int>(blocks_per_head),
                                 .zeros = floats + w.q_sums,
                                 .zero_vectors = zeros / 4,
                                 // Whole cache lines for each block.
                                 .zero_vectors_per_block = 8 * divide_up(zeros / 32, blocks)};
    queue.submit(call(queue.function(passes_.size()), blocks, flash::kSmallThreads, 0, prepare));
    for (size_t k = 0; k < passes_.size(); ++k) launch_pass(k, a, problem, queue);

    const flash::Finish finish{extents.q.gradient(problem.q_sums, a.d_q, problem.gradient_scale),
                               extents.k.gradient(problem.k_sums, a.d_k, problem.gradient_scale),
                               extents.v.gradient(problem.v_sums, a.d_v, problem.inverse_keep)};
    if (const unsigned all = finish.q.blocks + finish.k.blocks + finish.v.blocks; all > 0)
      queue.submit(call(queue.function(passes_.size() + 1), all, flash::kSmallThreads, 0, finish));
  }

  template <class Parameters>
  KernelCall call(void* function, int64_t blocks, int threads, int shared_bytes,
                  const Parameters& parameters) const {
    KernelCall result = dependent_call(function, {static_cast<unsigned>(blocks)}, threads,
                                       shared_bytes, parameters);
    result.is_dependent_launch = has_wgmma();
    return result;
  }

  flash::Schedule schedule_for(const AttentionPass& pass, const AttentionProblem& a,
                               int64_t heads_per_task) const {
    const int64_t tiles = divide_up(pass.by_keys ? a.keys : a.queries, pass.rows);
    const int64_t lines = a.batch * a.query_heads / (pass.by_keys ? heads_per_task : 1);
    const bool is_uniform = a.lookback >= a.queries && a.lookahead >= a.keys &&
                            a.document_starts == nullptr && a.classes.data == nullptr;
    // Sections are small, for the cache's sake. Only the last must have enough work to even out
    // the longest tasks that it starts with.
    const int64_t section = is_uniform ? 1 : divide_up(multiprocessors_, 2 * tiles);
    const int64_t last =
        is_uniform ? 1
                   : std::max(divide_up(2 * multiprocessors_, tiles * divide_up(heads_per_task, 2)),
                              section);
    return {static_cast<unsigned>(tiles), static_cast<unsigned>(lines),
            static_cast<unsigned>(section),
            static_cast<unsigned>(std::max<int64_t>(lines - last, 0) / section + 1)};
  }

  void launch_pass(size_t number, const AttentionProblem& a, flash::Problem problem,
                   Queue& queue) const {
    const CompiledPass& pass = passes_[number];
    problem.schedule = schedule_for(pass, a, problem.heads_per_task);
    int64_t blocks = int64_t{problem.schedule.tiles} * problem.schedule.lines;
    if (pass.has_wgmma && blocks > multiprocessors_) {
      blocks = multiprocessors_;
      problem.schedule.counter = static_cast<unsigned*>(a.workspace) + number;
      if (pass.is_forward) queue.clear_words(problem.schedule.counter, 1);
    }
    const bool is_general =
        a.scalars[0] > kLargestNarrowIndex || std::ranges::any_of(pass.aligned, [&](int k) {
          return reinterpret_cast<uintptr_t>(a.captures[k].data) % 16 != 0;
        });
    void* function = queue.function(number, is_general ? Variant::general : Variant::usual);
    auto with = [&](const auto& parameters) {
      return call(function, blocks, pass.threads(), pass.shared_bytes, parameters);
    };
    KernelCall launch = pass.has_wgmma
                            ? with(parameters_for<TensorMap>(pass, a, problem, queue))
                            : with(parameters_for<flash::Heads>(pass, a, problem, queue));
    for (const auto& tensors : {a.sums, a.captures}) {
      for (const TensorArgument& tensor : tensors) launch.words.push_back(tensor.data);
    }
    for (size_t k = 0; k < pass.scalar_count; ++k)
      launch.words.push_back(std::bit_cast<void*>(a.scalars[pass.first_scalar + k]));
    // The kernel's array has a spare word, and its parameters are padded to their alignment.
    launch.words.resize(launch.words.size() + alignof(TensorMap) / sizeof(void*));
    launch.first_words = launch.words.size();
    queue.submit(launch);
  }

  template <class Tensor>
  flash::Parameters<Tensor> parameters_for(const AttentionPass& pass, const AttentionProblem& a,
                                           const flash::Problem& problem, Queue& queue) const {
    const Extents extents(a, units_);
    const int query_rows = pass.by_keys ? pass.columns : pass.rows;
    const int key_rows = pass.by_keys ? pass.rows : pass.columns;
    flash::Parameters<Tensor> p{.problem = problem};
    extents.q.describe(p.q, a.q, query_rows, queue);
    extents.k.describe(p.k, a.k, key_rows, queue);
    extents.v.describe(p.v, a.v, key_rows, queue);
    extents.out.describe(p.out, pass.is_forward ? a.out : a.d_out,
                         pass.is_forward ? warp::kWarpRows : query_rows, queue);
    if (pass.is_forward && a.remainder.data != nullptr)
      extents.out.describe(p.remainder, a.remainder, warp::kWarpRows, queue);
    if (pass.gives_q) extents.q.describe(p.d_q, a.d_q, warp::kWarpRows, queue);
    if (pass.gives_k) extents.k.describe(p.d_k, a.d_k, warp::kWarpRows, queue);
    if (pass.gives_v) extents.v.describe(p.d_v, a.d_v, warp::kWarpRows, queue);
    return p;
  }

  bool is_backward_, is_deterministic_;
  int units_;
  int64_t multiprocessors_;
  std::vector<CompiledPass> passes_;
};

} // namespace
} // namespace cuda

std::unique_ptr<AttentionKernels> cuda_attention(const AttentionVariant& variant,
                                                 const Target& target) {
  return std::make_unique<cuda::CudaAttention>(variant, target);
}

} // namespace hotpass
