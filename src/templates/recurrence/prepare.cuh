// Fills `Prepared`, with a block for each chunk of each head.

/// Each value as the sum of two of 16 bits, which together have nearly the precision of a float.
struct SplitSquare {
  u32 high[4], low[4];

  template <class F> DEVICE void assign(F value) {
    EACH(m, 4) {
      const float a = value(2 * m), b = value(2 * m + 1);
      high[m] = pack(a, b);
      low[m] = pack(a - Element::low(high[m]), b - Element::high(high[m]));
    }
  }
};

struct Shared {
  Tile<kChunk, kKeys> q, k;
  Decays decays;
  // Entry (j, i) of the system is how much the update of token j corrects that of token i.
  alignas(16) float diagonal[4][16][16]; ///< Its squares on the diagonal.
  Triangle high, low;                    ///< The inverses of those, and its other squares.
};
static_assert(sizeof(Shared) <= kSharedBytes);

/// By one warp.
DEVICE void scan_decays(Decays& decays, const Chunk& chunk) {
  constexpr float kLog2E = 1.4426950408889634f;
  constexpr float kForgets = -88; // The exponential of less is no normal float.
  float level[2], beta[2], last_level = 0;
  int oldest[2], last_oldest = -1;
  EACH(half, 2) {
    const int token = 32 * half + lane();
    level[half] = token < chunk.tokens() ? chunk.problem.log_decay[chunk.scalar_at(token)] : 0.0f;
    beta[half] = token < chunk.tokens() ? chunk.problem.beta[chunk.scalar_at(token)] : 0.0f;
  }
  EACH(half, 2) {
    const bool forgets = level[half] < kForgets;
    float sum = forgets ? 0.0f : level[half] * kLog2E;
    int latest = forgets ? 32 * half + lane() : last_oldest;
    EACH(step, 5) {
      const float below = __shfl_up_sync(kWholeWarp, sum, 1 << step);
      if (lane() >= 1 << step) sum += below;
      latest = max(latest, __shfl_up_sync(kWholeWarp, latest, 1 << step));
    }
    level[half] = last_level + sum;
    oldest[half] = latest;
    last_level = __shfl_sync(kWholeWarp, level[half], 31);
    last_oldest = __shfl_sync(kWholeWarp, latest, 31);
  }
  EACH(half, 2) {
    const int token = 32 * half + lane();
    decays.from_start[token] = oldest[half] < 0 ? flushed_exp2(level[half]) : 0.0f;
    decays.to_end[token] = token >= last_oldest ? flushed_exp2(last_level - level[half]) : 0.0f;
    decays.beta[token] = beta[half];
    decays.level[token] = level[half];
    decays.oldest[token] = oldest[half];
  }
}

/// By one warp, with forward substitution. Two lanes solve for each row, and each stores one term.
DEVICE void invert_diagonal(Shared& shared, int strip) {
  const int row = lane() % 16;
  float x[16];
  EACH(i, 16) x[i] = i == row;
  EACH(j, 15) {
    float factors[16];
    load(factors, shared.diagonal[strip][j]);
    EACH(i, 16) if (i > j) x[i] -= factors[i] * x[j];
  }
  Square& square = (lane() < 16 ? shared.high : shared.low).squares[triangle_index(strip, strip)];
  EACH(half, 2) {
    SplitSquare split;
    split.assign([&](int e) { return x[8 * half + e]; });
    EACH(m, 4) split.high[m] = lane() < 16 ? split.high[m] : split.low[m];
    store(&square.words[row / 8 + 2 * half][row % 8 * 4], split.high);
  }
}

DEVICE void multiply_split(float* d, const SplitSquare& a, const Shared& shared, int square) {
  multiply_square<true>(d, a.low, shared.high.squares[square]);
  multiply_square<true>(d, a.high, shared.low.squares[square]);
  multiply_square<true>(d, a.high, shared.high.squares[square]);
}

/// A warp's 16 rows of the inverse, by the same substitution on whole squares. With plain 16-bit
/// operands, rounding errors would grow where keys are alike.
DEVICE void invert_strip(Triangle& inverse, const Shared& shared, int strip) {
  SplitSquare known[4] = {};
  EACH(s, 4) {
    if (s < strip) continue;
    const int diagonal = triangle_index(s, s);
    if (s == strip) {
      EACH(m, 4) known[s].high[m] = shared.high.squares[diagonal].words[m][lane()];
      EACH(m, 4) known[s].low[m] = shared.low.squares[diagonal].words[m][lane()];
    } else {
      float sum[8] = {}, next[8] = {};
      EACH(j, 3)
      if (j >= strip && j < s) multiply_split(sum, known[j], shared, triangle_index(j, s));
      known[s].assign([&](int e) { return -sum[e]; });
      multiply_split(next, known[s], shared, diagonal);
      known[s].assign([&](int e) { return next[e]; });
    }
    EACH(m, 4) inverse.squares[triangle_index(strip, s)].words[m][lane()] = known[s].high[m];
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ Problem problem) {
  Shared& shared = shared_memory<Shared>();
  const int heads = problem.heads, chunks = Chunk::count(problem), block = blockIdx.x;
  const Chunk chunk{problem, block / heads / chunks, block / heads % chunks, block % heads};
  const int key_head = chunk.head / kGroup, strip = warp_index();
  fetch(shared.q, chunk.rows(problem.q, key_head), problem.q.token_stride, chunk.tokens(),
        kKeyWidth);
  fetch(shared.k, chunk.rows(problem.k, key_head), problem.k.token_stride, chunk.tokens(),
        kKeyWidth);
  if (strip == 0) scan_decays(shared.decays, chunk);
  await_pieces();
  share_tiles();

  Prepared& prepared = chunk.prepared();
  if (threadIdx.x < sizeof(Decays) / 16) {
    reinterpret_cast<uint4*>(&prepared.decays)[threadIdx.x] =
        reinterpret_cast<const uint4*>(&shared.decays)[threadIdx.x];
  }
  float scores[1][32], overlaps[1][32] = {};
  start_matmul<kKeys>(scores, all_rows(shared.k), across_columns(shared.q), false);
  if constexpr (kIsDeltaRule)
    start_matmul<kKeys>(overlaps, all_rows(shared.k), across_columns(shared.k), false);
  await_matmuls(scores, overlaps);
  EACH(e, 32) {
    const float decay = decay_between(shared.decays, column_of(e), 16 * strip + row_of(e));
    scores[0][e] *= decay;
    overlaps[0][e] *= decay * shared.decays.beta[column_of(e)];
  }
  EACH(square, 4) {
    if (square >= strip)
      store_square(prepared.scores.squares[triangle_index(strip, square)], scores[0] + 8 * square);
  }
  if constexpr (!kIsDeltaRule) return;

  EACH(square, 4) {
    const float* values = overlaps[0] + 8 * square;
    if (square == strip) EACH(e, 8) shared.diagonal[strip][row_of(e)][column_of(e)] = values[e];
    if (square <= strip) continue;
    SplitSquare split;
    split.assign([&](int e) { return values[e]; });
    const int at = triangle_index(strip, square);
    EACH(m, 4) shared.high.squares[at].words[m][lane()] = split.high[m];
    EACH(m, 4) shared.low.squares[at].words[m][lane()] = split.low[m];
  }
  __syncwarp();
  invert_diagonal(shared, strip);
  __syncthreads();
  invert_strip(prepared.inverse, shared, strip);
}
