#include "program/fused_kernels.h"

#include <atomic>
#include <bit>

#include <utility>

#include "cpu/codegen.h"
#include "cuda/codegen/codegen.h"
#include "kernel/lower.h"
#include "support/hash.h"

namespace hotpass {
namespace {

constexpr size_t kOperatorsInName = 4;
constexpr std::string_view kUnnamed = "hotpass_unnamed_kernel";

/// "aten._to_copy.default" is "to_copy".
std::string short_name(std::string_view op) {
  op.remove_prefix(op.find('.') + 1);
  op = op.substr(0, op.find('.'));
  if (op.starts_with("native_")) op.remove_prefix(7);
  std::string name;
  std::copy_if(op.begin(), op.end(), std::back_inserter(name), [&](char c) {
    return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || (c == '_' && !name.empty());
  });
  return name;
}

/// What a profiler shows: the operators with the most work in the kernel, and a hash of its
/// source. Kernels that differ only in the sizes that they are passed are thus compiled once.
std::string kernel_name(const Statement& statement, std::string_view source) {
  std::map<std::string, int> counts;
  for (const Origin* origin : statement.origins) ++counts[short_name(origin->op)];
  counts.erase("");
  std::vector<std::pair<std::string, int>> ranked(counts.begin(), counts.end());
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](auto& a, auto& b) { return a.second > b.second; });
  ranked.resize(std::min(ranked.size(), kOperatorsInName));
  return str("hotpass_",
             ranked.empty() ? "copy" : join(ranked, "_", [](auto& entry) { return entry.first; }),
             '_', hash_text(source) % 10000);
}

/// The scalars of a launch. The kernel's own sizes follow.
enum KernelScalar : uint8_t { kGridAcross, kGridDown, kMagnitude, kFirstSize };

/// Takes one set of buffers after another, with more than one under horizontal fusion.
class CudaKernelLauncher : public Launcher {
public:
  CudaKernelLauncher(std::shared_ptr<const KernelSpec> spec, const KernelSource& source)
      : spec_(std::move(spec)), aligned_(source.aligned), sizes_(source.sizes.size()) {}

  void launch(const LaunchArguments& arguments, Queue& queue) const override {
    thread_local cuda::KernelCall call;
    const auto& parameters = spec_->parameters;
    const int64_t* scalars = arguments.scalars;
    size_t count = parameters.size();
    size_t members = count == 0 ? 1 : arguments.operands.size() / count;
    // For each parameter its address or, if it goes to the GPU by value, its bytes.
    call.words.assign(std::max(spec_->batch, members) * count, nullptr);
    call.first_words = std::max<size_t>(spec_->batch * count, 1);
    for (size_t k = 0; k < arguments.operands.size(); ++k) {
      void* data = arguments.operands[k].data;
      if (const auto& parameter = parameters[k % count]; parameter.is_on_host) {
        std::memcpy(static_cast<void*>(&call.words[k]), data, size_of(parameter.dtype));
      } else {
        call.words[k] = data;
      }
    }
    for (size_t k = 0; k < sizes_; ++k)
      call.words.push_back(std::bit_cast<void*>(scalars[kFirstSize + k]));
    uintptr_t addresses = 0;
    for (size_t member = 0; member < members; ++member) {
      for (int parameter : aligned_)
        addresses |= reinterpret_cast<uintptr_t>(call.words[member * count + parameter]);
    }
    const bool is_large = scalars[kMagnitude] > cuda::kLargestNarrowIndex;
    call.function = queue.function(0, addresses % 16 != 0 ? Variant::general
                                      : is_large          ? Variant::large
                                                          : Variant::usual);
    call.grid = {static_cast<unsigned>(scalars[kGridAcross]),
                 static_cast<unsigned>(scalars[kGridDown]), static_cast<unsigned>(members)};
    call.block = {static_cast<unsigned>(spec_->tiling.across),
                  static_cast<unsigned>(spec_->tiling.down)};
    queue.submit(call);
  }

private:
  std::shared_ptr<const KernelSpec> spec_;
  std::vector<int> aligned_;
  size_t sizes_;
};

class CpuKernelLauncher : public Launcher {
public:
  explicit CpuKernelLauncher(std::vector<Failure> failures) : failures_(std::move(failures)) {}

