#include <map>

#include <utility>

#include "ir/expression_parser.h"
#include "ir/text.h"
#include "ir/verify.h"

namespace hotpass {
namespace {

class Parser : ExpressionParser {
public:
  explicit Parser(std::string_view text) : ExpressionParser(Scanner(text)) {}

  Module read() {
    try {
      Module module;
      while (!in_.at_end()) {
        if (in_.accept("symbol")) {
          symbol();
        } else {
          module.functions.push_back(function());
        }
      }
      return module;
    } catch (const Error& error) {
      fail("line ", node_line_.value_or(in_.line()), ": ", error.what());
    }
  }

private:
  Device device() {
    if (in_.accept("cpu")) return {};
    in_.expect("cuda");
    in_.expect(":");
    return {static_cast<int>(in_.integer(0, 127))};
  }

  Type type() {
    if (in_.accept("float")) return {.kind = Type::real};
    if (in_.accept("object")) return {.kind = Type::object};
    if (in_.accept("none")) return {.kind = Type::none};
    if (in_.accept("int")) return {.kind = Type::integer, .offset = leaf()};
    Type result{.dtype = dtype()};
    in_.expect("[");
    result.sizes = expressions("]");
    if (in_.accept("{")) {
      result.strides = expressions("}");
      HOTPASS_CHECK(result.strides.size() == result.sizes.size(), "each size needs one stride");
    }
    if (in_.accept("+")) result.offset = leaf();
    in_.expect("@");
    result.device = device();
    return result;
  }

  Argument enumeration(std::string_view kind) {
    if (kind == "dtype") return dtype();
    if (kind == "device") return device();
    if (kind == "object") return Argument::Object{static_cast<int>(in_.integer(0, 1 << 30))};
    return Argument::Keyword{std::string(kind), std::string(in_.word())};
  }

  Argument argument(Node& node) {
    Nested nested(depth_);
    if (in_.accept("%")) {
      std::string_view name = in_.word();
      auto found = values_.find(name);
      HOTPASS_CHECK(found != values_.end(), "%", name, " is not defined");
      return node.refer(found->second);
    }
    if (in_.accept("[")) return arguments(node, "]");
    if (in_.peek() == '(') return leaf();
    if (in_.peek() == '"') return in_.string();
    if (in_.accept("region")) return region();
    if (in_.accept("none")) return {};
    if (in_.accept("true")) return true;
    if (in_.accept("false")) return false;
    for (std::string_view kind : {"dtype", "device", "object", "layout", "format"}) {
      if (!in_.accept(kind)) continue;
      in_.expect("(");
      Argument result = enumeration(kind);
      in_.expect(")");
      return result;
    }
    Scalar number = in_.number();
    if (const auto* whole = std::get_if<int64_t>(&number)) return Expr(*whole);
    return std::get<double>(number);
  }

  Argument::List arguments(Node& node, std::string_view close) {
    Argument::List result;
    in_.list(close, [&] { result.push_back(argument(node)); });
    return result;
  }

  static void name_operator(Node& node, std::string_view name) {
    size_t dot = name.find('.');
    auto op = op_named(name.substr(0, dot));
    auto math = math_named(dot == std::string_view::npos ? name : name.substr(dot + 1));
    if (dot == std::string_view::npos && math) {
      node.op = Op::pointwise;
    } else if (op && (dot == std::string_view::npos || math)) {
      HOTPASS_CHECK(op != Op::parameter && op != Op::finish, '\'', name, "' is not an operator");
      node.op = *op;
    } else {
      HOTPASS_CHECK(dot != std::string_view::npos, "there is no operator '", name, '\'');
      node.name = name;
      return;
    }
    node.math = math.value_or(Math::second);
  }

  void marks(Node& node) {
    Origin origin{node.name, ""};
    while (true) {
      if (in_.accept_mark("backward"))
        node.marks.backward = true;
      else if (in_.accept_mark("effect"))
        node.marks.effect = true;
      else if (in_.accept_mark("random"))
        node.marks.random = true;
      else if (in_.accept_mark("aliases"))
        node.marks.aliases = true;
      else if (in_.accept_mark("recompute"))
        node.marks.recompute = true;
      else if (in_.accept_mark("save"))
        node.marks.save = true;
      else if (in_.accept_mark("bounds"))
        node.marks.bounds = true;
      else if (in_.accept_mark("from"))
        origin.op = in_.string();
      else if (in_.accept_mark("at"))
        origin.line = in_.string();
      else if (in_.accept_mark("refused"))
        origin.refusal = in_.string();
      else if (in_.accept_mark("else"))
        origin.fallback = in_.string();
      else if (in_.accept_mark("inplace")) {
        in_.expect("[");
        in_.list("]", [&] { node.inplace.push_back(static_cast<int>(in_.integer(0, 1 << 30))); });
      } else
        break;
    }
    node.origin = std::make_shared<const Origin>(std::move(origin));
  }

