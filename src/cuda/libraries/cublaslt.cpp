#include "cuda/libraries/cublaslt.h"

#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <vector>

#include "cuda/driver/shared_library.h"
#include "cuda/libraries/algorithm_cache.h"
#include "support/error.h"
#include "support/text.h"

namespace hotpass::cuda {
namespace {

// Constants and structures of cuBLASLt's ABI, the same in CUDA 12 and 13.
constexpr int kInvalidValue = 7;
constexpr int kNotSupported = 15;
constexpr int kTypeF32 = 0;
constexpr int kTypeF16 = 2;
constexpr int kTypeBf16 = 14;
constexpr int kTypeE4m3 = 28;
constexpr int kTypeE5m2 = 29;
constexpr int kComputeF32 = 68;
constexpr int kComputeTf32 = 77;
constexpr int kOperationTransposeA = 3;
constexpr int kOperationTransposeB = 4;
constexpr int kOperationEpilogue = 7;
constexpr int kOperationBias = 8;
constexpr int kOperationAuxiliary = 11;
constexpr int kOperationAuxiliaryLeading = 12;
constexpr int kOperationScaleA = 17;
constexpr int kOperationScaleB = 18;
constexpr int kOperationFastAccumulation = 25;
/// For each `VectorUse`. Our a is cuBLASLt's B, so they are BIAS, BGRADB and BGRADA.
constexpr uint32_t kEpilogues[] = {4, 512, 256};
constexpr uint32_t kEpilogueGeluAuxiliary = 160; // Combines with BIAS.
constexpr int kLayoutBatch = 5;
constexpr int kLayoutBatchStride = 6;
constexpr int kPreferenceWorkspace = 1;
constexpr int kPreferenceReductions = 3;
constexpr int kPreferenceAlignmentA = 5; // Those of B, C and D follow.
constexpr uint32_t kReduceInComputeType = 2;

struct Suggestion {
  Algorithm algorithm;
  size_t workspace;
  int status;
  float waves;
  std::array<int, 4> reserved;
};

constexpr size_t kMaxPlans = 4096;
/// Timing stalls for some milliseconds. A step calls a GEMM once for each layer, so this many
/// calls keep the stall away from a shape that comes only once.
constexpr int kCallsBeforeTuning = 100;
/// Multiply-adds. On an H100, timing cut 30 to 45% from some smaller GEMMs, and no more than the
/// noise from larger ones.
constexpr double kLargestTuned = 2e10;
constexpr int kTuningCandidates = 6;
constexpr int kTuningRounds = 3;
/// A candidate replaces the heuristic's choice only if it takes less than this share of its time.
constexpr float kClearlyFaster = 0.96F;

/// Multiply-adds after which a slightly worse algorithm has cost more than borrowing it has saved.
constexpr double kMostBorrowedWork = 2e12;

using Setter = int(void*, int, const void*, size_t);
using Destructor = int(void*);
using Owned = std::unique_ptr<void, Destructor*>;

struct CublasLt {
  Library library{"libcublasLt.so.13", "libcublasLt.so.12"};
  const char* (*error_text)(int) = library.require("cublasLtGetStatusString");
  size_t (*version)() = library.require("cublasLtGetVersion");
  int (*create)(void**) = library.require("cublasLtCreate");
  int (*create_operation)(void**, int, int) = library.require("cublasLtMatmulDescCreate");
  Setter* set_operation = library.require("cublasLtMatmulDescSetAttribute");
  Destructor* destroy_operation = library.require("cublasLtMatmulDescDestroy");
  int (*create_layout)(void**, int, uint64_t, uint64_t,
                       int64_t) = library.require("cublasLtMatrixLayoutCreate");
  Setter* set_layout = library.require("cublasLtMatrixLayoutSetAttribute");
  Destructor* destroy_layout = library.require("cublasLtMatrixLayoutDestroy");
  int (*create_preference)(void**) = library.require("cublasLtMatmulPreferenceCreate");
  Setter* set_preference = library.require("cublasLtMatmulPreferenceSetAttribute");
  Destructor* destroy_preference = library.require("cublasLtMatmulPreferenceDestroy");
  int (*suggest)(void*, void*, void*, void*, void*, void*, void*, int, Suggestion*,
                 int*) = library.require("cublasLtMatmulAlgoGetHeuristic");
  int (*check)(void*, void*, void*, void*, void*, void*, const Algorithm*,
               Suggestion*) = library.require("cublasLtMatmulAlgoCheck");
  int (*multiply)(void*, void*, const void*, const void*, void*, const void*, void*, const void*,
                  const void*, void*, void*, void*, const Algorithm*, void*, size_t,
                  Stream) = library.require("cublasLtMatmul");
};

const CublasLt& cublas() {
  static const CublasLt instance;
  return instance;
}

void check_cublas(int status) {
  HOTPASS_CHECK(status == 0, "a matmul failed in cuBLASLt: ", cublas().error_text(status));
}

template <class T> void set(Setter* setter, const Owned& descriptor, int attribute, T value) {
  check_cublas(setter(descriptor.get(), attribute, &value, sizeof value));
}

/// How an operand lies in memory: as rows, or as columns, `leading` elements apart.
struct Storage {
  bool by_columns;
  int64_t leading;
};

/// Empty if cuBLASLt cannot address the operand, as when its rows overlap.
std::optional<Storage> storage_of(const Operand& operand, int64_t rows, int64_t columns) {
  // The stride of a dimension of size 1 means nothing, so an aligned one takes its place.
  const auto leading = [](int64_t lines, int64_t length, int64_t stride) {
    return lines == 1 ? (length + 15) / 16 * 16 : stride;
  };
  const int64_t between_rows = leading(rows, columns, operand.row_stride);
  if ((operand.column_stride == 1 || columns == 1) && between_rows >= columns)
    return Storage{false, between_rows};
  const int64_t between_columns = leading(columns, rows, operand.column_stride);
  if ((operand.row_stride == 1 || rows == 1) && between_columns >= rows)
    return Storage{true, between_columns};
  return std::nullopt;
}

/// The alignment in bytes that every matrix of a batch has, in few classes so that plans are few.
uint32_t alignment_of(const void* data, int64_t batch_stride, DType element) {
  const uint64_t bits =
      reinterpret_cast<uintptr_t>(data) | static_cast<uint64_t>(batch_stride * size_of(element));
  return bits % 256 == 0 ? 256 : static_cast<uint32_t>(std::min<uint64_t>(bits & -bits, 16));
}

/// In cuBLASLt's order, which is column-major: it computes transpose(c) from b and then a.
std::array<uint32_t, 4> alignments_of(const Gemm& problem) {
  const auto of = [&](const void* data, const Operand& operand, DType element) {
    return alignment_of(data, problem.batch > 1 ? operand.batch_stride : 0, element);
  };
  // The bias has no setting of its own, and is read as widely as the output is written.
  const uint32_t output = std::min({of(problem.c.data, problem.c, problem.output),
                                    of(problem.addend, problem.c, problem.output),
                                    of(problem.before_gelu, problem.c, problem.output),
                                    alignment_of(problem.bias, 0, problem.output)});
  return {of(problem.b.data, problem.b, problem.b_input()),
          of(problem.a.data, problem.a, problem.input), output, output};
}

int type_of(DType element) {
  switch (element) {
  case DType::f8e4m3: return kTypeE4m3;
  case DType::f8e5m2: return kTypeE5m2;
  case DType::f16: return kTypeF16;
  case DType::bf16: return kTypeBf16;
  default: return kTypeF32;
  }
}

double work_of(const Gemm& problem) {
  return static_cast<double>(problem.batch * problem.m) *
         static_cast<double>(problem.n * problem.k);
}

/// All that a plan depends on.
using Key = std::array<int64_t, 14>;

Key key_of(const Gemm& p) {
  int64_t kind = (type_of(p.input) * 32 + type_of(p.b_input())) * 32 + type_of(p.output);
  kind = kind * 2 + ((p.scaling ? p.scaling->fast_accumulation : p.allows_tf32) ? 1 : 0);
  kind = kind * 3 + static_cast<int>(p.use_of_bias);
  kind = kind * 8 + (p.before_gelu ? 4 : 0) + (p.bias ? 2 : 0) + (p.addend ? 1 : 0);
  for (const uint32_t alignment : alignments_of(p)) kind = kind * 512 + alignment;
  return {kind,
          p.batch,
          p.m,
          p.n,
          p.k,
          p.a.row_stride,
          p.a.column_stride,
          p.a.batch_stride,
          p.b.row_stride,
          p.b.column_stride,
          p.b.batch_stride,
          p.c.row_stride,
          p.c.column_stride,
          p.c.batch_stride};
}

/// A family is a key in which each size and stride is replaced by how it is aligned in memory.
AlgorithmCache::Shape shape_of(const Gemm& p) {
  const auto alignment = [&](int64_t length) {
    return length == 1 ? -1 : std::gcd(length, 16 / size_of(p.input));
  };
  std::vector<int64_t> family{key_of(p)[0], p.batch, alignment(p.a.column_stride == 1 ? p.k : p.m),
                              alignment(p.b.column_stride == 1 ? p.n : p.k), alignment(p.n)};
  for (const Operand& operand : {p.a, p.b, p.c}) {
    for (const int64_t stride : {operand.row_stride, operand.column_stride, operand.batch_stride})
      family.push_back(alignment(stride));
  }
  return {std::move(family), {p.m, p.n, p.k}};
}

struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = 0;
    for (const int64_t word : key) hash = (hash ^ hash >> 29 ^ word) * 0x9E3779B97F4A7C15;
    return hash;
  }
};

