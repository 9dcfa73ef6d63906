#include "cpu/llvm.h"

#include <bit>

namespace hotpass::cpu {

std::string type_name(DType dtype, int lanes) {
  std::string element = dtype == DType::boolean ? "i1"
                        : dtype == DType::f64   ? "double"
                        : is_float(dtype)       ? "float"
                                                : str('i', 8 * size_of(dtype));
  return lanes == 0 ? element : str('<', lanes, " x ", element, '>');
}

std::string mangled(DType dtype, int lanes) {
  return str(lanes == 0 ? "" : str('v', lanes),
             is_float(dtype) ? str(widened(dtype)) : type_name(dtype, 0));
}

Register constant(Scalar number, DType dtype, int lanes) {
  number = convert(number, dtype == DType::u8 ? DType::i8 : dtype);
  std::string text = to_string(number);
  if (const auto* real = std::get_if<double>(&number)) {
    char digits[16];
    text.assign(
        digits,
        std::to_chars(digits, digits + sizeof digits, std::bit_cast<uint64_t>(*real), 16).ptr);
    text = str("0x", std::string(16 - text.size(), '0'), text);
  }
  return {lanes == 0 ? text : str("splat (", type_name(dtype, 0), ' ', text, ')'), dtype, lanes};
}

std::string Function::allocate(const std::string& type, int64_t count) {
  std::string name = str("%t", next_++);
  allocations_ += str("  ", name, " = alloca ",
                      count == 1 ? type : str('[', count, " x ", type, ']'), ", align 64\n");
  return name;
}

Register Function::read(const std::string& address, DType dtype, int lanes) {
  return {assign("load ", type_name(dtype, lanes), ", ptr ", address, ", align 1"), dtype, lanes};
}

void Function::write(const std::string& address, const Register& value) {
  line("store ", typed(value), ", ptr ", address, ", align 1");
}

Register Function::binary(std::string_view instruction, const Register& a, const Register& b) {
  return {assign(instruction, ' ', typed(a), ", ", b.text), a.dtype, a.lanes};
}

Register Function::compare(std::string_view instruction, const Register& a, const Register& b) {
  return {binary(instruction, a, b).text, DType::boolean, a.lanes};
}

Register Function::select(const Register& condition, const Register& a, const Register& b) {
  return {assign("select ", typed(condition), ", ", typed(a), ", ", typed(b)), a.dtype, a.lanes};
}

Register Function::cast(std::string_view instruction, const Register& x, DType dtype) {
  return {assign(instruction, ' ', typed(x), " to ", type_name(dtype, x.lanes)), dtype, x.lanes};
}

Register Function::splat(const Register& x, int lanes) {
  if (x.lanes == lanes) return x;
  if (x.text[0] != '%') return {str("splat (", typed(x), ')'), x.dtype, lanes};
  Register first{
      assign("insertelement ", type_name(x.dtype, lanes), " poison, ", typed(x), ", i32 0"),
      x.dtype, lanes};
  return shuffle(first, first, [](int) { return 0; });
}

Register Function::shuffle(const Register& a, const Register& b,
                           const std::function<int(int)>& pick) {
  std::string mask = join(row_major(a.lanes), ", ", [&](int k) { return str("i32 ", pick(k)); });
  return {
      assign("shufflevector ", typed(a), ", ", typed(b), ", <", a.lanes, " x i32> <", mask, '>'),
      a.dtype, a.lanes};
}

Register Function::lane(const Register& x, int k) {
  return x.lanes == 0 ? x : Register{assign("extractelement ", typed(x), ", i32 ", k), x.dtype, 0};
}

Register Function::any(const Register& x) {
  if (x.lanes == 0) return x;
  std::string bits = assign("bitcast ", typed(x), " to i", x.lanes);
  return {assign("icmp ne i", x.lanes, ' ', bits, ", 0"), DType::boolean, 0};
}

std::string Function::call(const std::string& result, const std::string& callee,
                           const std::vector<std::pair<std::string, std::string>>& arguments) {
  declarations_.insert(str("declare ", result, " @", callee, '(',
                           join(arguments, ", ", [](auto& a) { return a.first; }), ')'));
  std::string text =
      str("call ", result, " @", callee, '(',
          join(arguments, ", ", [](auto& a) { return str(a.first, ' ', a.second); }), ')');
  if (result != "void") return assign(text);
  line(text);
  return "";
}

Register Function::call(const std::string& callee, const std::vector<Register>& arguments) {
  std::vector<std::pair<std::string, std::string>> pairs;
  pairs.reserve(arguments.size());
  for (const Register& x : arguments) pairs.emplace_back(type_name(x.dtype, x.lanes), x.text);
  return {call(pairs[0].first, callee, pairs), arguments[0].dtype, arguments[0].lanes};
}

Register Function::intrinsic(std::string_view name, const std::vector<Register>& arguments) {
  return call(str("llvm.", name, '.', mangled(arguments[0].dtype, arguments[0].lanes)), arguments);
}

void Function::when(const Register& condition, const std::function<void()>& body) {
  std::string inside = new_label();
  std::string after = new_label();
  line("br ", typed(condition), ", label %", inside, ", label %", after);
  start(inside);
  body();
  line("br label %", after);
  start(after);
}

void Function::fail_if(const Register& condition, int status) {
  when(condition, [&] {
    line("ret i32 ", status);
    start(new_label());
  });
}

void Function::loop(const Register& begin, const Register& end, int step,
                    const std::function<void(const Register&)>& body) {
  std::string counter = allocate("i64");
  write(counter, begin);
  when(compare("icmp slt", begin, end), [&] {
    std::string top = new_label();
    std::string done = new_label();
    line("br label %", top);
    start(top);
    Register at = read(counter, DType::i64, 0);
    body(at);
    Register next = binary("add", at, constant_like(at, step));
    write(counter, next);
    line("br ", typed(compare("icmp slt", next, end)), ", label %", top, ", label %", done);
    start(done);
  });
}

std::string Function::finish(const std::string& signature) const {
  return str("define i32 ", signature, " nounwind {\n", allocations_, body_, "  ret i32 0\n}\n",
             join(declarations_, "\n"), '\n');
}

} // namespace hotpass::cpu
