// cuDNN's graph interface. A graph of one operation gets a ranked list of engine configurations
// from a heuristic, and one of those is built into a plan, which is kept for that shape.

#include "cuda/libraries/cudnn.h"

#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <ranges>

#include "cuda/driver/shared_library.h"

namespace hotpass::cuda {
namespace dnn {
namespace {

// Constants of cuDNN 9's ABI. Each is the one in cudnn_graph.h that has this name.
enum class Kind : uint8_t {
  convolution = 1,
  engine = 2,
  engine_config = 3,
  engine_heuristic = 4,
  execution_plan = 5,
  forward = 10,
  backward_filter = 11,
  backward_data = 12,
  operation_graph = 15,
  variant_pack = 16,
  tensor = 17,
};
enum class Of : uint8_t {
  handle = 0,
  data_type = 1,
  int64 = 3,
  real = 4,
  pointer = 6,
  convolution_mode = 7,
  heuristic_mode = 8,
  numerical_note = 11,
  descriptor = 15,
};
// clang-format off
enum Attribute : uint16_t {
  kComputeType = 100, kMode, kDilations, kFilterStrides, kPostPaddings, kPrePaddings, kSpatialDims,
  kHeuristicMode = 200, kHeuristicGraph, kHeuristicResults,
  kConfigEngine = 300,
  kPlanHandle = 400, kPlanConfig, kPlanWorkspace,
  kGraphHandle = 800, kGraphOperations,
  kAlignment = 900, kDataType, kDimensions, kStrides, kUniqueId = 906,
  kPackIds = 1000, kPackPointers, kPackWorkspace = 1003,
  kNumericalNotes = 1303,
};
// clang-format on
constexpr int kFloat = 0, kHalf = 2, kBfloat16 = 9;
constexpr int kCrossCorrelation = 1;
constexpr int kInstantHeuristic = 0, kFallbackHeuristic = 2;
constexpr int kTensorCore = 0, kDownConvertsInputs = 1, kNondeterministic = 4;

/// The operation that writes each role. Alpha, beta and the convolution are three attributes in a
/// row.
constexpr struct Operation {
  Kind kind;
  int alpha;
  std::array<int, 3> tensors; ///< By role.
} kOperations[] = {{Kind::backward_data, 706, {710, 709, 711}},
                   {Kind::backward_filter, 712, {716, 715, 717}},
                   {Kind::forward, 700, {704, 703, 705}}};
constexpr std::array<int64_t, 3> kIds{1, 2, 3};

/// A CUDA graph may need a plan's code, so none is destroyed. Further shapes are left to ATen.
constexpr size_t kMostPlans = 10000;
/// An engine may use this much, or twice the bytes of its tensors.
constexpr int64_t kLargeWorkspace = int64_t{128} << 20;
constexpr int kTimedRuns = 3;

struct Cudnn {
  Library library{"libcudnn.so.9"};
  const char* (*error_text)(int) = library.require("cudnnGetErrorString");
  size_t (*version)() = library.require("cudnnGetVersion");
  int (*create_handle)(void**) = library.require("cudnnCreate");
  int (*set_stream)(void*, Stream) = library.require("cudnnSetStream");
  int (*create)(int, void**) = library.require("cudnnBackendCreateDescriptor");
  int (*destroy)(void*) = library.require("cudnnBackendDestroyDescriptor");
  int (*set)(void*, int, int, int64_t, const void*) = library.require("cudnnBackendSetAttribute");
  int (*get)(void*, int, int, int64_t, int64_t*,
             void*) = library.require("cudnnBackendGetAttribute");
  int (*finalize)(void*) = library.require("cudnnBackendFinalize");
  int (*execute)(void*, void*, void*) = library.require("cudnnBackendExecute");
};

const Cudnn& cudnn() {
  static const Cudnn instance;
  return instance;
}

/// cuDNN does not take a problem, or an engine does not.
struct Unsupported : Error {
  using Error::Error;
};

void expect_success(int status) {
  if (status != 0) fail<Unsupported>("a convolution failed in cuDNN: ", cudnn().error_text(status));
}

class Descriptor {
public:
  explicit Descriptor(Kind kind) {
    void* handle = nullptr;
    expect_success(cudnn().create(static_cast<int>(kind), &handle));
    handle_.reset(handle, cudnn().destroy);
  }

