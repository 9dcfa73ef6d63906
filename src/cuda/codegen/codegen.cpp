// A thread that is past the last row or the last chunk repeats the last one, and only its stores
// and sums are switched off. So no load needs a branch, and every thread reaches every barrier.

#include "cuda/codegen/codegen.h"

#include <ranges>
#include <utility>

#include "cuda/codegen/entry.h"
#include "cuda/codegen/expressions.h"
#include "cuda/codegen/scans.h"
#include "cuda/codegen/threads.h"
#include "kernel/scan.h"
#include "kernel/schedule.h"
#include "support/integers.h"

namespace hotpass::cuda {
namespace {

LoweredKernel lower_for(const KernelSpec& spec, Variant variant) {
  LoweredKernel kernel = lower(spec.kernel, spec.tiling.lanes, index_type(variant));
  // A thread with several rows holds their values as it would those of several chunks.
  for (Operation& op : kernel.code) op.by_column |= op.by_row && spec.tiling.depth > 1;
  return kernel;
}

/// Prints the body of one kernel. Its sizes and aligned parameters are added to `source`.
class Generator {
public:
  Generator(const KernelSpec& spec, Variant variant, CodeWriter& out, KernelSource& source)
      : spec_(spec), tiling_(spec.tiling), is_general_(variant == Variant::general),
        kernel_(lower_for(spec, variant)), schedule_(make_schedule(kernel_, !tiling_.loops)),
        source_(source), out_(out), first_size_(source.sizes.size()) {
    source.sizes.insert(source.sizes.end(), kernel_.sizes.begin(), kernel_.sizes.end());
  }

  std::string rows() const { return name(kernel_.rows); }

  /// The grid covers the whole domain.
  void write_grid() {
    declare_sizes();
    declare_exchanges();
    if (!tiling_.loops) {
      out_.line("if (chunks == 0) return;");
      out_.line("const Index first = Index(blockIdx.x) * (kAcross * kUnroll);");
      choose_chunks(out_, kernel_.has_tail);
    }
    for_each(Code::reduce_column, [&](Id id, const Operation& op) {
      declare(id);
      out_.line("EACH(k, kUnroll) EACH(l, kLanes) ", name(id), " = ", start_of(op), ';');
    });
    for_each(Code::scan_column,
             [&](Id id, const Operation&) { out_.line("Tuple", id, " carry", id, "[kLanes]{};"); });
    open_rows(out_, spec_, kernel_.has_tail);
    // NVRTC would else work out each lane's conditions ahead of this loop, and hold them all.
    if (has_two_versions()) out_.line("EACH(k, kUnroll) forget(chunk[k]);");
    for (const Schedule::Phase& phase : schedule_.phases) write_phase(phase);
    if (exchanges()) out_.line("turn ^= 1;");
    close_rows(out_, tiling_);
    write_epilogue();
  }

  /// A flat block covers `height` rows from row `top`, and `kAcross` chunks from column `left`.
  void write_tile(std::string_view top, int height, std::string_view left) {
    out_.open();
    declare_tiling(out_, tiling_);
    declare_sizes();
    out_.line("const Index first = ", left, " / kLanes;");
    choose_chunks(out_, kernel_.has_tail, "threadIdx.x % kAcross");
    open_tile_rows(out_, tiling_, kernel_.has_tail, top, height);
    for (const Schedule::Phase& phase : schedule_.phases) write_phase(phase);
    close_rows(out_, tiling_);
    out_.close();
  }

private:
  /// How many loops a statement is in: none, over a thread's chunks, and over their lanes too.
  enum Depth : uint8_t { once, each_chunk, each_lane };

  const Operation& at(Id id) const { return kernel_.code[id]; }
  bool exchanges() const { return tiling_.across > 32 && spec_.kernel.has(Code::reduce_row); }
  static std::string start_of(const Operation& op) {
    return literal(identity(op.math, op.dtype), op.dtype);
  }

  template <class Visit> void for_each(Code code, const Visit& visit) {
    for (Id id = 0; id < std::ssize(kernel_.code); ++id) {
      if (at(id).code == code) visit(id, at(id));
    }
  }

