// Linking: from a plan to a program, whose actions say where each buffer is first and last used.

#include "program/program.h"

#include "ir/convolution.h"
#include "ir/loop.h"
#include "ops/table.h"
#include "program/capturable_calls.h"
#include "program/fused_kernels.h"
#include "program/loop.h"
#include "program/ways.h"

namespace hotpass {
namespace {

/// The GPU that any of its values is on, or else the CPU.
Device device_of(const Node& node) {
  auto is_on_gpu = [](const Type& type) { return type.has_elements() && type.device.is_cuda(); };
  for (const Value& result : node.results) {
    if (is_on_gpu(result.type)) return result.type.device;
  }
  for (const Value* operand : node.operands) {
    if (is_on_gpu(operand->type)) return operand->type.device;
  }
  return {};
}

std::vector<BufferUse> uses_of(Statement& statement) {
  // A gather or a slice touches only as much of a buffer as the kernel has elements.
  std::map<std::pair<bool, int>, int64_t> element_bytes;
  statement.for_each_buffer(
      [&](int buffer, bool is_written) { element_bytes[{is_written, buffer}]; });
  auto count = [&](const Kernel& kernel) {
    for (const Instruction& i : kernel.code) {
      if (i.is_access()) element_bytes[{i.code == Code::store, i.buffer}] += size_of(i.dtype);
    }
  };
  if (statement.node == nullptr) count(statement.kernel);
  std::ranges::for_each(statement.siblings, count);
  const Expr elements = statement.kernel.rows * statement.kernel.columns;
  std::vector<BufferUse> uses;
  uses.reserve(element_bytes.size());
  for (auto [use, bytes] : element_bytes) uses.push_back({use.second, use.first, elements * bytes});
  return uses;
}

class Linker {
public:
  Linker(Program& program, Plan& plan, const Options& options)
      : program_(program), plan_(plan), options_(options), fused_kernels_(plan, options),
        uses_(plan.buffers.size()) {}

  void run() {
    find_uses();
    program_.buffer_count = plan_.buffers.size();
    link_inputs();
    for (size_t k = 0; k < plan_.statements.size(); ++k) {
      Statement& statement = plan_.statements[k];
      if (statement.is_input()) continue;
      std::vector<Allocation> allocations;
      std::vector<int> releases;
      statement.for_each_buffer([&](int buffer, bool) {
        Use& use = uses_[buffer];
        bool is_ours = plan_.buffers[buffer].source == Buffer::allocated || is_target(buffer, k);
        if (!use.is_allocated && is_ours) allocations.push_back(allocation(buffer));
        use.is_allocated = true;
        if (use.last == k && std::find(releases.begin(), releases.end(), buffer) == releases.end())
          releases.push_back(buffer);
      });
      if (statement.is(Op::finish)) {
        program_.empty_outputs = std::move(allocations);
        program_.outputs = views(statement.operands);
        expect_bound(*statement.node);
      } else {
        Action& action = program_.actions.emplace_back(action_for(statement));
        action.allocations = std::move(allocations);
        action.releases = std::move(releases);
      }
    }
  }

private:
  struct Use {
    std::optional<size_t> last;
    bool is_addressed = false;
    bool is_tensor = false; ///< Torch gets to see it.
    bool is_allocated = false;
    bool is_assigned = false;
    std::optional<size_t> copied_at; ///< The capturable call that returns it.
  };

  static bool is_capturable(const Statement& statement) {
    return statement.goes_to_torch() && is_capturable_call(*statement.node);
  }

  /// Whether the statement at `position` copies a result of its call there.
  bool is_target(int buffer, size_t position) const {
    return uses_[buffer].copied_at == position && uses_[buffer].last != position;
  }

  bool is_whole(const Place& place) const {
    const Type& all = plan_.buffers[place.buffer].type;
    return !all.has_elements() ||
           (place.type.kind == all.kind && place.type.offset == 0 &&
            place.type.sizes == all.sizes && place.type.strides == all.strides);
  }

