// What every generated kernel starts with. It needs no header, and compiles from sm_61 on. Without
// __CUDA_ARCH__ it is plain C++, which is how the tests run kernels on emulated warps.

using u8 = unsigned char;
using i8 = signed char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

#define INLINE __device__ __forceinline__
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)

constexpr u32 kWholeWarp = 0xffffffff;

template <class To, class From> INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The narrow floats exist only in memory. In registers they are f32 values that have been rounded.

struct bf16 {
  u16 bits;
  static INLINE f32 low(u32 pair) { return bit_cast<f32>(pair << 16); }
  static INLINE f32 high(u32 pair) { return bit_cast<f32>(pair & 0xffff0000); }
  static INLINE u32 pack(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return narrow(low) | narrow(high) << 16;
#endif
  }
  static INLINE u32 narrow(f32 x) {
    u32 bits = bit_cast<u32>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static INLINE f32 round(f32 x) { return bit_cast<f32>(pack(0.0f, x)); }
};

struct f16 {
  u16 bits;
  static INLINE f32 low(u32 pair) {
#ifdef __CUDA_ARCH__
    f32 x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(pair)));
    return x;
#else
    return bit_cast<_Float16>(u16(pair));
#endif
  }
  static INLINE f32 high(u32 pair) { return low(pair >> 16); }
  static INLINE u32 pack(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return narrow(low) | narrow(high) << 16;
#endif
  }
  static INLINE u32 narrow(f32 x) {
#ifdef __CUDA_ARCH__
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    return bit_cast<u16>(_Float16(x));
#endif
  }
  static INLINE f32 round(f32 x) { return low(pack(x, 0.0f)); }
};

/// With 3 bits of mantissa it has no infinity, and saturates. With 2 it is the upper half of an
/// f16.
template <int kMantissa> struct Float8 {
  u8 byte;
  static INLINE f32 low(u16 pair) {
    if constexpr (kMantissa == 2) return f16::low(pair << 8);
#if __CUDA_ARCH__ >= 890
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return f16::low(halves);
#else
    const u32 magnitude = pair & 0x7f;
    return f16::low((pair & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7)) * 256;
#endif
  }
  static INLINE u16 pack(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    if constexpr (kMantissa == 3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      // The instruction always saturates. Infinity is the next code after the largest number.
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
      if (fabsf(low) >= 61440.0f) pair += 1;
      if (fabsf(high) >= 61440.0f) pair += 256;
    }
    return pair;
#else
    return narrow(low) | narrow(high) << 8;
#endif
  }
  static INLINE u32 narrow(f32 x) {
    constexpr u32 kBias = kMantissa == 3 ? 7 : 15, kTop = kMantissa == 3 ? 0x7e : 0x7c;
    constexpr u32 kDropped = 23 - kMantissa;
    // Adding this power of two leaves a subnormal, rounded, in the last bits of the sum.
    constexpr u32 kShifter = (128 + kDropped - kBias) << 23;
    const u32 bits = bit_cast<u32>(x) & 0x7fffffff;
    const u32 subnormal = bit_cast<u32>(bit_cast<f32>(bits) + bit_cast<f32>(kShifter)) - kShifter;
    const u32 normal =
        (bits - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >>
        kDropped;
    const u32 code = x != x                       ? 0x7f
                     : bits < (128 - kBias) << 23 ? subnormal
                     : normal < kTop              ? normal
                                                  : kTop;
    return code | (bit_cast<u32>(x) >> 24 & 0x80);
  }
  static INLINE f32 round(f32 x) { return low(pack(x, 0.0f)); }
};
using f8e4m3 = Float8<3>;
using f8e5m2 = Float8<2>;

INLINE void prefetch(const void* at) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
#else
  (void)*static_cast<const volatile char*>(at); // So that the tests check its bounds.
#endif
}

/// Makes the compiler forget what it knows of `x`.
INLINE void forget(i32& x) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(x));
#endif
}
INLINE void forget(i64& x) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(x));
#endif
}

// One element.

template <class T> INLINE T load(const T* at) { return *at; }
INLINE f32 load(const bf16* at) { return bf16::low(at->bits); }
INLINE f32 load(const f16* at) { return f16::low(at->bits); }
template <int M> INLINE f32 load(const Float8<M>* at) { return Float8<M>::low(at->byte); }

template <class T> INLINE void store(T* at, T x) { *at = x; }
INLINE void store(bf16* at, f32 x) { at->bits = bf16::pack(x, 0.0f); }
INLINE void store(f16* at, f32 x) { at->bits = f16::pack(x, 0.0f); }
template <int M> INLINE void store(Float8<M>* at, f32 x) { at->byte = Float8<M>::pack(x, 0.0f); }

// A chunk of N elements, in accesses of up to 16 bytes.

template <int kBytes> struct Word {
  using type = uint4;
};
template <> struct Word<2> {
  using type = u16;
};
template <> struct Word<4> {
  using type = u32;
};
template <> struct Word<8> {
  using type = uint2;
};

