// The selective scan on a CPU. Vectors run across the channels.

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/vectors.h"
#include "templates/selective_scan/problem.h"

namespace hotpass::selective_scan {
namespace {

using cpu::Doubles;
using cpu::exp_in_place;
using cpu::Floats;

/// One task. `Vector` holds a few of its channels.
template <class Real, class Vector> class Walk {
public:
  using Arguments = Problem<Real, Real, Real>;

  [[gnu::always_inline]] Walk(const Arguments& p, int64_t number) : p_(p), task_(p, number) {
    read(a_, p.a + task_.at_state(0, 0), kStates);
  }

  [[gnu::always_inline]] void forward() {
    Row h[kStates]{};
    for (int64_t chunk = 0; chunk < task_.chunks; ++chunk) {
      const int64_t top = chunk * kSteps;
      const int rows = read_chunk(top);
      write(p_.starts + task_.at_state(task_.sequence * task_.chunks + chunk, 0), h, kStates);
      Row y[kSteps]{};
      for (int t = 0; t < rows; ++t) {
        const Real* c = p_.c + task_.at_states(top + t);
        Row decay[kStates];
        step(h, decay, h, top, t);
        for (int n = 0; n < kStates; ++n) {
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) y[t][v] += h[n][v] * c[n];
        }
      }
      write(p_.y + task_.at_channels_part(top), y, rows);
    }
    write(p_.last + task_.at_state(task_.sequence, 0), h, kStates);
  }

  [[gnu::always_inline]] void backward() {
    Row d_h[kStates];
    Row d_a[kStates]{};
    read(d_h, p_.last + task_.at_state(task_.sequence, 0), kStates);
    for (int64_t chunk = task_.chunks; chunk-- > 0;) {
      const int64_t top = chunk * kSteps;
      const int rows = read_chunk(top);
      Row h[kSteps + 1][kStates];
      Row decay[kSteps][kStates];
      Row d_y[kSteps];
      read(h[0], p_.starts + task_.at_state(task_.sequence * task_.chunks + chunk, 0), kStates);
      read(d_y, p_.y + task_.at_channels_part(top), rows);
      for (int t = 0; t < rows; ++t) step(h[t + 1], decay[t], h[t], top, t);

      Row d_input[kSteps]{};
      Row d_time[kSteps]{};
      for (int t = rows; t-- > 0;) {
        const Real* b = p_.b + task_.at_states(top + t);
        const Real* c = p_.c + task_.at_states(top + t);
        for (int n = 0; n < kStates; ++n) {
          Vector d_b{};
          Vector d_c{};
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) {
            const Vector whole = d_h[n][v] + d_y[t][v] * c[n];
            d_b += whole * (delta_[t][v] * u_[t][v]);
            d_c += d_y[t][v] * h[t + 1][n][v];
            d_input[t][v] += whole * b[n];
            d_h[n][v] = whole * decay[t][n][v];
            const Vector d_exponent = d_h[n][v] * h[t][n][v];
            d_time[t][v] += d_exponent * a_[n][v];
            d_a[n][v] += d_exponent * delta_[t][v];
          }
          p_.d_b[task_.at_states_part(top + t) + n] = sum(d_b);
          p_.d_c[task_.at_states_part(top + t) + n] = sum(d_c);
        }
        for (int v = 0; v < kVectors; ++v) {
          d_time[t][v] += d_input[t][v] * u_[t][v];
          d_input[t][v] *= delta_[t][v];
        }
      }
      write(p_.d_u + task_.at_channels_part(top), d_input, rows);
      write(p_.d_delta + task_.at_channels_part(top), d_time, rows);
    }
    write(p_.d_a + task_.at_state(task_.sequence, 0), d_a, kStates);
  }

private:
  static constexpr int kLanes = sizeof(Vector) / sizeof(Real);
  static constexpr int kVectors = kChannels / kLanes;
  using Row = Vector[kVectors];

  /// Channels that do not exist are zero.
  [[gnu::always_inline]] void read(Row* to, const Real* from, int rows) const {
    for (int k = 0; k < rows; ++k, from += p_.channels) {
      if (task_.width == kChannels) {
        std::memcpy(to[k], from, sizeof(Row));
      } else {
        std::memset(to[k], 0, sizeof(Row));
        std::memcpy(to[k], from, task_.width * sizeof(Real));
      }
    }
  }

  [[gnu::always_inline]] void write(Real* to, const Row* from, int rows) const {
    for (int k = 0; k < rows; ++k, to += p_.channels) {
      task_.width == kChannels ? std::memcpy(to, from[k], sizeof(Row))
                               : std::memcpy(to, from[k], task_.width * sizeof(Real));
    }
  }

  /// Gives the number of its steps.
  [[gnu::always_inline]] int read_chunk(int64_t top) {
    const auto rows = static_cast<int>(std::min<int64_t>(p_.length - top, kSteps));
    read(u_, p_.u + task_.at_channels(top), rows);
    read(delta_, p_.delta + task_.at_channels(top), rows);
    return rows;
  }

  [[gnu::always_inline]] void step(Row* after, Row* decay, const Row* before, int64_t top,
                                   int t) const {
    const Real* b = p_.b + task_.at_states(top + t);
    for (int n = 0; n < kStates; ++n) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Vector factor = delta_[t][v] * a_[n][v];
        exp_in_place(factor);
        decay[n][v] = factor;
        after[n][v] = factor * before[n][v] + delta_[t][v] * u_[t][v] * b[n];
      }
    }
  }

  [[gnu::always_inline]] static Real sum(const Vector& x) {
    if constexpr (kLanes == 4) {
      return (x[0] + x[2]) + (x[1] + x[3]);
    } else {
      const auto half =
          __builtin_shufflevector(x, x, 0, 1, 2, 3) + __builtin_shufflevector(x, x, 4, 5, 6, 7);
      const auto quarter = half + __builtin_shufflevector(half, half, 2, 3, 0, 1);
      return quarter[0] + quarter[1];
    }
  }

  const Arguments p_;
  const Task task_;
  Row a_[kStates], u_[kSteps], delta_[kSteps];
};

template <class Real, class Vector>
[[gnu::always_inline]] inline void run_task(const AnyProblem* problem, bool is_backward,
                                            int64_t number) {
  Walk<Real, Vector> walk(std::bit_cast<Problem<Real, Real, Real>>(*problem), number);
  is_backward ? walk.backward() : walk.forward();
}

} // namespace

void run_on_cpu(const AnyProblem& problem, bool is_backward, bool is_double, int64_t tasks,
                cpu::ParallelFor parallel_for) {
  cpu::for_each_task(parallel_for, tasks, [&](int64_t number) {
    if (is_double) return run_task<double, Doubles>(&problem, is_backward, number);
    cpu::vectorized<run_task<float, Floats>>(&problem, is_backward, number);
  });
}

} // namespace hotpass::selective_scan
