#include "templates/attention/cuda/hooks.h"

#include "cuda/codegen/entry.h"
#include "cuda/codegen/hooks.h"

namespace hotpass::cuda {
namespace {

/// A correctly rounded division is a subroutine, which would hold up the tensor cores.
Kernel with_reciprocals(const Kernel& hook) {
  KernelBuilder out(hook.rows, hook.columns);
  out.splice(hook, hook.row(), hook.column(), [&](Id, Instruction& i) -> std::optional<Id> {
    if (i.code != Code::math || i.math != Math::div || i.dtype != DType::f32) return std::nullopt;
    const Instruction divisor = out.kernel.code[i.operands[1]];
    i.math = Math::mul;
    i.operands[1] = divisor.code == Code::constant
                        ? out.constant(1 / std::get<double>(divisor.number), DType::f32)
                        : out.math(Math::recip, DType::f32, i.operands[1]);
    return std::nullopt;
  });
  return pruned(out.kernel);
}

class HookWriter {
public:
  HookWriter(const AttentionHooks& hooks, const AttentionPass& pass, bool general)
      : hooks_(hooks), pass_(pass), is_general_(general),
        adds_terms_(pass.by_keys && pass.gives_k) {}

  HookSource run() {
    function("bool mask_mod", "", hooks_.mask_mod, "true");
    function("float score_mod", ", float score", hooks_.score_mod, "score");
    function("float score_mod_backward", ", float score, float gradient, Term* terms",
             hooks_.score_mod_backward, "gradient");
    const bool checks = hooks_.score_mod && hooks_.score_mod->has(Code::require);
    source_.text = str("namespace flash {\nconstexpr bool kMaskMod = ", hooks_.mask_mod.has_value(),
                       ", kScoreMod = ", hooks_.score_mod.has_value(),
                       ", kChecksIndices = ", checks && pass_.is_forward,
                       ";\nconstexpr int kSums = ", adds_terms_ ? hooks_.sums.size() : 0,
                       ", kHookWords = ", first_size() + source_.sizes.size() + 1,
                       ";\nconstexpr u64 kSumsByQuery = ", by_query_, ", kSumsByKey = ", by_key_,
                       ";\n", functions_, "}\n");
    return std::move(source_);
  }

private:
  size_t first_size() const { return hooks_.sums.size() + hooks_.captures.size(); }

  void function(std::string_view name, std::string_view parameters,
                const std::optional<Kernel>& hook, std::string_view otherwise) {
    functions_ += str("DEVICE ", name, "(const u64* words, Site at", parameters, ") {\n");
    result_ = otherwise;
    if (hook) {
      has_even_keys_ = proves_multiple(hook->columns, 2);
      kernel_ = lower(with_reciprocals(*hook), pass_.by_keys ? 1 : pass_.columns,
                      is_general_ ? DType::i64 : DType::i32);
      const HookPrinter printer({kernel_.code.begin(), kernel_.code.end()});
      functions_ += printer.print([&](Id id, const Instruction& i) {
        return i.code == Code::store ? give(kernel_.code[id]) : define(printer, id);
      });
    }
    functions_ += str("    return ", result_, ";\n}\n");
  }

  static std::string scalar(Id id) { return HookPrinter::array(id) + "[0]"; }

  /// The first result is returned. The others are terms and their positions in turn.
  std::string give(const Operation& store) {
    const Id value = store.operands[1];
    if (store.buffer == 0) result_ = scalar(value);
    if (store.buffer == 0 || !adds_terms_) return "";
    const int sum = (store.buffer - 1) / 2;
    if (store.buffer % 2 == 1) return str("    terms[", sum, "].value = ", scalar(value), ";\n");
    by_query_ |= uint64_t{kernel_.code[value].by_row} << sum;
    by_key_ |= uint64_t{kernel_.code[value].by_column} << sum;
    return str("    terms[", sum, "].address = reinterpret_cast<float*>(words[", sum, "]) + ",
               scalar(value), ";\n");
  }

  std::string define(const HookPrinter& printer, Id id) {
    constexpr std::string_view kInputs[] = {"at.batch", "at.head", "score", "gradient"};
    const Operation& op = kernel_.code[id];
    switch (op.code) {
    case Code::input: return printer.define(id, kInputs[op.buffer]);
    case Code::row: return printer.define(id, "at.query");
    case Code::chunk: return printer.define(id, "at.chunk");
    case Code::lane: return printer.define(id, "at.even + at.odd");
    case Code::size: return printer.define(id, str("words[", size_word(op.buffer), ']'));
    case Code::load: return printer.define(id, load(op));
    case Code::require: {
      const std::string check = str("    REQUIRE(!at.is_inside || ", scalar(op.operands[0]), ", ",
                                    cuda::quoted(op.failure.message), ");\n");
      return (pass_.is_forward ? check : "") + printer.define(id, scalar(op.operands[1]));
    }
    default: fail<InternalError>("attention cannot run this hook");
    }
  }

  size_t size_word(int number) {
    Shape& sizes = source_.sizes;
    auto known = std::ranges::find(sizes, kernel_.sizes[number]);
    if (known == sizes.end()) known = sizes.insert(known, kernel_.sizes[number]);
    return first_size() + (known - sizes.begin());
  }

  std::string load(const Operation& op) {
    std::string guard = (pass_.by_keys ? op.by_row : op.by_column) ? "at.is_inside" : "true";
    if (op.operands[1] != kNone) guard += " && " + scalar(op.operands[1]);
    const std::string first = str("reinterpret_cast<const ", op.dtype, "*>(words[",
                                  hooks_.sums.size() + op.buffer, "]) + ", scalar(op.operands[0]));
    if (!op.has_adjacent_lanes()) return str("fetch(", first, ", ", guard, ')');
    const bool pairs = op.access == Access::aligned && !is_general_ && !pass_.by_keys &&
                       size_of(op.dtype) <= 4 && op.operands[1] == kNone && has_even_keys_;
    if (!pairs) return str("fetch(", first, " + at.even + at.odd, ", guard, ')');
    source_.aligned.push_back(op.buffer);
    return str("fetch_of_pair(", first, " + at.even, at.odd, at.is_pair_inside)");
  }

  const AttentionHooks& hooks_;
  const AttentionPass& pass_;
  bool is_general_, adds_terms_, has_even_keys_ = false;
  LoweredKernel kernel_; ///< The hook that is being printed.
  std::string result_, functions_;
  uint64_t by_query_ = 0, by_key_ = 0; ///< A bit for each sum whose position varies that way.
  HookSource source_;
};

} // namespace

HookSource print_hooks(const AttentionHooks& hooks, const AttentionPass& pass, bool general) {
  return HookWriter(hooks, pass, general).run();
}

} // namespace hotpass::cuda
