#include "runtime/launches.h"

#include <cmath>
#include <cstring>
#include <utility>

namespace hotpass::runtime {
namespace {

void* function_in(const Routine& routine, void* loaded) {
  if (loaded == nullptr) fail<Unavailable>("the kernel ", routine.name, " has not compiled");
  return routine.device.is_cuda() ? static_cast<const cuda::Module*>(loaded)->function(routine.name)
                                  : loaded;
}

/// CUDA code for CPU tensors has been compiled for an emulator of warps, as the tests do. Its
/// function runs one block, and gives whether a thread has failed a check.
void emulate(const cuda::KernelCall& call) {
  using Block =
      bool (*)(void** arguments, const cuda::Dim* grid, const cuda::Dim* block, int64_t number);
  std::atomic<bool> has_failed = false;
  cpu::for_each_task(parallel_for, int64_t{call.grid.x} * call.grid.y * call.grid.z,
                     [&](int64_t k) {
                       if (reinterpret_cast<Block>(call.function)(cuda::arguments_of(call),
                                                                  &call.grid, &call.block, k))
                         has_failed = true;
                     });
  if (has_failed) fail<IndexError>("index out of range");
}

} // namespace

LoadedRoutines::LoadedRoutines(const Program& program, Host& host)
    : program_(program), host_(host), functions_(program.routines.size()) {
  std::vector<bool> is_needed(program.routines.size());
  for (const Action& action : program.actions) {
    const auto* launch = std::get_if<Launch>(&action.work);
    if (launch == nullptr) continue;
    for (size_t k = 0; k < launch->routines.size() - launch->optional_routines; ++k)
      is_needed[launch->routines[k]] = true;
  }
  std::vector<const Routine*> needed, optional;
  for (size_t k = 0; k < is_needed.size(); ++k)
    (is_needed[k] ? needed : optional).push_back(program.routines[k].get());
  const std::vector<void*> loaded = host.load(needed);
  if (!optional.empty()) host.compile_in_background(optional);
  for (size_t k = 0, next = 0; k < is_needed.size(); ++k) {
    if (!is_needed[k]) continue;
    functions_[k][static_cast<size_t>(Variant::usual)] =
        function_in(*program.routines[k], loaded[next++]);
  }
}

void* LoadedRoutines::function(size_t routine, Variant variant) {
  std::atomic<void*>& loaded = functions_[routine].at(static_cast<size_t>(variant));
  if (loaded == nullptr) {
    Routine wanted = *program_.routines[routine];
    if (variant != Variant::usual) wanted.text = wanted.write(variant);
    loaded = function_in(wanted, host_.load(std::array{&std::as_const(wanted)})[0]);
  }
  return loaded;
}

void DeviceQueue::run() {
  const bool is_cuda = action_.device.is_cuda();
  if (is_cuda) frame_.use(action_.device);
  ProfiledSpan span = is_cuda ? nullptr : profile_as(action_.summary.name.c_str());
  std::vector<TensorArgument> operands;
  operands.reserve(launch_.operands.size());
  for (const Launch::Operand& operand : launch_.operands) {
    const View& view = operand.view;
    operands.push_back(is_misaligned(frame_, operand)
                           ? aligned_copy(view)
                           : TensorArgument{frame_.data(view), frame_.sizes(view.sizes),
                                            frame_.sizes(view.strides)});
  }
  LaunchArguments arguments{operands, frame_.sizes(launch_.scalars)};
  if (size_t bytes = launch_.launcher->workspace_bytes(arguments); bytes > 0)
    arguments.workspace = frame_.scratch(bytes, action_.device);
  launch(*launch_.launcher, arguments);
}

void DeviceQueue::launch(const Launcher& launcher, const LaunchArguments& arguments) {
  first_routine_ = arguments.first_routine;
  launcher.launch(arguments, *this);
}

TensorArgument DeviceQueue::aligned_copy(const View& view) {
  auto overwrites = [&](const BufferUse& use) {
    return use.is_written && use.buffer == view.buffer;
  };
  HOTPASS_CHECK(std::ranges::none_of(action_.uses, overwrites), "a result of ",
                action_.summary.name, " is not aligned to 16 bytes");
  std::vector<Item> source;
  source.emplace_back(frame_.borrow(view));
  const char* format = frame_.size(view.strides + view.rank - 1) == 1 ? "contiguous" : "preserve";
  copies_.push_back(std::move(
      frame_.call("aten.clone.default", {Argument::Operand{0}, Argument::Keyword{"format", format}},
                  source)[0]));
  const Tensor& copy = std::get<Tensor>(copies_.back());
  return {data_of(copy), frame_.sizes(view.sizes), strides_of(copy).data()};
}

void* DeviceQueue::function(size_t routine, Variant variant) {
  return routines_.function(launch_.routines[first_routine_ + routine], variant);
}

void DeviceQueue::submit(const cuda::KernelCall& call) {
  action_.device.is_cuda() ? cuda::launch(call, frame_.use(action_.device)) : emulate(call);
}

void DeviceQueue::clear_words(void* first, size_t count) {
  if (action_.device.is_cuda()) return cuda::clear_words(first, count, frame_.use(action_.device));
  std::memset(first, 0, count * sizeof(uint32_t));
}

bool DeviceQueue::multiply(const cuda::Gemm& problem, void* workspace) {
  const Device device = action_.device;
  return cuda::multiply(problem, device.cuda, frame_.use(device), workspace, tuning_,
                        [&](const std::string& question, const Race& race) {
                          return frame_.choose(device, question, race);
                        });
}

cuda::TensorMap DeviceQueue::map_tensor(const cuda::TiledTensor& tensor) {
  if (action_.device.is_cuda()) return cuda::map_tensor(tensor);
  cuda::TensorMap plain{};
  std::memcpy(plain.opaque.data(), &tensor, sizeof tensor);
  return plain;
}

bool DeviceQueue::is_direct() {
  return action_.device.is_cuda() && !cuda::is_capturing(frame_.use(action_.device));
}

bool DeviceQueue::call_host(const std::string& name, const std::vector<Argument>& arguments) {
  std::vector<Item> operands(launch_.operands.size());
  for (const Argument& argument : arguments) {
    if (const auto* operand = argument.get<Argument::Operand>())
      operands[operand->index] = frame_.borrow(launch_.operands[operand->index].view);
  }
  return std::get<bool>(frame_.call(name, arguments, operands)[0]);
}

size_t DeviceQueue::fastest(const std::string& question, size_t count,
                            const std::function<bool(size_t)>& run) {
  // A GPU at its power limit slows down, so each way is timed in long bursts, and they take turns.
  // A burst is cut into laps, and a way counts its lower quartile. That leaves out the laps in
  // which another stream or process had the GPU.
  constexpr float kLapMilliseconds = 0.5F;
  constexpr int kRounds = 3, kLeastLaps = 2, kMostLaps = 16, kMostRuns = 12;
  auto burst = [&](size_t way, int laps, int runs, std::vector<float>& times) {
    std::vector<cuda::Event> marks(laps + 1);
    marks[0].record(frame_.use(action_.device));
    for (int lap = 1; lap <= laps; ++lap) {
      for (int k = 0; k < runs; ++k) run(way);
      marks[lap].record(frame_.use(action_.device));
    }
    for (int lap = 1; lap <= laps; ++lap)
      times.push_back(marks[lap].milliseconds_since(marks[lap - 1]));
  };
  return frame_.choose(action_.device, question, [&] {
    std::vector<size_t> ways;
    for (size_t way = 0; way < count; ++way) {
      if (run(way)) ways.push_back(way); // The first run may build a plan, so it is not timed.
    }
    std::vector<float> probes;
    burst(0, 4, 1, probes);
    const float runs_in_lap = kLapMilliseconds / std::ranges::min(probes);
    const int runs = static_cast<int>(std::clamp<float>(runs_in_lap, 1, kMostRuns));
    const int laps =
        static_cast<int>(std::clamp<float>(kMostLaps * runs_in_lap, kLeastLaps, kMostLaps));
    std::vector<std::vector<float>> times(count);
    for (int round = 0; round < kRounds; ++round) {
      for (size_t way : ways) burst(way, laps, runs, times[way]);
    }
    for (std::vector<float>& each : times) std::ranges::sort(each);
    return static_cast<int64_t>(
        std::ranges::min(ways, {}, [&](size_t way) { return times[way][times[way].size() / 4]; }));
  });
}

} // namespace hotpass::runtime