template <class T, int N> struct Chunk {
  using Access = typename Word<sizeof(T) * N>::type;
  static constexpr int kAccesses = sizeof(T) * N / sizeof(Access);

  static INLINE void read(T (&to)[N], const void* from) {
    Access words[kAccesses];
    EACH(k, kAccesses) words[k] = static_cast<const Access*>(from)[k];
    memcpy(to, words, sizeof words);
  }
  static INLINE void write(void* to, const T (&from)[N]) {
    Access words[kAccesses];
    memcpy(words, from, sizeof words);
    EACH(k, kAccesses) static_cast<Access*>(to)[k] = words[k];
  }
};

template <class T, int N> INLINE void load(T (&to)[N], const T* from) {
  Chunk<T, N>::read(to, from);
}
template <class T, int N> INLINE void store(T* to, const T (&from)[N]) {
  Chunk<T, N>::write(to, from);
}

template <class Half, int N, class = decltype(Half::bits)>
INLINE void load(f32 (&to)[N], const Half* from) {
  u32 pairs[N / 2];
  Chunk<u32, N / 2>::read(pairs, from);
  EACH(k, N) to[k] = k % 2 ? Half::high(pairs[k / 2]) : Half::low(pairs[k / 2]);
}

template <class Half, int N, class = decltype(Half::bits)>
INLINE void store(Half* to, const f32 (&from)[N]) {
  u32 pairs[N / 2];
  EACH(k, N / 2) pairs[k] = Half::pack(from[2 * k], from[2 * k + 1]);
  Chunk<u32, N / 2>::write(to, pairs);
}

template <int M, int N> INLINE void load(f32 (&to)[N], const Float8<M>* from) {
  u16 pairs[N / 2];
  Chunk<u16, N / 2>::read(pairs, from);
  EACH(k, N) to[k] = Float8<M>::low(pairs[k / 2] >> k % 2 * 8);
}

/// Zeros unless `is_read`. The choice is among packed elements, which take the fewest registers.
template <class To, class From, int N>
INLINE void load(To (&to)[N], const From* from, bool is_read) {
  alignas(16) From packed[N]{};
  if (is_read) Chunk<From, N>::read(packed, from);
  load(to, packed);
}

template <int M, int N> INLINE void store(Float8<M>* to, const f32 (&from)[N]) {
  u16 pairs[N / 2];
  EACH(k, N / 2) pairs[k] = Float8<M>::pack(from[2 * k], from[2 * k + 1]);
  Chunk<u16, N / 2>::write(to, pairs);
}

// Arithmetic whose edge cases C leaves open or gets otherwise than torch.

