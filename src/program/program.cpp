// Linking: from a plan to a program. Each buffer is allocated just before its first use and
// released just after its last.

#include "program/program.h"

#include "fusion/epilogues.h"
#include "kernel/lower.h"
#include "program/fused_kernels.h"
#include "templates/grouped_gemm/epilogue.h"

namespace hotpass {
namespace {

/// Where `routine` is among those that are `known`, which it joins if it is new.
template <class T> size_t position_in(std::vector<T>& known, const T& routine) {
  size_t position = std::ranges::find(known, routine) - known.begin();
  if (position == known.size()) known.push_back(routine);
  return position;
}

class Linker {
public:
  Linker(Program& program, Plan& plan, const Options& options)
      : program_(program), plan_(plan), routines_(plan, options, program.routines),
        uses_(plan.buffers.size()) {}

  void run() {
    find_uses();
    program_.buffer_count = plan_.buffers.size();
    link_inputs();
    for (size_t k = 0; k < plan_.statements.size(); ++k) {
      Statement& statement = plan_.statements[k];
      Op op = statement.node != nullptr ? statement.node->op : Op::pointwise;
      if (op == Op::parameter || op == Op::held) continue;
      std::vector<Allocation> allocations;
      std::vector<int> releases;
      statement.for_each_buffer([&](int buffer, bool) {
        Use& use = uses_[buffer];
        if (!use.is_allocated && plan_.buffers[buffer].source == Buffer::allocated)
          allocations.push_back(allocation(buffer));
        use.is_allocated = true;
        if (use.last == k && std::find(releases.begin(), releases.end(), buffer) == releases.end())
          releases.push_back(buffer);
      });
      if (op == Op::finish) {
        program_.empty_outputs = std::move(allocations);
        program_.outputs = views(statement.operands);
        expect_bound(*statement.node);
      } else {
        program_.actions.push_back(
            {std::move(allocations), work_of(statement, op), std::move(releases)});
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
  };

  bool is_whole(const Place& place) const {
    const Type& all = plan_.buffers[place.buffer].type;
    return !all.has_elements() ||
           (place.type.kind == all.kind && place.type.offset == 0 &&
            place.type.sizes == all.sizes && place.type.strides == all.strides);
  }

  void find_uses() {
    for (size_t k = 0; k < plan_.statements.size(); ++k) {
      Statement& statement = plan_.statements[k];
      Op op = statement.node != nullptr ? statement.node->op : Op::pointwise;
      if (op == Op::parameter || op == Op::held) continue;
      bool goes_to_torch = op == Op::call || op == Op::finish;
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
      if (statement.node == nullptr ||
          (statement.node->op != Op::parameter && statement.node->op != Op::held))
        continue;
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

  View argument(const Statement& statement, size_t k) {
    const auto* operand = statement.node->arguments[k].get<Argument::Operand>();
    return operand != nullptr ? view(statement.operands[operand->index]) : View{};
  }

  std::vector<View> arguments(const Statement& statement) {
    std::vector<View> result(statement.node->arguments.size());
    for (size_t k = 0; k < result.size(); ++k) result[k] = argument(statement, k);
    return result;
  }

  Launch launch(const Statement& statement) {
    RoutineTable::Use use = routines_.find(statement);
    Launch result{use.routine, std::move(use.buffers), program_.sizes.add(use.sizes)};
    const Routine& routine = program_.routines[result.routine];
    if (result.routine == magnitudes_.size())
      magnitudes_.push_back(routine.is_cuda ? index_magnitude(statement.kernel) : 0);
    result.grid =
        program_.sizes.add(Shape{statement.tiling.grid_across, statement.tiling.grid_down});
    result.magnitude = program_.sizes.add(magnitudes_[result.routine]);
    result.origins = statement.origins;
    result.apart = statement.apart;
    return result;
  }

  Attend attend(const Statement& statement) {
    using A = AttentionArgument;
    const Node& node = *statement.node;
    const Type& q = node.value(A::q)->type;
    auto has = [&](size_t k) { return !node.arguments[k].is_none(); };
    AttentionRoutine routine{{element_of(q.dtype), static_cast<int>(q.sizes[3].hint()),
                              node.arguments[A::causal].as<bool>(), has(A::window),
                              has(A::key_mask), has(A::documents), has(A::seed)},
                             node.op == Op::attention_backward,
                             q.device};
    Attend result{
        .routine = position_in(program_.attentions, routine),
        .node = &node,
        .arguments = arguments(statement),
        .window = program_.sizes.add(has(A::window) ? node.arguments[A::window].as<Expr>() : 0)};
    if (node.arguments.size() <= A::places) {
      for (int buffer : statement.results) result.results.push_back(result_view(statement, buffer));
      return result;
    }
    for (size_t k : {A::q, A::k, A::v}) {
      Type type = node.value(k)->type;
      type.strides = node.arguments[A::places + k].shape();
      type.offset = type.strides.back();
      type.strides.pop_back();
      result.results.push_back(view({statement.results[0], type}));
    }
    return result;
  }

  FusedProduct fused_product(const Statement& statement) {
    using G = GroupedArgument;
    using Variant = cuda::GroupedVariant;
    const Node& node = *statement.node;
    const Type& type = node.type();
    Variant variant{.element = element_of(type.dtype),
                    .form = type.rank() == 3                         ? Variant::outer
                            : node.value(G::b)->type.strides[2] == 1 ? Variant::rows
                                                                     : Variant::rows_transposed,
                    .gathers_a = node.value(G::a_index) != nullptr,
                    .gathers_b = node.value(G::b_index) != nullptr,
                    .parts = statement.kernel.columns == type.sizes.back() ? 1 : 2,
                    .epilogue = cuda::epilogue_source(statement.kernel)};
    FusedProduct result{position_in(program_.grouped_products, {std::move(variant), type.device}),
                        &node,
                        arguments(statement),
                        {},
                        statement.origins};
    for (const Instruction& i : statement.kernel.code) {
      if (i.is_access())
        result.accesses.push_back(
            {view(place_of(statement.kernel, i, type.device).value()), i.code == Code::store});
    }
    return result;
  }

  /// A result as its node lays it out. Its buffer may since have taken the shape of an output.
  View result_view(const Statement& statement, int buffer) {
    auto position = std::find(statement.results.begin(), statement.results.end(), buffer) -
                    statement.results.begin();
    return view({buffer, statement.node->results[position].type});
  }

  decltype(Program::Action::work) work_of(const Statement& statement, Op op) {
    if (statement.node == nullptr) return launch(statement);
    const Node& node = *statement.node;
    switch (op) {
    case Op::matmul:
      return Product{argument(statement, 0), argument(statement, 1), argument(statement, 2),
                     result_view(statement, statement.results[0]), &node};
    case Op::grouped_matmul:
      if (statement.has_epilogue()) return fused_product(statement);
      HOTPASS_CHECK(node.operands.size() == 3, "no kernel can gather the rows of this product");
      return Product{.a = argument(statement, 0),
                     .b = argument(statement, 1),
                     .out = result_view(statement, statement.results[0]),
                     .node = &node,
                     .ends = argument(statement, 2)};
    case Op::attention:
    case Op::attention_backward: return attend(statement);
    case Op::check:
      return Check{program_.sizes.add(node.arguments[0].as<Expr>()),
                   {str(node.arguments[1].as<std::string>(),
                        node.origin->line.empty() ? "" : " at ", node.origin->line),
                    node.marks.bounds}};
    case Op::call: {
      expect_bound(node);
      std::vector<View> operands = views(statement.operands);
      return Invoke{
          &node, std::move(operands),
          arrivals(
              std::span(statement.results).first(statement.results.size() - node.inplace.size()))};
    }
    default: fail("a ", op, " node cannot run");
    }
  }

  Program& program_;
  Plan& plan_;
  RoutineTable routines_;
  std::vector<Use> uses_;
  Shape magnitudes_; ///< For each routine.
};

} // namespace

Program make_program(Graph graph, const Options& options) {
  Program program{.graph = std::make_unique<const Graph>(std::move(graph)),
                  .is_deterministic = options.deterministic,
                  .uses_cuda_graphs = options.uses(Optimization::cuda_graphs)};
  Plan plan = make_plan(*program.graph, options);
  if (options.verify) program.listing = to_string(plan);
  program.memory = plan_memory(plan);
  Linker(program, plan, options).run();
  return program;
}

} // namespace hotpass
