#include "runtime/runner.h"

#include <bit>
#include <cstring>
#include <utility>

#include "ir/convolution.h"
#include "passes/passes.h"
#include "program/stops.h"
#include "runtime/convolution.h"
#include "runtime/loop.h"
#include "runtime/matmul.h"
#include "support/hash.h"

namespace hotpass::runtime {
namespace {

constexpr std::string_view kCaller = "the caller";
constexpr size_t kMostAcceptedSizes = 4096;

uint64_t hash_of_sizes(const Frame& frame) {
  uint64_t hash = 0;
  for (int64_t size : frame.sizes()) hash = mix(hash, size);
  return hash;
}

} // namespace

Runner::Runner(Program program, std::shared_ptr<Host> host)
    : program_(std::move(program)), host_(std::move(host)), may_tune_(!program_.is_deterministic),
      scalar_reader_(may_tune_), routines_(program_, *host_),
      times_returned_(program_.buffer_count), first_uses_(first_uses(program_)),
      phases_(find_phases(program_)), layouts_(program_, phases_) {
  for (int index : program_.held) held_.push_back(host_->object(index));
  for (size_t k = 0; k < program_.inputs.values.size() && program_.prefix.actions > 0; ++k) {
    const Arrival& input = program_.inputs.values[k];
    const bool is_read =
        first_uses_[input.view.buffer].value_or(SIZE_MAX) < program_.prefix.actions;
    (is_read || !input.bindings.empty() ? speculative_inputs_ : other_inputs_)
        .push_back(static_cast<int>(k));
  }
  for (const View& output : program_.outputs) ++times_returned_[output.buffer];
  for (const Action& action : program_.actions) {
    const auto* call = std::get_if<TorchCall>(&action.work);
    if (call != nullptr && call->loop)
      loops_[call->node] = std::make_shared<LoopRunner>(*call->node, std::move(*call->loop), host_);
    auto route = call != nullptr
                     ? Dispatched::plan(host_->schema(call->node->name), call->node->arguments)
                     : std::nullopt;
    if (route) dispatched_.emplace(call->node, std::move(*route));
  }
}

void Runner::perform(Frame& frame, const Action& action, cuda::Tuning tuning) {
  if (!may_tune_) tuning = cuda::Tuning::never;
  if (std::holds_alternative<Launch>(action.work)) {
    DeviceQueue(routines_, frame, action, tuning).run();
  } else if (const auto* library = std::get_if<LibraryCall>(&action.work)) {
    if (is_convolution(library->node->op)) return convolve(frame, *library);
    multiply(frame, *library, tuning);
  } else if (const auto* call = std::get_if<TorchCall>(&action.work)) {
    perform(frame, *call);
  } else if (const auto& check = std::get<Check>(action.work); frame.size(check.condition) == 0) {
    check.failure.raise();
  }
}

void Runner::perform(Frame& frame, const TorchCall& call) {
  if (const Node& node = *call.node; node.name == kPost || node.name == kCollect) {
    auto number = [&](size_t k) { return frame.evaluate(node.arguments[k].as<Expr>()); };
    std::vector<Item> result;
    result.emplace_back(node.name == kPost ? post(frame, call.operands.at(0))
                                           : scalar_reader_.collect(frame, number(0), number(1)));
    return frame.receive(call.results, std::move(result), node.name);
  }
  std::vector<Item> operands;
  operands.reserve(call.operands.size());
  for (const View& view : call.operands)
    operands.push_back(call.has_targets() ? frame.tensor_over(view) : frame.item(view));
  Arguments arguments{call.node->arguments, operands, [&](Expr e) { return frame.evaluate(e); }};
  if (call.loop)
    return frame.receive(call.results, loops_.at(call.node)->run(frame, arguments), "a loop");
  if (reads_integer(*call.node)) {
    operands[0] = read_integer(frame, std::move(operands[0]));
    return frame.receive(call.results, std::move(operands), call.node->name);
  }
  auto route = dispatched_.find(call.node);
  auto results = route != dispatched_.end() ? route->second.call(arguments) : std::nullopt;
  if (!results) results = host_->call(call.node->name, arguments);
  if (!call.has_targets()) return frame.receive(call.results, std::move(*results), call.node->name);
  for (size_t k = 0; k < call.targets.size(); ++k) {
    if (call.targets[k].buffer >= 0) frame.assign(call.targets[k], results->at(k), call.node->name);
  }
}

Item Runner::result(Frame& frame, const Argument& result) const {
  if (const auto* e = result.get<Expr>()) return frame.evaluate(*e);
  if (result.is_none()) return {};
  const auto* operand = result.get<Argument::Operand>();
  if (operand == nullptr) return std::move(frame.call("runtime.literal", {result})[0]);
  const View& view = program_.outputs[operand->index];
  if (Bare bare = frame.bare(view)) return bare;
  if (view.is_whole || view.kind != Type::tensor || times_returned_[view.buffer] == 1)
    return frame.item(view);
  // Autograd must notice a write through one result when it has saved another.
  std::vector<Item> base;
  base.push_back(frame.item({.buffer = view.buffer, .kind = Type::tensor}));
  return std::move(frame.call("runtime.shared_view",
                              {Argument::Operand{0}, frame.list(view.sizes, view.rank),
                               frame.list(view.strides, view.rank), Expr(frame.size(view.offset))},
                              base)[0]);
}

std::vector<Item> Runner::run(std::vector<Item> inputs) {
  return Run(*this, std::move(inputs)).finish();
}

std::shared_ptr<const Stopwatch> Runner::latest_timed_run() const {
  std::scoped_lock lock(timed_lock_);
  return timed_;
}

Runner::Run::Run(Runner& runner, RunStyle style, std::vector<Item> inputs)
    : runner_(runner), frame_(runner.program_, *runner.host_), style_(std::move(style)),
      taken_(runner.program_.graph->outputs().size()) {
  const Arrivals& arrivals = runner.program_.inputs;
  HOTPASS_CHECK(inputs.size() + runner.held_.size() == arrivals.values.size(), "the graph takes ",
                arrivals.values.size() - runner.held_.size(), " inputs but got ", inputs.size());
  for (const Item& constant : runner.held_) inputs.push_back(share(constant));
  frame_.bind(arrivals, std::move(inputs), kCaller);
}

Runner::Run::Run(Runner& runner, std::vector<Item> inputs, RunStyle style,
                 std::span<const int> late)
    : Run(runner, std::move(style), std::move(inputs)) {
  const Program& program = runner.program_;
  const std::vector<Arrival>& arrivals = program.inputs.values;
  std::vector<bool> is_late(arrivals.size());
  for (int position : late) {
    is_late.at(position) = true;
    if (auto action = runner.first_uses_[arrivals[position].view.buffer])
      late_.emplace_back(*action, position);
  }
  std::ranges::sort(late_, std::greater());
  for (size_t k = 0; k < arrivals.size(); ++k) {
    if (!is_late[k]) frame_.place(arrivals[k], kCaller);
  }
  for (int buffer : program.unused_inputs) frame_.release(buffer);
  if (Stopwatch::is_due(++runner.runs_)) stopwatch_ = std::make_shared<Stopwatch>(program);
  if (program.prefix.actions == 0) return;
  const std::scoped_lock lock(runner.accepted_lock_);
  if (runner.accepted_sizes_.size() == kMostAcceptedSizes) runner.accepted_sizes_.clear();
  runner.accepted_sizes_.insert(hash_of_sizes(frame_));
}

std::unique_ptr<Runner::Run> Runner::Run::speculate(Runner& runner, std::vector<Item> inputs,
                                                    RunStyle style) {
  const Program& program = runner.program_;
  if (Stopwatch::is_due(runner.runs_ + 1)) return nullptr;
  std::unique_ptr<Run> run(new Run(runner, std::move(style), std::move(inputs)));
  if (const std::scoped_lock lock(runner.accepted_lock_);
      !runner.accepted_sizes_.contains(hash_of_sizes(run->frame_))) {
    return nullptr;
  }
  // Another's CUDA graph would repeat the work for good, even if it is dropped.
  const Device device = program.prefix.device;
  if (device.is_cuda() && cuda::is_capturing(run->frame_.use(device))) return nullptr;
  for (int position : runner.speculative_inputs_)
    run->frame_.place(program.inputs.values[position], kCaller);
  run->advance(program.prefix.actions);
  return run;
}

void Runner::Run::confirm(std::vector<Item> others) {
  const Program& program = runner_.program_;
  const std::vector<int>& positions = runner_.other_inputs_;
  for (size_t k = 0; k < positions.size(); ++k) {
    const Arrival& input = program.inputs.values[positions[k]];
    if (k < others.size()) frame_.replace(input, std::move(others[k])); // The rest are held.
    frame_.place(input, kCaller);
  }
  for (int buffer : program.unused_inputs) frame_.release(buffer);
  ++runner_.runs_;
  ++runner_.speculated_;
}

void Runner::Run::start_segment() {
  if (phases_begun_ == 0 || next_ == runner_.phases_[phases_begun_ - 1].end) {
    layout_ = runner_.layouts_.find(phases_begun_++, frame_.sizes(), style_);
    segment_ = layout_->plan().segments.data();
  } else {
    ++segment_;
  }
  is_allocating_ = true;
  frame_.allocate(runner_.phases_[phases_begun_ - 1], layout_->plan(), *segment_);
  is_allocating_ = false;
}

void Runner::Run::perform_until(size_t end) {
  const Program& program = runner_.program_;
  const size_t begin = std::exchange(next_, end);
  if (SegmentReplayer* replayer = stopwatch_ ? nullptr : layout_->replayer(runner_, begin, end)) {
    runner_.replayed_ += replayer->run(frame_);
  } else {
    for (size_t k = begin; k < end; ++k) {
      next_ = k + 1;
      if (stopwatch_) stopwatch_->start(frame_, k);
      runner_.perform(frame_, program.actions[k], cuda::Tuning::when_frequent);
      if (stopwatch_) stopwatch_->stop(frame_, k);
    }
  }
  for (size_t k = begin; k < end; ++k) {
    for (int buffer : program.actions[k].releases) frame_.release(buffer);
  }
}

void Runner::Run::advance(size_t action) {
  const Program& program = runner_.program_;
  HOTPASS_CHECK(!is_over_, "the run has ended");
  HOTPASS_CHECK(action <= program.actions.size(), "the program has no action ", action);
  is_over_ = true; // In case an action throws.
  struct Pause {
    Frame& frame;
    ~Pause() { frame.leave(); }
  } pause{frame_};
  if (stopwatch_ && next_ < action) stopwatch_->pause(next_);
  while (next_ < action) {
    for (; !late_.empty() && late_.back().first == next_; late_.pop_back())
      frame_.place(program.inputs.values[late_.back().second], kCaller);
    if (segment_ == nullptr || next_ == segment_->end) start_segment();
    // Every run pauses after the prefix, so that all use the same CUDA graphs.
    const size_t prefix = next_ < program.prefix.actions ? program.prefix.actions : action;
    perform_until(
        std::min({action, segment_->end, prefix, late_.empty() ? action : late_.back().first}));
  }
  if (action == program.actions.size() && !std::exchange(has_empty_outputs_, true)) {
    frame_.write_back();
    for (const Allocation& allocation : program.empty_outputs) frame_.allocate(allocation);
    if (stopwatch_ && stopwatch_->is_valid()) {
      stopwatch_->sizes = frame_.sizes();
      std::scoped_lock lock(runner_.timed_lock_);
      runner_.timed_ = std::move(stopwatch_);
    }
  }
  is_over_ = false;
}

Item Runner::Run::take(size_t result) {
  const Program& program = runner_.program_;
  HOTPASS_CHECK(!is_over_ && !taken_.at(result), "result ", result, " has been taken");
  taken_[result] = true;
  const Argument& argument = program.graph->outputs()[result];
  Item item = runner_.result(frame_, argument);
  // Autograd copies a gradient that anything else still refers to.
  if (const auto* operand = argument.get<Argument::Operand>()) {
    int buffer = program.outputs[operand->index].buffer;
    if (runner_.times_returned_[buffer] == 1) frame_.release(buffer);
  }
  return item;
}

std::vector<Item> Runner::Run::finish() {
  advance(runner_.program_.actions.size());
  std::vector<Item> results(taken_.size());
  for (size_t k = 0; k < results.size(); ++k) {
    if (!taken_[k]) results[k] = take(k);
  }
  is_over_ = true;
  return results;
}

} // namespace hotpass::runtime