/// The descriptors and the algorithm for all GEMMs with one key.
class GemmPlan {
public:
  GemmPlan(void* handle, AlgorithmCache& nearby, const Gemm& problem)
      : handle_(handle), nearby_(nearby) {
    const auto a = storage_of(problem.a, problem.m, problem.k);
    const auto b = storage_of(problem.b, problem.k, problem.n);
    const auto c = storage_of(problem.c, problem.m, problem.n);
    if (!a || !b || !c || c->by_columns || problem.batch > std::numeric_limits<int32_t>::max())
      return;
    a_ = describe(problem.input, problem.batch, problem.m, problem.k, problem.a, *a);
    b_ = describe(problem.b_input(), problem.batch, problem.k, problem.n, problem.b, *b);
    c_ = describe(problem.output, problem.batch, problem.m, problem.n, problem.c, *c);

    void* operation = nullptr;
    check_cublas(cublas().create_operation(
        &operation, problem.allows_tf32 ? kComputeTf32 : kComputeF32, kTypeF32));
    operation_.reset(operation);
    set(cublas().set_operation, operation_, kOperationTransposeA, int32_t{b->by_columns});
    set(cublas().set_operation, operation_, kOperationTransposeB, int32_t{a->by_columns});
    const uint32_t epilogue =
        (problem.bias ? kEpilogues[static_cast<int>(problem.use_of_bias)] : 0) |
        (problem.before_gelu ? kEpilogueGeluAuxiliary : 0);
    if (epilogue != 0) set(cublas().set_operation, operation_, kOperationEpilogue, epilogue);
    if (problem.before_gelu)
      set(cublas().set_operation, operation_, kOperationAuxiliaryLeading, c->leading);
    if (problem.scaling && problem.scaling->fast_accumulation)
      set(cublas().set_operation, operation_, kOperationFastAccumulation, int8_t{1});
    set_pointers(problem);
    settled_ = work_of(problem) > kLargestTuned;
    algorithm_ = nearby.nearest(shape_of(problem));
    is_borrowed_ = algorithm_ && takes(*algorithm_);
    if (!is_borrowed_) ask_heuristic(problem);
  }

