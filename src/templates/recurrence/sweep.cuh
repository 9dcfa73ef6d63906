// Carries the state from chunk to chunk, or its gradient in reverse. This is the only serial work.
//
// The columns of the state do not mix, and everything here is transposed: a warp keeps 16 columns
// as the rows of a result in its registers. Each result is then the left operand of the next
// matmul, and warps meet only to share the tiles of a chunk.

enum class Sweep {
  outputs,   ///< Forward.
  states,    ///< Forward again, for backward: stores U and the state before each chunk.
  gradients, ///< Stores the gradient of R, and that of the state after each chunk.
};

struct Stage {
  Tile<kChunk, kKeys> q, k;
  Tile<kChunk, kSlice> values; ///< Of v or the output's gradient. Results leave through it too.
  Prepared prepared;
};

struct Shared {
  Stage stages[kStages];
};
static_assert(sizeof(Shared) <= kSharedBytes);

using State = float[1][kKeys / 2];

/// The state as a left operand, which is rounded as it is needed.
struct RoundedState {
  const State& state;
  DEVICE void load(u32* four, int, int step) const {
    EACH(i, 4) four[i] = pack(state[0][8 * step + 2 * i], state[0][8 * step + 2 * i + 1]);
  }
};
DEVICE RoundedState left_operand(RoundedState state) { return state; }

/// The work of one warp on one chunk.
struct Step {
  const Chunk& chunk;
  Stage& stage;
  State& state;
  int strip; ///< Which 16 columns of the head's values.

  template <Sweep kSweep> DEVICE void forward() {
    const Decays& decays = stage.prepared.decays;
    if constexpr (kSweep == Sweep::states) store_state(chunk.state_before());
    u32 pairs[1][16];
    load_strip(pairs, down_rows(stage.values, strip * 16 % kSlice));
    float u[1][32] = {};
    if constexpr (kIsDeltaRule) {
      float read[1][32] = {};
      multiply<kKeys>(read, RoundedState{state}, across_columns(stage.k));
      u32 residual[1][16];
      pack_each(residual, [&](int e) {
        const int token = column_of(e);
        return decays.beta[token] * (unpacked(pairs, e) - decays.from_start[token] * read[0][e]);
      });
      multiply_triangle<false>(u, residual, stage.prepared.inverse);
    } else {
      EACH(e, 32) u[0][e] = decays.beta[column_of(e)] * unpacked(pairs, e);
    }
    u32 result[1][16], decayed[1][16];
    pack_each(result, [&](int e) { return u[0][e]; });
    pack_each(decayed, [&](int e) { return u[0][e] * decays.to_end[column_of(e)]; });
    if constexpr (kSweep == Sweep::outputs) {
      float out[1][32] = {};
      multiply<kKeys>(out, RoundedState{state}, across_columns(stage.q));
      EACH(e, 32) out[0][e] *= decays.from_start[column_of(e)];
      multiply_triangle<false>(out, result, stage.prepared.scores);
      pack_each(result, [&](int e) { return out[0][e]; });
    }
    decay_state();
    multiply<kChunk>(state, decayed, down_rows(stage.k));
    const Heads& out = chunk.problem.out;
    if constexpr (kSweep == Sweep::outputs)
      store_tokens(chunk.rows(out, chunk.head), out.token_stride, result);
    else
      store_tokens(chunk.update(), kValueWidth, result);
  }

  /// Here `state` is the gradient of the state.
  DEVICE void backward() {
    const Decays& decays = stage.prepared.decays;
    store_state(chunk.d_state_after());
    u32 d_out[1][16], d_residual[1][16], pairs[1][16];
    load_strip(d_out, down_rows(stage.values, strip * 16 % kSlice));
    float d_u[1][32] = {};
    multiply<kKeys>(d_u, RoundedState{state}, across_columns(stage.k));
    EACH(e, 32) d_u[0][e] *= decays.to_end[column_of(e)];
    multiply_triangle<true>(d_u, d_out, stage.prepared.scores);
    pack_each(d_residual, [&](int e) { return d_u[0][e]; });

    decay_state();
    pack_each(pairs, [&](int e) { return unpacked(d_out, e) * decays.from_start[column_of(e)]; });
    multiply<kChunk>(state, pairs, down_rows(stage.q));
    if constexpr (kIsDeltaRule) {
      float d_r[1][32] = {};
      multiply_triangle<true>(d_r, d_residual, stage.prepared.inverse);
      pack_each(d_residual, [&](int e) { return d_r[0][e]; });
      pack_each(pairs, [&](int e) {
        return -d_r[0][e] * (decays.beta[column_of(e)] * decays.from_start[column_of(e)]);
      });
      multiply<kChunk>(state, pairs, down_rows(stage.k));
    }
    const Heads& to = chunk.problem.d_residual;
    store_tokens(chunk.rows(to, chunk.head), to.token_stride, d_residual);
  }

