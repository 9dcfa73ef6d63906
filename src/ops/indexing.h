#pragma once

#include "ops/call.h"

namespace hotpass {

/// For each element of a domain, one place in an indexed tensor.
class Places {
public:
  explicit Places(Shape domain) : domain_(std::move(domain)), at_(coordinates(domain_)) {}

  /// The next axis of the indexed tensor follows this axis of the domain.
  void follow(size_t axis) { map_.push_back(at_[axis]); }
  /// The next axis is at `position`, an expression of the domain's coordinates.
  void compute(Expr position) { map_.push_back(position); }
  /// The next axis, of `extent` elements, is read from `index`, which broadcasts to the domain.
  void read(Tensor index, Expr extent);

  const Shape& domain() const { return domain_; }
  Tensor gather(Tensor source) const;
  /// `values` broadcasts to the domain.
  Tensor scatter(const Call& c, Math math, Tensor base, Tensor values) const;

private:
  Shape domain_, at_, map_, extents_;
  std::vector<Value*> indices_;
};

/// For each position, where the vector `permutation` has it.
Tensor inverse_permutation(Tensor permutation);

/// The places of `torch.gather(source, axis, index)`.
Places places_along(Tensor source, int axis, Tensor index);

} // namespace hotpass
