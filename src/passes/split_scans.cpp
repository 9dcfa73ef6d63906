// A scan walks its axis in order, so one with few other elements leaves a GPU idle. It becomes:
//
//     local  = scan of each part of the axis
//     totals = scan of the parts' last elements
//     result = combine(totals[part - 1], local)      which fuses into its readers

#include <bit>

#include "ir/rewriter.h"
#include "ir/scan.h"
#include "ops/tensor.h"
#include "passes/passes.h"
#include "passes/storage.h"

namespace hotpass {
namespace {

/// How long each part should be, or 0 to leave the scan whole.
int64_t part_length(const Node& scan, const Target& target) {
  const Type& type = scan.type();
  const int64_t length = type.sizes[scan_axis(scan)].hint();
  const int64_t lines = type.numel().hint() / std::max<int64_t>(length, 1);
  if (!target.cuda) return 0;
  // A block takes a row, and a thread a column.
  if (!scans_columns(scan)) return lines < target.processors && length > 32768 ? 4096 : 0;
  if (lines >= 256 * int64_t{target.processors} || length < 256) return 0;
  const auto fills_device = static_cast<uint64_t>(lines * length / 1024 / target.processors);
  return std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor(fills_device)), 32, 128);
}

/// Gives the results of `scan`, a node of the graph that is being built.
std::vector<Value*> split_if_long(Builder& out, std::vector<Value*> results,
                                  const Options& options) {
  const Node& scan = *results[0]->node;
  if (scan.op != Op::scan) return results;
  const int64_t part = part_length(scan, options.target(scan.type().device));
  if (part == 0) return results;
  const int axis = scan_axis(scan);
  const Shape& whole = scan.type().sizes;

  Shape parted = whole;
  parted[axis] = part;
  parted.insert(parted.begin() + axis, ceil_div(whole[axis], part));
  Shape from = coordinates(parted);
  from[axis + 1] = from[axis] * part + from[axis + 1];
  from.erase(from.begin() + axis);
  std::vector<Value*> members;
  for (Value* member : scan.operands)
    members.push_back(out.view(member, parted, from, less(from[axis], whole[axis])));
  const std::vector<Value*> local = scan_like(out, scan, members, axis + 1);
  std::ranges::transform(local, members.begin(), [&](Value* member) {
    return Tensor(out, member).slice(axis + 1, part - 1, 1).value();
  });
  const std::vector<Value*> totals =
      split_if_long(out, scan_like(out, scan, members, axis), options);

  const Expr position = coordinates(whole)[axis];
  auto read = [&](Value* member, Expr which, Expr within) {
    Shape at = coordinates(whole);
    at[axis] = within;
    at.insert(at.begin() + axis, which);
    return out.view(member, whole, at);
  };
  std::vector<Value*> both;
  both.reserve(2 * local.size());
  for (Value* total : totals) both.push_back(read(total, max(position / part - 1, 0), 0));
  for (Value* own : local) both.push_back(read(own, position / part, position % part));
  results = combine(out, scan, both);
  for (size_t k = 0; k < results.size(); ++k) {
    const Tensor own(out, both[local.size() + k]);
    results[k] = where(own.condition(less(position, part)), own, own.with(results[k])).value();
  }
  return results;
}

} // namespace

Graph split_scans(const Graph& graph, const Options& options) {
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (node.op != Op::scan) return false;
    const std::vector<Value*> members = out.operands_of(node);
    const std::vector<Value*> whole = out.copy(node, members);
    out.replace(node, whole == members ? whole : split_if_long(out, whole, options));
    return true;
  });
}

} // namespace hotpass
