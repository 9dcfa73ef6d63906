// Hopper's instructions for barriers, TMA and `wgmma`, one function for each. sources.cpp writes
// the `wgmma` instructions themselves. Without __CUDA_ARCH__ they are left to the tests' emulator.

#ifdef __CUDA_ARCH__
namespace hopper {

/// True in one lane of a whole warp, always the same.
DEVICE bool is_leader() {
  u32 leads;
  asm volatile("{ .reg .pred leads; elect.sync _|leads, 0xffffffff; selp.u32 %0, 1, 0, leads; }"
               : "=r"(leads));
  return leads;
}

/// Programmatic dependent launch: waits until the previous kernel on the stream has ended.
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// Once all blocks have called this or ended, the next kernel may begin its launch.
DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

template <int kCount> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

/// Orders this thread's writes to shared memory before reads by TMA or tensor cores.
DEVICE void publish_to_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int kCount> DEVICE void sync_named_barrier(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(kCount) : "memory");
}

template <int kCount> DEVICE void arrive_at_named_barrier(int name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(kCount) : "memory");
}

DEVICE void initialize_barrier(u32 barrier, int threads) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void expect_bytes(u32 barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

DEVICE void arrive_at(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Arrives at the barrier that has this address in block `block` of the cluster.
DEVICE void arrive_in_block(u32 barrier, int block) {
  asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
               "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier),
               "r"(block)
               : "memory");
}

/// A barrier for all threads of the cluster, which also shows them each other's new `mbarrier`s.
DEVICE void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::
          : "memory");
}

DEVICE void arrive_after_pieces_at(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void await_phase(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred done; retry:"
               "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "@!done bra retry; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

/// Starts copying one box of a tensor map to `address`. Its bytes count towards `barrier`.
DEVICE void tma_load(u32 address, const void* map, int x, int y, int z, int w, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(address),
               "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier)
               : "memory");
}

/// Likewise, to the same address and barrier in each block of the cluster that `blocks` has a bit
/// for.
DEVICE void tma_multicast(u32 address, const void* map, int x, int y, int z, int w, u32 barrier,
                          u16 blocks) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(address),
               "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier), "h"(blocks)
               : "memory");
}

DEVICE void tma_prefetch(const void* map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
               "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

DEVICE void tma_store(u32 address, const void* map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group "
               "[%0, {%1, %2, %3, %4}], [%5];" ::"l"(map),
               "r"(x), "r"(y), "r"(z), "r"(w), "r"(address)
               : "memory");
}

/// Starts adding floats at `address` to `sums`, atomically.
DEVICE void tma_add(u32 address, float* sums, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums),
      "r"(address), "r"(bytes)
      : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until the stores that this thread has committed have read their shared memory.
DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

/// Stores four matrices of 8 by 8. Lane 8m + r gives the address of row r of matrix m.
DEVICE void store_matrices(const u32* four, u32 address) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(four[0]),
               "r"(four[1]), "r"(four[2]), "r"(four[3]), "r"(address)
               : "memory");
}

DEVICE void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending> DEVICE void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

} // namespace hopper
#endif
