#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "program/stops.h"

/// The order of the collectives that train a model whose parameters are split among ranks. Every
/// rank plans from the same request, and so gets the same schedule.
namespace hotpass::sharding {

/// Parameters that are all-gathered together: those of one layer, or one that is in no layer.
struct Unit {
  int64_t bytes = 0;          ///< When gathered.
  int64_t gradient_bytes = 0; ///< As they are reduced. 0 if they are frozen.
  int64_t state_bytes = 0;    ///< Of the optimizer, on one rank.
  int kind = 0;               ///< Units of different kinds cannot share a collective.
  bool is_layer = false;
  int ranks = 1; ///< How many it is sharded over. The same for all of one kind.
};

/// What one of a step's two programs does. The groups of its stops are units.
struct Pass {
  /// Its memory during each action and after the last, with all gradients and no parameter.
  std::vector<int64_t> bytes;
  std::vector<Stop> stops;
};

struct Request {
  int zero_stage = 3;
  std::vector<Unit> units;   ///< In the order of the model's modules.
  int64_t fixed_bytes = 0;   ///< What a rank always holds, such as its shards.
  int64_t reduce_copies = 1; ///< How many buffers of its input's size a reduce-scatter holds.
  /// Empty if no rank has compiled the model. A layer that they do not show is taken to follow
  /// those that they do, and any other unit to be in use throughout.
  Pass forward, backward;
  std::optional<int64_t> budget;
  bool offload = false;
};

struct Entry {
  enum Kind : uint8_t {
    all_gather,          ///< Starts the all-gather of the parameters.
    wait_all_gather,     ///< Waits for it, and unpacks the parameters.
    release,             ///< Frees them.
    reduce_scatter,      ///< Starts the reduce-scatter of the gradients.
    wait_reduce_scatter, ///< Waits for that, and adds the result to the shards' gradients.
    offload,             ///< Starts to copy the optimizer's state to the host.
    wait_offload,        ///< Waits for that, and frees the state.
    reload,              ///< Starts to copy it back.
  };
  Kind kind = all_gather;
  int bucket = 0;
  bool operator==(const Entry&) const = default;
};

struct Schedule {
  std::vector<std::vector<int>> buckets; ///< The units that share each collective.
  std::vector<Entry> forward, backward;
  /// Backward with an all-gather for every bucket, for when a rank needs one that is gone.
  std::vector<Entry> repeat;
  int64_t resident_bytes = 0; ///< What a rank holds between steps.
  std::vector<int64_t> bytes; ///< What it holds in the course of forward and backward.
  int64_t peak_bytes = 0; ///< More than the budget only if no schedule needs less than this one.
};

/// Spends the budget on overlap first, then on keeping parameters gathered, then on prefetching
/// further ahead. With no budget, it stops after the first.
Schedule plan(const Request& request);

/// The least budget with which `plan` overlaps every collective with compute.
int64_t overlapped_peak(Request request);
/// The least budget for which it finds any schedule.
int64_t least_peak(const Request& request);

/// The name that the report gives to this kind.
std::string_view name_of(Entry::Kind kind);

} // namespace hotpass::sharding