  void* get() const { return handle_.get(); }
  template <std::ranges::contiguous_range Values>
  Descriptor& set(int attribute, Of type, const Values& values) {
    expect_success(cudnn().set(get(), attribute, static_cast<int>(type), std::ssize(values),
                               static_cast<const void*>(values.data())));
    return *this;
  }
  template <class T>
    requires std::is_scalar_v<T>
  Descriptor& set(int attribute, Of type, T value) {
    return set(attribute, type, std::array{value});
  }
  /// Also keeps `part` alive.
  Descriptor& set(int attribute, const Descriptor& part) {
    keep(part);
    return set(attribute, Of::descriptor, part.get());
  }
  void keep(const Descriptor& part) {
    parts_.push_back(part.handle_);
    parts_.insert(parts_.end(), part.parts_.begin(), part.parts_.end());
  }
  Descriptor& finalize() {
    expect_success(cudnn().finalize(get()));
    return *this;
  }

  /// Reads up to `most` values into `values`, and gives how many there are.
  int64_t read(int attribute, Of type, int64_t most, void* values) const {
    int64_t count = 0;
    expect_success(cudnn().get(get(), attribute, static_cast<int>(type), most, &count, values));
    return count;
  }

private:
  std::vector<std::shared_ptr<void>> parts_;
  std::shared_ptr<void> handle_;
};

int64_t alignment_in_bytes(const void* data) {
  auto bits = reinterpret_cast<uintptr_t>(data) | 32;
  return static_cast<int64_t>(bits & -bits);
}

std::vector<int64_t> channels_last_strides(std::span<const int64_t> sizes) {
  std::vector<int64_t> strides(sizes.size(), 1);
  strides[0] = sizes[1];
  for (size_t axis = sizes.size(); --axis >= 2; strides[0] *= sizes[axis])
    strides[axis] = strides[0];
  return strides;
}

Descriptor graph_of(const ConvolutionProblem& problem, void* handle) {
  Descriptor convolution(Kind::convolution);
  convolution.set(kComputeType, Of::data_type, kFloat)
      .set(kMode, Of::convolution_mode, kCrossCorrelation)
      .set(kSpatialDims, Of::int64, int64_t{std::ssize(problem.stride)})
      .set(kPrePaddings, Of::int64, problem.padding)
      .set(kPostPaddings, Of::int64, problem.padding)
      .set(kDilations, Of::int64, problem.dilation)
      .set(kFilterStrides, Of::int64, problem.stride)
      .finalize();
  const Operation& attributes = kOperations[problem.result];
  Descriptor operation(attributes.kind);
  for (size_t role = 0; role < kIds.size(); ++role) {
    Descriptor tensor(Kind::tensor);
    tensor
        .set(kDataType, Of::data_type,
             problem.dtype == DType::f16    ? kHalf
             : problem.dtype == DType::bf16 ? kBfloat16
                                            : kFloat)
        .set(kDimensions, Of::int64, problem.sizes[role])
        .set(kStrides, Of::int64, channels_last_strides(problem.sizes[role]))
        .set(kUniqueId, Of::int64, kIds[role])
        .set(kAlignment, Of::int64, alignment_in_bytes(problem.data[role]))
        .finalize();
    operation.set(attributes.tensors[role], tensor);
  }
  operation.set(attributes.alpha + 2, convolution)
      .set(attributes.alpha, Of::real, 1.0F)
      .set(attributes.alpha + 1, Of::real, 0.0F)
      .finalize();
  return Descriptor(Kind::operation_graph)
      .set(kGraphOperations, operation)
      .set(kGraphHandle, Of::handle, handle)
      .finalize();
}

bool is_allowed(const Descriptor& config, const ConvolutionProblem& problem) {
  Descriptor engine(Kind::engine);
  void* handle = engine.get();
  config.read(kConfigEngine, Of::descriptor, 1, static_cast<void*>(&handle));
  std::array<int, 32> notes{};
  int64_t count = engine.read(kNumericalNotes, Of::numerical_note, std::ssize(notes), notes.data());
  return std::none_of(notes.begin(), notes.begin() + std::min(count, std::ssize(notes)),
                      [&](int note) {
                        return note == kDownConvertsInputs ||
                               (note == kNondeterministic && problem.settings.is_deterministic) ||
                               (note == kTensorCore && problem.dtype == DType::f32 &&
                                !problem.settings.allows_tf32);
                      });
}

struct Plan {
  Descriptor descriptor;
  size_t workspace_bytes;
};

/// The engine configurations for one problem, the heuristic's favourite first.
class Candidates {
public:
  Candidates(const ConvolutionProblem& problem, void* handle) : problem_(problem), handle_(handle) {
    Descriptor graph = graph_of(problem, handle);
    for (int mode : {kInstantHeuristic, kFallbackHeuristic}) {
      try {
        ask(graph, mode);
      } catch (const Unsupported&) { // NOLINT(bugprone-empty-catch): the other list may have some.
      }
    }
  }

