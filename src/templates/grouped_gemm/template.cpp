// The grouped GEMM for Hopper. It reads the groups' ends on the device, gathers rows as it loads
// them, and hands each finished row to an epilogue.

#include "templates/template.h"

#include "ir/grouped_matmul.h"
#include "support/hash.h"
#include "templates/grouped_gemm/epilogue.h"
#include "templates/grouped_gemm/lower.h"
#include "templates/grouped_gemm/parameters.h"

namespace hotpass {
namespace cuda::grouped {
namespace {

constexpr std::string_view kParametersText =
#include "templates/grouped_gemm/parameters.cuh.inc"
    ;
constexpr std::string_view kEpilogueText =
#include "templates/grouped_gemm/epilogue.cuh.inc"
    ;
constexpr std::string_view kProducerText =
#include "templates/grouped_gemm/producer.cuh.inc"
    ;
constexpr std::string_view kConsumerText =
#include "templates/grouped_gemm/consumer.cuh.inc"
    ;

using G = GroupedArgument;

/// What is compiled in, besides the epilogue.
struct Configuration {
  enum Form : uint8_t {
    rows,            ///< Each group's rows of `a` times its matrix of `b`, [terms, columns].
    rows_transposed, ///< Likewise, with `b` stored as [columns, terms].
    weight_gradient, ///< For each group, the transpose of its rows of `a` times its rows of `b`.
  };

  DType element;
  Form form;
  bool gathers_a, gathers_b; ///< At most one, and `b` only for a weight gradient.
  int parts;                 ///< 1, or 2 if the epilogue takes both halves of a row together.
};

Routine routine_for(const Configuration& c, const std::string& epilogue, Device device) {
  bool is_weight_gradient = c.form == Configuration::weight_gradient;
  std::string name = str("hotpass_grouped_gemm_", is_weight_gradient ? "wgrad_" : "",
                         c.gathers_a || c.gathers_b ? "gather_" : "",
                         hash_text(str(static_cast<int>(c.form), c.gathers_a, epilogue)) % 10000);
  std::string text = str("#define KERNEL_NAME ", name, "\nconstexpr int kParts = ", c.parts,
                         ";\nconstexpr bool kIsWeightGradient = ", is_weight_gradient,
                         ", kTermsAcrossB = ", c.form == Configuration::rows_transposed,
                         ", kGathersA = ", c.gathers_a, ", kGathersB = ", c.gathers_b, ";\n",
                         hopper_source(c.element, {kTileColumns}), kParametersText, kEpilogueText,
                         "namespace grouped {\n", epilogue, "}\n", kProducerText, kConsumerText);
  return {std::move(name), std::move(text), device, true};
}

/// The kernel counts rows, tiles and the bytes of a row in 32 bits.
int counted(int64_t count) {
  HOTPASS_CHECK(count >= 0 && count <= int64_t{1} << 30, "a grouped GEMM cannot take a size of ",
                count);
  return static_cast<int>(count);
}

/// An operand as it lies in memory: a batch of matrices that are dense within a row.
struct Matrices {
  Matrices(const TensorArgument& tensor, int rank, bool is_transposed, const TensorArgument& index)
      : data(tensor.data), rows(tensor.sizes[rank - (is_transposed ? 1 : 2)]),
        columns(tensor.sizes[rank - (is_transposed ? 2 : 1)]),
        row_stride(tensor.strides[rank - (is_transposed ? 1 : 2)]),
        batch_stride(rank == 3 ? tensor.strides[0] : 0),
        index(static_cast<const int32_t*>(index.data)) {}

  /// The tensor map's third axis has `count` positions, `stride` elements apart.
  Factor factor(Queue& queue, int box_rows, int64_t count, int64_t stride) const {
    HOTPASS_CHECK((columns | row_stride | stride) % 8 == 0,
                  "a grouped GEMM needs every row of its operands aligned to 16 bytes");
    Factor factor{.index = index,
                  .data = static_cast<const char*>(data),
                  .row_bytes = static_cast<unsigned>(counted(2 * row_stride)),
                  .rows = static_cast<unsigned>(counted(rows))};
    if (index != nullptr) return factor;
    factor.map = queue.map_tensor(
        {data, {columns, rows, count, 1}, {2 * row_stride, 2 * stride, 2 * stride}, box_rows});
    return factor;
  }

  void* data;
  int64_t rows, columns, row_stride, batch_stride;
  const int32_t* index; ///< If it is gathered. An entry that is out of range gives zeros.
};

/// Takes the node's arguments, and then the accesses of the epilogue.
class GroupedLauncher : public Launcher {
public:
  GroupedLauncher(const Configuration& configuration, int multiprocessors,
                  std::vector<int> access_widths)
      : c_(configuration), multiprocessors_(multiprocessors), widths_(std::move(access_widths)) {}

