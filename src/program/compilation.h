#pragma once

#include "program/budget.h"
#include "program/pipeline.h"
#include "program/program.h"

namespace hotpass {

Program make_forward(const Partition& halves, const Options& options);
/// Backward for when the tangents marked in `missing` do not arrive. It does not take those.
Program make_backward(const Partition& halves, const std::vector<bool>& missing,
                      const Options& options);

/// The compiler from end to end: the front end's text in, programs out.
class Compilation {
public:
  /// Optimises and partitions. Code is only generated when a program is asked for.
  Compilation(std::string_view text, Options options, const Observer& observe = {});

  size_t saved_tensors() const { return halves_.saved_tensors; }
  size_t saved_sizes() const { return halves_.saved_sizes; }
  const Options& options() const { return options_; }

  /// A guess at which tangents will not arrive: where there is a scalar loss, all the others.
  /// Nothing if there is no backward.
  std::optional<std::vector<bool>> likely_missing() const;

  /// Whether forward may take numbers from torch's generators.
  bool draws() const;
  /// Whether a GPU's attention kernel has dropout, whose mask nothing else can make.
  bool draws_in_attention() const;
  /// One more than the last stream that forward's own kernels take random numbers from.
  int64_t streams() const;

  /// Splits the graph anew, so that the likely step fits `budget` if it can. Gives the planned
  /// peak.
  int64_t fit(const Budget& budget);
  /// The same, by another measure of the peak. There must be a backward.
  int64_t fit(int64_t bytes, const PeakOf& peak_of);
  /// Splits the graph anew, and saves nothing that comes from these parameters alone.
  void recompute_from_weights(std::span<const int> positions);
  /// What the likely step holds.
  MemoryPlan memory() const;

  Program forward() const;
  Program backward(const std::vector<bool>& missing) const {
    return make_backward(halves_, missing, options_);
  }
  /// A backward that also takes the `.grad` of the parameters at these positions, and adds to it.
  Program accumulating_backward(const std::vector<bool>& missing,
                                std::span<const size_t> positions) const;

private:
  Options options_;
  std::optional<Graph> joint_;
  Partition halves_;
  bool is_spliced_ = false; ///< Forward is a whole training step.
};

} // namespace hotpass
