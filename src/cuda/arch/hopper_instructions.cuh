// Hopper's instructions for copies, barriers and matmuls.
//
// A tile in shared memory is a row of panels. A panel is 64 columns of 16-bit values, so 128 bytes
// a row, with the 128-byte swizzle: the 16-byte chunk c of row r lies at chunk c ^ (r % 8).
//
// A warp holds 16 rows of a product. Of every 8 columns, lane 4g + t has four values: columns 2t
// and 2t + 1 of row g, then the same columns of row g + 8.

#define DEVICE __device__ __forceinline__

namespace hopper {

using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 kAllLanes = ~0u;
constexpr int kPanelColumns = 64;
constexpr int kRowBytes = 128;

DEVICE int lane() { return threadIdx.x % 32; }

/// For a value that all lanes share: tells the compiler so, which frees a register.
DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

/// True in one lane of a whole warp, always the same.
DEVICE bool is_leader() {
  u32 leads;
  asm volatile("{ .reg .pred leads; elect.sync _|leads, 0xffffffff; selp.u32 %0, 1, 0, leads; }"
               : "=r"(leads));
  return leads;
}

/// Keeps what is derived from `value` inside the loop that uses it. Hoisted, the many addresses of
/// a step would spill from the registers.
DEVICE u32 unhoisted(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE u32 address_of(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float2 unpack(u32 pair) {
  float2 values;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.f32." ELEMENT " %0, low; cvt.f32." ELEMENT " %1, high; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

/// Waits until the previous kernel on the stream has ended, and lets the next one begin its launch.
DEVICE void await_dependent_launch() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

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

/// A barrier whose phase ends when enough warps have arrived and all expected bytes have landed.
struct Barrier {
  u64 state;

  DEVICE void initialize(int warps) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(32 * warps)
                 : "memory");
  }

  DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(bytes)
                 : "memory");
  }

  /// Called by a whole warp. Every lane arrives: one on behalf of all is no faster, and racecheck
  /// cannot follow it.
  DEVICE void arrive() {
    __syncwarp();
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }

  /// The thread arrives once the pieces that it has started with `copy_piece` have landed.
  DEVICE void arrive_after_pieces() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address_of(this))
                 : "memory");
  }

  DEVICE void wait(u32 parity) {
    asm volatile("{ .reg .pred done; retry:"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra retry; }" ::"r"(address_of(this)),
                 "r"(parity)
                 : "memory");
  }
};

/// Where a tile begins in a [batch, heads, rows, head_size] tensor.
struct Place {
  int row, head, batch;
};

/// Starts copying one box of `map` to `address`. Its bytes count towards `landed`.
DEVICE void load_box(u32 address, const TensorMap& map, int column, Place place, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(address),
               "l"(&map), "r"(column), "r"(place.row), "r"(place.head), "r"(place.batch),
               "r"(address_of(&landed))
               : "memory");
}

/// Starts copying 16 bytes to `address`, or writes zeros there and leaves `from` unread.
DEVICE void copy_piece(u32 address, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

template <int kRows, int kColumns> struct alignas(1024) Tile {
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  char panels[kPanels][kPanelBytes];

  DEVICE u32 address(int panel = 0, int row = 0) const {
    return address_of(this) + panel * kPanelBytes + row * kRowBytes;
  }

  /// Called by one thread. The tile's bytes count towards `landed`.
  DEVICE void load(const TensorMap& map, Place place, Barrier& landed, int column = 0) {
    landed.expect(sizeof panels);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      load_box(address(panel), map, column + panel * kPanelColumns, place, landed);
  }
};

/// Brings a tile into the L2 cache while its place in shared memory is still taken.
template <int kPanels> DEVICE void prefetch_tile(const TensorMap& map, Place place) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel)
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(panel * kPanelColumns), "r"(place.row), "r"(place.head), "r"(place.batch)
                 : "memory");
}

/// This lane's address for moving block `index`, 16 columns wide, of a warp's 16 rows.
DEVICE u32 block_address(u32 first_block, int panel_bytes, int index) {
  return (first_block ^ index % 4 * 32) + index / 4 * panel_bytes;
}

DEVICE u32 first_block_address(u32 first_row) {
  return unhoisted(first_row + (lane() % 16 * kRowBytes + (lane() / 16 ^ lane() % 8) * 16));
}

