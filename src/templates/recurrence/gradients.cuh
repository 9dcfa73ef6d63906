// The gradients of q, k, the log decays and beta, from what the sweeps have stored.
//
// A block takes one slice of the keys' columns, for one chunk of `kSummedHeads` heads. Every term
// is a sum over those columns, so the slices need not meet. A warp has 16 tokens.

constexpr int kKeySlices = (kKeyWidth + kSlice - 1) / kSlice;

using SliceTile = Tile<kChunk, kSlice>;

/// One slice of the values' columns of one head.
struct Values {
  /// Afterwards, the first two hold the gradients of the scores and of the overlaps K K'.
  SliceTile d_out, update, d_residual;
  SliceTile state, d_state; ///< Transposed.
};

struct Shared {
  SliceTile q, k;
  Values stages[kStages];
  Decays decays[kStages];
  // Gradients of the log decays that a token's terms span: up to it, after it, or all.
  float up_to[kChunk], after[kChunk], all[4];
  float column_sums[4][kChunk]; ///< For each warp, of the gradient of the pairs' log decays.
};
static_assert(sizeof(Shared) <= kSharedBytes);

using Strip = float[1][32];
using Pairs = u32[1][16];

/// The sums over the values' columns.
struct Products {
  Strip out_by_state, update_by_d_state, residual_by_state; ///< [tokens, keys].
  Strip out_by_update, residual_by_update;                  ///< [tokens, tokens].
  float state_by_d_state;                                   ///< This thread's share.
};

/// Starts copying the squares of a stored state from (`top`, `side`) on.
DEVICE void fetch(SliceTile& tile, const Chunk::StoredState& state, int top, int side) {
  const int square = threadIdx.x / 32, matrix = lane() / 8, row = lane() % 8;
  const u32 to = address_of(element_at(tile, row + matrix % 2 * 8, 16 * square + matrix / 2 * 8));
  const char* from = reinterpret_cast<const char*>(&state.squares[top][side]) + 16 * threadIdx.x;
  EACH(i, 4) {
    copy_piece(to + i * 16 * kRowBytes, from + i * sizeof state.squares[0],
               top + i < kValueStrips && side + square < kKeySquares);
  }
}

DEVICE void fetch_values(Shared& shared, const Chunk& chunk, int key_slice, int slice, int slot) {
  const Problem& problem = chunk.problem;
  Values& to = shared.stages[slot];
  const int first = slice * kSlice, tokens = chunk.tokens(), columns = kValueWidth - first;
  fetch(to.d_out, chunk.rows(problem.out, chunk.head) + first, problem.out.token_stride, tokens,
        columns);
  fetch(to.update, chunk.update() + first, kValueWidth, tokens, columns);
  if constexpr (kIsDeltaRule) {
    fetch(to.d_residual, chunk.rows(problem.d_residual, chunk.head) + first,
          problem.d_residual.token_stride, tokens, columns);
  }
  fetch(to.state, chunk.state_before(), 4 * slice, 4 * key_slice);
  fetch(to.d_state, chunk.d_state_after(), 4 * slice, 4 * key_slice);
  fetch(shared.decays[slot], chunk.prepared().decays);
}

DEVICE void add_products(Products& sums, const Values& x) {
  start_matmul<kSlice>(sums.out_by_state, all_rows(x.d_out), down_rows(x.state), true);
  start_matmul<kSlice>(sums.out_by_update, all_rows(x.d_out), across_columns(x.update), true);
  start_matmul<kSlice>(sums.update_by_d_state, all_rows(x.update), down_rows(x.d_state), true);
  if constexpr (kIsDeltaRule) {
    const auto d_residual = all_rows(x.d_residual);
    start_matmul<kSlice>(sums.residual_by_state, d_residual, down_rows(x.state), true);
    start_matmul<kSlice>(sums.residual_by_update, d_residual, across_columns(x.update), true);
  }
  EACH(i, 4) {
    const int at = 8 * (i * kThreads + threadIdx.x);
    float a[8], b[8];
    load(a, reinterpret_cast<const Element*>(&x.state) + at);
    load(b, reinterpret_cast<const Element*>(&x.d_state) + at);
    EACH(l, 8) sums.state_by_d_state += a[l] * b[l];
  }
  await_matmuls(sums.out_by_state, sums.out_by_update, sums.update_by_d_state);
  if constexpr (kIsDeltaRule) await_matmuls(sums.residual_by_state, sums.residual_by_update);
}

DEVICE void store_rounded(SliceTile& tile, const Strip& values, int top) {
  EACH(p, 16) {
    *reinterpret_cast<u32*>(element_at(tile, top + row_of(2 * p), column_of(2 * p))) =
        pack(values[0][2 * p], values[0][2 * p + 1]);
  }
}