  Depth depth_of(Id id) const {
    return at(id).by_lane ? each_lane : at(id).by_column ? each_chunk : once;
  }

  const char* row() const { return tiling_.depth == 1 ? "row" : "row[k]"; }

  /// The value as seen from inside the loops over k and l.
  std::string name(Id id) const {
    if (id == kNone) return "";
    if (id == assumed_) return "true";
    const Operation& op = at(id);
    switch (op.code) {
    case Code::constant: return literal(op.number, op.dtype);
    case Code::size: return str('s', first_size_ + op.buffer);
    case Code::row: return row();
    case Code::reduce_column: return str('v', id, tiling_.depth == 1 ? "[k][l]" : "[0][l]");
    case Code::chunk: return "chunk[k]";
    case Code::lane: return "Index(l)";
    case Code::part:
      return tiling_.split == Code::reduce_row ? "Index(blockIdx.x)" : "Index(blockIdx.y)";
    default: return str('v', id, op.by_lane ? "[k][l]" : op.by_column ? "[k]" : "");
    }
  }

  void declare(Id id) {
    out_.line(at(id).combiner ? str("Tuple", id) : register_type(at(id).dtype), " v", id,
              at(id).by_lane ? "[kUnroll][kLanes];" : "[kUnroll];");
  }

  /// Opens and closes loops, so that neighbouring statements share them.
  void enter(Depth depth) {
    for (; depth_ > depth; --depth_) out_.close();
    for (; depth_ < depth; ++depth_)
      out_.open(depth_ == once ? "EACH(k, kUnroll)" : "EACH(l, kLanes)");
  }

  std::string in_row() const { return kernel_.has_tail ? "l < width[k]" : "true"; }
  std::string is_live(Depth depth) const {
    return depth == once                            ? "row_live"
           : depth == each_lane && kernel_.has_tail ? "row_live && live[k] && l < width[k]"
                                                    : "row_live && live[k]";
  }

  void declare_sizes() {
    out_.line("const Index rows = ", name(kernel_.rows), ", columns = ", name(kernel_.columns),
              ';');
    out_.line("const Index chunks = (columns + kLanes - 1) / kLanes;");
  }

  void declare_exchanges() {
    for (Id id = 0; id < std::ssize(kernel_.code); ++id) {
      bool reduces = at(id).code == Code::reduce_row || at(id).code == Code::sum_exp;
      if (at(id).combiner) declare_tuple(out_, kernel_, id);
      if (at(id).code == Code::scan_row)
        out_.line("__shared__ Tuple", id, " exchange", id, "[kDown][kWarps];");
      if (reduces && exchanges())
        out_.line("__shared__ Exchange<", at(id).dtype, "> exchange", id, ';');
    }
    if (exchanges()) out_.line("int turn = 0;");
  }

  void write_phase(const Schedule::Phase& phase) {
    std::vector<Id> setup = phase.setup;
    std::vector<Id> sweep = phase.sweep;
    // Not around a reduction: on an H100, that has cost a norm up to 13%.
    if (!spec_.kernel.is_rowwise() && lane_guard(sweep) == kNone) postpone_setup(setup, sweep);
    write_all(setup);
    std::vector<Id> reductions;
    for (Id id : phase.sweep) {
      const Operation& op = at(id);
      if (op.code == Code::scan_row) out_.line("Tuple", id, " carry", id, '_', sweeps_, "{};");
      if (op.code != Code::reduce_row && op.code != Code::sum_exp) continue;
      out_.line(op.dtype, ' ', name(id), " = ", start_of(op), ';');
      if (op.code == Code::sum_exp)
        out_.line(op.dtype, " shift", id, " = ", start_of(at(op.operands[1])), ';');
      reductions.push_back(id);
    }
    if (tiling_.loops && !phase.sweep.empty()) open_chunks(out_, spec_, kernel_.has_tail);
    write_all(sweep);
    if (tiling_.loops && !phase.sweep.empty()) out_.close();
    ++sweeps_;

    auto sums = std::stable_partition(reductions.begin(), reductions.end(),
                                      [&](Id id) { return at(id).code != Code::sum_exp; });
    finish_rows({reductions.begin(), sums});
    for (Id id : std::span(sums, reductions.end())) {
      out_.line(name(id), " *= ", exp_of(id), "(shift", id, " - ", name(at(id).operands[1]), ");");
    }
    finish_rows({sums, reductions.end()});
  }

