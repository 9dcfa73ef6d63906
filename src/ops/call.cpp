#include "ops/call.h"

#include "ops/slices.h"

namespace hotpass {

Decomposer::Decomposer(const Graph& from, Graph& to, const Options& options)
    : Rewriter(from, to), options(options), roots_(from) {
  for (const auto& node : from.nodes()) {
    for (const Value& value : node->results) roots_[&value] = &value;
  }
}

Value* Decomposer::placed(const Value* old) {
  if (!old->type.has_elements()) return (*this)[old];
  const Value* owner = root(old);
  bool is_part = old->type.numel().hint() < owner->type.numel().hint() && is_dense(old->type);
  if (is_part && !has_layout((*this)[owner]->node->op)) owner = old;
  Type type = old->type;
  type.offset = type.offset - owner->type.offset;
  return alias(buffer((*this)[owner], owner->type), type);
}

RandomStream Decomposer::random_stream(const Node& caller, Device device) {
  Value*& seed = seeds_[{device.cuda, caller.marks.backward}];
  if (seed == nullptr) {
    Expr most = kUnbounded - 1;
    seed = single({.name = "aten.randint.low",
                   .arguments = {-most, most, Shape{}, DType::i64, {}, device, {}},
                   .marks = {.random = true}},
                  {.dtype = DType::i64, .device = device});
  }
  const RandomStream stream{seed, streams_++};
  first_streams_.emplace(&caller, stream);
  return stream;
}

DType Call::compute() const {
  return out().dtype == DType::boolean ? DType::i32 : widened(out().dtype);
}

Device Call::device() const {
  for (const Value& result : node.results) {
    if (result.type.has_elements()) return result.type.device;
  }
  refuse("it gives no tensor");
}

const Argument& Call::operator[](size_t k) const {
  if (k >= node.arguments.size()) refuse("an argument is missing");
  read_.insert(k);
  return node.arguments[k];
}

void Call::refuse_unread_settings() const {
  for (size_t k = 0; k < node.arguments.size(); ++k) {
    const Argument& argument = node.arguments[k];
    bool is_setting = argument == Argument(true) || argument.get<double>() != nullptr ||
                      argument.get<std::string>() != nullptr ||
                      argument.get<Argument::Object>() != nullptr;
    if (is_setting && !read_.contains(k)) refuse(str("its rule does not know argument ", k));
  }
}

bool Call::flag(size_t k) const { return has(k) && number(k) != 0; }

double Call::number(size_t k) const {
  if (const auto* real = (*this)[k].get<double>()) return *real;
  if (const auto* truth = (*this)[k].get<bool>()) return *truth ? 1 : 0;
  return static_cast<double>((*this)[k].integer());
}

int Call::axis(const Argument& argument, int rank) {
  int64_t axis = argument.integer();
  rank = std::max(rank, 1);
  if (axis < -rank || axis >= rank) refuse("an axis is out of range");
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Order Call::axes(size_t k, int rank) const {
  const auto* list = has(k) ? (*this)[k].get<Argument::List>() : nullptr;
  if (rank == 0 || !has(k) || (list != nullptr && list->empty())) return row_major(rank);
  if (list == nullptr) return {axis(k, rank)};
  Order result;
  for (const Argument& item : *list) result.push_back(axis(item, rank));
  return result;
}

Tensor Call::tensor(const Argument& argument) const {
  const Value* old = node.value(argument);
  if (old == nullptr || !old->type.has_elements()) refuse("an argument is not a plain tensor");
  Value* value = decomposer[old];
  if (value->type.device == device()) return {decomposer, value};
  if (value->type.device.is_cuda() || value->type.rank() > 0) refuse("it mixes devices");
  DType dtype = value->type.dtype;
  if (auto known = constant_of(value))
    return {decomposer, decomposer.constant(*known, dtype, {}, device())};
  Node upload{.op = Op::upload, .operands = {decomposer.buffer(value, {.dtype = dtype})}};
  return {decomposer, decomposer.single(upload, {.dtype = dtype, .device = device()})};
}

std::vector<Tensor> Call::tensors(size_t k) const {
  std::vector<Tensor> result;
  for (const Argument& item : (*this)[k].as<Argument::List>()) {
    result.push_back(item.is_none() ? Tensor() : tensor(item));
  }
  return result;
}

Tensor Call::as(size_t k, DType dtype) const {
  if (node.value((*this)[k]) != nullptr) return tensor(k).to(dtype);
  const auto* e = (*this)[k].get<Expr>();
  if (!is_float(dtype) && dtype != DType::boolean) {
    // By operator and by release, torch wraps a number that does not fit, ignores it or raises.
    // A size is taken to fit in 32 bits.
    const bool fits = e == nullptr    ? equals(convert(number(k), dtype), std::trunc(number(k)))
                      : e->constant() ? convert(*e->constant(), dtype) == Scalar(*e->constant())
                                      : size_of(dtype) >= 4;
    if (!fits) refuse("a number may not fit in its dtype");
  }
  if (e != nullptr)
    return Tensor(decomposer, decomposer.index(*e, DType::i64, {}, device())).to(dtype);
  return scalar(number(k), dtype);
}

bool Call::is_from_host(size_t k) const {
  const Value* old = node.value((*this)[k]);
  return old == nullptr || (old->type.rank() == 0 && !old->type.device.is_cuda());
}

Tensor Call::operator()(size_t k) const {
  // A tensor is first converted to the result's dtype. A number from the host keeps its precision.
  return is_from_host(k) && is_float(out().dtype) ? as(k, compute())
                                                  : as(k, out().dtype).to(compute());
}

DType Call::common(size_t a, size_t b) const {
  // Tensors with axes outrank 0-d tensors, which outrank numbers. A lower rank only counts if it is
  // of a higher kind: bool, then integer, then float.
  auto describe = [&](size_t k) -> std::pair<int, DType> {
    const Argument& argument = (*this)[k];
    const Value* old = node.value(argument);
    if (old != nullptr && old->type.kind == Type::tensor)
      return {old->type.rank() > 0 ? 2 : 1, old->type.dtype};
    if (argument.get<bool>() != nullptr) return {0, DType::boolean};
    return {0, argument.get<Expr>() != nullptr ? DType::i64 : DType::f32};
  };
  auto kind = [](DType dtype) { return is_float(dtype) ? 2 : dtype != DType::boolean ? 1 : 0; };
  auto [weak, strong] = std::minmax({describe(a), describe(b)});
  if (weak.first == strong.first) return promote(weak.second, strong.second);
  return kind(weak.second) > kind(strong.second) ? weak.second : strong.second;
}

Tensor Call::scalar(Scalar value, DType dtype) const {
  return {decomposer, decomposer.constant(value, dtype, {}, device())};
}

Tensor Call::full(Scalar value, DType dtype) const {
  return {decomposer, decomposer.constant(value, dtype, out().sizes, device())};
}

Tensor Call::uniform(const Shape& sizes) const {
  auto [seed, stream] = decomposer.random_stream(node, device());
  return {decomposer,
          decomposer.single({.op = Op::random, .operands = {seed}, .arguments = {stream}},
                            {.dtype = DType::f32, .device = device(), .sizes = sizes})};
}

void Call::expect(Expr condition, const std::string& message, Marks marks) const {
  if (condition == 1 || node.marks.backward) return; // A derivative's sizes follow from forward's.
  if (condition.hint() == 0) refuse(message);
  decomposer.add(
      {.op = Op::check, .arguments = {condition, str(message, " in ", node.name)}, .marks = marks},
      {});
}

void Call::expect_sizes(const Shape& actual, const Shape& wanted) const {
  Expr are_equal = actual.size() == wanted.size() ? 1 : 0;
  for (size_t k = 0; are_equal != 0 && k < actual.size(); ++k)
    are_equal = are_equal * equal(actual[k], wanted[k]);
  expect(are_equal, "the sizes of the arguments do not match");
}

Expr Call::position(size_t k, Expr extent) const {
  Expr index = size(k);
  if (!index.constant()) expect_in_range(within(index + extent, 2 * extent));
  return wrap(index, extent);
}

std::optional<Call> Call::producer(size_t k, std::string_view name) const {
  const Value* old = node.value(k);
  while (old != nullptr && old->node->name == "aten.detach.default") old = old->node->value(0);
  if (old == nullptr || old->node->name != name) return std::nullopt;
  return Call(decomposer, *old->node);
}

} // namespace hotpass
