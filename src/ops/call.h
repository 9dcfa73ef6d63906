#pragma once

#include <map>
#include <set>

#include "ir/rewriter.h"
#include "ir/target.h"
#include "ops/tensor.h"

namespace hotpass {

/// Leaves the call that is being decomposed to ATen.
[[noreturn]] inline void refuse(const std::string& reason) { fail(reason); }

/// A seed from torch's generator, drawn once a step, and the number of one of its streams.
struct RandomStream {
  Value* seed = nullptr;
  int number = 0;
};

/// What the decompositions of one graph share.
class Decomposer : public Rewriter {
public:
  Decomposer(const Graph& from, Graph& to, const Options& options);

  /// An old value in memory, with the strides that eager gives it.
  Value* placed(const Value* old);
  /// The old value that owns the memory that eager would keep `old` in.
  const Value*& root(const Value* old) { return roots_[old]; }
  /// A stream that no other caller gets.
  RandomStream random_stream(const Node& caller, Device device);
  /// The first that `caller` has taken.
  RandomStream stream_of(const Node& caller) const { return first_streams_.at(&caller); }

  const Options& options;

private:
  PerValue<const Value*> roots_;
  std::map<std::pair<int, bool>, Value*> seeds_;
  std::map<const Node*, RandomStream> first_streams_;
  int streams_ = 0;
};

/// One call of a torch operator, as its decomposition sees it. Arguments go by their position in
/// the operator's schema. An accessor that finds something it cannot give refuses the call.
class Call {
public:
  Call(Decomposer& decomposer, const Node& node) : decomposer(decomposer), node(node) {}

  /// The type that eager gives result `k`.
  const Type& out(size_t k = 0) const { return node.results.at(k).type; }
  bool wants(size_t k) const { return out(k).has_elements(); }
  /// What pointwise arithmetic that gives the first result is done in.
  DType compute() const;
  Device device() const;

  const Argument& operator[](size_t k) const;
  bool has(size_t k) const { return k < node.arguments.size() && !node.arguments[k].is_none(); }
  /// Declares that the result does not depend on these arguments, or only through its type.
  void ignore(std::initializer_list<size_t> positions) const {
    for (size_t k : positions) read_.insert(k);
  }
  /// Refuses the call if it has a setting that the rule has neither read nor ignored: a flag that
  /// is on, a float, a string or an object. The result's type already reflects any size or dtype.
  void refuse_unread_settings() const;
  bool flag(size_t k) const;
  double number(size_t k) const;
  Expr size(size_t k) const { return (*this)[k].as<Expr>(); }
  const std::string& text(size_t k) const { return (*this)[k].as<std::string>(); }
  /// An axis of a tensor of `rank` axes, counted from the front.
  int axis(size_t k, int rank) const { return axis((*this)[k], rank); }
  /// A list of axes or a single one. None and the empty list mean all of them.
  Order axes(size_t k, int rank) const;

  Tensor tensor(size_t k) const { return tensor((*this)[k]); }
  /// A list of tensors, in which none gives a null tensor.
  std::vector<Tensor> tensors(size_t k) const;
  /// A tensor or a number, converted to `dtype`.
  Tensor as(size_t k, DType dtype) const;
  /// Likewise, in the dtype that arithmetic on the first argument is done in.
  Tensor wide(size_t k) const { return as(k, widened(tensor(0).dtype())); }
  /// Whether it is a number, or a 0-d tensor on the CPU.
  bool is_from_host(size_t k) const;
  /// An operand of pointwise arithmetic, in the dtype of `compute()`.
  Tensor operator()(size_t k) const;
  /// The dtype in which two arguments are compared: torch's rules of promotion.
  DType common(size_t a, size_t b) const;

  /// A 0-d tensor.
  Tensor scalar(Scalar value, DType dtype) const;
  /// A tensor of the first result's sizes.
  Tensor full(Scalar value, DType dtype) const;
  Tensor zeros() const { return full(int64_t{0}, out().dtype); }
  /// Uniform in [0, 1).
  Tensor uniform(const Shape& sizes) const;

  /// Makes the step fail unless a condition on sizes holds, for which torch may have left no guard.
  void expect(Expr condition, const std::string& message, Marks marks = {}) const;
  /// Likewise, with an index error.
  void expect_in_range(Expr condition) const {
    expect(condition, "index out of range", {.bounds = true});
  }
  void expect_sizes(const Shape& actual, const Shape& wanted) const;
  /// The position along an axis of `extent` elements that argument `k` names, from either end.
  Expr position(size_t k, Expr extent) const;

  /// The call that gave argument `k`, past any `detach`, if its operator is `name`.
  std::optional<Call> producer(size_t k, std::string_view name) const;

  Decomposer& decomposer;
  const Node& node;

private:
  static int axis(const Argument& argument, int rank);
  Tensor tensor(const Argument& argument) const;

  mutable std::set<size_t> read_;
};

} // namespace hotpass