/// Adds one head's share to `d_q` and `d_k`, and leaves the terms of the log decays in `shared`.
DEVICE void add_gradients(Strip& d_q, Strip& d_k, Products& sums, Shared& shared, int slot,
                          float* d_beta_out, const Chunk& chunk, int top) {
  const Decays& decays = shared.decays[slot];
  Pairs q, k;
  load_strip(q, across_columns(shared.q, top));
  load_strip(k, across_columns(shared.k, top));
  float up_to[2] = {}, after[2] = {}, d_beta[2] = {}; // For each of this lane's two rows.

  // Through the states at both ends of the chunk.
  EACH(e, 32) {
    const int i = top + row_of(e), half = e / 2 % 2;
    const float by_output = decays.from_start[i] * sums.out_by_state[0][e];
    const float by_update = decays.to_end[i] * sums.update_by_d_state[0][e];
    d_q[0][e] += by_output;
    d_k[0][e] += by_update;
    up_to[half] += by_output * unpacked(q, e);
    after[half] += by_update * unpacked(k, e);
    if constexpr (kIsDeltaRule) {
      const float by_correction = -decays.from_start[i] * sums.residual_by_state[0][e];
      d_k[0][e] += decays.beta[i] * by_correction;
      d_beta[half] += by_correction * unpacked(k, e);
    }
  }

  // Between the chunk's tokens. The log decay of the pair (i, j) spans the tokens after j up to i,
  // so its gradient counts for those up to i and against those up to j.
  Strip scores, overlaps;
  start_matmul<kSlice>(scores, all_rows(shared.q), across_columns(shared.k), false);
  if constexpr (kIsDeltaRule) {
    start_matmul<kSlice>(overlaps, all_rows(shared.k), across_columns(shared.k), false);
    await_matmuls(overlaps);
  }
  await_matmuls(scores);
  Strip &d_scores = sums.out_by_update, &d_overlaps = sums.residual_by_update;
  float columns[16] = {};
  EACH(e, 32) {
    const int i = top + row_of(e), j = column_of(e), half = e / 2 % 2;
    const float decay = decay_between(decays, i, j);
    d_scores[0][e] *= decay;
    float term = j < i ? d_scores[0][e] * scores[0][e] : 0.0f;
    up_to[half] += term;
    if constexpr (kIsDeltaRule) {
      const float d_system = j < i ? -d_overlaps[0][e] * decay : 0.0f;
      d_beta[half] += d_system * overlaps[0][e];
      d_overlaps[0][e] = d_system * decays.beta[i];
      term += d_overlaps[0][e] * overlaps[0][e];
    }
    columns[e / 4 * 2 + e % 2] += term;
  }
  // Each exchange halves what a lane has to add up, until it has the sums of two columns.
  EACH(step, 3) {
    const int count = 8 >> step, gap = 16 >> step;
    EACH(c, 8) {
      if (c >= count) continue;
      const float low = columns[c], high = columns[c + count];
      columns[c] =
          (lane() & gap ? high : low) + __shfl_xor_sync(kWholeWarp, lane() & gap ? low : high, gap);
    }
  }
  EACH(l, 2) shared.column_sums[top / 16][2 * lane() + l] = columns[l];
  EACH(half, 2) {
    const int i = top + row_of(2 * half);
    const float of_beta = across_lanes<Add, 4>(d_beta[half]);
    const float of_start = across_lanes<Add, 4>(up_to[half]) + decays.beta[i] * of_beta;
    const float of_end = across_lanes<Add, 4>(after[half]);
    if (lane() % 4 != 0) continue;
    shared.up_to[i] = of_start;
    shared.after[i] = of_end;
    if (kIsDeltaRule && i < chunk.tokens()) d_beta_out[chunk.scalar_at(i)] = of_beta;
  }
  const float of_all = across_lanes<Add, 32>(sums.state_by_d_state);
  if (lane() == 0) shared.all[top / 16] = of_all * decays.from_start[kChunk - 1];

  SliceTile &d_scores_tile = shared.stages[slot].d_out,
            &d_overlaps_tile = shared.stages[slot].update;
  store_rounded(d_scores_tile, d_scores, top);
  if constexpr (kIsDeltaRule) store_rounded(d_overlaps_tile, d_overlaps, top);
  share_tiles();
  start_matmul<kChunk>(d_q, all_rows(d_scores_tile), down_rows(shared.k), true);
  start_matmul<kChunk>(d_k, all_columns(d_scores_tile), down_rows(shared.q), true);
  if constexpr (kIsDeltaRule) {
    await_matmuls(d_q, d_k);
    start_matmul<kChunk>(d_k, all_rows(d_overlaps_tile), down_rows(shared.k), true);
    await_matmuls(d_k);
    start_matmul<kChunk>(d_k, all_columns(d_overlaps_tile), down_rows(shared.k), true);
  }
  await_matmuls(d_q, d_k);
}