  void launch(const LaunchArguments& arguments, Queue& queue) const override {
    auto entry = reinterpret_cast<cpu::Entry>(queue.function(0));
    std::vector<void*> buffers(arguments.operands.size());
    std::ranges::transform(arguments.operands, buffers.begin(), &TensorArgument::data);
    const int64_t across = arguments.scalars[kGridAcross];
    const int64_t down = arguments.scalars[kGridDown];
    std::atomic<int32_t> failure = 0;
    auto run = [&](int64_t block) {
      if (int32_t status = entry(buffers.data(), arguments.scalars + kFirstSize, block % across,
                                 block / across, across, down))
        failure = status;
    };
    across* down == 1 ? run(0) : cpu::for_each_task(queue.parallel_for(), across * down, run);
    if (failure != 0) failures_.at(failure - 1).raise();
  }

private:
  std::vector<Failure> failures_;
};

} // namespace

Instance FusedKernels::instantiate(const Statement& statement) {
  KernelSpec spec{.kernel = statement.kernel, .tiling = statement.tiling};
  if (!statement.siblings.empty()) spec.batch = batch_capacity(statement.kernel);
  std::vector<int> buffers;
  std::unordered_map<Expr, Expr> arguments;
  for (Instruction& i : spec.kernel.code) {
    if (i.code == Code::argument) {
      Expr formal = Expr::symbol(str("argument.", arguments.size()), 0, 0);
      arguments[formal] = std::exchange(i.expr, formal);
    }
    if (!i.is_access()) continue;
    auto position = std::find(buffers.begin(), buffers.end(), i.buffer) - buffers.begin();
    if (position == std::ssize(buffers)) {
      buffers.push_back(i.buffer);
      spec.parameters.push_back(
          {.dtype = i.dtype,
           .is_on_host = plan_.buffers[i.buffer].type.device != statement.device});
    }
    i.buffer = static_cast<int>(position);
    spec.parameters[position].is_written |= i.code == Code::store;
  }
  for (const Kernel& sibling : statement.siblings)
    std::ranges::copy(buffers_of(sibling), std::back_inserter(buffers));
  const Tiling& t = spec.tiling;
  // The device's number is left out, so that all GPUs of a node share one entry of the cache.
  std::string identity = str(spec.kernel, statement.device.is_cuda() ? Device{0} : Device{},
                             join(std::array{t.lanes, t.unroll, t.across, t.down, t.depth}), ' ',
                             t.grid_across, ' ', t.grid_down, spec.batch > 0 ? " batch " : "",
                             join(spec.parameters, " ", [](auto& p) { return p.is_on_host; }));
  auto [entry, is_new] = known_.try_emplace({statement.device.cuda, identity});
  Generated& generated = entry->second;
  if (is_new) {
    spec.name = kUnnamed;
    bool is_cuda = options_.target(statement.device).cuda;
    KernelSource source = is_cuda ? cuda::generate(spec, Variant::usual) : cpu::generate(spec);
    spec.name = kernel_name(statement, source.text);
    for (size_t at = 0; (at = source.text.find(kUnnamed, at)) != std::string::npos; ++at)
      source.text.replace(at, kUnnamed.size(), spec.name);
    Routine routine{spec.name, std::move(source.text), statement.device};
    generated.scalars = {t.grid_across, t.grid_down,
                         is_cuda ? index_magnitude(statement.kernel) : 0};
    generated.scalars.insert(generated.scalars.end(), source.sizes.begin(), source.sizes.end());
    if (is_cuda) {
      auto shared = std::make_shared<const KernelSpec>(std::move(spec));
      routine.write = [shared](Variant variant) { return cuda::generate(*shared, variant).text; };
      generated.launcher = std::make_shared<CudaKernelLauncher>(shared, source);
    } else {
      generated.launcher = std::make_shared<CpuKernelLauncher>(source.failures);
    }
    generated.routine = std::make_shared<const Routine>(std::move(routine));
  }

  Instance instance{.kind = WorkKind::fused_kernel,
                    .name = generated.routine->name,
                    .routines = {generated.routine},
                    .scalars = generated.scalars,
                    .launcher = generated.launcher};
  for (int buffer : buffers) {
    const Type& type = plan_.buffers[buffer].type;
    instance.operands.push_back({{buffer, {.dtype = type.dtype, .device = type.device}}});
  }
  for (Expr& size : instance.scalars) size = arguments.contains(size) ? arguments[size] : size;
  return instance;
}

} // namespace hotpass