  bool run(const Gemm& problem, Stream stream, void* workspace, Tuning tuning,
           const Choose& choose) {
    if (!algorithm_) return false;
    set_pointers(problem);
    const bool is_frequent = ++calls_ >= kCallsBeforeTuning || tuning == Tuning::now;
    if (is_borrowed_) {
      const bool may_borrow = tuning != Tuning::never && !is_frequent &&
                              static_cast<double>(calls_) * work_of(problem) < kMostBorrowedWork;
      if (may_borrow && enqueue(*algorithm_, problem, stream, workspace) == 0) return true;
      ask_heuristic(problem);
      if (!algorithm_) return false;
    }
    // Timing repeats the GEMM, which must therefore not read what it writes.
    if (tuning != Tuning::never && !settled_ && problem.addend != problem.c.data && is_frequent &&
        !is_capturing(stream)) {
      settled_ = true;
      tune(problem, stream, workspace, choose);
      nearby_.offer(shape_of(problem), *algorithm_);
    }
    const int status = enqueue(*algorithm_, problem, stream, workspace);
    if (status == kNotSupported) return false;
    check_cublas(status);
    return true;
  }

private:
  static Owned describe(DType element, int64_t batch, int64_t rows, int64_t columns,
                        const Operand& operand, Storage storage) {
    void* handle = nullptr;
    check_cublas(cublas().create_layout(&handle, type_of(element),
                                        storage.by_columns ? rows : columns,
                                        storage.by_columns ? columns : rows, storage.leading));
    Owned layout(handle, cublas().destroy_layout);
    if (batch > 1) {
      set(cublas().set_layout, layout, kLayoutBatch, static_cast<int32_t>(batch));
      set(cublas().set_layout, layout, kLayoutBatchStride, operand.batch_stride);
    }
    return layout;
  }

