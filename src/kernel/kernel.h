#pragma once

#include <array>
#include <memory>

#include "ir/math.h"
#include "kernel/failure.h"

namespace hotpass {

/// The ids of the variables in a kernel's index expressions.
enum KernelVariable : uint8_t {
  kRow,
  kColumn,
  kPart, ///< Which share of a split reduction this is.
  kLane,
  kFirstLoaded, ///< Variable `kFirstLoaded + k` is the value of instruction `k`.
};

/// How often something is done: for each element of the domain, each row, or each column.
enum class Level : uint8_t { element, row, column };

enum class Code : uint8_t {
  constant,
  index,         ///< `expr`.
  argument,      ///< `expr`, passed at launch, so that kernels that differ in it share their code.
  math,          ///< `math` of the operands.
  load,          ///< (position, guard): the element of `buffer`, or zero if the guard is false.
  random,        ///< (key, position / 4, position % 4): uniform in [0, 1).
  require,       ///< (condition, value): the value. The kernel fails if the condition is false.
  reduce_row,    ///< (value), combined over the row by `math`.
  sum_exp,       ///< (value, its row's maximum): the row's sum of exp(value - maximum).
  reduce_column, ///< (value), combined over the column.
  tuple,         ///< (value, the tuple so far): the members of a scan. See kernel/scan.h.
  scan_row,      ///< (tuple), combined from the start of the row to here.
  scan_column,   ///< (tuple), combined from the top of the column to here.
  member,        ///< (scan): member number `buffer` of its result.
  store,         ///< (position, value), and in a hook maybe a guard. A `math` other than `second`
                 ///< combines it atomically.
  input,         ///< In a hook: the value that its template numbers `buffer`.
  // Lowering replaces `index` by arithmetic on these.
  row,
  chunk, ///< The column, divided by the number of lanes.
  lane,
  part,
  size,      ///< Size parameter number `buffer`.
  quotient,  ///< Of a non-negative and a positive integer.
  remainder, ///< Likewise.
};

/// The position of an instruction in its kernel.
using Id = int;
constexpr Id kNone = -1;

struct Kernel;

/// A narrow float is held in an f32 that has been rounded to it.
struct Instruction {
  Code code = Code::constant;
  DType dtype = DType::i64;
  Math math = Math::second;
  std::array<Id, 3> operands{kNone, kNone, kNone};
  int buffer = -1;
  Expr expr;
  Scalar number;
  Level level = Level::element;           ///< Of a store or a require.
  bool scattered = false;                 ///< Of a store: several elements may go to one position.
  Failure failure;                        ///< Of a require.
  std::shared_ptr<const Kernel> combiner; ///< Of a scan.

  bool is_access() const { return code == Code::load || code == Code::store; }
  bool is_sink() const { return code == Code::store || code == Code::require; }
};

/// Straight-line code in SSA form that runs for each element of a `rows` by `columns` domain.
/// Vectors run along a row. It says nothing of threads or loops, so both back ends share it.
struct Kernel {
  Expr rows = 1;
  Expr columns = 1;
  std::vector<Instruction> code;

  Expr row() const { return Expr::variable(kRow, rows); }
  Expr column() const { return Expr::variable(kColumn, columns); }
  bool has(Code wanted) const;
  /// Whether a row must be walked as a whole.
  bool is_rowwise() const { return has(Code::reduce_row) || has(Code::scan_row); }
  /// Whether a column has a value that passes from row to row.
  bool is_columnwise() const { return has(Code::reduce_column) || has(Code::scan_column); }
  bool scatters() const;
};

std::string to_string(const Kernel& kernel);

/// The position of a load or a store.
Expr position_of(const Kernel& kernel, const Instruction& access);

/// Calls `visit` with each instruction that `instruction` reads, those in its expression included.
void for_each_input(const Instruction& instruction, const std::function<void(Id)>& visit);

/// Appends instructions to a kernel. It reuses one that is already there, and gives a load of what
/// the kernel has stored the stored value.
class KernelBuilder {
public:
  KernelBuilder(Expr rows, Expr columns) : kernel{rows, columns, {}} {}

  Id add(Instruction instruction);
  Id constant(Scalar number, DType dtype);
  Id index(Expr e, DType dtype = DType::i64);
  Id math(Math math, DType dtype, Id a, Id b = kNone, Id c = kNone);
  Id load(int buffer, DType dtype, Expr position, Expr guard = 1);
  void store(int buffer, Expr position, Id value, Level level);

  /// Sees each instruction of a kernel that is being spliced in, with its position there and its
  /// operands already translated. It may change it, or give what stands for it.
  using Edit = std::function<std::optional<Id>(Id, Instruction&)>;
  /// Appends `other`, with `row` and `column` for its variables. Returns where each instruction
  /// went.
  std::vector<Id> splice(const Kernel& other, Expr row, Expr column, const Edit& edit = {});

  /// The expression of an index or integer constant instruction.
  std::optional<Expr> expr_of(Id id) const;

  Kernel kernel;

private:
  std::optional<Id> simplify(Instruction& instruction);

  std::unordered_multimap<uint64_t, Id> known_;
  std::vector<Id> stores_;
};

/// The buffers that the kernel names, in the order in which they first appear.
std::vector<int> buffers_of(const Kernel& kernel);

/// How many copies of the kernel, each with buffers of its own, fit the arguments of one launch.
size_t batch_capacity(const Kernel& kernel);

/// `kernel` without the instructions that no store or require needs.
Kernel pruned(const Kernel& kernel);

} // namespace hotpass
