#include <gtest/gtest.h>

#include <random>

#include "ir/type.h"
#include "symbolic/complexity.h"

namespace hotpass {

void PrintTo(Expr e, std::ostream* out) { *out << to_string(e); } // NOLINT: GoogleTest's hook.

namespace {

class Simplifier : public testing::Test {
protected:
  Expr n = Expr::symbol("n", 2, 16);
  Expr m = Expr::symbol("m", 2, 24);
  Expr maybe_empty = Expr::symbol("u", 0, 8);
};

TEST_F(Simplifier, PolynomialsHaveOneForm) {
  EXPECT_EQ((n + 1) * (n - 1), n * n - 1);
  EXPECT_EQ(n * m - m * n, 0);
  EXPECT_EQ(to_string(3 - 2 * n + m * n), "m*n - 2*n + 3");
}

TEST_F(Simplifier, DivisionRoundsDown) {
  EXPECT_EQ(Expr(-7) / 2, -4);
  EXPECT_EQ(Expr(-7) % 2, 1);
  EXPECT_EQ(Expr(7) / -2, -4);
  EXPECT_EQ(Expr(7) % -2, -1);
  EXPECT_EQ((4 * n - 1) / 4, n - 1);
  EXPECT_EQ((4 * n - 1) % 4, 3);
}

TEST_F(Simplifier, ReshapesUndoEachOther) {
  for (const Shape& sizes : {Shape{4, 6, 8}, {n, m, 64}, {n, 1, m}, {n + 1, 12, m}, {2, n, 3, m}}) {
    SCOPED_TRACE(join(sizes));
    Order order = row_major(static_cast<int>(sizes.size()));
    Shape at = coordinates(sizes);
    EXPECT_EQ(unflatten(dot(at, dense_strides(sizes)), sizes, order), at);
    Expr flat = Expr::variable(0, product(sizes));
    EXPECT_EQ(dot(unflatten(flat, sizes, order), dense_strides(sizes)), flat);
  }
}

TEST_F(Simplifier, NestedDivisionsMerge) {
  Expr i = Expr::variable(0, 768 * n);
  EXPECT_EQ(i / 64 / 12, i / 768);
  EXPECT_EQ(i % 768 % 64, i % 64);
  EXPECT_EQ(i % 768 / 64, i / 64 % 12);
  EXPECT_EQ(i / 64 % 12 * 64 + i % 64, i % 768);
  EXPECT_EQ(i / 768 % n, i / 768);
}

TEST_F(Simplifier, LanesLeaveDivisionsAndConditions) {
  Expr chunk = Expr::variable(0, 16 * n);
  Expr lane = Expr::variable(1, 8);
  Expr column = 8 * chunk + lane;
  EXPECT_EQ(column / 64, chunk / 8);
  EXPECT_EQ(column % 64, 8 * (chunk % 8) + lane);
  EXPECT_EQ(less(column, 32), less(chunk, 4));
  EXPECT_TRUE(uses_variable(column / 12, 1));
  EXPECT_TRUE(uses_variable(less(column, 30), 1));
}

TEST_F(Simplifier, ConditionsFollowFromRanges) {
  Expr i = Expr::variable(0, n);
  Expr j = Expr::variable(1, m);
  EXPECT_EQ(within(i * m + j, n * m), 1);
  EXPECT_EQ(less(n + i, n), 0);
  EXPECT_EQ(less(i, j) * less(i, j), less(i, j));
  EXPECT_EQ(min(i, n), i);
  EXPECT_EQ(max(n, 2), n);
  EXPECT_TRUE(proves_nonneg(round_up(n, 8) - n));
  EXPECT_TRUE(proves_within(2 * Expr::variable(0, ceil_div(n, 2)), n));
}

TEST_F(Simplifier, HintsProveNothing) {
  EXPECT_FALSE(proves_nonneg(m - n));
  EXPECT_FALSE(proves_multiple(n, 8));
  EXPECT_FALSE(proves_within(Expr::variable(0, n), m));
  EXPECT_FALSE(proves_within(0, maybe_empty));
}

TEST_F(Simplifier, OverflowIsAnError) {
  Expr large = int64_t{1} << 62;
  EXPECT_THROW(large * 2, Overflow);
  EXPECT_THROW(large * n + large * n, Overflow);
}

TEST_F(Simplifier, WrittenLengthCountsRepeats) {
  Expr e = Expr::variable(0, 60);
  for (int k = 0; k < 3; ++k) e = e % 7 * 11 + e / 3 % 13;
  EXPECT_GE(written_length(e), 8);
  EXPECT_EQ(written_length(n % 7 * m + n / 3), 5);
  EXPECT_EQ(written_length(7), 0);
}

/// An expression, with its value at each of some points, worked out with no simplifier.
struct Sampled {
  Expr expr;
  std::vector<int64_t> values;
};

class RandomExpressions {
public:
  static constexpr size_t kPoints = 48;