  void set_pointers(const Gemm& problem) {
    if (problem.bias) set(cublas().set_operation, operation_, kOperationBias, problem.bias);
    if (problem.before_gelu)
      set(cublas().set_operation, operation_, kOperationAuxiliary, problem.before_gelu);
    if (!problem.scaling) return;
    set(cublas().set_operation, operation_, kOperationScaleA, problem.scaling->b_scale);
    set(cublas().set_operation, operation_, kOperationScaleB, problem.scaling->a_scale);
  }

  bool takes(const Algorithm& algorithm) const {
    Suggestion verdict{};
    const int status = cublas().check(handle_, operation_.get(), b_.get(), a_.get(), c_.get(),
                                      c_.get(), &algorithm, &verdict);
    return status == 0 && verdict.status == 0 && verdict.workspace <= kBlasWorkspace;
  }

  void ask_heuristic(const Gemm& problem) {
    const std::vector<Algorithm> first = suggest(problem, 1);
    is_borrowed_ = false;
    algorithm_ = first.empty() ? std::nullopt : std::optional(first.front());
    if (algorithm_) nearby_.offer(shape_of(problem), *algorithm_);
  }

  /// Up to `count` algorithms, the one that the heuristic expects to be fastest first.
  std::vector<Algorithm> suggest(const Gemm& problem, int count) const {
    void* handle = nullptr;
    check_cublas(cublas().create_preference(&handle));
    const Owned preference(handle, cublas().destroy_preference);
    set(cublas().set_preference, preference, kPreferenceWorkspace, uint64_t{kBlasWorkspace});
    set(cublas().set_preference, preference, kPreferenceReductions, kReduceInComputeType);
    int attribute = kPreferenceAlignmentA;
    for (const uint32_t alignment : alignments_of(problem))
      set(cublas().set_preference, preference, attribute++, alignment);

    std::vector<Suggestion> suggestions(count);
    int found = 0;
    const int status = cublas().suggest(handle_, operation_.get(), b_.get(), a_.get(), c_.get(),
                                        c_.get(), handle, count, suggestions.data(), &found);
    if (status == kNotSupported || status == kInvalidValue) return {};
    check_cublas(status);
    std::vector<Algorithm> algorithms;
    for (int index = 0; index < found; ++index)
      if (suggestions[index].status == 0) algorithms.push_back(suggestions[index].algorithm);
    return algorithms;
  }

  int enqueue(const Algorithm& algorithm, const Gemm& problem, Stream stream,
              void* workspace) const {
    const float alpha = 1;
    const float beta = problem.addend ? 1 : 0;
    return cublas().multiply(
        handle_, operation_.get(), &alpha, problem.b.data, b_.get(), problem.a.data, a_.get(),
        &beta, problem.addend ? problem.addend : problem.c.data, c_.get(), problem.c.data, c_.get(),
        &algorithm, workspace, kBlasWorkspace, stream);
  }