  int64_t size() const { return std::ssize(configs_); }

  /// Nothing if the user's settings rule it out, or it does not build.
  std::optional<Plan> build(int64_t k) const try {
    if (!is_allowed(configs_.at(k), problem_)) return std::nullopt;
    Descriptor plan(Kind::execution_plan);
    plan.set(kPlanConfig, configs_[k]).set(kPlanHandle, Of::handle, handle_).finalize();
    int64_t bytes = 0;
    plan.read(kPlanWorkspace, Of::int64, 1, &bytes);
    int64_t tensors = 0;
    for (auto sizes : problem_.sizes) tensors += elements_in(sizes) * size_of(problem_.dtype);
    if (bytes > std::max(kLargeWorkspace, 2 * tensors)) return std::nullopt;
    return Plan{plan, static_cast<size_t>(bytes)};
  } catch (const Unsupported&) {
    return std::nullopt;
  }

private:
  void ask(const Descriptor& graph, int mode) {
    Descriptor heuristic(Kind::engine_heuristic);
    heuristic.set(kHeuristicGraph, graph).set(kHeuristicMode, Of::heuristic_mode, mode).finalize();
    std::vector<Descriptor> configs;
    std::vector<void*> handles(heuristic.read(kHeuristicResults, Of::descriptor, 0, nullptr));
    for (void*& handle : handles) handle = configs.emplace_back(Kind::engine_config).get();
    int64_t count = heuristic.read(kHeuristicResults, Of::descriptor, std::ssize(handles),
                                   static_cast<void*>(handles.data()));
    for (int64_t k = 0; k < std::min(count, std::ssize(configs)); ++k)
      configs_.emplace_back(configs[k]).keep(graph);
  }

  const ConvolutionProblem& problem_;
  void* handle_;
  std::vector<Descriptor> configs_;
};

/// All that a plan depends on.
std::vector<int64_t> key_of(const ConvolutionProblem& p) {
  std::vector<int64_t> key{p.result, static_cast<int64_t>(p.dtype), int64_t{p.settings.allows_tf32},
                           int64_t{p.settings.is_deterministic}, p.settings.timed_engines};
  for (const auto& sizes : p.sizes) key.insert(key.end(), sizes.begin(), sizes.end());
  for (const auto* list : {&p.stride, &p.padding, &p.dilation})
    key.insert(key.end(), list->begin(), list->end());
  for (const void* data : p.data) key.push_back(alignment_in_bytes(data));
  return key;
}

/// One convolution, on its way to a stream.
struct Request {
  const ConvolutionProblem& problem;
  void* handle;
  Stream stream;
  const Workspace& workspace;