  size_t workspace_bytes(const LaunchArguments&) const override {
    return c_.form == Configuration::weight_gradient ? sizeof(uint32_t) : 0;
  }

  void launch(const LaunchArguments& arguments, Queue& queue) const override {
    const auto& in = arguments.operands;
    const bool is_weight_gradient = c_.form == Configuration::weight_gradient;
    const bool is_transposed = c_.form == Configuration::rows_transposed;
    const Matrices a(in[G::a], 2, is_weight_gradient, in[G::a_index]);
    const Matrices b(in[G::b], is_weight_gradient ? 2 : 3, is_transposed, in[G::b_index]);
    const int64_t groups = in[G::ends].sizes[0];
    const int64_t rows = c_.gathers_a ? in[G::a_index].sizes[0] : a.rows;
    const int part_columns = kTileColumns / c_.parts;
    Parameters parameters{.ends = static_cast<const int32_t*>(in[G::ends].data),
                          .groups = counted(groups),
                          .rows = counted(rows),
                          .a_columns = counted(a.columns),
                          .width = counted((is_transposed ? b.rows : b.columns) / c_.parts),
                          .tile_counter = static_cast<unsigned*>(arguments.workspace)};
    for (size_t k = 0; k < widths_.size(); ++k) {
      const TensorArgument& access = in[G::count + k];
      parameters.accesses[k] = {static_cast<char*>(access.data),
                                static_cast<unsigned>(counted(access.strides[0] * widths_[k]))};
    }
    int64_t tiles = divide_up(parameters.width, part_columns);
    if (is_weight_gradient) {
      // The third axis moves by one row, to the beginning of a group.
      parameters.a = a.factor(queue, kTileK, rows + 1, a.row_stride);
      parameters.b = b.factor(queue, kTileK, rows + 1, b.row_stride);
      tiles *= counted(groups * a.columns) / a.columns * divide_up(a.columns, kTileRows);
      queue.clear_word(arguments.workspace);
    } else {
      parameters.a = a.factor(queue, kTileRows, 1, a.row_stride);
      parameters.b = b.factor(queue, is_transposed ? part_columns : kTileK, groups, b.batch_stride);
      tiles *= divide_up(rows, kTileRows) + groups; // At most.
    }
    const Dim grid{static_cast<unsigned>(std::min(counted(tiles), multiprocessors_))};
    queue.submit(dependent_call(queue.function(0), grid, kThreads, kSharedBytes, parameters));
  }

private:
  Configuration c_;
  int multiprocessors_;
  std::vector<int> widths_; ///< The bytes of an element, for each access of the epilogue.
};

Instance instantiate(const ClaimedNode& claimed, const Options& options) {
  const Node& node = claimed.node;
  const Type& type = node.type();
  const Configuration configuration{.element = type.dtype,
                                    .form = type.rank() == 3 ? Configuration::weight_gradient
                                            : node.value(G::b)->type.strides[2] == 1
                                                ? Configuration::rows
                                                : Configuration::rows_transposed,
                                    .gathers_a = node.value(G::a_index) != nullptr,
                                    .gathers_b = node.value(G::b_index) != nullptr,
                                    .parts = claimed.epilogue.columns == type.sizes.back() ? 1 : 2};
  auto routine = std::make_shared<const Routine>(
      routine_for(configuration, epilogue_source(claimed.epilogue), type.device));
  Instance instance{WorkKind::matmul, routine->name, {routine}};
  for (size_t k = 0; k < G::count; ++k)
    instance.operands.push_back({claimed.place(k), k == G::a || k == G::b});
  std::vector<int> widths;
  for (const Instruction& i : claimed.epilogue.code) {
    if (!i.is_access()) continue;
    const Place place = strided_place(claimed.epilogue, i, type.device).value();
    instance.operands.push_back({place, place.type.strides[1] == 1});
    widths.push_back(size_of(i.dtype));
  }
  instance.launcher = std::make_shared<GroupedLauncher>(
      configuration, options.target(type.device).processors, std::move(widths));
  const Shape& a = node.value(G::a)->type.sizes;
  const int shared_axis = type.rank() == 3 ? 1 : 0; // The one that the groups share out.
  const Expr rows =
      configuration.gathers_a ? node.value(G::a_index)->type.sizes[0] : a[shared_axis];
  instance.flops = 2 * rows * a[1 - shared_axis] * type.sizes.back();
  return instance;
}

bool pairs_halves(const Node& node) {
  return node.type().rank() == 2 && proves_multiple(node.type().sizes[1], 16);
}

constexpr EpilogueRules kEpilogueRules{kTileColumns, pairs_halves, epilogue_refusal};

} // namespace
} // namespace cuda::grouped

extern const KernelTemplate kGroupedGemm{"lower-groups", lower_groups, is_grouped_on_hopper,
                                         cuda::grouped::instantiate,
                                         &cuda::grouped::kEpilogueRules};

} // namespace hotpass
