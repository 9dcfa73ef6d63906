#include "templates/gemm/epilogue.h"

#include "cuda/codegen/hooks.h"
#include "kernel/hook.h"
#include "templates/gemm/parameters.h"

namespace hotpass::cuda::gemm {
namespace {

static_assert(kStripRows == kWarpRows && kStripColumns == kPanelColumns);

// The sums leave few registers, and there are few warps to share the arithmetic.
constexpr int kMostLoadedBytes = 16, kMostCost = 160, kCostliestMath = 16, kCostOfDraw = 24;
/// Up to this many bytes for each element, the next turn's are loaded during this one.
constexpr int kFewLoadedBytes = 6;

/// For each instruction, whether it is one that `is_root` or an input of one, at any depth.
template <class Test> std::vector<bool> needed_by(const LoweredKernel& kernel, Test is_root) {
  std::vector<bool> needed(kernel.code.size());
  for (size_t id = needed.size(); id-- > 0;) {
    const Operation& op = kernel.code[id];
    needed[id] = needed[id] || is_root(op);
    // What a column reduction or a load needs is computed at another time.
    if (needed[id] && (is_root(op) || (op.code != Code::reduce_column && op.code != Code::load)))
      for_each_input(op, [&](Id input) { needed[input] = true; });
  }
  return needed;
}

bool is_load(const Operation& op) { return op.code == Code::load; }
bool ends_strip(const Operation& op) { return op.code == Code::store && op.level == Level::column; }

int loaded_bytes(const LoweredKernel& kernel) {
  int bytes = 0;
  for (const Operation& op : kernel.code)
    bytes += is_load(op) && op.has_adjacent_lanes() ? size_of(op.dtype) : 0;
  return bytes;
}

/// Whether the registers hold the inputs and the temporaries of two runs.
bool fits_twice(const LoweredKernel& kernel) {
  const bool is_simple = std::ranges::none_of(kernel.code, [](const Operation& op) {
    return op.code == Code::math && is_float(op.dtype) && info(op.math).cost > 1;
  });
  return loaded_bytes(kernel) <= (is_simple ? 4 : 2);
}

/// Whether the elements of a store go out one by one.
bool is_unaligned(const Operation& store) {
  return store.access == Access::contiguous || store.operands[2] != kNone;
}

/// A lane reaches a whole run or one value, at positions that it knows a turn ahead.
bool can_reach(const LoweredKernel& kernel, const Operation& op) {
  if (is_load(op)) {
    const bool guards_lanes = op.operands[1] != kNone && kernel.code[op.operands[1]].by_lane;
    return !guards_lanes && (op.access == Access::aligned || op.access == Access::uniform);
  }
  if (op.scattered || op.math != Math::second) return false;
  if (op.level == Level::row) return op.access == Access::uniform && op.dtype == DType::f32;
  return op.has_adjacent_lanes() && (!is_unaligned(op) || size_of(op.dtype) == 2);
}

/// In the units of `MathInfo::cost`. Nothing if it cannot be part of an epilogue.
std::optional<int> cost_of(const Node& gemm, const Instruction& i) {
  switch (i.code) {
  case Code::math:
    return info(i.math).cost <= kCostliestMath ? std::optional(info(i.math).cost) : std::nullopt;
  case Code::random: return kCostOfDraw;
  case Code::reduce_column:
    // A group's rows start anywhere, so its strips do not line up with the partial results.
    if (gemm.op == Op::grouped_matmul) return std::nullopt;
    [[fallthrough]];
  case Code::reduce_row:
  case Code::sum_exp: return i.dtype == DType::f32 ? std::optional(2) : std::nullopt;
  case Code::constant:
  case Code::index:
  case Code::argument:
  case Code::input:
  case Code::load:
  case Code::store: return 0;
  default: return std::nullopt;
  }
}

class EpilogueWriter {
public:
  EpilogueWriter(const Kernel& epilogue, bool general)
      : kernel_(lower(epilogue, kRun, general ? DType::i64 : DType::i32)),
        printer_({kernel_.code.begin(), kernel_.code.end()}),
        source_{.buffers = buffers_of(epilogue), .sizes = kernel_.sizes} {}

