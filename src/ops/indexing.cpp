// Operators that read or write at places that depend on data.

#include "ops/indexing.h"

#include "ops/table.h"

namespace hotpass {

void Places::read(Tensor index, Expr extent) {
  if (index.dtype() != DType::i64 && index.dtype() != DType::i32) refuse("it indexes with a mask");
  if (extent == 0) refuse("it indexes an empty axis");
  map_.push_back(Expr::variable(static_cast<int>(domain_.size() + indices_.size()), extent));
  indices_.push_back(index.to(DType::i64).broadcast(domain_).value());
  extents_.push_back(extent);
}

Tensor Places::gather(Tensor source) const {
  return source.with(source.builder().gather(source.value(), domain_, map_, indices_, extents_));
}

Tensor Places::scatter(const Call& c, Math math, Tensor base, Tensor values) const {
  bool order_matters =
      math == Math::second || (is_float(base.dtype()) && (math == Math::add || math == Math::mul));
  if (order_matters && c.decomposer.options.deterministic && base.device().is_cuda()) {
    refuse("ATen has a deterministic kernel for it");
  }
  Shape wanted(domain_.end() - std::min<ptrdiff_t>(values.rank(), std::ssize(domain_)),
               domain_.end());
  for (size_t k = 0; k < wanted.size(); ++k) {
    if (values.sizes()[k] == 1) wanted[k] = 1;
  }
  c.expect_sizes(values.sizes(), wanted);
  DType dtype = math == Math::second ? base.dtype() : accumulator(base.dtype());
  values = values.to(base.dtype()).to(dtype).broadcast(domain_);
  return base.with(base.builder().scatter(math, base.to(dtype).value(), values.value(), map_,
                                          indices_, extents_));
}

Tensor inverse_permutation(Tensor permutation) {
  Expr size = permutation.size(0);
  return permutation.with(permutation.builder().scatter(
      Math::second, permutation.number(0.0).broadcast({size}).value(),
      permutation.position(0).value(), {Expr::variable(1, size)}, {permutation.value()}, {size}));
}

Places places_along(Tensor source, int axis, Tensor index) {
  Places places(index.sizes());
  for (int k = 0; k < source.rank(); ++k) {
    if (k == axis) {
      places.read(index, source.size(k));
    } else {
      places.follow(k);
    }
  }
  return places;
}

namespace {

Tensor wrapped(Tensor index, Expr size) {
  if (!is_signed_integer(index.dtype())) refuse("it indexes with a mask");
  index = index.to(DType::i64);
  return where(index < 0, index + index.number(size), index);
}

/// The places of `x[indices]`, by NumPy's rules: the indices broadcast together, and their axes
/// stand where the indexed ones did if those are adjacent, and else in front.
Places advanced_places(Tensor x, std::vector<Tensor> indices, bool wraps = true) {
  indices.resize(x.rank());
  std::vector<Tensor> given;
  Order indexed;
  Shape domain;
  for (int k = 0; k < x.rank(); ++k) {
    if (indices[k]) {
      given.push_back(indices[k]);
      indexed.push_back(k);
    } else {
      domain.push_back(x.size(k));
    }
  }
  if (given.empty()) refuse("it has no index");
  Shape inner = broadcast_sizes(given);
  size_t front = indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? indexed.front() : 0;
  size_t behind = domain.size() - front;
  domain.insert(domain.begin() + static_cast<int>(front), inner.begin(), inner.end());

  Places places(domain);
  size_t plain = 0;
  for (int k = 0; k < x.rank(); ++k) {
    if (!indices[k]) {
      places.follow(plain < front ? plain : plain + inner.size());
      ++plain;
      continue;
    }
    Shape sizes = indices[k].sizes();
    sizes.insert(sizes.end(), behind, 1);
    places.read((wraps ? wrapped(indices[k], x.size(k)) : indices[k]).reshape(sizes), x.size(k));
  }
  return places;
}

/// The places of `x.index_select(axis, index)`.
Places selected_places(Tensor x, int axis, Tensor index, bool wraps = false) {
  std::vector<Tensor> indices(axis + 1);
  indices[axis] = index;
  return advanced_places(x, indices, wraps);
}

Tensor index_put(const Call& c) {
  Tensor x = c.tensor(0);
  Tensor values = c.tensor(2);
  std::vector<Tensor> indices = c.tensors(1);
  if (indices.size() == 1 && indices[0] && indices[0].dtype() == DType::boolean &&
      values.numel() == 1) {
    Shape sizes = indices[0].sizes();
    c.expect_sizes(sizes, pick(x.sizes(), row_major(std::min(indices[0].rank(), x.rank()))));
    sizes.resize(x.rank(), 1);
    values = values.reshape({}).to(x.dtype());
    return where(indices[0].reshape(sizes),
                 c.flag(3) ? (c(0) + values.to(c.compute())).to(x.dtype()) : values, x);
  }
  Places places = advanced_places(x, indices);
  auto surplus = std::max<int64_t>(values.rank() - std::ssize(places.domain()), 0); // Of size 1.
  values = values.reshape(Shape(values.sizes().begin() + surplus, values.sizes().end()));
  return places.scatter(c, c.flag(3) ? Math::add : Math::second, x, values);
}

/// Combines values into a base, in the places that it was made for.
using Combine = std::function<Tensor(Math math, Tensor base, Tensor values)>;

/// For `scatter(self, dim, index, source)` and its kin. The source may be larger than the index.
Combine along_axis(const Call& c) {
  return [&c](Math math, Tensor base, Tensor values) {
    Tensor index = c.tensor(2).at_least_1d();
    if (index.numel() == 0) return base;
    base = base.at_least_1d();
    if (values.rank() > 0) values = values.view(index.sizes(), coordinates(index.sizes()));
    return places_along(base, c.axis(1, base.rank()), index).scatter(c, math, base, values);
  };
}

/// For `index_add(self, dim, index, source)` and its kin.
Combine by_slices(const Call& c, bool wraps = false) {
  return [&c, wraps](Math math, Tensor base, Tensor values) {
    base = base.at_least_1d();
    return selected_places(base, c.axis(1, base.rank()), c.tensor(2).at_least_1d(), wraps)
        .scatter(c, math, base, values);
  };
}

Math combination(const std::string& name) {
  if (name == "prod" || name == "multiply") return Math::mul;
  return name == "amin" ? Math::min : name == "amax" ? Math::max : Math::add;
}

/// Argument 4 names the reduction, and argument 5 says whether the base takes part in it.
Tensor reduce_into(const Call& c, const Combine& combine) {
  DType dtype = c.out().dtype;
  Math math = combination(c.text(4));
  bool includes_base = !c.has(5) || c.flag(5);
  Tensor base = c.tensor(0);
  if (!includes_base) base = combine(Math::second, base, c.scalar(identity(math, dtype), dtype));
  Tensor total = combine(math, base, c.as(3, dtype)).widen();
  if (c.text(4) != "mean") return total;

  Tensor count = combine(Math::add, c.full(int64_t{includes_base}, DType::i64),
                         c.scalar(int64_t{1}, DType::i64));
  count = maximum(count, 1).to(total.dtype());
  if (is_float(dtype)) return total / count;
  return total / count - (apply(Math::rem, {total, count}) < 0).to(total.dtype());
}

Tensor flat(Tensor x) { return x.reshape({x.numel()}); }

/// For each set element of a mask, how many before it are set.
Tensor ranks_in(Tensor mask) { return flat(mask).to(DType::i64).scan(Math::add, 0) - 1; }

Tensor masked_scatter(const Call& c) {
  Tensor mask = c.tensor(1).broadcast(c.out().sizes);
  Tensor source = flat(c.tensor(2));
  Tensor index = where(mask, ranks_in(mask).reshape(mask.sizes()), 0);
  if (!proves_nonneg(source.numel() - 1)) refuse("its source may be empty");
  return where(mask, selected_places(source, 0, index).gather(source), c.tensor(0));
}

Tensor masked_scatter_backward(const Call& c) {
  Tensor mask = c.tensor(1).broadcast(c.tensor(0).sizes());
  Expr count = c.out().numel();
  Tensor index = ranks_in(mask);
  index = where(flat(mask), index, index.number(count)); // The rest go to a spare element.
  Tensor base = c.scalar(int64_t{0}, c.out().dtype).broadcast({count + 1});
  Tensor packed = selected_places(base, 0, index).scatter(c, Math::second, base, flat(c.tensor(0)));
  return packed.slice(0, 0, count).reshape(c.out().sizes);
}

Tensor put(const Call& c) {
  Tensor base = flat(c.tensor(0));
  return selected_places(base, 0, flat(c.tensor(1)), true)
      .scatter(c, c.flag(3) ? Math::add : Math::second, base, flat(c.tensor(2)))
      .reshape(c.out().sizes);
}

Tensor embedding_backward(const Call& c) {
  if (c.flag(4)) refuse("it scales by frequency");
  Tensor ids = c.tensor(1).to(DType::i64);
  Tensor gradient = c.tensor(0);
  if (c.size(3) != -1)
    gradient = where(ne(ids, ids.number(c.size(3))).unsqueeze(ids.rank()), gradient, 0);
  return selected_places(c.zeros(), 0, ids).scatter(c, Math::add, c.zeros(), gradient);
}

/// Forward stays with ATen, since each bag is one segment of the indices. Its backward would sort
/// them, where a scatter needs at most one pass for that.
Tensor embedding_bag_backward(const Call& c) {
  constexpr int kMean = 1, kMax = 2;
  if (!c.decomposer.options.target(c.device()).cuda) refuse("ATen's kernel shares out the rows");
  if (c.flag(7) || c.flag(9) || c.size(8) == kMax)
    refuse("it scales by frequency, is sparse or takes a maximum");
  Tensor ids = c.tensor(1).to(DType::i64);
  Tensor bags = c.tensor(3);
  if (ids.rank() != 1 || bags.sizes() != ids.sizes())
    refuse("forward does not give each one's bag");
  Tensor by_bag = c.wide(0);
  Tensor counts = ne(ids, ids.number(c.size(11)));
  if (c.size(8) == kMean) {
    Tensor none = c.scalar(int64_t{0}, DType::i32).broadcast({by_bag.size(0)});
    Tensor sizes = selected_places(none, 0, bags).scatter(c, Math::add, none, counts);
    by_bag = by_bag / maximum(sizes, 1).to(by_bag.dtype()).unsqueeze(1);
  }
  Tensor rows = selected_places(by_bag, 0, bags).gather(by_bag);
  if (c.has(10)) rows = rows * c.wide(10).unsqueeze(1);
  if (c.size(11) != -1) rows = where(counts.unsqueeze(1), rows, 0);
  Tensor table = c.zeros().widen();
  return selected_places(table, 0, ids).scatter(c, Math::add, table, rows);
}

} // namespace

void add_indexing(OperatorTable& t) {
  t.add("index.Tensor _unsafe_index.Tensor", [](const Call& c) {
    return advanced_places(c.tensor(0), c.tensors(1)).gather(c.tensor(0));
  });
  t.add("embedding", [](const Call& c) {
    c.ignore({3, 4}); // They choose its gradient.
    return selected_places(c.tensor(0), 0, c.tensor(1)).gather(c.tensor(0));
  });
  t.add("index_select.default", [](const Call& c) {
    Tensor x = c.tensor(0).at_least_1d();
    return selected_places(x, c.axis(1, x.rank()), c.tensor(2).at_least_1d()).gather(x);
  });
  t.add("gather.default", [](const Call& c) {
    c.ignore({3}); // sparse_grad
    Tensor x = c.tensor(0).at_least_1d();
    if (c.out().numel() == 0) return c.zeros();
    return places_along(x, c.axis(1, x.rank()), c.tensor(2).at_least_1d()).gather(x);
  });
  t.add("take", [](const Call& c) {
    return selected_places(flat(c.tensor(0)), 0, c.tensor(1), true).gather(flat(c.tensor(0)));
  });

  t.add("index_put.default _unsafe_index_put", index_put);
  t.add("put", put);
  t.add("embedding_dense_backward", embedding_backward);
  t.add("_embedding_bag_backward", embedding_bag_backward);
  t.add("masked_scatter", masked_scatter);
  t.add("masked_scatter_backward", masked_scatter_backward);

  t.add("scatter.src scatter.value", [](const Call& c) {
    return along_axis(c)(Math::second, c.tensor(0), c.as(3, c.out().dtype));
  });
  t.add("scatter_add.default",
        [](const Call& c) { return along_axis(c)(Math::add, c.tensor(0), c.tensor(3)); });
  t.add("scatter.reduce scatter.value_reduce scatter_reduce.two",
        [](const Call& c) { return reduce_into(c, along_axis(c)); });

  t.add("index_copy.default",
        [](const Call& c) { return by_slices(c)(Math::second, c.tensor(0), c.tensor(3)); });
  t.add("index_fill.int_Scalar index_fill.int_Tensor", [](const Call& c) {
    return by_slices(c, true)(Math::second, c.tensor(0), c.as(3, c.out().dtype));
  });
  t.add("index_add.default",
        [](const Call& c) { return by_slices(c)(Math::add, c.tensor(0), c(3) * c(4)); });
  t.add("index_reduce", [](const Call& c) { return reduce_into(c, by_slices(c)); });
}

} // namespace hotpass
