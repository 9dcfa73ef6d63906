// What the generated hooks are written in. cuda/hooks.cpp prints them as functions of one score:
//
//     bool mask_mod(words, site)
//     float score_mod(words, site, score)
//     float score_mod_backward(words, site, score, gradient, terms)
//
// All are inlined, so the compiler shares what depends on a row or on a column alone.

namespace flash {

constexpr int kRun = 1;

/// The position of one score. Its key is `chunk` times the hooks' lanes, plus `even + odd`.
struct Site {
  int batch, head, query, chunk, even, odd;
  bool is_inside;      ///< Whether its column exists. Its row does.
  bool is_pair_inside; ///< Likewise for the even column.
};

/// What a score adds to the gradient of a captured tensor.
struct Term {
  float* address;
  float value;
};

template <class T> DEVICE auto fetch(const T* at, bool guard) {
  const u64 bits = load_invariant<sizeof(T)>(at, guard);
  T value;
  memcpy(&value, &bits, sizeof value);
  return load(&value);
}

/// One of two neighbours, which thus share a load.
template <class T> DEVICE auto fetch_of_pair(const T* pair, int odd, bool guard) {
  const u64 bits = load_invariant<2 * sizeof(T)>(pair, guard) >> (odd ? 8 * sizeof(T) : 0);
  T value;
  memcpy(&value, &bits, sizeof value);
  return load(&value);
}

#ifndef IS_FLOAT32
// These hide the library's functions, whose branches would hold up the tensor cores. A weight is
// rounded to 8 or 11 bits, so what matters is a score's absolute error.

DEVICE float expf(float x) { return flushed_exp2(x * kLog2E); }
DEVICE float sqrtf(float x) { return fast_sqrt(x); }
DEVICE float tanhf(float x) {
  return kIsBfloat16 ? fast_tanh(x) : 1 - 2 * recip(1 + flushed_exp2(x * (2 * kLog2E)));
}
DEVICE float rough_tanh(float x) { return tanhf(x); }
#endif

} // namespace flash