  void find_uses() {
    for (size_t k = 0; k < plan_.statements.size(); ++k) {
      Statement& statement = plan_.statements[k];
      if (statement.is_input()) continue;
      bool goes_to_torch = statement.goes_to_torch() && !is_capturable(statement);
      for (int buffer : statement.results) {
        if (is_capturable(statement) && plan_.buffers[buffer].type.has_elements())
          uses_[buffer].copied_at = k;
      }
      statement.for_each_buffer([&](int buffer, bool) {
        uses_[buffer].last = k;
        uses_[buffer].is_addressed |= !goes_to_torch;
        uses_[buffer].is_tensor |= goes_to_torch;
      });
      for (const Place& operand : statement.operands)
        uses_[operand.buffer].is_addressed |= !is_whole(operand) || operand.type.kind == Type::real;
    }
  }

  View view(const Place& place) {
    const Type& type = place.type;
    SizeTable& sizes = program_.sizes;
    if (!type.has_elements()) return {.buffer = place.buffer, .kind = type.kind};
    return {place.buffer,
            type.kind,
            type.dtype,
            type.device,
            type.rank(),
            sizes.add(type.sizes),
            sizes.add(type.strides),
            sizes.add(type.offset),
            is_whole(place)};
  }

  View whole(int buffer) { return view({buffer, plan_.buffers[buffer].type}); }

  std::vector<View> views(const std::vector<Place>& places) {
    std::vector<View> result;
    result.reserve(places.size());
    for (const Place& place : places) result.push_back(view(place));
    return result;
  }

  Allocation allocation(int index) {
    const Buffer& buffer = plan_.buffers[index];
    auto owner = buffer.is_output || buffer.is_shared ? Allocation::user
                 : uses_[index].is_tensor             ? Allocation::backward
                                                      : Allocation::runtime;
    return {whole(index), program_.sizes.add(span_bytes(buffer.type)), owner};
  }

  Arrivals arrivals(std::span<const int> buffers) {
    Arrivals result;
    bool binds = false;
    for (int buffer : buffers) {
      const Type& type = plan_.buffers[buffer].type;
      Arrival& arrival = result.values.emplace_back();
      auto bind = [&](Expr e, Arrival::Binding::Source source, int axis) {
        if (auto slot = program_.sizes.bind(e)) arrival.bindings.push_back({source, axis, *slot});
      };
      if (type.kind == Type::integer) bind(type.offset, Arrival::Binding::value, 0);
      for (int k = 0; k < type.rank(); ++k) bind(type.sizes[k], Arrival::Binding::size, k);
      for (int k = 0; k < type.rank(); ++k) bind(type.strides[k], Arrival::Binding::stride, k);
      binds |= !arrival.bindings.empty();
    }
    if (binds) result.epoch = program_.sizes.start_epoch();
    for (size_t k = 0; k < buffers.size(); ++k) {
      Arrival& arrival = result.values[k];
      const Type& type = plan_.buffers[buffers[k]].type;
      arrival.is_addressed = uses_[buffers[k]].is_addressed && type.has_elements();
      arrival.is_assigned = uses_[buffers[k]].is_assigned;
      arrival.is_tensor = uses_[buffers[k]].is_tensor;
      arrival.view =
          arrival.is_addressed ? whole(buffers[k]) : View{.buffer = buffers[k], .kind = type.kind};
    }
    return result;
  }

  void link_inputs() {
    PerValue<bool> assigned(*program_.graph);
    for (const auto& node : program_.graph->nodes()) {
      if (node->op == Op::assign) assigned[storage_of(node->operands[0])] = true;
    }
    std::vector<int> buffers;
    for (const Statement& statement : plan_.statements) {
      if (!statement.is_input()) continue;
      buffers.push_back(statement.results[0]);
      uses_[statement.results[0]].is_assigned = assigned[&statement.node->results[0]];
      if (!uses_[statement.results[0]].last) program_.unused_inputs.push_back(statement.results[0]);
      if (statement.node->op == Op::held)
        program_.held.push_back(statement.node->arguments[0].as<Argument::Object>().index);
    }
    program_.inputs = arrivals(buffers);
  }

