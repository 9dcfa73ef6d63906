// How a block is organised. Its first warpgroup, the producer, walks the schedule, loads tiles and
// writes a note beside each. The two consumer warpgroups follow those notes and do the arithmetic,
// each for 64 rows.

namespace hopper {

constexpr int kProducerWarps = 4;
constexpr int kConsumerWarps = 8;
/// What each thread of a block starts with.
constexpr int kRegisters = 168;

/// 0 to 7. The warp holds the rows of a tile from kWarpRows times this on.
DEVICE int consumer_warp() { return uniform(threadIdx.x / 32) - kProducerWarps; }

/// True in the one producer thread that starts the loads.
DEVICE bool is_loader() { return uniform(threadIdx.x / 32) == 0 && is_leader(); }

template <int kCluster> DEVICE int block_in_cluster() { return blockIdx.x % kCluster; }

/// The barriers of `kSlots` buffers that are filled and emptied in rotation. If the `kCluster`
/// blocks of a cluster fill each other's buffers, a slot is empty only once it is so in all of
/// them.
template <int kSlots, int kCluster = 1> struct Ring {
  Barrier full[kSlots], empty[kSlots];

  DEVICE void initialize(int writing_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].initialize(writing_warps);
      empty[slot].initialize(kConsumerWarps, kConsumerWarps * (kCluster - 1));
    }
  }

  /// Called by each consumer warp when it has read the slot.
  DEVICE void release(int slot) {
    empty[slot].arrive();
    if (kCluster > 1 && lane() < kCluster && lane() != block_in_cluster<kCluster>())
      arrive_in_block(address_of(empty + slot), lane());
  }
};

/// A writer's or a reader's position in a ring.
template <int kSlots> class Cursor {
public:
  /// Waits until the next slot may be written, and returns it.
  template <int kCluster> DEVICE int next_empty(Ring<kSlots, kCluster>& ring) {
    ring.empty[slot_].wait(lap_ ^ 1);
    return advance();
  }

  /// Waits until the next slot may be read, and returns it.
  template <int kCluster> DEVICE int next_full(Ring<kSlots, kCluster>& ring) {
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

/// The body of a kernel. `Shared` has the block's shared memory, and `produce` and `consume` are
/// overloaded on it. The consumers get the registers that the producer leaves. Global memory is not
/// touched before `await_inputs` has returned.
template <class Shared, int kProducerRegisters, int kCluster = 1,
          void await_inputs() = await_previous_kernel, class Parameters>
DEVICE void run_block(const Parameters& parameters) {
  static_assert(sizeof(Shared) <= kSharedBytes);
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.initialize();
    publish_to_async_units();
  }
  kCluster > 1 ? sync_cluster() : __syncthreads();
  await_inputs();
  if (consumer_warp() < 0) {
    shrink_registers<kProducerRegisters>();
    produce(parameters, shared);
  } else {
    grow_registers<(3 * kRegisters - kProducerRegisters) / 2>();
    consume(parameters, shared);
  }
}

} // namespace hopper