  /// Moves a row's arithmetic behind the loads of the sweep, so that they do not wait for it.
  void postpone_setup(std::vector<Id>& setup, std::vector<Id>& sweep) const {
    auto rest = after_loads(sweep);
    std::vector<bool> is_needed(kernel_.code.size());
    auto need_operands = [&](Id id) {
      for (Id operand : at(id).operands) {
        if (operand != kNone) is_needed[operand] = true;
      }
    };
    std::for_each(sweep.cbegin(), rest, need_operands);
    for (Id id : setup | std::views::reverse) {
      is_needed[id] = is_needed[id] || at(id).code != Code::math;
      if (is_needed[id]) need_operands(id);
    }
    auto later = std::ranges::stable_partition(setup, [&](Id id) { return is_needed[id]; });
    sweep.insert(rest, later.begin(), later.end());
    setup.erase(later.begin(), later.end());
  }

  std::vector<Id>::const_iterator after_loads(const std::vector<Id>& ids) const {
    auto is_load = [&](Id id) { return at(id).code == Code::load; };
    return std::find_if(ids.rbegin(), ids.rend(), is_load).base();
  }

  /// A condition from these that differs between lanes, and so keeps a load from being wide.
  Id lane_guard(const std::vector<Id>& ids) const {
    if (is_general_ || spec_.kernel.is_rowwise()) return kNone;
    for (Id id : ids) {
      const Operation& op = at(id);
      Id guard = op.code == Code::load && op.access == Access::aligned ? op.operands[1] : kNone;
      if (guard != kNone && at(guard).by_lane && std::ranges::count(ids, guard) != 0) return guard;
    }
    return kNone;
  }

  bool has_two_versions() const {
    return std::ranges::any_of(schedule_.phases,
                               [&](auto& phase) { return lane_guard(phase.sweep) != kNone; });
  }

  void finish_rows(std::span<const Id> reductions) {
    for (Id id : reductions) {
      if (exchanges()) {
        out_.line("exchange", id, ".post<", combiner(at(id).math), ">(turn, ", name(id), ");");
      } else {
        out_.line(name(id), " = across_lanes<", combiner(at(id).math), ", kAcross>(", name(id),
                  ");");
      }
    }
    if (!exchanges() || reductions.empty()) return;
    out_.line("__syncthreads();");
    for (Id id : reductions) {
      out_.line(name(id), " = exchange", id, ".collect<", combiner(at(id).math), ">(turn, ",
                start_of(at(id)), ");");
    }
  }

  void write_epilogue() {
    if (schedule_.epilogue.empty()) return;
    if (tiling_.down > 1) {
      int widest = 0;
      for_each(Code::reduce_column,
               [&](Id, const Operation& op) { widest = std::max(widest, size_of(op.dtype)); });
      out_.line("__shared__ ", widest == 8 ? "u64" : "u32", " sums[kLanes * kDown * kAcross];");
      for_each(Code::reduce_column, [&](Id id, const Operation& op) {
        out_.line("EACH(k, kUnroll) down_block<", combiner(op.math), ">(v", id, "[k], sums);");
      });
    }
    out_.line("const bool row_live = threadIdx.y == 0;");
    write_all(schedule_.epilogue);
  }

  void write_all(const std::vector<Id>& ids) {
    for (Id id : ids) {
      Code code = at(id).code;
      bool is_named = code == Code::store || code == Code::reduce_column || code == Code::chunk ||
                      code == Code::row || code == Code::lane || code == Code::tuple;
      if (at(id).by_column && !is_named) declare(id);
    }
    Id guard = lane_guard(ids);
    if (guard == kNone) return write_statements(ids);
    // As for padding, it mostly holds in all lanes. Those threads get a version that knows so.
    auto split = std::ranges::find(ids, guard) + 1;
    write_statements({ids.begin(), split});
    std::string all = str("all", guard);
    out_.line("bool ", all, " = true;");
    out_.line("EACH(k, kUnroll) EACH(l, kLanes) ", all, " &= ", name(guard), ';');
    for (Id assumed : {guard, kNone}) {
      assumed_ = assumed;
      out_.open(assumed == guard ? str("if (", all, ')') : "else");
      write_statements({split, ids.end()});
      out_.close();
    }
  }