  void expect_bound(const Node& node) const {
    for_each_leaf(node.arguments, [&](const Argument& argument) {
      if (const auto* e = argument.get<Expr>()) program_.sizes.expect_bound(*e);
    });
  }

  /// As its node lays them out. A buffer may since have taken the shape of an output.
  static std::vector<Place> results_of(const Statement& statement) {
    std::vector<Place> results;
    for (int buffer : statement.results)
      results.push_back({buffer, statement.node->results[results.size()].type});
    return results;
  }

  size_t position_of(const std::shared_ptr<const Routine>& routine) {
    for (auto [it, end] = routines_.equal_range(routine->name); it != end; ++it) {
      const auto& known = program_.routines[it->second];
      if (known == routine || (known->device == routine->device && known->text == routine->text))
        return it->second;
    }
    program_.routines.push_back(routine);
    return routines_.emplace(routine->name, program_.routines.size() - 1)->second;
  }

  Instance instantiate(const Statement& statement) {
    if (statement.node == nullptr) return fused_kernels_.instantiate(statement);
    for (const Place& operand : statement.operands) {
      HOTPASS_CHECK(operand.buffer < 0 || operand.type.strides.size() == operand.type.sizes.size(),
                    "an operand of ", statement.node->op, " does not lie in memory");
    }
    if (statement.claimed_by != nullptr) {
      return statement.claimed_by->instantiate({*statement.node, statement.operands,
                                                results_of(statement), statement.kernel,
                                                statement.part_distance},
                                               options_);
    }
    if (statement.ways.empty()) return library_gemm(statement);
    std::vector<std::vector<Instance>> ways;
    for (const std::vector<Statement>& way : statement.ways) {
      std::vector<Instance>& parts = ways.emplace_back();
      for (const Statement& part : way) parts.push_back(instantiate(part));
    }
    return fastest_of(std::move(ways), *statement.node);
  }

  void link(Instance instance, Action& action) {
    Launch launch{.launcher = std::move(instance.launcher),
                  .optional_routines = instance.optional_routines,
                  .scalars = program_.sizes.add(instance.scalars),
                  .scalar_count = static_cast<int>(instance.scalars.size())};
    for (const auto& routine : instance.routines) launch.routines.push_back(position_of(routine));
    for (const auto& [place, needs_alignment] : instance.operands)
      launch.operands.push_back({place.buffer < 0 ? View{} : view(place), needs_alignment});
    action.work = std::move(launch);
    action.only_queues = true;
    action.summary.kind = instance.kind;
    action.summary.name = std::move(instance.name);
    action.summary.flops = instance.flops;
    action.summary.shapes = std::move(instance.shapes);
  }

  LibraryCall library_call(const Statement& statement) {
    const Node& node = *statement.node;
    LibraryCall call{.node = &node, .results = views(results_of(statement))};
    for (const Argument& argument : node.arguments) {
      const auto* operand = argument.get<Argument::Operand>();
      call.arguments.push_back(operand != nullptr ? view(statement.operands[operand->index])
                                                  : View{});
    }
    return call;
  }

  void link_convolution(const Statement& statement, Action& action) {
    const Node& node = *statement.node;
    Convolution convolution = Convolution::of(node);
    auto is_placed = [](const Value* v) {
      return same_layout(v->type, dense(v->type, channels_last(v->type.rank())));
    };
    HOTPASS_CHECK(std::ranges::all_of(node.operands, is_placed) && is_placed(node.results.data()),
                  "cuDNN takes a convolution only channels-last");
    expect_bound(node);
    action.work = library_call(statement);
    action.only_queues = true;
    action.summary.kind = WorkKind::matmul;
    action.summary.name = str(node.op, ' ', node.type().dtype);
    action.summary.shapes = {convolution.input, convolution.weight};
    action.summary.flops = 2 * convolution.multiply_adds();
  }

