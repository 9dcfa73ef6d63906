#include <map>

#include "ir/text.h"

namespace hotpass {
namespace {

std::string name_of(const Value* value) { return str('%', value->id); }
std::string declaration(const Value& value) { return str(name_of(&value), ": ", value.type); }

std::string region_text(const Graph& region);

struct ArgumentText {
  const Node& node;

  std::string operator()(const Argument& argument) const {
    return std::visit(*this, argument.value);
  }
  std::string operator()(std::monostate) const { return "none"; }
  std::string operator()(Argument::Operand x) const { return name_of(node.operands[x.index]); }
  std::string operator()(Expr x) const { return x.constant() ? str(x) : str('(', x, ')'); }
  std::string operator()(double x) const { return to_string(Scalar(x)); }
  std::string operator()(bool x) const { return str(x); }
  std::string operator()(const std::string& x) const { return string_literal(x); }
  std::string operator()(const Argument::List& x) const {
    return str('[', join(x, ", ", *this), ']');
  }
  std::string operator()(DType x) const { return str("dtype(", x, ')'); }
  std::string operator()(Device x) const { return str("device(", x, ')'); }
  std::string operator()(const Argument::Keyword& x) const { return str(x.kind, '(', x.name, ')'); }
  std::string operator()(Argument::Object x) const { return str("object(", x.index, ')'); }
  std::string operator()(const Argument::Region& x) const { return region_text(*x.graph); }
};

std::string operator_text(const Node& node) {
  switch (node.op) {
  case Op::call: return node.name;
  case Op::pointwise: return str(node.math);
  case Op::scan: return node.math == Math::second ? str(node.op) : str(node.op, '.', node.math);
  case Op::reduce:
  case Op::scatter: return str(node.op, '.', node.math);
  default: return str(node.op);
  }
}

std::string node_text(const Node& node) {
  std::vector<std::string> arguments;
  if (!refers_to_operands(node.op)) {
    for (const Value* operand : node.operands) arguments.push_back(name_of(operand));
  }
  for (const Argument& argument : node.arguments) arguments.push_back(ArgumentText{node}(argument));
  std::string text = node.results.empty() ? "" : join(node.results, ", ", declaration) + " = ";
  text += str(operator_text(node), '(', join(arguments), ')');
  Marks marks = node.marks;
  text += str(marks.backward ? " backward" : "", marks.effect ? " effect" : "",
              marks.random ? " random" : "", marks.aliases ? " aliases" : "",
              marks.recompute ? " recompute" : "", marks.save ? " save" : "",
              marks.bounds ? " bounds" : "");
  if (!node.inplace.empty()) text += str(" inplace [", join(node.inplace), ']');
  const Origin& origin = *node.origin;
  bool is_own_origin = node.op == Op::call && origin.op == node.name;
  if (is_own_origin && !origin.refusal.empty())
    text += " refused " + string_literal(origin.refusal);
  if (is_own_origin && !origin.fallback.empty()) text += " else " + string_literal(origin.fallback);
  if (!is_own_origin && !origin.op.empty()) text += " from " + string_literal(origin.op);
  if (!origin.line.empty()) text += " at " + string_literal(origin.line);
  return text;
}

/// From the parameters to the closing brace. Each line of the body starts with `indent`.
std::string body_text(const Graph& graph, std::string_view indent) {
  std::vector<std::string> parameters[2];
  for (const Value* value : graph.parameters()) {
    parameters[value->node->marks.backward ? 1 : 0].push_back(declaration(*value));
  }
  std::string text = str('(', join(parameters[0]), ')');
  if (graph.is_joint() || !parameters[1].empty())
    text += str(" tangents(", join(parameters[1]), ')');
  text += " {\n";
  for (const auto& node : graph.nodes()) {
    if (node->op != Op::parameter && node->op != Op::finish)
      text += str(indent, node_text(*node), '\n');
  }
  ArgumentText show{graph.finish()};
  text += str(indent, "return (", join(graph.outputs(), ", ", show), ')');
  if (graph.is_joint()) text += str(" gradients (", join(graph.gradients(), ", ", show), ')');
  return str(text, '\n', indent.substr(2), '}');
}

std::string region_text(const Graph& region) { return "region" + body_text(region, "    "); }

std::string function_text(const Graph& graph) {
  return str("func @", graph.name, body_text(graph, "  "), '\n');
}

/// Unlike `for_each_expr`, it enters the functions that calls hold.
void for_each_written_expr(const Graph& graph, const std::function<void(Expr)>& visit) {
  for (const auto& node : graph.nodes()) {
    for_each_expr(*node, visit);
    for (const Argument& argument : node->arguments) {
      if (const auto* region = argument.get<Argument::Region>())
        for_each_written_expr(*region->graph, visit);
    }
  }
}

std::string module_text(std::span<const Graph> graphs) {
  Shape written;
  for (const Graph& graph : graphs)
    for_each_written_expr(graph, [&](Expr e) { written.push_back(e); });
  std::string text = declare_symbols(written);
  return str(text, text.empty() ? "" : "\n", join(graphs, "\n", function_text));
}

} // namespace

std::string string_literal(std::string_view text) {
  std::string result = "\"";
  for (char c : text) {
    if (c == '"' || c == '\\' || c == '\n') result += '\\';
    result += c == '\n' ? 'n' : c;
  }
  return result + '"';
}

std::string declare_symbols(const Shape& expressions) {
  std::map<std::string, const Atom*> symbols;
  const std::function<void(const Atom&)> note = [&](const Atom& atom) {
    if (atom.kind == Atom::symbol) symbols[atom.name] = &atom;
  };
  for (Expr e : expressions) for_each_atom(e, note);
  std::string text;
  for (const auto& [name, symbol] : symbols) {
    text += "symbol " + name;
    if (symbol->range.low != -kUnbounded) text += str(" min ", symbol->range.low);
    text += str(" hint ", symbol->hint, '\n');
  }
  return text;
}

std::string to_string(const Graph& graph) { return module_text({&graph, 1}); }
std::string to_string(const Module& module) { return module_text(module.functions); }

} // namespace hotpass