  void write_statements(const std::vector<Id>& ids) {
    // All of a thread's loads are issued before any of its arithmetic.
    auto arithmetic = after_loads(ids);
    for (auto id = ids.begin(); id != ids.end(); ++id) {
      if (id == arithmetic) enter(once);
      write(*id, at(*id));
    }
    enter(once);
  }

  void define(Id id, const std::string& value) {
    enter(depth_of(id));
    out_.line(at(id).by_column ? "" : str("const ", register_type(at(id).dtype), ' '), name(id),
              " = ", value, ';');
  }

  std::string exp_of(Id id) const { return at(id).dtype == DType::f32 ? "expf" : "exp"; }

  void write(Id id, const Operation& op) {
    std::array<std::string, 3> x{name(op.operands[0]), name(op.operands[1]), name(op.operands[2])};
    switch (op.code) {
    case Code::math:
    case Code::quotient:
    case Code::remainder:
      return define(id, expression(op, at(op.operands[op.math == Math::where ? 1 : 0]).dtype, x));
    case Code::random: return define(id, str("uniform(", x[0], ", ", x[1], ", ", x[2], ')'));
    case Code::require:
      enter(depth_of(id));
      out_.line("REQUIRE(", x[0], " || !(", is_live(depth_of(id)), "), ",
                quoted(op.failure.message), ");");
      // A thread past the edge carries on, with whatever a scan or a reduction has left it.
      return define(id, str(x[0], " ? ", x[1], " : 0"));
    case Code::load: return write_load(id, op);
    case Code::store: return write_store(op);
    case Code::reduce_row:
    case Code::reduce_column:
      enter(each_lane);
      return out_.line(name(id), " = ", combiner(op.math), "::of(", name(id), ", ",
                       is_live(each_lane), " ? ", x[0], " : ", start_of(op), ");");
    case Code::sum_exp: return write_sum_exp(id, op);
    case Code::scan_row:
    case Code::scan_column: return write_scan(id, op);
    case Code::member: return define(id, str(x[0], ".m", op.buffer));
    default: return;
    }
  }

  /// The elements that are not live come after all that are, so they need no mask.
  void write_scan(Id id, const Operation& op) {
    define(id, str("Tuple", id, '{',
                   join(tuple_of(kernel_.code, id), ", ",
                        [&](Id link) {
                          return str(register_type(at(link).dtype), '(', name(at(link).operands[0]),
                                     ')');
                        }),
                   '}'));
    if (op.code == Code::scan_column) {
      return out_.line("scan_column(", name(id), ", carry", id, "[l], ", row(), " == 0);");
    }
    enter(each_chunk);
    out_.line("scan_row(v", id, "[k], carry", id, '_', sweeps_, ", first == 0, exchange", id,
              "[threadIdx.y]);");
  }

  /// The sum is kept relative to the thread's maximum so far, and rescaled when that grows.
  void write_sum_exp(Id id, const Operation& op) {
    enter(once);
    std::string peak = name(op.operands[1]);
    out_.line("const ", op.dtype, " base", id, " = ", peak, " == ", start_of(at(op.operands[1])),
              " ? 0 : ", peak, ';');
    out_.line(name(id), " *= ", exp_of(id), "(shift", id, " - base", id, ");");
    out_.line("shift", id, " = ", peak, ';');
    enter(each_lane);
    // The terms that matter have small exponents, for which the short way is as accurate.
    const std::string exponent = str('(', name(op.operands[0]), " - base", id, ')');
    out_.line(name(id), " += ", is_live(each_lane), " ? ",
              op.dtype == DType::f32 ? str("flushed_exp2(", exponent, " * 1.44269504f)")
                                     : exp_of(id) + exponent,
              " : 0;");
  }

  /// Whether it moves the bytes of a float8 buffer as they are.
  bool is_reinterpreted(const Operation& op) const {
    return op.dtype != spec_.parameters[op.buffer].dtype;
  }