  void link_matmul(const Statement& statement, Action& action) {
    const Node& node = *statement.node;
    HOTPASS_CHECK(node.op != Op::grouped_matmul || node.operands.size() <= 3,
                  "no kernel can gather the rows of this grouped GEMM");
    const Type& a = node.value(0)->type;
    const Type& b = node.value(1)->type;
    action.work = library_call(statement);
    // Others go through ATen.
    action.only_queues =
        node.op != Op::grouped_matmul && (is_narrow_float(a.dtype) || a.dtype == DType::f32);
    action.summary.kind = WorkKind::matmul;
    action.summary.name = str("matmul ", a.dtype);
    action.summary.shapes = {a.sizes, b.sizes};
    action.summary.flops = 2 * a.numel() * b.sizes.back();
  }

  void link_call(const Statement& statement, Action& action) {
    const Node& node = *statement.node;
    expect_bound(node);
    std::vector<View> operands = views(statement.operands);
    auto returned = std::span(statement.results).first(node.results.size() - node.inplace.size());
    TorchCall call{&node, std::move(operands)};
    action.only_queues = is_capturable(statement);
    if (action.only_queues) {
      size_t position = &statement - plan_.statements.data();
      for (const Place& result : results_of(statement))
        call.targets.push_back(is_target(result.buffer, position) ? view(result) : View{});
    } else {
      call.results = arrivals(returned);
    }
    action.work = std::move(call);
    action.summary.kind = WorkKind::torch_call;
    action.summary.name = node.name;
    bool lacks_rule = node.origin->op == node.name && operators().find(node.name) == nullptr;
    action.summary.reason = lacks_rule ? "it has no rule" : std::string_view(node.origin->refusal);
  }

  void link_loop(const Statement& statement, Action& action) {
    std::vector<bool> is_used;
    is_used.reserve(statement.results.size());
    for (int buffer : statement.results)
      is_used.push_back(&plan_.statements[uses_[buffer].last.value_or(0)] != &statement);
    std::get<TorchCall>(action.work).loop = compile_loop(*statement.node, is_used, options_);
    action.summary.reason = {};
  }

  void link_check(const Node& node, Action& action) {
    const std::string& line = node.origin->line;
    action.work = Check{program_.sizes.add(node.arguments[0].as<Expr>()),
                        {str(node.arguments[1].as<std::string>(), line.empty() ? "" : " at ", line),
                         node.marks.bounds}};
    action.summary = {WorkKind::check, "check"};
  }

  Action action_for(Statement& statement) {
    Action action{.uses = uses_of(statement),
                  .device = statement.device,
                  .summary = {.origins = statement.origins, .reason = statement.apart}};
    if (statement.node == nullptr) {
      action.checks_on_host = !action.device.is_cuda() && statement.kernel.has(Code::require);
      link(instantiate(statement), action);
      return action;
    }
    const Node& node = *statement.node;
    action.device = device_of(node);
    action.summary.origins.insert(action.summary.origins.begin(), node.origin.get());
    if (statement.claimed_by != nullptr || !statement.ways.empty()) {
      link(instantiate(statement), action);
      return action;
    }
    switch (node.op) {
    case Op::matmul:
    case Op::scaled_matmul:
    case Op::grouped_matmul: link_matmul(statement, action); break;
    case Op::convolution:
    case Op::convolution_input_gradient:
    case Op::convolution_weight_gradient: link_convolution(statement, action); break;
    case Op::call:
      link_call(statement, action);
      if (node.name == kLoop) link_loop(statement, action);
      break;
    case Op::check: link_check(node, action); break;
    default: fail("a ", node.op, " node cannot run");
    }
    return action;
  }

  Program& program_;
  Plan& plan_;
  const Options& options_;
  FusedKernels fused_kernels_;
  std::vector<Use> uses_;
  std::unordered_multimap<std::string, size_t> routines_; ///< Their positions, by name.
};

} // namespace

Program make_program(Graph graph, const Options& options, bool follows_guards) {
  Program program{.graph = std::make_unique<const Graph>(std::move(graph)),
                  .is_deterministic = options.deterministic,
                  .uses_cuda_graphs = options.uses(Optimization::cuda_graphs)};
  Plan plan = make_plan(*program.graph, options);
  if (follows_guards) program.prefix = plan_speculation(plan, options);
  if (options.verify) program.listing = to_string(plan);
  program.memory = plan_memory(plan);
  Linker(program, plan, options).run();
  return program;
}

} // namespace hotpass