/// By one warp, in which a lane has two neighbouring tokens.
DEVICE void store_d_log_decay(float* to, const Shared& shared, const Chunk& chunk) {
  float up_to[2], after[2], all = 0;
  EACH(w, 4) all += shared.all[w];
  EACH(l, 2) {
    up_to[l] = shared.up_to[2 * lane() + l];
    EACH(w, 4) up_to[l] -= shared.column_sums[w][2 * lane() + l];
    after[l] = shared.after[2 * lane() + l];
  }
  // A butterfly, which sums the other lanes on either side without subtracting.
  float own_up_to = up_to[0] + up_to[1], own_after = after[0] + after[1];
  EACH(step, 5) {
    const float other_up_to = __shfl_xor_sync(kWholeWarp, own_up_to, 1 << step);
    const float other_after = __shfl_xor_sync(kWholeWarp, own_after, 1 << step);
    all += lane() >> step & 1 ? other_after : other_up_to;
    own_up_to += other_up_to;
    own_after += other_after;
  }
  EACH(l, 2) {
    if (2 * lane() + l < chunk.tokens())
      to[chunk.scalar_at(2 * lane() + l)] = all + up_to[1] + (l == 0 ? up_to[0] : after[0]);
  }
}

/// A warp's rows go through its own rows of `tile`, so that each store has 16 bytes.
DEVICE void store_gradient(const Heads& to, const Strip& values, SliceTile& tile,
                           const Chunk& chunk, int first_column, int top) {
  store_rounded(tile, values, top);
  __syncwarp();
  const int row = top + lane() / 8, column = lane() % 8 * 8;
  u16* rows = chunk.rows(to, chunk.head / kSummedHeads) + row * to.token_stride + first_column;
  const int tokens = first_column + column < kKeyWidth ? chunk.tokens() - row : 0;
  EACH(pass, 4) {
    const uint4 piece = *reinterpret_cast<uint4*>(element_at(tile, row + 4 * pass, column));
    if (4 * pass < tokens)
      *reinterpret_cast<uint4*>(rows + 4 * pass * to.token_stride + column) = piece;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ Problem problem) {
  Shared& shared = shared_memory<Shared>();
  const int key_slice = blockIdx.x % kKeySlices, block = blockIdx.x / kKeySlices;
  const int sets = int(problem.heads) / kSummedHeads, chunks = Chunk::count(problem);
  const Chunk first{problem, block / sets / chunks, block / sets % chunks,
                    block % sets * kSummedHeads};
  const int top = 16 * warp_index(), column = key_slice * kSlice, key_head = first.head / kGroup;
  const i64 slice_offset = key_slice * problem.batch * problem.length * problem.heads;
  fetch(shared.q, first.rows(problem.q, key_head) + column, problem.q.token_stride, first.tokens(),
        kKeyWidth - column);
  fetch(shared.k, first.rows(problem.k, key_head) + column, problem.k.token_stride, first.tokens(),
        kKeyWidth - column);

  // A turn is one slice of one head. With two stages, the next arrives during this one.
  auto head = [&](int h) { return Chunk{problem, first.batch, first.index, first.head + h}; };
  auto fetch_turn = [&](int turn) {
    if (turn < kSummedHeads * kValueSlices)
      fetch_values(shared, head(turn / kValueSlices), key_slice, turn % kValueSlices,
                   turn % kStages);
  };
  if constexpr (kStages == 2) fetch_turn(0);
  Strip d_q = {}, d_k = {};
  int slot = 0;
#pragma unroll 1
  for (int h = 0; h < kSummedHeads; ++h) {
    Products sums = {};
#pragma unroll 1
    for (int turn = h * kValueSlices; turn < (h + 1) * kValueSlices; ++turn) {
      if constexpr (kStages == 1) __syncthreads(), fetch_turn(turn);
      await_pieces();
      share_tiles();
      if constexpr (kStages == 2) fetch_turn(turn + 1);
      slot = turn % kStages;
      add_products(sums, shared.stages[slot]);
    }
    __syncthreads();
    add_gradients(d_q, d_k, sums, shared, slot, problem.d_beta + slice_offset, head(h), top);
    if (top == 0) store_d_log_decay(problem.d_log_decay + slice_offset, shared, head(h));
  }
  store_gradient(problem.d_q, d_q, shared.stages[slot].state, first, column, top);
  store_gradient(problem.d_k, d_k, shared.stages[slot].d_state, first, column, top);
}
