#pragma once

#include <set>

#include "ir/math.h"

// A thin writer of LLVM's text form.
namespace hotpass::cpu {

/// An SSA value: a scalar, or a vector if it has lanes.
struct Register {
  std::string text;
  DType dtype = DType::i64;
  int lanes = 0;
};

/// A narrow float is a `float` in a register, and a bool an `i1`.
std::string type_name(DType dtype, int lanes);
/// The suffix of an overloaded intrinsic, such as "v16f32".
std::string mangled(DType dtype, int lanes);
inline std::string typed(const Register& x) {
  return str(type_name(x.dtype, x.lanes), ' ', x.text);
}

Register constant(Scalar number, DType dtype, int lanes = 0);
inline Register constant_like(const Register& x, double number) {
  return constant(number, x.dtype, x.lanes);
}

class Function {
public:
  /// Writes `%new = parts...`, and gives its name.
  template <class... Parts> std::string assign(const Parts&... parts) {
    std::string name = str("%t", next_++);
    line(name, " = ", parts...);
    return name;
  }
  template <class... Parts> void line(const Parts&... parts) { body_ += str("  ", parts..., '\n'); }

  /// Stack memory for `count` values of a type. LLVM turns a single one into a register.
  std::string allocate(const std::string& type, int64_t count = 1);
  Register read(const std::string& address, DType dtype, int lanes);
  void write(const std::string& address, const Register& value);

  Register binary(std::string_view instruction, const Register& a, const Register& b);
  Register compare(std::string_view instruction, const Register& a, const Register& b);
  Register select(const Register& condition, const Register& a, const Register& b);
  Register cast(std::string_view instruction, const Register& x, DType dtype);
  /// `x` in each of `lanes` lanes, unless it is a vector already.
  Register splat(const Register& x, int lanes);
  /// Lane `k` of the result is lane `pick(k)` of `a` followed by `b`.
  Register shuffle(const Register& a, const Register& b, const std::function<int(int)>& pick);
  Register lane(const Register& x, int k);
  /// Whether any lane is true.
  Register any(const Register& x);

  /// Declares and calls a function. Each argument is a type and a value. Gives the result's name.
  std::string call(const std::string& result, const std::string& callee,
                   const std::vector<std::pair<std::string, std::string>>& arguments);
  /// Calls a function that gives the type of its first argument.
  Register call(const std::string& callee, const std::vector<Register>& arguments);
  Register intrinsic(std::string_view name, const std::vector<Register>& arguments);

  void when(const Register& condition, const std::function<void()>& body);
  void fail_if(const Register& condition, int status);
  /// Runs `body` for `begin`, `begin + step`, ... below `end`.
  void loop(const Register& begin, const Register& end, int step,
            const std::function<void(const Register&)>& body);

  /// The whole module. The function returns 0 unless it fails.
  std::string finish(const std::string& signature) const;

private:
  std::string new_label() { return str('b', next_++); }
  void start(const std::string& label) { body_ += label + ":\n"; }

  std::string allocations_, body_;
  std::set<std::string> declarations_;
  int next_ = 0;
};

} // namespace hotpass::cpu
