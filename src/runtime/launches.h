#pragma once

#include <atomic>

#include "runtime/frame.h"

namespace hotpass::runtime {

/// The routines of a program, compiled and loaded.
class LoadedRoutines {
public:
  LoadedRoutines(const Program& program, Host& host);

  void* function(size_t routine, Variant variant);

private:
  static constexpr size_t kVariants = 3;

  const Program& program_;
  Host& host_;
  /// For each routine, by `Variant`. One that is null is loaded when a launch first needs it.
  std::vector<std::array<std::atomic<void*>, kVariants>> functions_;
};

/// Runs one `Launch`: on torch's current stream, or on its threads.
class DeviceQueue : public Queue {
public:
  DeviceQueue(LoadedRoutines& routines, Frame& frame, const Action& action, cuda::Tuning tuning)
      : routines_(routines), frame_(frame), action_(action), tuning_(tuning),
        launch_(std::get<Launch>(action.work)) {}
  virtual ~DeviceQueue() = default;

  /// Binds the operands and calls the launcher.
  void run();

  void launch(const Launcher& launcher, const LaunchArguments& arguments) override;
  void* function(size_t routine, Variant variant) override;
  void submit(const cuda::KernelCall& call) override;
  void clear_words(void* first, size_t count) override;
  bool multiply(const cuda::Gemm& problem, void* workspace) override;
  cuda::TensorMap map_tensor(const cuda::TiledTensor& tensor) override;
  cpu::ParallelFor parallel_for() const override { return runtime::parallel_for; }
  bool is_direct() override;
  bool precedes_capture() const override { return tuning_ == cuda::Tuning::now; }
  bool call_host(const std::string& name, const std::vector<Argument>& arguments) override;
  size_t fastest(const std::string& question, size_t count,
                 const std::function<bool(size_t)>& run) override;

private:
  TensorArgument aligned_copy(const View& view);

  LoadedRoutines& routines_;
  Frame& frame_;
  const Action& action_;
  cuda::Tuning tuning_;
  const Launch& launch_;
  size_t first_routine_ = 0; ///< Of the launcher that is running.
  std::vector<Item> copies_; ///< Of the operands that were not aligned.
};

/// Whether a launch would have to copy this operand first.
inline bool is_misaligned(const Frame& frame, const Launch::Operand& operand) {
  return operand.needs_alignment && reinterpret_cast<uintptr_t>(frame.data(operand.view)) % 16 != 0;
}

} // namespace hotpass::runtime