  /// Gives the variables in a primitive's index expressions their extents.
  static void bind_coordinates(Node& node, const std::vector<Type>& types) {
    bool scatters = node.op == Op::scatter && node.operands.size() >= 2;
    Shape extents;
    if (!refers_to_operands(node.op) && !types.empty())
      extents = scatters ? node.operands[1]->type.sizes : types[0].sizes;
    if ((scatters || node.op == Op::gather) && node.arguments.size() == 2) {
      for (Expr extent : node.arguments[1].shape()) extents.push_back(extent);
    }
    Substitution bind([&](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind != Atom::variable) return std::nullopt;
      HOTPASS_CHECK(atom.id < std::ssize(extents), "there is no coordinate i", atom.id, " here");
      return Expr::variable(atom.id, extents[atom.id]);
    });
    for_each_leaf(node.arguments, [&](Argument& argument) {
      if (const auto* e = argument.get<Expr>(); e != nullptr && e->has_variables())
        argument = bind(*e);
    });
  }

  void add(Graph& graph, Node node, const std::vector<std::string_view>& names,
           std::vector<Type> types, int line) {
    node_line_ = line;
    bind_coordinates(node, types);
    Node& added = graph.append(std::move(node), std::move(types));
    verify(added);
    for (size_t k = 0; k < names.size(); ++k) {
      HOTPASS_CHECK(values_.emplace(names[k], &added.results[k]).second, "%", names[k],
                    " is defined twice");
    }
    node_line_.reset();
  }

  void declaration(std::vector<std::string_view>& names, std::vector<Type>& types) {
    in_.expect("%");
    names.push_back(in_.word());
    in_.expect(":");
    types.push_back(type());
  }

  void parameters(Graph& graph, bool tangents) {
    in_.expect("(");
    in_.list(")", [&] {
      std::vector<std::string_view> names;
      std::vector<Type> types;
      declaration(names, types);
      add(graph, {.op = Op::parameter, .marks = {.backward = tangents}}, names, types, in_.line());
    });
  }

  void statement(Graph& graph) {
    std::vector<std::string_view> names;
    std::vector<Type> types;
    bool has_results = in_.peek() == '%';
    int line = in_.line();
    if (has_results) in_.list("=", [&] { declaration(names, types); });
    Node node;
    name_operator(node, in_.word());
    in_.expect("(");
    node.arguments = arguments(node, ")");
    if (!refers_to_operands(node.op)) {
      std::erase_if(node.arguments, [&](const Argument& a) { return node.value(a) != nullptr; });
    }
    marks(node);
    add(graph, std::move(node), names, std::move(types), line);
  }

  /// A region's values have names of their own, and it cannot name those around it.
  Argument::Region region() {
    auto outer = std::exchange(values_, {});
    auto graph = std::make_shared<const Graph>(body("region"));
    values_ = std::move(outer);
    return {std::move(graph)};
  }

  Graph function() {
    in_.expect("func");
    in_.expect("@");
    values_.clear();
    Graph graph = body(std::string(in_.word()));
    verify_results(graph);
    return graph;
  }

  Graph body(std::string name) {
    Graph graph(std::move(name));
    parameters(graph, false);
    if (in_.accept("tangents")) parameters(graph, true);
    in_.expect("{");
    while (!in_.accept("return")) statement(graph);
    Node finish{.op = Op::finish};
    in_.expect("(");
    finish.arguments.emplace_back(arguments(finish, ")"));
    if (in_.accept("gradients")) {
      in_.expect("(");
      finish.arguments.emplace_back(arguments(finish, ")"));
    }
    add(graph, std::move(finish), {}, {}, in_.line());
    in_.expect("}");
    return graph;
  }

  std::unordered_map<std::string_view, Value*> values_;
  std::optional<int> node_line_; ///< Set while a node that has been read is being checked.
};

} // namespace

Module parse_module(std::string_view text) { return Parser(text).read(); }

} // namespace hotpass