  /// A winner is known by its place among the suggestions, so no record can name a wrong algorithm.
  void tune(const Gemm& problem, Stream stream, void* workspace, const Choose& choose) {
    std::vector<Algorithm> algorithms{*algorithm_};
    for (const Algorithm& algorithm : suggest(problem, kTuningCandidates))
      if (algorithm != algorithms.front()) algorithms.push_back(algorithm);
    if (algorithms.size() == 1) return;
    const int64_t winner =
        choose(str("cuBLASLt ", cublas().version(), " on ", join(key_of(problem))),
               [&] { return fastest(algorithms, problem, stream, workspace); });
    if (winner < std::ssize(algorithms)) algorithm_ = algorithms[winner];
  }

  int64_t fastest(const std::vector<Algorithm>& algorithms, const Gemm& problem, Stream stream,
                  void* workspace) const {
    std::vector<int64_t> candidates{0};
    // The first run of each loads its kernel and shows that it takes these operands.
    for (int64_t k = 1; k < std::ssize(algorithms); ++k)
      if (enqueue(algorithms[k], problem, stream, workspace) == 0) candidates.push_back(k);
    if (candidates.size() == 1) return 0;

    // A short GEMM is repeated, so that the time between two events is mostly its own.
    const int repeats =
        static_cast<int>(std::clamp(2 * kLargestTuned / work_of(problem), 1.0, 8.0));
    // Candidates take turns, so that a drifting clock favours none.
    std::vector<Event> marks(kTuningRounds * candidates.size() + 1);
    marks.front().record(stream);
    for (size_t turn = 0; turn + 1 < marks.size(); ++turn) {
      for (int repeat = 0; repeat < repeats; ++repeat)
        check_cublas(
            enqueue(algorithms[candidates[turn % candidates.size()]], problem, stream, workspace));
      marks[turn + 1].record(stream);
    }
    std::vector<float> times(candidates.size(), std::numeric_limits<float>::infinity());
    for (size_t turn = 0; turn + 1 < marks.size(); ++turn) {
      float& time = times[turn % candidates.size()];
      time = std::min(time, marks[turn + 1].milliseconds_since(marks[turn]));
    }
    times.front() *= kClearlyFaster;
    return candidates[std::ranges::min_element(times) - times.begin()];
  }

  void* handle_;
  AlgorithmCache& nearby_;
  Owned operation_{nullptr, cublas().destroy_operation};
  Owned a_{nullptr, nullptr}, b_{nullptr, nullptr}, c_{nullptr, nullptr};
  std::optional<Algorithm> algorithm_;
  int64_t calls_ = 0;
  bool settled_ = false;
  bool is_borrowed_ = false;
};

/// One device's handle and plans.
class GemmPlanner {
public:
  GemmPlanner() { check_cublas(cublas().create(&handle_)); }

  bool multiply(const Gemm& problem, Stream stream, void* workspace, Tuning tuning,
                const Choose& choose) {
    // Held through the call, because a plan's descriptor carries the pointers of the moment.
    const std::scoped_lock lock(mutex_);
    return plan_for(problem).run(problem, stream, workspace, tuning, choose);
  }

private:
  /// Plans live in two generations: when the newer is full, those not used during it are dropped.
  GemmPlan& plan_for(const Gemm& problem) {
    const Key key = key_of(problem);
    if (const auto found = recent_.find(key); found != recent_.end()) return found->second;
    auto survivor = older_.extract(key);
    if (recent_.size() >= kMaxPlans / 2) {
      older_.swap(recent_);
      recent_.clear();
    }
    if (survivor) return recent_.insert(std::move(survivor)).position->second;
    return recent_.try_emplace(key, handle_, nearby_, problem).first->second;
  }

  std::mutex mutex_;
  void* handle_ = nullptr;
  AlgorithmCache nearby_;
  std::unordered_map<Key, GemmPlan, KeyHash> recent_, older_;
};

GemmPlanner& gemm_planner(int device) {
  static std::mutex mutex;
  // Never destroyed: at exit, cuBLASLt may be torn down first.
  static auto& planners = *new std::unordered_map<int, GemmPlanner>;
  const std::scoped_lock lock(mutex);
  return planners[device];
}

} // namespace

bool multiply(const Gemm& problem, int device, Stream stream, void* workspace, Tuning tuning,
              const Choose& choose) {
  make_current(device);
  return gemm_planner(device).multiply(problem, stream, workspace, tuning, choose);
}

} // namespace hotpass::cuda