template <int kPairs> DEVICE void load_rows(u32 (&pairs)[kPairs], u32 first_row, int panel_bytes) {
  const u32 first = first_block_address(first_row);
#pragma unroll
  for (int i = 0; i < kPairs; i += 4)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[i]), "=r"(pairs[i + 1]), "=r"(pairs[i + 2]), "=r"(pairs[i + 3])
                 : "r"(block_address(first, panel_bytes, i / 4))
                 : "memory");
}

/// Stores four matrices of 8 by 8. Lane 8m + r gives the address of row r of matrix m.
DEVICE void store_matrices(const u32* four, u32 address) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(four[0]),
               "r"(four[1]), "r"(four[2]), "r"(four[3]), "r"(address)
               : "memory");
}

template <int kPairs>
DEVICE void store_rows(const u32 (&pairs)[kPairs], u32 first_row, int panel_bytes) {
  const u32 first = first_block_address(first_row);
#pragma unroll
  for (int i = 0; i < kPairs; i += 4)
    store_matrices(pairs + i, block_address(first, panel_bytes, i / 4));
}

/// One warp's buffer for results, which TMA carries out while the warp goes on.
struct alignas(1024) StagingBuffer {
  static constexpr int kPanelBytes = kWarpRows * kRowBytes;
  float4 vectors[256];

  /// Waits until the last copy has read the buffer. A warp must do so before it exits.
  DEVICE void drain() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
  }

  /// Rounds the warp's rows and stores them from `column` on. A thread's upper and lower row each
  /// have their own factor.
  template <int kValues>
  DEVICE void store(const float (&values)[kValues], float upper, float lower, const TensorMap& map,
                    Place place, int column = 0) {
    u32 pairs[kValues / 2];
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      const float factor = i % 2 ? lower : upper;
      pairs[i] = pack(values[2 * i] * factor, values[2 * i + 1] * factor);
    }
    drain();
    store_rows(pairs, address_of(this), kPanelBytes);
    publish_to_async_units();
    __syncwarp();
    if (is_leader()) {
#pragma unroll
      for (int panel = 0; panel < kValues / 32; ++panel)
        asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group "
                     "[%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
                     "r"(column + panel * kPanelColumns), "r"(place.row), "r"(place.head),
                     "r"(place.batch), "r"(address_of(this) + panel * kPanelBytes)
                     : "memory");
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
    __syncwarp();
  }

  /// Adds each panel of the warp's rows, atomically, to consecutive fragments of `Sums`.
  template <int kValues> DEVICE void add(const float (&values)[kValues], float* fragments) {
#pragma unroll
    for (int panel = 0; panel < kValues / 32; ++panel) {
      drain();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* four = values + 32 * panel + 4 * i;
        vectors[32 * i + lane()] = make_float4(four[0], four[1], four[2], four[3]);
      }
      publish_to_async_units();
      __syncwarp();
      if (is_leader())
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 4096;"
                     "cp.async.bulk.commit_group;" ::"l"(fragments + 1024 * panel),
                     "r"(address_of(this))
                     : "memory");
      __syncwarp();
    }
  }
};

/// A tile as an operand of wgmma. The product sums either across its columns or down its rows.
template <int kPanelBytes, bool kDownRows> struct Operand {
  static constexpr int kTransposed = kDownRows;
  u32 start; ///< In units of 16 bytes.

  /// The matrix descriptor for the 16 terms of the sum from 16 * `step` on.
  DEVICE u64 descriptor(int step) const {
    constexpr u32 kSwizzle128 = 1u << 30;
    constexpr u32 kBetweenEightRows = 8 * kRowBytes / 16;
    constexpr u32 kBetweenPanels = kDownRows ? kPanelBytes / 16 : 1;
    const int bytes = kDownRows ? step * 16 * kRowBytes : step / 4 * kPanelBytes + step % 4 * 32;
    return u64(kSwizzle128 | kBetweenEightRows) << 32 |
           (start + (bytes / 16 + (kBetweenPanels << 16)));
  }
};

template <class T, bool kDownRows>
DEVICE Operand<T::kPanelBytes, kDownRows> operand_at(u32 address) {
  return {unhoisted(address % 0x40000 / 16)};
}

template <class T>
DEVICE Operand<T::kPanelBytes, false> across_columns(const T& tile, int row = 0) {
  return operand_at<T, false>(tile.address(0, row));
}

