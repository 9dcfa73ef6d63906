// Carries the state from chunk to chunk, or its gradient in reverse. This is the only serial work.
//
// The columns of the state do not mix, and everything here is transposed: a warp keeps 16 columns
// as the rows of a result in its registers. Each result is then the left operand of the next
// matmul, and warps meet only to share the tiles of a chunk.

/// The launch gives it room for `SweepArguments::stages` stages.
struct Shared {
  Feed feed;
  Tile<kChunk, kSlice> staging; ///< Each warp transposes its results in its own columns.
  Stage stages[kMostStages];
};
static_assert(sizeof(Shared) - (kMostStages - 1) * sizeof(Stage) <= kSharedBytes);

/// The work of one warp on one chunk.
struct Step {
  const Chunk& chunk;
  const Stage& stage;
  Tile<kChunk, kSlice>& staging;
  State& state;
  int strip; ///< Which 16 columns of the head's values.

  template <Sweep kSweep> DEVICE void forward() {
    constexpr bool kHasOutputs = kSweep == Sweep::outputs;
    const Decays& decays = stage.prepared.decays;
    const RoundedState rounded{state};
    float read[1][32], out[1][32];
    if constexpr (kIsDeltaRule) start_matmul<kKeys>(read, rounded, across_columns(stage.k), false);
    if constexpr (!kHasOutputs) store_state(chunk.state_before());
    u32 values[1][16], result[1][16], decayed[1][16];
    load_strip(values, down_rows(stage.values, strip * 16 % kSlice));
    if constexpr (kIsDeltaRule) await_matmuls(read);
    if constexpr (kHasOutputs) start_matmul<kKeys>(out, rounded, across_columns(stage.q), false);
    decay_state();

    float u[1][32] = {};
    if constexpr (kIsDeltaRule) {
      pack_each(result, [&](int e) {
        const int token = column_of(e);
        return decays.beta[token] * (unpacked(values, e) - decays.from_start[token] * read[0][e]);
      });
      multiply_triangle<false>(u, result, stage.prepared.inverse);
    } else {
      EACH(e, 32) u[0][e] = decays.beta[column_of(e)] * unpacked(values, e);
    }
    pack_each(decayed, [&](int e) { return u[0][e] * decays.to_end[column_of(e)]; });
    if constexpr (kHasOutputs) await_matmuls(out);
    start_matmul<kChunk>(state, decayed, down_rows(stage.k), true);

    pack_each(result, [&](int e) { return u[0][e]; });
    if constexpr (kHasOutputs) {
      EACH(e, 32) out[0][e] *= decays.from_start[column_of(e)];
      multiply_triangle<false>(out, result, stage.prepared.scores);
      pack_each(result, [&](int e) { return out[0][e]; });
      const Heads& to = chunk.problem.out;
      store_tokens(chunk.rows(to, chunk.head), to.token_stride, result);
    } else {
      store_tokens(chunk.update(), kValueWidth, result);
    }
    await_matmuls(state);
  }

  /// Here `state` is the gradient of the state.
  DEVICE void backward() {
    const Decays& decays = stage.prepared.decays;
    const RoundedState rounded{state};
    float d_u[1][32];
    start_matmul<kKeys>(d_u, rounded, across_columns(stage.k), false);
    store_state(chunk.d_state_after());
    decay_state();

    u32 d_out[1][16], by_query[1][16], by_key[1][16], d_residual[1][16];
    load_strip(d_out, down_rows(stage.values, strip * 16 % kSlice));
    pack_each(by_query,
              [&](int e) { return unpacked(d_out, e) * decays.from_start[column_of(e)]; });
    await_matmuls(d_u);
    start_matmul<kChunk>(state, by_query, down_rows(stage.q), true);
    EACH(e, 32) d_u[0][e] *= decays.to_end[column_of(e)];
    multiply_triangle<true>(d_u, d_out, stage.prepared.scores);
    pack_each(d_residual, [&](int e) { return d_u[0][e]; });
    if constexpr (kIsDeltaRule) {
      float d_r[1][32] = {};
      multiply_triangle<true>(d_r, d_residual, stage.prepared.inverse);
      pack_each(by_key, [&](int e) {
        return -d_r[0][e] * (decays.beta[column_of(e)] * decays.from_start[column_of(e)]);
      });
      await_matmuls(state);
      start_matmul<kChunk>(state, by_key, down_rows(stage.k), true);
      pack_each(d_residual, [&](int e) { return d_r[0][e]; });
    }
    const Heads& to = chunk.problem.d_residual;
    store_tokens(chunk.rows(to, chunk.head), to.token_stride, d_residual);
    await_matmuls(state);
  }

