// How a block is organised. Its first warpgroup, the producer, walks the schedule, loads tiles and
// writes a note beside each: where it belongs, which scores are masked, which weights are dropped.
// The two consumer warpgroups follow those notes and do the arithmetic, each for 64 rows.

namespace flash {

constexpr int kProducerWarps = 4;
constexpr int kConsumerWarps = 8;
/// The block's 168 registers a thread, shared out. Random numbers need more than loading does.
constexpr int kProducerRegisters = kDropout ? 40 : 24;
constexpr int kConsumerRegisters = kDropout ? 232 : 240;

/// 0 to 7. The warp holds the rows of a tile from kWarpRows times this on.
DEVICE int consumer_warp() { return uniform(threadIdx.x / 32) - kProducerWarps; }

/// True in the one producer thread that starts the loads.
DEVICE bool is_loader() { return uniform(threadIdx.x / 32) == 0 && is_leader(); }

/// The barriers of `kSlots` buffers that are filled and emptied in rotation.
template <int kSlots> struct Ring {
  Barrier full[kSlots], empty[kSlots];

  DEVICE void initialize(int writing_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].initialize(writing_warps);
      empty[slot].initialize(kConsumerWarps);
    }
  }
};

/// A writer's or a reader's position in a ring.
template <int kSlots> class Cursor {
public:
  /// Waits until the next slot may be written, and returns it.
  DEVICE int next_empty(Ring<kSlots>& ring) {
    ring.empty[slot_].wait(lap_ ^ 1);
    return advance();
  }

  /// Waits until the next slot may be read, and returns it.
  DEVICE int next_full(Ring<kSlots>& ring) {
    ring.full[slot_].wait(lap_);
    return advance();
  }

private:
  DEVICE int advance() {
    const int slot = slot_;
    const bool wraps = slot == kSlots - 1;
    slot_ = wraps ? 0 : slot + 1;
    lap_ ^= wraps;
    return slot;
  }

  int slot_ = 0;
  u32 lap_ = 0;
};

/// Makes the consumer warpgroups start their products in turn, so that one does its exponentials
/// while the other has the tensor cores.
class Turns {
public:
  DEVICE explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == 1) pass();
  }
  DEVICE void take() { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup_) : "memory"); }
  DEVICE void pass() { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup_) : "memory"); }

private:
  int warpgroup_;
};

/// The tile that the consumers own next, and the number of steps it takes. No steps means stop.
struct alignas(16) Task {
  Place place;
  int steps;
};

/// Calls `visit(line, rank)` for each of this block's tiles. Rank 0 has the most work.
template <class Visit> DEVICE void for_each_tile(const Schedule& schedule, Visit visit) {
  for (u32 turn = 0;; ++turn) {
    const u32 unit = blockIdx.x + (schedule.paired ? turn / 2 : turn) * gridDim.x;
    if (unit >= schedule.units) return;
    const int rank = unit % schedule.units_per_line;
    const int opposite = schedule.tiles - 1 - rank;
    const bool second = schedule.paired && turn % 2;
    if (!second || opposite != rank)
      visit(unit / schedule.units_per_line, second ? opposite : rank);
  }
}

/// The body of a kernel. `Shared` has the block's shared memory, and `produce` and `consume` are
/// overloaded on it.
template <class Shared, class Parameters> DEVICE void run_block(const Parameters& parameters) {
  static_assert(sizeof(Shared) <= kSharedBytes);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.initialize();
    publish_to_async_units();
  }
  __syncthreads();
  follow_previous_kernel();
  if (consumer_warp() < 0) {
    shrink_registers<kProducerRegisters>();
    produce(parameters, shared);
  } else {
    grow_registers<kConsumerRegisters>();
    consume(parameters, shared);
  }
}

} // namespace flash
