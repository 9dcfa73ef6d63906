// The gradients of q, k, the log decays and beta, from what the sweeps have stored.
//
// A block takes one slice of the keys' columns, for one chunk of `kSummedHeads` heads. Every term
// is a sum over those columns, so the slices need not meet. A warp has 16 tokens.

constexpr int kKeySlices = (kKeyWidth + kSlice - 1) / kSlice;

using SliceTile = Tile<kChunk, kSlice>;

struct Shared {
  SliceTile q, k;
  /// One slice of the values' columns. Afterwards, the first two hold the gradients of the scores
  /// and of the overlaps K K', which are needed transposed.
  SliceTile d_out, update, d_residual;
  Square state[4][4], d_state[4][4];
  Decays decays;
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

DEVICE void multiply_state(Strip& d, const Pairs& a, const Square (&state)[4][4]) {
  EACH(step, 4) EACH(square, 4) {
    multiply_square<true>(d[0] + 8 * square, a[0] + 4 * step, state[step][square]);
  }
}

DEVICE void fetch_values(Shared& shared, const Chunk& chunk, int key_slice, int slice) {
  const Problem& problem = chunk.problem;
  const int first = slice * kSlice, tokens = chunk.tokens(), columns = kValueWidth - first;
  fetch(shared.d_out, chunk.rows(problem.out, chunk.head) + first, problem.out.token_stride, tokens,
        columns);
  fetch(shared.update, chunk.update() + first, kValueWidth, tokens, columns);
  if constexpr (kIsDeltaRule) {
    fetch(shared.d_residual, chunk.rows(problem.d_residual, chunk.head) + first,
          problem.d_residual.token_stride, tokens, columns);
  }
  EACH(i, 4) {
    const int strip = min(4 * slice + i, kValueStrips - 1);
    const int bytes = strip == 4 * slice + i ? (kKeySquares - 4 * key_slice) * sizeof(Square) : 0;
    fetch(shared.state[i], &chunk.state_before().squares[strip][4 * key_slice], bytes);
    fetch(shared.d_state[i], &chunk.d_state_after().squares[strip][4 * key_slice], bytes);
  }
}

DEVICE void add_products(Products& sums, const Shared& shared, int top) {
  Pairs left;
  load_strip(left, across_columns(shared.d_out, top));
  multiply_state(sums.out_by_state, left, shared.state);
  multiply<kSlice>(sums.out_by_update, left, across_columns(shared.update));
  load_strip(left, across_columns(shared.update, top));
  multiply_state(sums.update_by_d_state, left, shared.d_state);
  if constexpr (kIsDeltaRule) {
    load_strip(left, across_columns(shared.d_residual, top));
    multiply_state(sums.residual_by_state, left, shared.state);
    multiply<kSlice>(sums.residual_by_update, left, across_columns(shared.update));
  }
  EACH(i, 4) {
    float a[8], b[8];
    load(a, reinterpret_cast<const Element*>(shared.state[i]) + 8 * threadIdx.x);
    load(b, reinterpret_cast<const Element*>(shared.d_state[i]) + 8 * threadIdx.x);
    EACH(l, 8) sums.state_by_d_state += a[l] * b[l];
  }
}

DEVICE void store_pairs(SliceTile& tile, const Pairs& pairs, int top) {
  EACH(p, 16) {
    *reinterpret_cast<u32*>(element_at(tile, top + row_of(2 * p), column_of(2 * p))) = pairs[0][p];
  }
}

/// Adds one head's share to `d_q` and `d_k`, and leaves the terms of the log decays in `shared`.
DEVICE void add_gradients(Strip& d_q, Strip& d_k, Products& sums, Shared& shared, float* d_beta_out,
                          const Chunk& chunk, int top) {
  const Decays& decays = shared.decays;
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
  Strip scores = {}, overlaps = {};
  multiply<kSlice>(scores, q, across_columns(shared.k));
  if constexpr (kIsDeltaRule) multiply<kSlice>(overlaps, k, across_columns(shared.k));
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
  EACH(c, 16) {
    EACH(step, 3) columns[c] += __shfl_xor_sync(kWholeWarp, columns[c], 4 << step);
    if (lane() < 4) shared.column_sums[top / 16][column_of(c / 2 * 4 + c % 2)] = columns[c];
  }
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

  Pairs pairs;
  pack_each(pairs, [&](int e) { return d_scores[0][e]; });
  store_pairs(shared.d_out, pairs, top);
  multiply<kChunk>(d_q, pairs, down_rows(shared.k));
  if constexpr (kIsDeltaRule) {
    pack_each(pairs, [&](int e) { return d_overlaps[0][e]; });
    store_pairs(shared.update, pairs, top);
    multiply<kChunk>(d_k, pairs, down_rows(shared.k));
  }
  __syncthreads();
  multiply<kChunk>(d_k, down_rows(shared.d_out, top), down_rows(shared.q));
  if constexpr (kIsDeltaRule)
    multiply<kChunk>(d_k, down_rows(shared.update, top), down_rows(shared.k));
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

DEVICE void store_rows(const Heads& to, const Strip& values, const Chunk& chunk, int key_slice,
                       int top) {
  u16* rows = chunk.rows(to, chunk.head / kSummedHeads);
  EACH(p, 16) {
    const int i = top + row_of(2 * p), column = key_slice * kSlice + column_of(2 * p);
    if (i < chunk.tokens() && column < kKeyWidth) {
      *reinterpret_cast<u32*>(rows + i * to.token_stride + column) =
          pack(values[0][2 * p], values[0][2 * p + 1]);
    }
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

  Strip d_q = {}, d_k = {};
#pragma unroll 1
  for (int h = 0; h < kSummedHeads; ++h) {
    const Chunk chunk{problem, first.batch, first.index, first.head + h};
    if (h > 0) __syncthreads();
    fetch(shared.decays, &chunk.prepared().decays);
    Products sums = {};
#pragma unroll 1
    for (int slice = 0; slice < kValueSlices; ++slice) {
      fetch_values(shared, chunk, key_slice, slice);
      await_pieces();
      __syncthreads();
      add_products(sums, shared, top);
      __syncthreads();
    }
    add_gradients(d_q, d_k, sums, shared, problem.d_beta + slice_offset, chunk, top);
    if (top == 0) store_d_log_decay(problem.d_log_decay + slice_offset, shared, chunk);
  }
  store_rows(problem.d_q, d_q, first, key_slice, top);
  store_rows(problem.d_k, d_k, first, key_slice, top);
}