  DEVICE void decay_state() {
    const float across = stage.prepared.decays.from_start[kChunk - 1];
    EACH(e, kKeys / 2) state[0][e] *= across;
  }

  DEVICE void store_state(Chunk::StoredState& to) const {
    if (kValueStrips % 4 != 0 && strip >= kValueStrips) return;
    EACH(square, kKeySquares) store_square(to.squares[strip][square], state[0] + 8 * square);
  }

  /// Stores a result with a row for each token.
  DEVICE void store_tokens(u16* to, i64 row_stride, const u32 (&pairs)[1][16]) {
    const int first = strip * 16 % kSlice;
    __syncwarp();
    EACH(e, 32) {
      *reinterpret_cast<u16*>(element_at(staging, column_of(e), first + row_of(e))) =
          pairs[0][e / 2] >> e % 2 * 16;
    }
    __syncwarp();
    const int column = lane() % 2 * 8;
    uint4 pieces[4];
    EACH(pass, 4) {
      pieces[pass] =
          *reinterpret_cast<uint4*>(element_at(staging, 16 * pass + lane() / 2, first + column));
    }
    to += lane() / 2 * row_stride + 16 * strip + column;
    const int tokens = 16 * strip + column < kValueWidth ? chunk.tokens() - lane() / 2 : 0;
    EACH(pass, 4) {
      if (16 * pass < tokens) *reinterpret_cast<uint4*>(to + 16 * pass * row_stride) = pieces[pass];
    }
  }
};

/// `block` counts the slices of all heads. Either state may be null.
template <Sweep kSweep>
DEVICE void sweep(const SweepArguments& arguments, int block, const float* first, float* last) {
  const Problem& problem = arguments.problem;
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

  auto fetch_chunk = [&](int step, int slot) {
    if (step >= chunks) return;
    const Chunk chunk = chunk_at(step);
    Prepared &to = shared.stages[slot].prepared, &from = chunk.prepared();
    fetch(to.decays, from.decays);
    if constexpr (kIsDeltaRule) fetch(to.inverse, from.inverse);
    if constexpr (kSweep != Sweep::states) fetch(to.scores, from.scores);
    shared.feed.fetch_tiles(shared.stages[slot], slot, arguments, chunk, slice * kSlice, kSweep);
  };

  shared.feed.initialize();
  share_tiles();
  const int stages = kHasOneStage ? 1 : arguments.stages;
#pragma unroll 1
  for (int step = 0; step < stages - 1; ++step) fetch_chunk(step, step);
  State state = {};
  if (first != nullptr) EACH(e, kKeys / 2) state[0][e] = exists(e) ? first[position(e)] : 0.0f;
  // The stage of the last chunk is filled again while this one is worked on.
  for (int step = 0, slot = 0, round = 0; step < chunks; ++step) {
    if constexpr (kHasOneStage) __syncthreads(), fetch_chunk(step, 0);
    shared.feed.await_tiles(slot, round);
    if constexpr (!kHasOneStage) fetch_chunk(step + stages - 1, (slot == 0 ? stages : slot) - 1);
    const Chunk chunk = chunk_at(step);
    Step work{chunk, shared.stages[slot], shared.staging, state, strip};
    if constexpr (kSweep == Sweep::gradients)
      work.backward();
    else
      work.forward<kSweep>();
    if (++slot == stages) slot = 0, ++round;
  }
  if (last != nullptr) EACH(e, kKeys / 2) if (exists(e)) last[position(e)] = state[0][e];
}

/// The two sweeps of backward do not depend on each other, so they share a launch.
extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ SweepArguments arguments) {
  const Problem& problem = arguments.problem;
  const int block = blockIdx.x, half = gridDim.x / 2;
  if constexpr (!kIsBackward)
    sweep<Sweep::outputs>(arguments, block, problem.initial, problem.final);
  else if (block < half)
    sweep<Sweep::gradients>(arguments, block, problem.final, problem.d_initial);
  else
    sweep<Sweep::states>(arguments, block - half, problem.initial, nullptr);
}
