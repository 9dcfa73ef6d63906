#include "templates/attention/cpu/dropout.h"

#include <algorithm>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/vectors.h"

namespace hotpass::cpu {
namespace {

constexpr int kWords = TileDropout::kWords, kCounters = TileDropout::kCounters;

/// One word of each of four counters, in the low half of a lane. The high half means nothing.
using Words [[gnu::vector_size(32)]] = uint64_t;
using Halves [[gnu::vector_size(32)]] = uint32_t;
using UnalignedFloats [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;

void widening_multiply(Words& x, uint64_t factor) { x = (x & 0xffffffff) * factor; }

#ifdef __x86_64__
/// The compiler does not find this instruction by itself.
[[gnu::target("avx2")]] void widening_multiply_avx2(Words& x, uint64_t factor) {
  x = reinterpret_cast<Words>(
      _mm256_mul_epu32(reinterpret_cast<__m256i>(x), reinterpret_cast<__m256i>(Words{} + factor)));
}
#endif

/// Philox 4x32-10. Two vectors of counters go through it together, to hide the latencies.
template <auto multiply>
[[gnu::always_inline]] inline void draw_with(float* factors, int64_t count, uint64_t key,
                                             uint64_t counter, float keep) {
  const Floats inverse = Floats{} + (keep > 0 ? 1 / keep : 0);
  for (const float* end = factors + count; factors < end; counter += kCounters) {
    // In this order of the lanes, the last shuffles stay within halves of a vector.
    const Words first = Words{0, 2, 1, 3} + counter, second = first + 4;
    Words states[2][kWords] = {{first, first >> 32}, {second, second >> 32}};
#pragma GCC unroll 20
    for (uint64_t step = 0; step < 20; ++step) {
      auto& [a, b, c, d] = states[step % 2];
      multiply(a, 0xD2511F53);
      multiply(c, 0xCD9E8D57);
      b ^= c >> 32 ^ (key + step / 2 * 0x9E3779B9);
      d ^= a >> 32 ^ ((key >> 32) + step / 2 * 0xBB67AE85);
      const Words last = a;
      a = b, b = c, c = d, d = last;
    }
#pragma GCC unroll 2
    for (const auto& [a, b, c, d] : states) {
      const Words front = (a & 0xffffffff) | b << 32, back = (c & 0xffffffff) | d << 32;
      for (const Words& words : {__builtin_shufflevector(front, back, 0, 4, 2, 6),
                                 __builtin_shufflevector(front, back, 1, 5, 3, 7)}) {
        const Halves above_one = reinterpret_cast<Halves>(words) >> 9 | 0x3f800000;
        *reinterpret_cast<UnalignedFloats*>(factors) =
            reinterpret_cast<Floats>(above_one) - 1 < keep ? inverse : Floats{};
        factors += sizeof(Floats) / sizeof(float);
      }
    }
  }
}

void draw(float* factors, int64_t count, uint64_t key, uint64_t counter, float keep) {
#ifdef __x86_64__
  static const bool has_avx2 = has_gemm();
  if (has_avx2)
    return with_avx2<draw_with<widening_multiply_avx2>>(factors, count, key, counter, keep);
#endif
  draw_with<widening_multiply>(factors, count, key, counter, keep);
}

[[gnu::always_inline]] inline void multiply_each(float* values, const float* factors,
                                                 int64_t count) {
  constexpr int64_t kLanes = sizeof(Floats) / sizeof(float);
  int64_t k = 0;
  for (; k + kLanes <= count; k += kLanes)
    *reinterpret_cast<UnalignedFloats*>(values + k) *=
        *reinterpret_cast<const UnalignedFloats*>(factors + k);
  for (; k < count; ++k) values[k] *= factors[k];
}

} // namespace

void TileDropout::apply(float* values, int64_t row) {
  const AttentionProblem& p = problem_;
  if (p.dropout == 0) return;
  const int64_t line = extent_.batch * p.query_heads + extent_.head;
  const int64_t first = (line * p.queries + extent_.first_query + row) * p.keys + extent_.first_key;
  if (first + extent_.columns > end_) {
    // Whole rows follow each other, so short ones share a draw.
    const int64_t rows = extent_.columns == p.keys ? extent_.rows - row : 1;
    begin_ = first / kWords * kWords;
    end_ = first + std::min(rows * extent_.columns, kTileColumns);
    draw(factors_, end_ - begin_, static_cast<uint64_t>(*p.seed) + p.stream_id, begin_ / kWords,
         static_cast<float>(1 - p.dropout));
  }
  vectorized<multiply_each>(values, factors_ + (first - begin_), extent_.columns);
}

} // namespace hotpass::cpu