  EpilogueSource run() {
    const std::string addresses = print(is_load, [](Id) { return ""; });
    std::string inputs, fetches, prefetches, totals;
    for (Id id = 0; id < std::ssize(kernel_.code); ++id) {
      const Operation& op = kernel_.code[id];
      if (op.code == Code::reduce_column)
        totals += str("  ColumnTotals<", combiner(op.math), "> totals", id, '{', start(op), "};\n");
      if (!is_load(op)) continue;
      const std::string guard = op.operands[1] == kNone ? "true" : first(op.operands[1]);
      inputs += str(op.has_adjacent_lanes() ? "  Run<" : "  Single<", op.dtype, "> in", id, ";\n");
      fetches += str("    in", id, ".fetch(", address(op), ", ", guard, ");\n");
      if (op.by_row) prefetches += str("    if (", guard, ") prefetch(", address(op), ");\n");
      if (op.has_adjacent_lanes()) source_.aligned.push_back(word_of(op));
    }
    auto is_in_turn = [](const Operation& op) {
      return op.code == Code::reduce_column || (op.code == Code::store && !ends_strip(op));
    };
    constexpr std::string_view kSpot = "(const u64* words, Spot spot";
    source_.text = str(
        "namespace gemm {\nstruct Inputs {\n  static constexpr bool kAreFew = ",
        loaded_bytes(kernel_) <= kFewLoadedBytes, ", kFitTwice = ", fits_twice(kernel_), ";\n",
        inputs, "  DEVICE void fetch", kSpot, ") {\n", addresses, fetches,
        "  }\n  static DEVICE void prefetch_at", kSpot, ") {\n", addresses, prefetches,
        "  }\n};\nstruct Epilogue {\n  static constexpr bool kReducesColumns = ", !totals.empty(),
        ";\n", totals, "  DEVICE void apply", kSpot,
        ", const Inputs& inputs, const Run<Result>* result, StripRow* spare) {\n",
        print(is_in_turn, [&](Id id) { return in_turn(id); }), "  }\n  DEVICE void finish_strip",
        kSpot, ") {\n", print(ends_strip, [&](Id id) { return at_end_of_strip(id); }),
        "  }\n};\n}\n");
    return std::move(source_);
  }

private:
  /// The statements that the roots need. `rest` gives those that are neither arithmetic nor part
  /// of a position.
  template <class Test, class Rest> std::string print(Test is_root, Rest rest) const {
    const std::vector<bool> needed = needed_by(kernel_, is_root);
    auto bind = [&](Id id, const Instruction& i) -> std::string {
      switch (i.code) {
      case Code::row: return printer_.define(id, "spot.row");
      case Code::chunk: return printer_.define(id, "spot.column / kRun");
      case Code::lane: return printer_.define(id, "l");
      case Code::size:
        return printer_.define(id, str("words[", source_.buffers.size() + i.buffer, ']'));
      default: return rest(id);
      }
    };
    return printer_.print(bind, [&](Id id) { return needed[id]; });
  }

  std::string in_turn(Id id) const {
    const Operation& op = kernel_.code[id];
    const std::string declared = printer_.declare(id);
    const std::string values = HookPrinter::array(id);
    const std::string operand = HookPrinter::array(op.operands[0]);
    switch (op.code) {
    case Code::input: return str(declared, "result[", op.buffer, "].open(", values, ");\n");
    case Code::load: return str(declared, "inputs.in", id, ".open(", values, ");\n");
    case Code::reduce_row:
      return str(declared, "across_strip<", combiner(op.math), ">(", values, ", ", operand,
                 ", spot, ", start(op), ");\n");
    case Code::sum_exp:
      return str(declared, "sum_exponentials(", values, ", ", operand, ", ", first(op.operands[1]),
                 ", spot);\n");
    case Code::reduce_column: return str("    totals", id, ".add(", operand, ", spot);\n");
    default: return store(op);
    }
  }

