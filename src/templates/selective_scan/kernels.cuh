// The selective scan on any GPU. A block is one task. Four neighbouring threads share a channel,
// and each keeps four of its states in registers. While a chunk is computed from shared memory, the
// next one is on its way into registers.

constexpr int kOwn = 4, kThreads = kChannels * kStates / kOwn;
static_assert(kThreads == kAcross && kStates / kOwn == 4 && kSteps % 4 == 0);

INLINE f32 mad(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
INLINE f64 mad(f64 a, f64 b, f64 c) { return fma(a, b, c); }
INLINE f64 two_to(f64 x) { return exp2(x); }
INLINE f32 two_to(f32 x) { return flushed_exp2(x); }
constexpr Real kLog2E = 1.4426950408889634, kLn2 = 0.6931471805599453;

/// A thread's share of `kSteps` rows of `kWidth` elements. What does not exist is zero, and a step
/// whose `delta` is zero leaves h as it is.
template <class T, int kWidth> struct Tile {
  static constexpr int kRows = kThreads / kWidth;
  T held[kSteps / kRows];

  INLINE void fetch(const T* first, i64 pitch, i64 rows, i64 width) {
    const int top = threadIdx.x / kWidth, column = threadIdx.x % kWidth;
    EACH(k, kSteps / kRows) {
      const int row = top + k * kRows;
      held[k] = T{};
      if (row < rows && column < width) held[k] = first[row * pitch + column];
    }
  }
  INLINE void put(Real (&to)[kSteps][kWidth]) const {
    EACH(k, kSteps / kRows)
    to[threadIdx.x / kWidth + k * kRows][threadIdx.x % kWidth] = load(&held[k]);
  }
};

struct alignas(16) Staged {
  Real u[kSteps][kChannels], delta[kSteps][kChannels], b[kSteps][kStates], c[kSteps][kStates];
};

/// What both directions do alike.
struct Walk {
  const Task task;
  const int channel = threadIdx.x / 4, first_state = threadIdx.x % 4 * kOwn;
  const bool is_live = channel < task.width;
  Real rate[kOwn]; ///< `a`, for base 2.
  Tile<Input, kChannels> u;
  Tile<Delta, kChannels> delta;
  Tile<Real, kStates> b, c;

  INLINE Walk(const Arguments& p) : task(p, blockIdx.x) {
    read(rate, p.a, 0);
    EACH(n, kOwn) rate[n] *= kLog2E;
  }

  INLINE void read(Real (&to)[kOwn], const Real* from, i64 matrix) const {
    EACH(n, kOwn) to[n] = is_live ? from[task.at_state(matrix, first_state + n) + channel] : 0;
  }
  INLINE void write(Real* to, i64 matrix, const Real (&from)[kOwn]) const {
    EACH(n, kOwn) if (is_live) to[task.at_state(matrix, first_state + n) + channel] = from[n];
  }

  INLINE void fetch(const Arguments& p, i64 chunk) {
    const i64 top = chunk * kSteps, rows = p.length - top;
    u.fetch(p.u + task.at_channels(top), p.channels, rows, task.width);
    delta.fetch(p.delta + task.at_channels(top), p.channels, rows, task.width);
    b.fetch(p.b + task.at_states(top), p.states, rows, kStates);
    c.fetch(p.c + task.at_states(top), p.states, rows, kStates);
  }
  INLINE void put(Staged& to) const {
    u.put(to.u);
    delta.put(to.delta);
    b.put(to.b);
    c.put(to.c);
  }

  INLINE void step(Real (&after)[kOwn], const Real (&before)[kOwn], const Staged& x, int t) const {
    const Real time = x.delta[t][channel], input = time * x.u[t][channel];
    Real weight[kOwn];
    load(weight, &x.b[t][first_state]);
    EACH(n, kOwn) after[n] = mad(two_to(time * rate[n]), before[n], input * weight[n]);
  }
};

/// Adds up `2 * kHalf` values over pairs of lanes `kGap` apart. The lower lane gets the first half
/// of the sums, and the upper lane the second, both at the front of `x`.
template <int kGap, int kHalf, int N> INLINE void fold(Real (&x)[N]) {
  const bool is_upper = threadIdx.x & kGap;
  EACH(k, kHalf) {
    const Real kept = is_upper ? x[k + kHalf] : x[k], sent = is_upper ? x[k] : x[k + kHalf];
    x[k] = kept + __shfl_xor_sync(kWholeWarp, sent, kGap);
  }
}

INLINE void forward(const Arguments& p) {
  __shared__ Staged x;
  Walk walk(p);
  const Task& task = walk.task;
  Real h[kOwn]{};
  walk.fetch(p, 0);
  for (i64 chunk = 0; chunk < task.chunks; ++chunk) {
    walk.put(x);
    __syncthreads();
    walk.fetch(p, chunk + 1);
    walk.write(p.starts, task.sequence * task.chunks + chunk, h);
    Real y[kSteps];
    EACH(t, kSteps) {
      walk.step(h, h, x, t);
      Real weight[kOwn];
      load(weight, &x.c[t][walk.first_state]);
      y[t] = h[0] * weight[0];
      EACH(n, kOwn - 1) y[t] = mad(h[n + 1], weight[n + 1], y[t]);
    }
    fold<2, kSteps / 2>(y);
    fold<1, kSteps / 4>(y);
    EACH(k, kSteps / 4) {
      const i64 step = chunk * kSteps + threadIdx.x % 4 * (kSteps / 4) + k;
      if (walk.is_live && step < p.length) p.y[task.at_channels_part(step) + walk.channel] = y[k];
    }
    __syncthreads();
  }
  walk.write(p.last, task.sequence, h);
}

INLINE void backward(const Arguments& p) {
  __shared__ Staged x;
  __shared__ Real d_y[kSteps][kChannels];
  __shared__ Real sums[kWarps][kSteps][2 * kStates]; // Of `d_b` and `d_c`, over a warp's channels.
  Walk walk(p);
  const Task& task = walk.task;
  const int lane = threadIdx.x % 32;
  Tile<Real, kChannels> next_d_y;
  Real d_h[kOwn], d_a[kOwn]{}, next_start[kOwn];
  auto fetch = [&](i64 chunk) {
    if (chunk < 0) return;
    const i64 top = chunk * kSteps;
    walk.fetch(p, chunk);
    next_d_y.fetch(p.y + task.at_channels_part(top), p.channels, p.length - top, task.width);
    walk.read(next_start, p.starts, task.sequence * task.chunks + chunk);
  };
  walk.read(d_h, p.last, task.sequence);
  fetch(task.chunks - 1);
  for (i64 chunk = task.chunks - 1; chunk >= 0; --chunk) {
    Real h[kSteps + 1][kOwn];
    EACH(n, kOwn) h[0][n] = next_start[n];
    walk.put(x);
    next_d_y.put(d_y);
    __syncthreads();
    fetch(chunk - 1);
    EACH(t, kSteps) walk.step(h[t + 1], h[t], x, t);

    const i64 top = chunk * kSteps;
    const int rows = minimum<i64>(p.length - top, kSteps);
    Real* const own = (lane & 2 ? p.d_delta : p.d_u) + task.at_channels_part(top) + walk.channel;
    EACH(back, kSteps) {
      const int t = kSteps - 1 - back;
      const Real time = x.delta[t][walk.channel], u = x.u[t][walk.channel];
      const Real outer = d_y[t][walk.channel];
      Real b[kOwn], c[kOwn], by_state[2 * kOwn], d_input = 0, d_time = 0;
      load(b, &x.b[t][walk.first_state]);
      load(c, &x.c[t][walk.first_state]);
      EACH(n, kOwn) {
        d_h[n] = mad(outer, c[n], d_h[n]);
        by_state[n] = d_h[n] * (time * u);
        by_state[kOwn + n] = outer * h[t + 1][n];
        d_input = mad(d_h[n], b[n], d_input);
        d_h[n] *= two_to(time * walk.rate[n]);
        const Real d_exponent = d_h[n] * h[t][n];
        d_time = mad(d_exponent, walk.rate[n], d_time);
        d_a[n] = mad(d_exponent, time, d_a[n]);
      }
      Real by_channel[2] = {d_input * time, mad(d_input, u, d_time * kLn2)};
      fold<2, 1>(by_channel);
      const Real total = across_lanes<Add, 2>(by_channel[0]);
      if (walk.is_live && lane % 2 == 0 && t < rows) own[t * p.channels] = total;
      fold<16, 4>(by_state);
      fold<8, 2>(by_state);
      fold<4, 1>(by_state);
      sums[threadIdx.x / 32][t][lane / 16 * kStates + walk.first_state + lane / 4 % 4] =
          by_state[0];
    }
    __syncthreads();
    Real* const to = (lane < kStates ? p.d_b : p.d_c) + task.at_states_part(top) + lane % kStates;
    EACH(k, kSteps / kWarps) {
      const int t = k * kWarps + threadIdx.x / 32;
      Real total = sums[0][t][lane];
      EACH(warp, kWarps - 1) total += sums[warp + 1][t][lane];
      if (t < rows) to[t * p.states] = total;
    }
  }
  walk.write(p.d_a, task.sequence, d_a);
}

extern "C" __global__ void __launch_bounds__(kThreads) KERNEL_NAME(const Arguments p) {
  DIRECTION(p);
}