  DEVICE void decay_state() {
    const float across = stage.prepared.decays.from_start[kChunk - 1];
    EACH(e, kKeys / 2) state[0][e] *= across;
  }

  DEVICE void store_state(Chunk::State& to) const {
    EACH(square, kKeySquares) store_square(to.squares[strip][square], state[0] + 8 * square);
  }

  /// Transposes a result in the warp's own columns of `stage.values`, and stores a row for each
  /// token.
  DEVICE void store_tokens(u16* to, i64 row_stride, const u32 (&pairs)[1][16]) {
    const int first = strip * 16 % kSlice;
    __syncwarp();
    EACH(e, 32) {
      *reinterpret_cast<u16*>(element_at(stage.values, column_of(e), first + row_of(e))) =
          pairs[0][e / 2] >> e % 2 * 16;
    }
    __syncwarp();
    const int column = lane() % 2 * 8;
    EACH(pass, 4) {
      const int token = 16 * pass + lane() / 2;
      const uint4 piece =
          *reinterpret_cast<uint4*>(element_at(stage.values, token, first + column));
      if (token < chunk.tokens() && 16 * strip + column < kValueWidth)
        *reinterpret_cast<uint4*>(to + token * row_stride + 16 * strip + column) = piece;
    }
  }
};

template <Sweep kSweep> DEVICE void fetch_stage(Stage& stage, const Chunk& chunk, int slice) {
  const Problem& problem = chunk.problem;
  const Heads& values = kSweep == Sweep::gradients ? problem.out : problem.v;
  const int key_head = chunk.head / kGroup, tokens = chunk.tokens();
  const Prepared& prepared = chunk.prepared();
  fetch(stage.k, chunk.rows(problem.k, key_head), problem.k.token_stride, tokens, kKeyWidth);
  fetch(stage.values, chunk.rows(values, chunk.head) + slice * kSlice, values.token_stride, tokens,
        kValueWidth - slice * kSlice);
  fetch(stage.prepared.decays, &prepared.decays);
  if constexpr (kIsDeltaRule) fetch(stage.prepared.inverse, &prepared.inverse);
  if constexpr (kSweep == Sweep::states) return;
  fetch(stage.q, chunk.rows(problem.q, key_head), problem.q.token_stride, tokens, kKeyWidth);
  fetch(stage.prepared.scores, &prepared.scores);
}

/// `block` counts the slices of all heads. Either state may be null.
template <Sweep kSweep>
DEVICE void sweep(const Problem& problem, int block, const float* first, float* last) {
  Shared& shared = shared_memory<Shared>();
  const int slice = block % kValueSlices, all_heads = block / kValueSlices;
  const int strip = slice * (kSlice / 16) + warp_index(), chunks = Chunk::count(problem);
  const int batch = all_heads / int(problem.heads), head = all_heads % int(problem.heads);
  auto chunk_at = [&](int step) {
    return Chunk{problem, batch, kSweep == Sweep::gradients ? chunks - 1 - step : step, head};
  };
  auto exists = [&](int e) {
    return column_of(e) < kKeyWidth && 16 * strip + row_of(e) < kValueWidth;
  };
  auto position = [&](int e) {
    return (i64(all_heads) * kKeyWidth + column_of(e)) * kValueWidth + 16 * strip + row_of(e);
  };

  State state = {};
  if (first != nullptr) EACH(e, kKeys / 2) if (exists(e)) state[0][e] = first[position(e)];
  // With two stages, the next chunk arrives while this one is worked on.
  for (int step = 1 - kStages; step < chunks; ++step) {
    const int next = step + kStages - 1;
    if constexpr (kStages == 2) await_pieces();
    __syncthreads();
    if (next < chunks) fetch_stage<kSweep>(shared.stages[next % kStages], chunk_at(next), slice);
    if constexpr (kStages == 1) await_pieces(), __syncthreads();
    if (step < 0 || strip >= kValueStrips) continue;
    const Chunk chunk = chunk_at(step);
    Step work{chunk, shared.stages[step % kStages], state, strip};
    if constexpr (kSweep == Sweep::gradients)
      work.backward();
    else
      work.forward<kSweep>();
  }
  if (last != nullptr) EACH(e, kKeys / 2) if (exists(e)) last[position(e)] = state[0][e];
}

/// The two sweeps of backward do not depend on each other, so they share a launch.
extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ Problem problem) {
  const int block = blockIdx.x, half = gridDim.x / 2;
  if constexpr (!kIsBackward)
    sweep<Sweep::outputs>(problem, block, problem.initial, problem.final);
  else if (block < half)
    sweep<Sweep::gradients>(problem, block, problem.final, problem.d_initial);
  else
    sweep<Sweep::states>(problem, block - half, problem.initial, nullptr);
}