  bool is_wide(const Operation& op) {
    if (op.access != Access::aligned || is_general_ || tiling_.lanes == 1) return false;
    // Only the tiles of bytes have aligned rows.
    if (spec_.parameters[op.buffer].is_shared) return is_reinterpreted(op);
    Id guard = op.code == Code::load ? op.operands[1] : kNone;
    if (guard != kNone && guard != assumed_ && at(guard).by_lane) return false;
    if (std::find(source_.aligned.begin(), source_.aligned.end(), op.buffer) ==
        source_.aligned.end())
      source_.aligned.push_back(op.buffer);
    return true;
  }

  std::string address(const Operation& op, bool of_lane) const {
    if (spec_.parameters[op.buffer].is_on_host) return str("&p", op.buffer);
    std::string base = str('p', op.buffer);
    if (is_reinterpreted(op)) base = str("reinterpret_cast<", op.dtype, "*>(", base, ')');
    return str(base, " + ", name(op.operands[0]), of_lane && op.has_adjacent_lanes() ? " + l" : "");
  }

  void write_load(Id id, const Operation& op) {
    auto both = [](const std::string& a, const std::string& b) {
      return a.empty() ? b : b.empty() ? a : str(a, " && ", b);
    };
    std::string guard = name(op.operands[1]);
    std::string condition = both(guard, op.by_lane && kernel_.has_tail ? in_row() : "");
    std::string zero = literal(convert(int64_t{0}, op.dtype), op.dtype);
    if (op.access == Access::scattered && !guard.empty() && !at(op.operands[0]).by_column) {
      // Only the guard differs between lanes, so one load and one register serve them all.
      enter(once);
      out_.line("bool any", id, " = false;");
      out_.line("EACH(k, kUnroll) EACH(l, kLanes) any", id, " |= ", condition, ';');
      out_.line("const auto one", id, " = any", id, " ? load(", address(op, false), ") : ", zero,
                ';');
      return define(id, str(guard, " ? one", id, " : ", zero));
    }
    std::string one = str("load(", address(op, true), ')');
    if (!condition.empty()) one = str(condition, " ? ", one, " : ", zero);
    if (!is_wide(op)) {
      define(id, one);
      // Other blocks would hide the wait for a row's statistics, and the request is not free.
      if (tiling_.blocks_per_processor == 1 && is_worth_prefetching(op.buffer, spec_.kernel.row()))
        prefetch_next_row(op, "1");
      return;
    }
    enter(each_chunk);
    const std::string wide = str("load(v", id, "[k], ", address(op, false));
    if (kernel_.has_tail) {
      out_.line("if (", both(guard, "width[k] >= kLanes"), ") ", wide, ");");
      out_.line("else EACH(l, kLanes) ", name(id), " = ", one, ';');
    } else {
      out_.line(wide, guard.empty() ? "" : ", ", guard, ");");
    }
    const Kernel& kernel = spec_.kernel;
    if (is_worth_prefetching(op.buffer, kernel.row() * kernel.columns + kernel.column()))
      prefetch_next_row(op, "columns");
  }

  void prefetch_next_row(const Operation& op, std::string_view pitch) {
    out_.line("if (rows - row > Index(gridDim.y * kDown)) prefetch(", address(op, false),
              " + Index(gridDim.y * kDown) * ", pitch, ");");
  }

  /// A block that keeps column sums has few rows in flight, and waits at a barrier for each. So it
  /// asks for its next row early, from buffers that it only ever reads at `position`.
  bool is_worth_prefetching(int buffer, Expr position) const {
    const Kernel& kernel = spec_.kernel;
    return kernel.has(Code::reduce_column) && kernel.is_rowwise() &&
           std::ranges::all_of(kernel.code, [&](const Instruction& i) {
             return i.code != Code::load || i.buffer != buffer ||
                    (kernel.code[i.operands[0]].expr == position && i.operands[1] == kNone);
           });
  }

