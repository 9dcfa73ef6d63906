#include "runtime/runner.h"

#include <bit>
#include <cstring>
#include <utility>

#include "cpu/codegen.h"
#include "cpu/gemm.h"
#include "cuda/codegen/codegen.h"
#include "passes/passes.h"
#include "program/stops.h"

namespace hotpass::runtime {
namespace {

constexpr std::string_view kCaller = "the caller";

/// Runs a grid on torch's threads, and gives a failure's number if there is one.
int32_t run_on_cpu(cpu::Entry entry, void* const* buffers, const int64_t* sizes, int64_t across,
                   int64_t down) {
  if (across * down == 1) return entry(buffers, sizes, 0, 0, 1, 1);
  std::atomic<int32_t> failure = 0;
  cpu::for_each_task(parallel_for, across * down, [&](int64_t block) {
    if (int32_t status = entry(buffers, sizes, block % across, block / across, across, down))
      failure = status;
  });
  return failure;
}

} // namespace

Runner::Runner(Program program, std::shared_ptr<Host> host)
    : program_(std::move(program)), host_(std::move(host)), may_tune_(!program_.is_deterministic),
      scalar_reader_(may_tune_), general_entries_(program_.routines.size()),
      times_returned_(program_.buffer_count), first_uses_(first_uses(program_)),
      starting_(program_.actions.size()) {
  for (int index : program_.held) held_.push_back(host_->object(index));
  for (const View& output : program_.outputs) ++times_returned_[output.buffer];
  for (const Program::Action& action : program_.actions) {
    const auto* step = std::get_if<Invoke>(&action.work);
    auto route = step != nullptr
                     ? Dispatched::plan(host_->schema(step->node->name), step->node->arguments)
                     : std::nullopt;
    if (route) dispatched_.emplace(step->node, std::move(*route));
  }
  load();
  if (!program_.uses_cuda_graphs || !may_share_allocations()) return;
  for (const GraphSegment& segment : find_graph_segments(program_))
    starting_[segment.begin] = &replayers_.emplace_back(*this, segment);
}

void Runner::load() {
  std::vector<Host::Source> sources;
  // Attention first: it takes the longest to compile.
  for (const AttentionRoutine& routine : program_.attentions) {
    if (!routine.device.is_cuda()) continue;
    sources.push_back({"attention", cuda::attention_source(routine.variant, routine.is_backward),
                       routine.device, true});
  }
  for (const auto& [variant, device] : program_.grouped_products)
    sources.push_back({cuda::grouped_name(variant), cuda::grouped_source(variant), device, true});
  for (const Routine& routine : program_.routines) {
    sources.push_back({routine.spec.name, routine.source.text, routine.device});
  }
  std::vector<void*> loaded = host_->load(sources);
  auto next = loaded.begin();
  for (const AttentionRoutine& routine : program_.attentions) {
    auto& kernel = attentions_.emplace_back();
    if (!routine.device.is_cuda()) continue;
    kernel.emplace(routine.variant, routine.is_backward,
                   *static_cast<const cuda::Module*>(*next++));
  }
  for (const GroupedRoutine& routine : program_.grouped_products)
    grouped_products_.emplace_back(routine.variant, *static_cast<const cuda::Module*>(*next++));
  for (const Routine& routine : program_.routines) entries_.push_back(entry_of(routine, *next++));
}

void* Runner::entry_of(const Routine& routine, void* loaded) const {
  return routine.device.is_cuda()
             ? static_cast<const cuda::Module*>(loaded)->function(routine.spec.name)
             : loaded;
}

void* Runner::general_variant(size_t index) {
  if (general_entries_[index] == nullptr) {
    const Routine& routine = program_.routines[index];
    Host::Source source{routine.spec.name, cuda::generate(routine.spec, true).text, routine.device};
    general_entries_[index] = entry_of(routine, host_->load({source})[0]);
  }
  return general_entries_[index];
}

void Runner::bind(const Frame& frame, const Launch& launch, cuda::KernelCall& call) {
  const Routine& routine = program_.routines[launch.routine];
  const auto& parameters = routine.spec.parameters;
  size_t count = parameters.size();
  size_t members = count == 0 ? 1 : launch.buffers.size() / count;

  // For each parameter its address or, if it goes to a GPU by value, its bytes.
  call.words.assign(std::max(routine.spec.batch, members) * count, nullptr);
  call.first_words = std::max<size_t>(routine.spec.batch * count, 1);
  for (size_t k = 0; k < launch.buffers.size(); ++k) {
    void* data = frame.data(launch.buffers[k]);
    if (const auto& parameter = parameters[k % count]; parameter.is_on_host) {
      std::memcpy(static_cast<void*>(&call.words[k]), data, size_of(parameter.dtype));
    } else {
      call.words[k] = data;
    }
  }
  for (size_t k = 0; k < routine.source.sizes.size(); ++k)
    call.words.push_back(std::bit_cast<void*>(frame.sizes(launch.sizes)[k]));

  uintptr_t addresses = 0;
  for (size_t member = 0; member < members; ++member) {
    for (int parameter : routine.source.aligned)
      addresses |= reinterpret_cast<uintptr_t>(call.words[member * count + parameter]);
  }
  bool is_usual = addresses % 16 == 0 && frame.size(launch.magnitude) <= cuda::kLargestNarrowIndex;
  call.function = is_usual ? entries_[launch.routine] : general_variant(launch.routine);
  const int64_t* grid = frame.sizes(launch.grid);
  const Tiling& tiling = routine.spec.tiling;
  call.grid = {static_cast<unsigned>(grid[0]), static_cast<unsigned>(grid[1]),
               static_cast<unsigned>(members)};
  call.block = {static_cast<unsigned>(tiling.across), static_cast<unsigned>(tiling.down)};
}

void Runner::perform(Frame& frame, const Program::Action& action, cuda::Tuning tuning) {
  std::visit(
      [&]<class Work>(const Work& work) {
        if constexpr (std::is_same_v<Work, Product>) {
          ProfiledSpan span = work.out.device.is_cuda() ? nullptr : profile_as("hotpass_matmul");
          multiply(frame, work, may_tune_ ? tuning : cuda::Tuning::never);
        } else {
          perform(frame, work);
        }
      },
      action.work);
}

void Runner::perform(Frame& frame, const Launch& launch) {
  const Routine& routine = program_.routines[launch.routine];
  thread_local cuda::KernelCall call;
  bind(frame, launch, call);
  if (routine.device.is_cuda()) return cuda::launch(call, frame.use(routine.device));
  ProfiledSpan span = profile_as(routine.spec.name.c_str());
  for (size_t member = 0; member < call.grid.z; ++member) {
    int32_t failure = run_on_cpu(reinterpret_cast<cpu::Entry>(call.function),
                                 call.words.data() + member * routine.spec.parameters.size(),
                                 frame.sizes(launch.sizes), call.grid.x, call.grid.y);
    if (failure == 0) continue;
    (routine.is_cuda ? Failure{"index out of range", true}
                     : routine.source.failures.at(failure - 1))
        .raise();
  }
}

void Runner::perform(Frame& frame, const FusedProduct& product) const {
  multiply(frame, product, program_.grouped_products[product.routine],
           grouped_products_[product.routine]);
}

void Runner::perform(Frame& frame, const Attend& step) const {
  const AttentionRoutine& routine = program_.attentions[step.routine];
  const char* name = routine.is_backward ? "hotpass_flash_backward" : "hotpass_flash_forward";
  ProfiledSpan span = routine.device.is_cuda() ? nullptr : profile_as(name);
  attend(frame, step, routine, attentions_[step.routine],
         [&](const cuda::KernelCall& call) { cuda::launch(call, frame.use(routine.device)); });
}

void Runner::bind(Frame& frame, const Program::Action& action, const KernelSink& sink) {
  if (const auto* step = std::get_if<Attend>(&action.work))
    return attend(frame, *step, program_.attentions[step->routine], attentions_[step->routine],
                  sink);
  thread_local cuda::KernelCall call;
  bind(frame, std::get<Launch>(action.work), call);
  sink(call);
}

void Runner::perform(Frame& frame, const Invoke& step) {
  if (const Node& node = *step.node; node.name == kPost || node.name == kCollect) {
    auto number = [&](size_t k) { return frame.evaluate(node.arguments[k].as<Expr>()); };
    std::vector<Item> result;
    result.emplace_back(node.name == kPost ? post(frame, step.operands.at(0))
                                           : scalar_reader_.collect(frame, number(0), number(1)));
    return frame.receive(step.results, std::move(result), node.name);
  }
  std::vector<Item> operands;
  operands.reserve(step.operands.size());
  for (const View& view : step.operands) operands.push_back(frame.item(view));
  Arguments arguments{step.node->arguments, operands, [&](Expr e) { return frame.evaluate(e); }};
  auto route = dispatched_.find(step.node);
  auto results = route != dispatched_.end() ? route->second.call(arguments) : std::nullopt;
  frame.receive(step.results,
                results ? std::move(*results) : host_->call(step.node->name, arguments),
                step.node->name);
}

void Runner::perform(Frame& frame, const Check& step) {
  if (frame.size(step.condition) == 0) step.failure.raise();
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

Runner::Run::Run(Runner& runner, std::vector<Item> inputs, std::span<const int> late, bool keeps)
    : runner_(runner), frame_(runner.program_, *runner.host_, keeps),
      taken_(runner.program_.graph->outputs().size()) {
  const Program& program = runner.program_;
  const std::vector<Arrival>& arrivals = program.inputs.values;
  HOTPASS_CHECK(inputs.size() + runner.held_.size() == arrivals.size(), "the graph takes ",
                arrivals.size() - runner.held_.size(), " inputs but got ", inputs.size());
  for (const Item& constant : runner.held_) inputs.push_back(share(constant));
  std::vector<bool> is_late(arrivals.size());
  for (int position : late) {
    is_late.at(position) = true;
    if (auto action = runner.first_uses_[arrivals[position].view.buffer])
      late_.emplace_back(*action, position);
  }
  std::ranges::sort(late_, std::greater());
  frame_.bind(program.inputs, std::move(inputs), kCaller);
  for (size_t k = 0; k < arrivals.size(); ++k) {
    if (!is_late[k]) frame_.place(arrivals[k], kCaller);
  }
  for (int buffer : program.unused_inputs) frame_.release(buffer);
  if (Stopwatch::is_due(++runner.runs_)) stopwatch_ = std::make_shared<Stopwatch>(program);
}

void Runner::Run::perform_next() {
  const Program& program = runner_.program_;
  for (; !late_.empty() && late_.back().first == next_; late_.pop_back())
    frame_.place(program.inputs.values[late_.back().second], kCaller);
  size_t index = next_++;
  const Program::Action& action = program.actions[index];
  for (const Allocation& allocation : action.allocations) frame_.allocate(allocation);
  perform(index);
  for (int buffer : action.releases) frame_.release(buffer);
}

void Runner::Run::perform_segment(SegmentReplayer& replayer) {
  const GraphSegment& segment = replayer.segment();
  auto actions = segment.actions(runner_.program_);
  for (const GraphSegment::Block& block : segment.blocks) frame_.allocate(block, segment.device);
  for (const Program::Action& action : actions) {
    for (const Allocation& allocation : action.allocations) {
      if (allocation.owner == Allocation::user) frame_.allocate(allocation);
    }
  }
  if (stopwatch_) {
    for (size_t index = segment.begin; index < segment.end; ++index) perform(index);
  } else if (replayer.run(frame_)) {
    runner_.replayed_ += actions.size();
  }
  for (const Program::Action& action : actions) {
    for (int buffer : action.releases) frame_.release(buffer);
  }
  next_ = segment.end;
}

void Runner::Run::perform(size_t action) {
  if (stopwatch_) stopwatch_->start(frame_, action);
  runner_.perform(frame_, runner_.program_.actions[action], cuda::Tuning::when_frequent);
  if (stopwatch_) stopwatch_->stop(frame_, action);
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
  if (next_ == 0 && action > 0) {
    for (const Allocation& allocation : program.reservations) frame_.reserve(allocation);
  }
  while (next_ < action) {
    SegmentReplayer* replayer = runner_.starting_[next_];
    bool is_whole = replayer != nullptr && replayer->segment().end <= action && late_.empty();
    is_whole && replayer->segment().is_light(program, frame_.sizes()) ? perform_segment(*replayer)
                                                                      : perform_next();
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
