#include "ir/loop.h"

namespace hotpass {

void verify_loop(const Node& loop) {
  using L = LoopArgument;
  auto expect = [](bool holds, std::string_view rule) { HOTPASS_CHECK(holds, "a loop ", rule); };
  expect(loop.arguments.size() == L::count && loop.inplace.empty(), "has the arguments of a loop");
  const size_t carried = loop_list(loop, L::carried).size();
  const size_t shared = carried + loop_list(loop, L::captured).size();
  const Argument::List& sliced = loop_list(loop, L::sliced);
  if (const auto* condition = loop.arguments[L::condition].get<Argument::Region>()) {
    expect(loop.arguments[L::trip_count].is_none() && sliced.empty(),
           "with a condition has no trip count and slices nothing");
    expect(condition->graph->parameters().size() == shared &&
               condition->graph->outputs().size() == 1,
           "has a condition from its carried and captured values to one result");
  } else {
    expect(loop.arguments[L::trip_count].get<Expr>() != nullptr, "has a trip count or a condition");
  }
  for (const Argument& argument : sliced) {
    const Value* tensor = loop.value(argument);
    expect(tensor != nullptr && tensor->type.rank() > 0, "slices tensors that have an axis");
  }

  const Graph& body = *loop.arguments[L::body].as<Argument::Region>().graph;
  const size_t returned = body.outputs().size();
  const bool has_history = loop.arguments[L::history].as<bool>();
  expect(body.parameters().size() == shared + sliced.size() && returned >= carried &&
             loop.results.size() == (has_history ? carried + returned : returned) &&
             (!has_history || returned == carried),
         "has a body that fits its arguments and results");
  for (size_t k = carried; k < loop.results.size(); ++k) {
    const Type& stack = loop.results[k].type;
    const Value* row = body.finish().value(body.outputs()[has_history ? k - carried : k]);
    expect(stack.kind == Type::none ||
               (row != nullptr && row->type.kind == Type::tensor &&
                row->type.dtype == stack.dtype && row->type.rank() + 1 == stack.rank()),
           "stacks tensors along a new axis");
  }
}

} // namespace hotpass