  void write_store(const Operation& op) {
    std::string verb =
        op.math == Math::second ? "store(" : str("atomic(", combiner(op.math), "(), ");
    std::string value = str(register_type(op.dtype), '(', name(op.operands[1]), ')');
    if (op.level == Level::row)
      return out_.line("if (row_live && threadIdx.x == 0) ", verb, address(op, false), ", ", value,
                       ");");
    std::string one =
        str("if (", is_live(each_lane), ") ", verb, address(op, true), ", ", value, ");");
    if (!is_wide(op)) {
      enter(each_lane);
      return out_.line(one);
    }
    enter(each_chunk);
    out_.open("if (", is_live(each_chunk), kernel_.has_tail ? " && width[k] >= kLanes)" : ")");
    out_.line(register_type(op.dtype), " lanes[kLanes];");
    out_.line("EACH(l, kLanes) lanes[l] = ", value, ';');
    out_.line(verb, address(op, false), ", lanes);");
    out_.close();
    if (kernel_.has_tail) out_.line("else EACH(l, kLanes) ", one);
  }

  const KernelSpec& spec_;
  const Tiling& tiling_;
  bool is_general_;
  LoweredKernel kernel_;
  Schedule schedule_;
  KernelSource& source_;
  CodeWriter& out_;
  size_t first_size_;
  int depth_ = once;
  int sweeps_ = 0;
  Id assumed_ = kNone; ///< A condition that is known to hold where the code is being written.
};

/// Each block stages a tile and then computes it, or the reverse. See kernel/transpose.h.
void write_transposing(const KernelSpec& spec, Variant variant, CodeWriter& out,
                       KernelSource& source) {
  TileShape shape = *spec.tiling.tile;
  size_t first_tile = spec.parameters.size();
  StagedKernel staged = stage_transposes(spec.kernel, shape, static_cast<int>(first_tile));
  KernelSpec staging = spec;
  for (const StagedKernel::Tile& tile : staged.tiles)
    staging.parameters.push_back({.dtype = tile.dtype, .is_shared = true});
  KernelSpec main = staging;
  staging.kernel = std::move(staged.staging);
  staging.tiling = walk_of_tile(staging.kernel, shape.rows);
  staging.tiling.depth =
      static_cast<int>(divide_up(shape.columns, staging.tiling.down)); // All at once.
  main.kernel = std::move(staged.main);
  main.tiling = walk_of_tile(main.kernel, shape.columns);
  if (staged.stages_stores) {
    // It is the first to wait for memory, so it keeps at least four loads in flight.
    auto loads = std::ranges::count_if(main.kernel.code, [&](const Instruction& i) {
      return i.code == Code::load && uses_variable(position_of(main.kernel, i), kRow) &&
             uses_variable(position_of(main.kernel, i), kColumn);
    });
    main.tiling.depth = loads <= 1 ? 4 : loads <= 3 ? 2 : 1;
  }
  Generator copier(staging, variant, out, source);
  Generator worker(main, variant, out, source);

  open_kernel(out, spec, source.sizes.size(), variant);
  for (size_t k = 0; k < staged.tiles.size(); ++k)
    out.line(staged.stages_stores ? "alignas(16) " : "", "__shared__ ", staged.tiles[k].dtype, " p",
             first_tile + k, '[', staged.tiles[k].elements, "];");
  out.line("const Index left = Index(blockIdx.x) * ", shape.columns, ';');
  out.line("if (left >= ", copier.rows(), ") return;");
  out.open("for (Index top = Index(blockIdx.y) * ", shape.rows, "; top < ", worker.rows(),
           "; top += gridDim.y * ", shape.rows, ')');
  auto copy = [&] { copier.write_tile("left", shape.columns, "top"); };
  auto work = [&] { worker.write_tile("top", shape.rows, "left"); };
  staged.stages_stores ? work() : copy();
  out.line("__syncthreads();");
  staged.stages_stores ? copy() : work();
  out.line("__syncthreads();");
  out.close();
}

} // namespace

KernelSource generate(const KernelSpec& spec, Variant variant) {
  CodeWriter out;
  KernelSource source;
  if (spec.tiling.tile) {
    write_transposing(spec, variant, out, source);
  } else {
    Generator generator(spec, variant, out, source);
    open_kernel(out, spec, source.sizes.size(), variant);
    generator.write_grid();
  }
  out.close();
  source.text = std::move(out.text);
  return source;
}

} // namespace hotpass::cuda