template <class T> DEVICE Operand<T::kPanelBytes, true> down_rows(const T& tile, int panel = 0) {
  return operand_at<T, true>(tile.address(panel));
}

// clang-format off
#define VALUES_8(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                       "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define VALUES_32(d, i) VALUES_8(d, i), VALUES_8(d, i + 8), VALUES_8(d, i + 16), VALUES_8(d, i + 24)
#define FIRST_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
                 "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SECOND_32 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LAST_64 "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
                "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95," \
                "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
                "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA(n, accumulate, operands) \
  "{ .reg .pred add; setp.ne.b32 add, " accumulate ", 0;" \
  "wgmma.mma_async.sync.aligned.m64n" n "k16.f32." ELEMENT "." ELEMENT " " operands "; }"

/// 16 terms of a product whose left operand is in shared memory.
template <int kValues, int kPanelBytes, bool kDownRows, class B>
DEVICE void multiply_step(float (&d)[kValues], Operand<kPanelBytes, kDownRows> a, B b, int step,
                          int accumulate) {
  if constexpr (kValues == 32)
    asm volatile(WGMMA("64", "%34", "{" FIRST_32 "}, %32, %33, add, 1, 1, %35, %36")
                 : VALUES_32(d, 0)
                 : "l"(a.descriptor(step)), "l"(b.descriptor(step)), "r"(accumulate),
                   "n"(int(kDownRows)), "n"(B::kTransposed));
  else if constexpr (kValues == 128)
    asm volatile(WGMMA("256", "%130",
                       "{" FIRST_32 "," SECOND_32 "," LAST_64 "}, %128, %129, add, 1, 1, %131, %132")
                 : VALUES_32(d, 0), VALUES_32(d, 32), VALUES_32(d, 64), VALUES_32(d, 96)
                 : "l"(a.descriptor(step)), "l"(b.descriptor(step)), "r"(accumulate),
                   "n"(int(kDownRows)), "n"(B::kTransposed));
  else
    asm volatile(WGMMA("128", "%66", "{" FIRST_32 "," SECOND_32 "}, %64, %65, add, 1, 1, %67, %68")
                 : VALUES_32(d, 0), VALUES_32(d, 32)
                 : "l"(a.descriptor(step)), "l"(b.descriptor(step)), "r"(accumulate),
                   "n"(int(kDownRows)), "n"(B::kTransposed));
}

/// 16 terms of a product whose left operand is in registers, laid out like a packed result.
template <int kValues, int kPairs, class B>
DEVICE void multiply_step(float (&d)[kValues], const u32 (&a)[kPairs], B b, int step,
                          int accumulate) {
  const u32* four = a + 4 * step;
  if constexpr (kValues == 32)
    asm volatile(WGMMA("64", "%37", "{" FIRST_32 "}, {%32,%33,%34,%35}, %36, add, 1, 1, %38")
                 : VALUES_32(d, 0)
                 : "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]), "l"(b.descriptor(step)),
                   "r"(accumulate), "n"(B::kTransposed));
  else
    asm volatile(WGMMA("128", "%69",
                       "{" FIRST_32 "," SECOND_32 "}, {%64,%65,%66,%67}, %68, add, 1, 1, %70")
                 : VALUES_32(d, 0), VALUES_32(d, 32)
                 : "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]), "l"(b.descriptor(step)),
                   "r"(accumulate), "n"(B::kTransposed));
}
// clang-format on

/// Keeps the compiler from moving arithmetic on `values` across this point.
template <int kValues> DEVICE void pin(float (&values)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kPairs> DEVICE void pin(u32 (&pairs)[kPairs]) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) asm volatile("" : "+r"(pairs[i])::"memory");
}

/// Starts d = a b, or d += a b, over `kTerms` terms, for the warpgroup's 64 rows.
template <int kTerms, int kValues, class A, class B>
DEVICE void start_mma(float (&d)[kValues], const A& a, B b, bool accumulate) {
  if (accumulate) pin(d);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < kTerms / 16; ++step)
    multiply_step(d, a, b, step, accumulate || step > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for the product into `d`, after which `kLater` more were started.
template <int kLater, int kValues> DEVICE void await_mma(float (&d)[kValues]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  pin(d);
}

} // namespace hopper
