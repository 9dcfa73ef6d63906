// What the host and the kernels of the selective scan agree on. For each channel and each state,
//
//     h[t] = exp(delta[t] * a) * h[t - 1] + delta[t] * u[t] * b[t]        from h = 0
//     y[t] = the sum of h[t] * c[t] over the states
//
// A task walks the whole length of one sequence, for `kChannels` channels and `kStates` states. It
// keeps h only before each chunk of `kSteps`, and backward recomputes the chunk from there. A sum
// over several tasks is left to the graph: each task has a place of its own for its part.

constexpr int kChannels = 32, kStates = 16, kSteps = 16;

/// All tensors are contiguous. `states` is a multiple of `kStates`.
template <class Real, class Input, class Delta> struct Problem {
  const Input* u;     ///< [batch, length, channels]
  const Delta* delta; ///< [batch, length, channels]
  const Real* a;      ///< [states, channels]
  const Real* b;      ///< [batch, length, states]
  const Real* c;      ///< [batch, length, states]
  Real* starts;       ///< [batch, chunks, states, channels]: h before each chunk.
  /// Forward writes these two, and backward reads their gradients here.
  Real* y;             ///< [states / kStates, batch, length, channels]
  Real* last;          ///< [batch, states, channels]
  Real *d_u, *d_delta; ///< [states / kStates, batch, length, channels]
  Real* d_a;           ///< [batch, states, channels]
  Real *d_b, *d_c;     ///< [ceil(channels / kChannels), batch, length, states]
  long long batch, length, channels, states;
};

/// Where one task is. Each `at_` function gives a position in the tensors of that shape.
struct Task {
  long long sequence, block, group; ///< Along the batch, the channels and the states.
  long long length, channels, states, rows, chunks;
  long long width; ///< How many of its channels exist.

  template <class P>
  TASK_FUNCTION Task(const P& p, long long number)
      : length(p.length), channels(p.channels), states(p.states), rows(p.batch * p.length),
        chunks((p.length + kSteps - 1) / kSteps) {
    const long long blocks = (channels + kChannels - 1) / kChannels, groups = states / kStates;
    block = number % blocks;
    group = number / blocks % groups;
    sequence = number / blocks / groups;
    width = channels - block * kChannels < kChannels ? channels - block * kChannels : kChannels;
  }

  TASK_FUNCTION long long at_channels(long long step) const {
    return (sequence * length + step) * channels + block * kChannels;
  }
  TASK_FUNCTION long long at_states(long long step) const {
    return (sequence * length + step) * states + group * kStates;
  }
  TASK_FUNCTION long long at_channels_part(long long step) const {
    return group * rows * channels + at_channels(step);
  }
  TASK_FUNCTION long long at_states_part(long long step) const {
    return block * rows * states + at_states(step);
  }
  /// In matrix number `matrix` of a batch of [states, channels].
  TASK_FUNCTION long long at_state(long long matrix, int state) const {
    return (matrix * states + group * kStates + state) * channels + block * kChannels;
  }
};