  explicit RandomExpressions(unsigned seed) : random_(seed) {
    for (auto [name, least] : {std::pair{"a", 1}, {"b", 2}}) {
      Sampled& size = sizes_.emplace_back(Expr::symbol(name, least, 12));
      for (size_t p = 0; p < kPoints; ++p) size.values.push_back(least + below(p % 2 ? 3 : 20));
      leaves_[size.expr] = size.values;
    }
    sizes_.push_back(combine('*', sizes_[0], sizes_[1]));
    sizes_.push_back(combine('*', sizes_[0], number(4)));
    sizes_.push_back(combine('+', sizes_[1], number(1)));
    for (int size : {2, 3, 4, 8, 12}) sizes_.push_back(number(size));
    for (int id = 0; id < 3; ++id) {
      const Sampled& extent = extents_.emplace_back(any_of(sizes_));
      Sampled& variable = variables_.emplace_back(Expr::variable(id, extent.expr));
      // Rules go wrong at the ends of ranges.
      for (int64_t end : extent.values)
        variable.values.push_back(below(2) == 0 ? below(end) : below(2) * (end - 1));
      leaves_[variable.expr] = variable.values;
    }
  }

  Sampled make(int depth) {
    if (depth == 0) {
      Sampled flat = any_of(variables_);
      for (auto k = static_cast<size_t>(below(4)); k < 3; ++k)
        flat = combine('+', combine('*', flat, extents_[k]), variables_[k]);
      return below(8) == 0 ? any_of(sizes_) : flat;
    }
    Sampled x = make(depth - 1);
    Sampled size = any_of(below(2) == 0 ? extents_ : sizes_);
    switch (below(10)) {
    case 0:
    case 1: return combine('/', x, below(8) == 0 ? number(-1 - below(4)) : size);
    case 2:
    case 3: return combine('%', x, below(8) == 0 ? number(-1 - below(4)) : size);
    case 4: {
      Sampled high = combine('/', x, size);
      if (below(2) == 0) high = combine('%', high, any_of(sizes_));
      return combine('+', combine('*', high, size), combine('%', x, size));
    }
    case 5: return combine("+*<>"[below(4)], x, number(below(15) - 5));
    case 6: return combine("*-?"[below(3)], x, size);
    default: {
      char op = "+-*<>?"[below(6)];
      return combine(op, x, make(static_cast<int>(below(op == '*' ? 1 : depth))));
    }
    }
  }

  int64_t at(Expr e, size_t point) const {
    return evaluate(e, [&](const Atom& leaf) { return leaves_.at(Expr(leaf))[point]; });
  }

private:
  int64_t below(int64_t end) { return static_cast<int64_t>(random_() % end); }
  Sampled any_of(const std::vector<Sampled>& items) { return items[below(std::ssize(items))]; }
  static Sampled number(int64_t value) { return {value, std::vector(kPoints, value)}; }

  static Sampled combine(char op, const Sampled& x, const Sampled& y) {
    Sampled result;
    auto each = [&](Expr expr, const auto& plain) {
      result.expr = expr;
      for (size_t p = 0; p < kPoints; ++p) result.values.push_back(plain(x.values[p], y.values[p]));
      return result;
    };
    auto rest = [](int64_t a, int64_t b) { return (a % b + b) % b; };
    switch (op) {
    case '+': return each(x.expr + y.expr, std::plus());
    case '-': return each(x.expr - y.expr, std::minus());
    case '*': return each(x.expr * y.expr, std::multiplies());
    case '/': return each(x.expr / y.expr, [&](auto a, auto b) { return (a - rest(a, b)) / b; });
    case '%': return each(x.expr % y.expr, rest);
    case '<': return each(min(x.expr, y.expr), std::ranges::min);
    case '>': return each(max(x.expr, y.expr), std::ranges::max);
    default: return each(less(x.expr, y.expr), std::less());
    }
  }

  std::mt19937 random_;
  std::vector<Sampled> sizes_, extents_, variables_;
  std::unordered_map<Expr, std::vector<int64_t>> leaves_;
};

/// `e`, put together again from its atoms, with every rule applied once more.
Expr rebuilt(Expr e) {
  Expr sum = 0;
  for (const Term& term : e.terms()) {
    Expr value = term.coefficient;
    for (const Atom* atom : term.factors) {
      Expr a = rebuilt(atom->a);
      Expr b = rebuilt(atom->b);
      value = value * (atom->is_leaf()                 ? Expr(*atom)
                       : atom->kind == Atom::floor_div ? a / b
                       : atom->kind == Atom::mod       ? a % b
                       : atom->kind == Atom::min       ? min(a, b)
                       : atom->kind == Atom::max       ? max(a, b)
                                                       : nonneg(a));
    }
    sum = sum + value;
  }
  return sum;
}

constexpr unsigned kSeeds = 1000;

TEST(RandomExpression, KeepsItsValueAndItsBounds) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    RandomExpressions random(seed);
    auto [e, values] = random.make(static_cast<int>(1 + seed % 4));
    SCOPED_TRACE(str("seed ", seed, ": ", e));
    Expr most = magnitude(e);
    bool is_nonneg = proves_nonneg(e);
    for (size_t p = 0; p < values.size(); ++p) {
      ASSERT_EQ(random.at(e, p), values[p]);
      ASSERT_GE(values[p], is_nonneg ? std::max<int64_t>(e.range().low, 0) : e.range().low);
      ASSERT_LE(values[p], e.range().high);
      ASSERT_LE(std::abs(values[p]), random.at(most, p)) << to_string(most);
    }
  }
}

TEST(RandomExpression, SimplifiesNoFurther) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    Expr e = RandomExpressions(seed).make(static_cast<int>(1 + seed % 4)).expr;
    EXPECT_EQ(rebuilt(e), e) << "seed " << seed;
  }
}

} // namespace
} // namespace hotpass