  std::string at_end_of_strip(Id id) const {
    if (kernel_.code[id].code == Code::store) return store(kernel_.code[id]);
    return str(printer_.declare(id), "totals", id, ".take(", HookPrinter::array(id), ");\n");
  }

  std::string store(const Operation& op) const {
    const auto [position, value, guards] = op.operands;
    if (op.level == Level::row) {
      return str("    store_if(spot.is_inside && lane() % kStripLanes == 0, ", address(op), ", ",
                 first(value), ");\n");
    }
    // A run that is already as memory has it is not unpacked and packed.
    const Operation& stored = kernel_.code[value];
    const std::string run = stored.code == Code::input && stored.dtype == op.dtype
                                ? str("result[", stored.buffer, ']')
                                : str("Run<", op.dtype, ">::of(", HookPrinter::array(value), ')');
    if (!is_unaligned(op)) {
      return str("    ", run, ".write(", address(op), ", spot.is_inside",
                 ends_strip(op) ? " && lane() < kStripLanes" : "", ");\n");
    }
    return str("    ", run, ".write_unaligned(", address(op), ", ",
               guards == kNone ? "spot.is_inside ? 255 : 0"
                               : str("bits_of(", HookPrinter::array(guards), ", spot)"),
               ", spare);\n");
  }

  static std::string first(Id id) { return HookPrinter::array(id) + "[0]"; }
  static std::string start(const Operation& op) {
    return literal(identity(op.math, op.dtype), op.dtype);
  }
  size_t word_of(const Operation& access) const {
    return std::ranges::find(source_.buffers, access.buffer) - source_.buffers.begin();
  }
  std::string address(const Operation& access) const {
    return str("reinterpret_cast<", access.dtype, "*>(words[", word_of(access), "]) + ",
               kernel_.index_type == DType::i32 ? "u32(" : "(", first(access.operands[0]), ')');
  }

  const LoweredKernel kernel_;
  const HookPrinter printer_;
  EpilogueSource source_;
};

} // namespace

bool accepts_epilogue(const Node& gemm, const Kernel& epilogue) {
  int total = 0;
  for (const Instruction& i : epilogue.code) {
    const std::optional<int> cost = cost_of(gemm, i);
    if (!cost) return false;
    total += *cost;
  }
  if (total > kMostCost) return false;

  const LoweredKernel kernel = lower(epilogue, kRun, DType::i32);
  const std::vector<bool> addresses = needed_by(kernel, is_load);
  for (Id id = 0; id < std::ssize(kernel.code); ++id) {
    const Operation& op = kernel.code[id];
    bool waits_for_data = false;
    if (addresses[id]) {
      for_each_input(op, [&](Id input) { waits_for_data |= is_load(kernel.code[input]); });
      waits_for_data |= op.code == Code::input;
    }
    if (waits_for_data || (op.is_access() && !can_reach(kernel, op))) return false;
  }
  // An unaligned store takes the strip's first position for all, and the 16-bit staging buffer.
  auto can_shift = [&](const Instruction& i) {
    if (i.code != Code::store || i.level != Level::element) return true;
    const Expr position = position_of(epilogue, i);
    return (is_half(gemm.type().dtype) && !uses_variable(position - epilogue.column(), kColumn));
  };
  const bool has_unaligned = std::ranges::any_of(
      kernel.code, [](const Operation& op) { return op.code == Code::store && is_unaligned(op); });
  return (!has_unaligned || std::ranges::all_of(epilogue.code, can_shift)) &&
         loaded_bytes(kernel) <= kMostLoadedBytes &&
         buffers_of(epilogue).size() + kernel.sizes.size() <= kMostWords;
}

EpilogueSource print_epilogue(const Kernel& epilogue, bool general) {
  return EpilogueWriter(epilogue, general).run();
}

} // namespace hotpass::cuda::gemm
