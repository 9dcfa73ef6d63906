#include "templates/gemm/launcher.h"

#include "cuda/codegen/codegen.h"

namespace hotpass::cuda::gemm {
namespace {

constexpr int64_t kWarpsOfTile = kTileRows / kWarpRows;

/// The kernel counts rows, tiles and the bytes of a row in 32 bits.
int counted(int64_t count) {
  HOTPASS_CHECK(count >= 0 && count <= int64_t{1} << 30, "our GEMM cannot take a size of ", count);
  return static_cast<int>(count);
}

/// An operand as it lies in memory: a batch of matrices that are dense within a row.
struct Matrices {
  Matrices(const TensorArgument& tensor, int rank, bool is_transposed, const TensorArgument& index)
      : data(tensor.data), rows(tensor.sizes[rank - (is_transposed ? 1 : 2)]),
        columns(tensor.sizes[rank - (is_transposed ? 2 : 1)]),
        row_stride(tensor.strides[rank - (is_transposed ? 1 : 2)]),
        count(rank == 3 ? tensor.sizes[0] : 1), stride(rank == 3 ? tensor.strides[0] : row_stride),
        index(static_cast<const int32_t*>(index.data)) {}

  /// Counts along the rows in 16-bit elements, which may hold several terms each.
  void pack(int terms) {
    columns /= terms;
    row_stride /= terms;
    stride /= terms;
  }

  Factor factor(Queue& queue, int box_rows) const {
    HOTPASS_CHECK((columns | row_stride | stride) % 8 == 0,
                  "our GEMM needs every row of its operands aligned to 16 bytes");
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
  int64_t rows, columns, row_stride;
  int64_t count, stride; ///< Of the tensor map's third axis.
  const int32_t* index;  ///< If it is gathered. An entry that is out of range gives zeros.
};

class GemmLauncher : public Launcher {
public:
  GemmLauncher(const Configuration& configuration, const EpilogueSource& epilogue,
               int multiprocessors)
      : c_(configuration), multiprocessors_(multiprocessors), aligned_(epilogue.aligned),
        sizes_(epilogue.sizes.size()) {}

  size_t workspace_bytes(const LaunchArguments& arguments) const override {
    if (c_.is_grouped) return c_.is_grouped_weight_gradient ? sizeof(uint32_t) : 0;
    const Sharing sharing = sharing_of(arguments);
    if (sharing.splits == 1) return 0;
    return counter_bytes(sharing) + sharing.split_tiles * sharing.splits * c_.cluster * kTileRows *
                                        c_.tile_columns * sizeof(float);
  }

  void launch(const LaunchArguments& arguments, Queue& queue) const override {
    const auto& in = arguments.operands;
    const int64_t* scalars = arguments.scalars;
    if (scalars[kRows] == 0) return;
    Parameters p{.bias = static_cast<const char*>(in[kBias].data),
                 .a_scale = static_cast<const float*>(in[kScaleOfA].data),
                 .b_scale = static_cast<const float*>(in[kScaleOfB].data),
                 .ends = static_cast<const int32_t*>(in[kEnds].data),
                 .groups = c_.is_grouped ? counted(in[kEnds].sizes[0]) : 1,
                 .rows = counted(scalars[kRows]),
                 .terms = counted(scalars[kTerms]),
                 .width = counted(scalars[kWidth]),
                 .part_distance = counted(scalars[kPartDistance]),
                 .counters = static_cast<unsigned*>(arguments.workspace)};
    auto* word = std::begin(p.words);
    for (const TensorArgument& buffer : in.subspan(kFirstBuffer))
      *word++ = reinterpret_cast<uintptr_t>(buffer.data);
    std::copy_n(scalars + kFirstSize, sizes_, word);
    const bool general = scalars[kMagnitude] > kLargestNarrowIndex ||
                         std::ranges::any_of(aligned_, [&](size_t k) { return p.words[k] % 16; });

    Matrices a(in[kA], 2, !c_.terms_across_a, in[kIndexOfA]);
    Matrices b(in[kB], c_.is_grouped && !c_.is_grouped_weight_gradient ? 3 : 2, c_.terms_across_b,
               in[kIndexOfB]);
    for (Matrices* factor : {&a, &b}) factor->pack(c_.terms_in_element());
    int64_t blocks = divide_up(p.width, c_.tile_columns / c_.parts);
    if (c_.is_grouped_weight_gradient) {
      // The third axis moves by one row, to the beginning of a group.
      if (!c_.float8) a.count = b.count = p.terms + 1;
      blocks *= counted(int64_t{p.groups} * p.rows) / p.rows * divide_up(p.rows, kTileRows);
      queue.clear_words(p.counters, 1);
    } else if (c_.is_grouped) {
      blocks *= divide_up(p.rows, kTileRows) + p.groups; // At most.
    } else {
      const Sharing sharing = sharing_of(arguments);
      p.whole_tiles = counted(sharing.whole_tiles);
      p.split_tiles = counted(sharing.split_tiles);
      p.splits = sharing.splits;
      blocks = sharing.tasks() * c_.cluster;
      if (sharing.splits > 1) {
        p.partial_sums = reinterpret_cast<float*>(p.counters) + counter_bytes(sharing) / 4;
        queue.clear_words(p.counters, counter_bytes(sharing) / 4);
      }
    }
    p.a = a.factor(queue, c_.terms_across_a ? kTileRows : kTileK);
    p.b = b.factor(queue, kPanelColumns / c_.cluster);
    const int resident = multiprocessors_ / c_.cluster * c_.cluster;
    const Dim grid{static_cast<unsigned>(std::min(counted(blocks), resident))};
    queue.submit(dependent_call(queue.function(0, general ? Variant::general : Variant::usual),
                                grid, kThreads, kSharedBytes, p));
  }

private:
  Sharing sharing_of(const LaunchArguments& arguments) const {
    const int64_t* scalars = arguments.scalars;
    return share_out(c_, {scalars[kRows], scalars[kWidth], scalars[kTerms]}, multiprocessors_);
  }

  size_t counter_bytes(const Sharing& sharing) const {
    return divide_up(sharing.split_tiles * c_.cluster * kWarpsOfTile * 4, 256) * 256;
  }

  Configuration c_;
  int multiprocessors_;
  std::vector<size_t> aligned_;
  size_t sizes_;
};

} // namespace

std::shared_ptr<const Launcher> make_launcher(const Configuration& configuration,
                                              const EpilogueSource& epilogue, int multiprocessors) {
  return std::make_shared<GemmLauncher>(configuration, epilogue, multiprocessors);
}

} // namespace hotpass::cuda::gemm
