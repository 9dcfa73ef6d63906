#include "cpu/codegen.h"

#include "cpu/arithmetic.h"
#include "cpu/scans.h"
#include "kernel/scan.h"
#include "kernel/schedule.h"

namespace hotpass::cpu {
namespace {

Register integer(int64_t value) { return constant(value, DType::i64); }

class Generator {
public:
  explicit Generator(const KernelSpec& spec)
      : spec_(spec), lanes_(spec.tiling.lanes), kernel_(lower(spec.kernel, lanes_, DType::i64)),
        schedule_(make_schedule(kernel_, false)), values_(kernel_.code.size()),
        memory_(kernel_.code.size()), scans_(kernel_.code.size()) {}

  KernelSource run() {
    read_arguments();
    auto [top, bottom] = share(values_[kernel_.rows], "y", 1);
    std::tie(left_, right_) = share(values_[kernel_.columns], "x", lanes_);
    std::vector<Id> sums;
    for (Id id = 0; id < std::ssize(kernel_.code); ++id) {
      if (at(id).code != Code::reduce_column) continue;
      int64_t columns = spec_.kernel.is_rowwise() ? spec_.kernel.columns.hint() : kWidestColumnTile;
      memory_[id] = f_.allocate(type_name(at(id).dtype, lanes_), columns / lanes_ + 2);
      sums.push_back(id);
    }
    if (!sums.empty()) {
      sweep([&] {
        for (Id id : sums) f_.write(column_sum(id), start_of(at(id)));
      });
    }
    for (Id id = 0; id < std::ssize(kernel_.code); ++id) {
      if (at(id).combiner) allocate_carry(id);
    }
    f_.loop(top, bottom, 1, [&](const Register& row) {
      row_ = row;
      for (const Schedule::Phase& phase : schedule_.phases) write_phase(phase);
    });
    if (!sums.empty()) {
      sweep([&] {
        for (Id id : sums) values_[id] = f_.read(column_sum(id), at(id).dtype, lanes_);
        for (Id id : schedule_.epilogue) write(id, at(id));
      });
    }
    source_.text = f_.finish(
        str('@', spec_.name, "(ptr %buffers, ptr %sizes, i64 %x, i64 %y, i64 %xs, i64 %ys)"));
    source_.sizes = kernel_.sizes;
    return std::move(source_);
  }

private:
  const Operation& at(Id id) const { return kernel_.code[id]; }
  Register start_of(const Operation& op) const {
    return constant(identity(op.math, op.dtype), op.dtype, lanes_);
  }
  Register vector(Id id) { return f_.splat(values_[id], lanes_); }
  Register combine(const Operation& op, const Register& a, const Register& b) {
    return apply(f_, op.math, op.dtype, {a, b});
  }

  void read_arguments() {
    for (size_t k = 0; k < spec_.parameters.size(); ++k) {
      buffers_.push_back(
          f_.assign("load ptr, ptr ", f_.assign("getelementptr ptr, ptr %buffers, i64 ", k)));
    }
    for (Id id = 0; id < std::ssize(kernel_.code); ++id) {
      const Operation& op = at(id);
      if (op.code == Code::constant) values_[id] = constant(op.number, op.dtype);
      if (op.code == Code::size)
        values_[id] =
            f_.read(f_.assign("getelementptr i64, ptr %sizes, i64 ", op.buffer), DType::i64, 0);
    }
  }

  /// This block's range of `total`, along the grid's `axis`. It starts at a multiple of `unit`.
  std::pair<Register, Register> share(const Register& total, std::string_view axis, int unit) {
    const Expr& blocks = axis == "x" ? spec_.tiling.grid_across : spec_.tiling.grid_down;
    if (blocks == 1) return {integer(0), total};
    Register divisor = f_.binary("mul", {str('%', axis, 's')}, integer(unit));
    Register units =
        f_.binary("udiv", f_.binary("add", total, f_.binary("sub", divisor, integer(1))), divisor);
    Register width = f_.binary("mul", units, integer(unit));
    Register begin = f_.binary("mul", width, {str('%', axis)});
    return {begin, f_.intrinsic("smin", {f_.binary("add", begin, width), total})};
  }

  Register lane_numbers() const {
    return {str('<', join(row_major(lanes_), ", ", [](int k) { return str("i64 ", k); }), '>'),
            DType::i64, lanes_};
  }

  /// Runs `body` for each chunk of this block's columns: the whole ones, then a short one.
  void sweep(const std::function<void()>& body) {
    auto run = [&](const Register& column) {
      column_ = column;
      body();
    };
    Register whole = kernel_.has_tail ? f_.binary("and", right_, integer(-lanes_)) : right_;
    f_.loop(left_, whole, lanes_, run);
    if (!kernel_.has_tail) return;
    Register start = f_.intrinsic("smax", {whole, left_});
    f_.when(f_.compare("icmp slt", start, right_), [&] {
      tail_ =
          f_.compare("icmp slt", lane_numbers(), f_.splat(f_.binary("sub", right_, start), lanes_));
      run(start);
      tail_.reset();
    });
  }

