// The instructions that kernel templates use on any card from Ampere on, one function for each.
// Without __CUDA_ARCH__ they are left to the tests' emulator.

#ifdef __CUDA_ARCH__
namespace warp {

DEVICE char* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

DEVICE u32 address_of(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

/// Keeps what is derived from `value` inside the loop that uses it. Hoisted, the many addresses of
/// an iteration would spill from the registers.
DEVICE u32 unhoisted(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// Keeps the compiler from moving arithmetic on `value` across this point.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

/// Good to 11 bits.
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// The low and the high word of `a * b`.
DEVICE uint2 multiply_wide(u32 a, u32 b) {
  uint2 words;
  asm("{ .reg .u64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
      : "=r"(words.x), "=r"(words.y)
      : "r"(a), "r"(b));
  return words;
}

/// Each bit as most of the three have it.
DEVICE u32 majority(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE8;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

/// Fills each half of a word with the top bit of one byte: bytes 0 and 1, or else 2 and 3.
DEVICE u32 spread_signs(u32 word, bool takes_upper_bytes) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(takes_upper_bytes ? 0xBBAA : 0x9988));
  return word;
}

/// Up to 8 bytes that no thread writes during this kernel, or zero if `guard` is false. The
/// compiler may share such loads, and move them across stores.
template <int kBytes> DEVICE u64 load_invariant(const void* from, bool guard) {
#define GUARDED_LOAD(type, constraint, result)                                                     \
  asm("{ .reg .pred go; setp.ne.b32 go, %2, 0; @go ld.global.nc." type " %0, [%1]; }"              \
      : constraint(result)                                                                         \
      : "l"(from), "r"(int(guard)))
  u32 word = 0;
  u64 wide = 0;
  if constexpr (kBytes == 1) GUARDED_LOAD("u8", "+r", word);
  if constexpr (kBytes == 2) GUARDED_LOAD("u16", "+r", word);
  if constexpr (kBytes == 4) GUARDED_LOAD("u32", "+r", word);
  if constexpr (kBytes == 8) GUARDED_LOAD("u64", "+l", wide);
  return kBytes == 8 ? wide : word;
}

/// A store that needs no branch.
DEVICE void store_if(bool guard, uint4* to, uint4 value) {
  asm volatile("{ .reg .pred go; setp.ne.b32 go, %5, 0;"
               "@go st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(int(guard)));
}

DEVICE void store_if(bool guard, uint2* to, uint2 value) {
  asm volatile(
      "{ .reg .pred go; setp.ne.b32 go, %3, 0; @go st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(to),
      "r"(value.x), "r"(value.y), "r"(int(guard)));
}

DEVICE void store_if(bool guard, float* to, float value) {
  asm volatile("{ .reg .pred go; setp.ne.b32 go, %2, 0; @go st.global.f32 [%0], %1; }" ::"l"(to),
               "f"(value), "r"(int(guard)));
}

DEVICE void store_if(bool guard, u16* to, u16 value) {
  asm volatile("{ .reg .pred go; setp.ne.b32 go, %2, 0; @go st.global.b16 [%0], %1; }" ::"l"(to),
               "h"(value), "r"(int(guard)));
}

/// Atomically.
DEVICE void add_to(float* sum, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(value));
}

DEVICE void add_unless_zero(float* sum, float value) {
  asm volatile(
      "{ .reg .pred go; setp.neu.f32 go, %1, 0f00000000; @go red.global.add.f32 [%0], %1; }" ::"l"(
          sum),
      "f"(value));
}

/// Starts copying 16 bytes to `address`, or writes zeros there and leaves `from` unread.
DEVICE void copy_piece(u32 address, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

/// Waits for all the pieces that this thread has started.
DEVICE void await_pieces() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Loads four matrices of 8 by 8. Lane 8m + r gives the address of row r of matrix m.
template <bool kTransposes> DEVICE void load_matrices(u32* four, u32 address) {
  if constexpr (kTransposes)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                 : "r"(address)
                 : "memory");
}

/// d += a b, for 16 by 16 values in `a` and 16 by 8 in `b`.
template <class Half> DEVICE void mma_sync(float* d, const u32* a, const u32* b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

} // namespace warp
#endif