  int enqueue(const Plan& plan) const {
    void* memory = plan.workspace_bytes > 0 ? workspace(plan.workspace_bytes) : nullptr;
    Descriptor pack(Kind::variant_pack);
    pack.set(kPackPointers, Of::pointer, problem.data)
        .set(kPackIds, Of::int64, kIds)
        .set(kPackWorkspace, Of::pointer, memory)
        .finalize();
    return cudnn().execute(handle, plan.descriptor.get(), pack.get());
  }

  /// Null if the plan does not run.
  std::optional<float> milliseconds(const Plan& plan) const {
    if (enqueue(plan) != 0) return std::nullopt; // This run loads its kernels.
    std::array<Event, 2> marks;
    enqueue(plan); // This one keeps the GPU busy while the rest are queued.
    marks[0].record(stream);
    for (int run = 0; run < kTimedRuns; ++run) enqueue(plan);
    marks[1].record(stream);
    return marks[1].milliseconds_since(marks[0]);
  }

  /// Leaves the winner's plan in `best`, and gives its place among the candidates.
  int64_t race(const Candidates& candidates, std::optional<Plan>& best) const {
    int64_t winner = 0;
    float least = std::numeric_limits<float>::infinity();
    for (int64_t k = 0, timed = 0; k < candidates.size() && timed < problem.settings.timed_engines;
         ++k) {
      std::optional<Plan> plan = candidates.build(k);
      std::optional<float> time = plan ? milliseconds(*plan) : std::nullopt;
      timed += time ? 1 : 0;
      if (time && *time < least) std::tie(winner, least, best) = std::tuple(k, *time, plan);
    }
    return winner;
  }

  /// Runs the convolution, and gives the plan that has. A winner is on record by its place in the
  /// list, so a later process builds no other.
  std::optional<Plan> run_first(const Choose& choose) const try {
    Candidates candidates(problem, handle);
    std::optional<Plan> plan;
    if (problem.settings.timed_engines > 1 && !is_capturing(stream)) {
      int64_t winner = choose(str("cuDNN ", cudnn().version(), " on ", join(key_of(problem))),
                              [&] { return race(candidates, plan); });
      if (!plan && winner >= 0 && winner < candidates.size()) plan = candidates.build(winner);
    }
    for (int64_t k = 0; !plan || enqueue(*plan) != 0; ++k) {
      if (k == candidates.size()) return std::nullopt;
      plan = candidates.build(k);
    }
    return plan;
  } catch (const Unsupported&) {
    return std::nullopt;
  }
};

/// One device's handle and plans.
class Planner {
public:
  Planner() {
    try {
      if (cudnn().create_handle(&handle_) != 0) handle_ = nullptr;
    } catch (const Error&) { // This build of torch has no cuDNN 9.
      handle_ = nullptr;
    }
  }

  bool convolve(const ConvolutionProblem& problem, Stream stream, const Workspace& workspace,
                const Choose& choose) {
    if (handle_ == nullptr) return false;
    const std::scoped_lock lock(mutex_); // The handle carries the stream.
    expect_success(cudnn().set_stream(handle_, stream));
    Request request{problem, handle_, stream, workspace};
    std::vector<int64_t> key = key_of(problem);
    auto known = plans_.find(key);
    if (known == plans_.end())
      return plans_.size() < kMostPlans &&
             plans_.emplace(key, request.run_first(choose)).first->second.has_value();
    const std::optional<Plan>& plan = known->second;
    if (plan) expect_success(request.enqueue(*plan));
    return plan.has_value();
  }

private:
  std::mutex mutex_;
  void* handle_ = nullptr;
  std::map<std::vector<int64_t>, std::optional<Plan>> plans_;
};

Planner& planner_of(int device) {
  static std::mutex mutex;
  // Never destroyed: at exit, cuDNN may be torn down first.
  static auto& planners = *new std::map<int, Planner>;
  const std::scoped_lock lock(mutex);
  return planners[device];
}

} // namespace
} // namespace dnn

bool convolve(const ConvolutionProblem& problem, int device, Stream stream,
              const Workspace& workspace, const Choose& choose) {
  return dnn::planner_of(device).convolve(problem, stream, workspace, choose);
}

} // namespace hotpass::cuda