  std::string column_sum(Id id) {
    return f_.assign("getelementptr ", type_name(at(id).dtype, 0), ", ptr ", memory_[id], ", ",
                     typed(f_.binary("sub", column_, left_)));
  }

  void write_phase(const Schedule::Phase& phase) {
    for (Id id : phase.setup) write(id, at(id));
    for (Id id : phase.sweep) {
      if (at(id).code != Code::reduce_row) continue;
      memory_[id] = f_.allocate(type_name(at(id).dtype, lanes_));
      f_.write(memory_[id], start_of(at(id)));
    }
    if (phase.sweep.empty()) return;
    sweep([&] {
      for (Id id : phase.sweep)
        at(id).code == Code::reduce_column ? accumulate(column_sum(id), at(id)) : write(id, at(id));
    });
    for (Id id : phase.sweep) {
      if (at(id).code != Code::reduce_row) continue;
      Register total = f_.read(memory_[id], at(id).dtype, lanes_);
      for (int gap = lanes_ / 2; gap > 0; gap /= 2) {
        total = combine(at(id), total, f_.shuffle(total, total, [&](int k) { return k ^ gap; }));
      }
      values_[id] = f_.lane(total, 0);
    }
  }

  /// The operand of a reduction, with nothing from the lanes past the row's end.
  Register term(const Operation& op) {
    Register value = vector(op.operands[0]);
    return tail_ ? f_.select(*tail_, value, start_of(op)) : value;
  }

  void accumulate(const std::string& address, const Operation& op) {
    Register sum = f_.read(address, op.dtype, lanes_);
    f_.write(address, combine(op, term(op), sum));
  }

  /// Where a member is kept until the next chunk of its row, or until the next row.
  std::string carry_of(Id id, size_t member, DType dtype) {
    const std::string& memory = scans_[id].carry[member];
    if (at(id).code == Code::scan_row) return memory;
    Register chunk = f_.binary("udiv exact", f_.binary("sub", column_, left_), integer(lanes_));
    return f_.assign("getelementptr ", type_name(dtype, lanes_), ", ptr ", memory, ", ",
                     typed(chunk));
  }

  /// The first element ignores its carry, but LLVM must not see arithmetic on undefined values.
  void allocate_carry(Id id) {
    const bool is_down = at(id).code == Code::scan_column;
    for (Id link : tuple_of(kernel_.code, id)) {
      const Register zero = constant(int64_t{0}, at(link).dtype, lanes_);
      std::vector<std::string>& carry = scans_[id].carry;
      carry.push_back(
          f_.allocate(type_name(zero.dtype, lanes_), is_down ? kWidestColumnTile / lanes_ + 2 : 1));
      auto clear = [&] { f_.write(carry_of(id, carry.size() - 1, zero.dtype), zero); };
      is_down ? sweep(clear) : clear();
    }
  }

  void scan(Id id, const Operation& op) {
    const bool is_down = op.code == Code::scan_column;
    Tuple x;
    Tuple carry;
    std::vector<std::string> addresses;
    for (Id link : tuple_of(kernel_.code, id)) {
      addresses.push_back(carry_of(id, x.size(), at(link).dtype));
      carry.push_back(f_.read(addresses.back(), at(link).dtype, lanes_));
      x.push_back(vector(at(link).operands[0]));
    }
    if (!is_down) x = scan_lanes(f_, *op.combiner, x, lane_numbers());
    const Register is_first = f_.compare("icmp eq", is_down ? row_ : column_, integer(0));
    x = scans_[id].value = continue_scan(f_, *op.combiner, is_first, carry, x);
    auto last = [&](int) { return lanes_ - 1; };
    for (size_t k = 0; k < x.size(); ++k)
      f_.write(addresses[k], is_down ? x[k] : f_.shuffle(x[k], x[k], last));
  }