template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE f32 minimum(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
INLINE f32 maximum(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <class T> INLINE T quotient(T a, T b) {
  return b == 0 ? T(-1) : b == T(-1) && b < 0 ? T(0 - u64(a)) : T(a / b);
}
template <class T> INLINE T residue(T a, T b) {
  return b == 0 ? a : b == T(-1) && b < 0 ? T(0) : T(a % b);
}

INLINE f64 recip(f64 x) { return 1 / x; }
INLINE f32 recip(f32 x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

INLINE f32 flushed_exp2(f32 x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return x < -126 ? 0 : exp2f(x);
#endif
}

INLINE f32 rough_tanh(f32 x) {
  return fabsf(x) < 0x1p-7f ? x : fmaf(-2, recip(1 + flushed_exp2(x * 2.88539008f)), 1);
}

/// Philox 4x32-10. Four adjacent lanes pass the same counter, and the compiler shares their work.
INLINE f32 uniform(u64 seed, u64 counter, u32 word) {
  u32 a = counter, b = counter >> 32, c = 0, d = 0, key0 = seed, key1 = seed >> 32;
  EACH(round, 10) {
    u64 first = u64(0xD2511F53) * a, second = u64(0xCD9E8D57) * c;
    a = u32(second >> 32) ^ b ^ key0;
    c = u32(first >> 32) ^ d ^ key1;
    b = second;
    d = first;
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  u32 bits = word == 0 ? a : word == 1 ? b : word == 2 ? c : d;
  return bit_cast<f32>(0x3f800000 | bits >> 9) - 1.0f;
}

// The ways to combine two values.

struct Add {
  template <class T> static INLINE T of(T a, T b) { return a + b; }
};
struct Mul {
  template <class T> static INLINE T of(T a, T b) { return a * b; }
};
struct Min {
  template <class T> static INLINE T of(T a, T b) { return minimum(a, b); }
};
struct Max {
  template <class T> static INLINE T of(T a, T b) { return maximum(a, b); }
};

template <class Bits, class Op, class T> INLINE void swap_until_combined(T* at, T x) {
  Bits seen = *reinterpret_cast<volatile Bits*>(at), expected;
  do {
    expected = seen;
    seen = atomicCAS(reinterpret_cast<Bits*>(at), expected,
                     bit_cast<Bits>(Op::of(bit_cast<T>(expected), x)));
  } while (seen != expected);
}

template <class Op, class T> INLINE void atomic(Op, T* at, T x) {
  if constexpr (sizeof(T) == 4)
    swap_until_combined<u32, Op>(at, x);
  else
    swap_until_combined<u64, Op>(at, x);
}
INLINE void atomic(Add, f32* at, f32 x) { atomicAdd(at, x); }
INLINE void atomic(Add, f64* at, f64 x) { atomicAdd(at, x); }
INLINE void atomic(Add, i32* at, i32 x) { atomicAdd(at, x); }
INLINE void atomic(Add, i64* at, i64 x) { atomicAdd(reinterpret_cast<u64*>(at), u64(x)); }
INLINE void atomic(Min, i32* at, i32 x) { atomicMin(at, x); }
INLINE void atomic(Max, i32* at, i32 x) { atomicMax(at, x); }

template <class Op, class T, int N> INLINE void atomic(Op op, T* at, const T (&x)[N]) {
  EACH(l, N) atomic(op, at + l, x[l]);
}
#if __CUDA_ARCH__ >= 900
INLINE void atomic(Add, f32* at, const f32 (&x)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(at), "f"(x[0]), "f"(x[1]),
               "f"(x[2]), "f"(x[3])
               : "memory");
}
#endif

// A row is walked by kAcross threads, which is a power of two up to 32 or else whole warps.

constexpr int kWarps = (kAcross + 31) / 32;

template <class Op, int kWidth, class T> INLINE T across_lanes(T x) {
#pragma unroll
  for (int gap = kWidth / 2; gap > 0; gap /= 2) x = Op::of(x, __shfl_xor_sync(kWholeWarp, x, gap));
  return x;
}

/// Reduces a row in two halves with a barrier between, which several reductions can share. Rows
/// take turns in the two halves of the memory, so no second barrier is needed.
template <class T> struct Exchange {
  T of_warp[2][kDown][kWarps];

  template <class Op> INLINE void post(int turn, T x) {
    x = across_lanes<Op, 32>(x);
    if (threadIdx.x % 32 == 0) of_warp[turn][threadIdx.y][threadIdx.x / 32] = x;
  }
  template <class Op> INLINE T collect(int turn, T identity) const {
    const T* parts = of_warp[turn][threadIdx.y];
    if constexpr (kWarps > 8)
      return across_lanes<Op, 32>(threadIdx.x % 32 < kWarps ? parts[threadIdx.x % 32] : identity);
    T x = parts[0];
    EACH(k, kWarps - 1) x = Op::of(x, parts[k + 1]);
    return x;
  }
};

// A scan's `Tuple` has its combiner as `of`. That need have no identity, so the first element is
// told apart. `carry` is the combination of all that came before.

template <class Tuple> INLINE Tuple from_lane_below(Tuple x, int gap) {
  u32 words[(sizeof x + 3) / 4]{};
  memcpy(words, &x, sizeof x);
  EACH(k, int(sizeof words / 4)) words[k] = __shfl_up_sync(kWholeWarp, words[k], gap);
  memcpy(&x, words, sizeof x);
  return x;
}

/// Takes one chunk from each thread of a row.
template <class Tuple, int N>
INLINE void scan_row(Tuple (&x)[N], Tuple& carry, bool is_first, Tuple* of_warp) {
  EACH(l, N - 1) x[l + 1] = Tuple::of(x[l], x[l + 1]);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Tuple total = x[N - 1];
  EACH(step, 5) {
    const Tuple below = from_lane_below(total, 1 << step);
    if (lane >= 1 << step) total = Tuple::of(below, total);
  }
  if (lane == 31) of_warp[warp] = total;
  __syncthreads();
  Tuple before = carry;
  for (int k = 0; k < kWarps; ++k) {
    carry = is_first && k == 0 ? of_warp[k] : Tuple::of(carry, of_warp[k]);
    if (k + 1 == warp) before = carry;
  }
  __syncthreads();
  const Tuple below = from_lane_below(total, 1);
  if (lane > 0) before = is_first && warp == 0 ? below : Tuple::of(before, below);
  if (!is_first || threadIdx.x > 0) EACH(l, N) x[l] = Tuple::of(before, x[l]);
}

template <class Tuple> INLINE void scan_column(Tuple& x, Tuple& carry, bool is_first) {
  if (!is_first) x = Tuple::of(carry, x);
  carry = x;
}

/// Combines what the rows of a block hold for each column. The block's first row gets the result.
template <class Op, class T, int N> INLINE void down_block(T (&x)[N], void* memory) {
  auto& held = *static_cast<T(*)[N][kDown][kAcross]>(memory);
  EACH(l, N) held[l][threadIdx.y][threadIdx.x] = x[l];
  __syncthreads();
  // Each of the first rows adds up one lane, and hands it to the first.
  for (int l = threadIdx.y; l < N; l += kDown) {
    T total = held[l][0][threadIdx.x];
    for (int y = 1; y < kDown; ++y) total = Op::of(total, held[l][y][threadIdx.x]);
    held[l][0][threadIdx.x] = total;
  }
  __syncthreads();
  EACH(l, N) x[l] = held[l][0][threadIdx.x];
  __syncthreads();
}

/// Stops the kernel, as a failed check in one of torch's own does.
#define REQUIRE(condition, message)                                                                \
  if (!(condition)) __assertfail(message, "hotpass", 0, kName, 1)