  void write(Id id, const Operation& op) {
    std::vector<Register> x;
    bool takes_operands_alike = op.code == Code::math || op.code == Code::quotient ||
                                op.code == Code::remainder || op.code == Code::require;
    for (Id operand : op.operands) {
      if (operand != kNone && takes_operands_alike)
        x.push_back(op.by_lane ? vector(operand) : values_[operand]);
    }
    Register& result = values_[id];
    switch (op.code) {
    case Code::row: result = row_; break;
    case Code::chunk: result = f_.binary("udiv exact", column_, integer(lanes_)); break;
    case Code::lane: result = lane_numbers(); break;
    case Code::part: result = {spec_.tiling.split == Code::reduce_row ? "%x" : "%y"}; break;
    case Code::math: result = apply(f_, op.math, op.dtype, x); break;
    case Code::quotient: result = f_.binary("udiv", x[0], x[1]); break;
    case Code::remainder: result = f_.binary("urem", x[0], x[1]); break;
    case Code::random: {
      Register counter = op.by_lane ? vector(op.operands[1]) : values_[op.operands[1]];
      result = uniform(f_, values_[op.operands[0]], counter,
                       f_.splat(values_[op.operands[2]], counter.lanes));
      break;
    }
    case Code::require: {
      Register fails = f_.binary("xor", x[0], constant_like(x[0], 1));
      source_.failures.push_back(op.failure);
      f_.fail_if(f_.any(tail_ && op.by_lane ? f_.binary("and", fails, *tail_) : fails),
                 static_cast<int>(source_.failures.size()));
      result = x[1];
      break;
    }
    case Code::load: result = from_memory(f_, load(op, op.operands[1]), op.dtype); break;
    case Code::store: store(op); break;
    case Code::reduce_row: accumulate(memory_[id], op); break;
    case Code::scan_row:
    case Code::scan_column: scan(id, op); break;
    case Code::member: result = scans_[op.operands[0]].value[op.buffer]; break;
    default: break;
    }
  }

  /// One pointer, or one for each lane if the access is scattered: its type and its name.
  std::pair<std::string, std::string> address(const Operation& op) {
    bool each = op.access == Access::scattered;
    Register position = each ? vector(op.operands[0]) : values_[op.operands[0]];
    return {each ? str('<', lanes_, " x ptr>") : "ptr",
            f_.assign("getelementptr ", type_name(memory_type(op.dtype), 0), ", ptr ",
                      buffers_[op.buffer], ", ", typed(position))};
  }

  /// The lanes that an access touches, unless that is all of them.
  std::optional<Register> mask(const Operation& op, Id guard) {
    if (guard == kNone)
      return op.access == Access::scattered
                 ? tail_.value_or(constant(int64_t{1}, DType::boolean, lanes_))
                 : tail_;
    return tail_ ? f_.binary("and", vector(guard), *tail_) : vector(guard);
  }

  std::string masked(const Operation& op, std::string_view side_by_side,
                     std::string_view each) const {
    bool scattered = op.access == Access::scattered;
    return str("llvm.masked.", scattered ? each : side_by_side, '.',
               mangled(memory_type(op.dtype), lanes_), scattered ? str(".v", lanes_, "p0") : ".p0");
  }

  Register load(const Operation& op, Id guard) {
    DType dtype = memory_type(op.dtype);
    auto pointer = address(op);
    if (op.code == Code::load && op.access == Access::uniform) {
      if (guard == kNone) return f_.read(pointer.second, dtype, 0);
      // Where the guard is false, read something harmless and drop it.
      std::string safe =
          f_.assign("select ", typed(values_[guard]), ", ptr ", pointer.second, ", ptr %buffers");
      return f_.select(values_[guard], f_.read(safe, dtype, 0), constant(int64_t{0}, dtype));
    }
    auto active = mask(op, guard);
    if (!active) return f_.read(pointer.second, dtype, lanes_);
    std::string type = type_name(dtype, lanes_);
    return {f_.call(type, masked(op, "load", "gather"),
                    {pointer,
                     {"i32", "1"},
                     {type_name(DType::boolean, lanes_), active->text},
                     {type, "zeroinitializer"}}),
            dtype, lanes_};
  }

  void store(const Operation& op) {
    if (op.level == Level::row)
      return f_.write(address(op).second, to_memory(f_, values_[op.operands[1]], op.dtype));
    // No other task writes these positions, and the tiling keeps lanes apart, so nothing is atomic.
    Register value = vector(op.operands[1]);
    if (op.math != Math::second) value = combine(op, load(op, kNone), value);
    value = to_memory(f_, value, op.dtype);
    auto active = mask(op, kNone);
    if (!active) return f_.write(address(op).second, value);
    f_.call("void", masked(op, "store", "scatter"),
            {{type_name(value.dtype, lanes_), value.text},
             address(op),
             {"i32", "1"},
             {type_name(DType::boolean, lanes_), active->text}});
  }

  const KernelSpec& spec_;
  int lanes_;
  LoweredKernel kernel_;
  Schedule schedule_;
  KernelSource source_;
  Function f_;
  std::vector<Register> values_;
  std::vector<std::string> memory_; ///< The accumulator of each reduction.
  struct Scan {
    std::vector<std::string> carry; ///< The stack memory of each member.
    Tuple value;
  };
  std::vector<Scan> scans_;
  std::vector<std::string> buffers_;
  Register left_, right_, row_, column_;
  std::optional<Register> tail_; ///< The lanes in use, while the short chunk is being written.
};

} // namespace

KernelSource generate(const KernelSpec& spec) { return Generator(spec).run(); }

} // namespace hotpass::cpu
