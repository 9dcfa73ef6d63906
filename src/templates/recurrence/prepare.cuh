// Fills `Prepared`, with a block for each chunk of each head.

struct Shared {
  Tile<kChunk, kKeys> q, k;
  Decays decays;
  /// Entry (j, i) is how much the update of token j corrects that of token i. The padding spreads
  /// a warp's stores over the banks.
  alignas(16) float system[kChunk][kChunk + 8];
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

/// One column of T by forward substitution. It is in float32, since the rounding errors of a
/// blocked inverse on tensor cores grow where keys are alike.
DEVICE void solve_column(Triangle& inverse, const Shared& shared, int column) {
  float x[kChunk];
  EACH(i, kChunk) x[i] = i == column;
  EACH(j, kChunk - 1) EACH(group, kChunk / 4) {
    if (4 * group + 3 <= j) continue;
    float factors[4];
    load(factors, &shared.system[j][4 * group]);
    EACH(l, 4) if (4 * group + l > j) x[4 * group + l] -= factors[l] * x[j];
  }
  EACH(block, kChunk / 8) {
    if (block / 2 < column / 16) continue;
    u32 pairs[4];
    EACH(p, 4) pairs[p] = pack(x[8 * block + 2 * p], x[8 * block + 2 * p + 1]);
    Square& square = inverse.squares[triangle_index(column / 16, block / 2)];
    store(&square.words[column / 8 % 2 + block % 2 * 2][column % 8 * 4], pairs);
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
  __syncthreads();

  Prepared& prepared = chunk.prepared();
  if (threadIdx.x < sizeof(Decays) / 16) {
    reinterpret_cast<uint4*>(&prepared.decays)[threadIdx.x] =
        reinterpret_cast<const uint4*>(&shared.decays)[threadIdx.x];
  }
  float scores[1][32] = {}, overlaps[1][32] = {};
  multiply<kKeys>(scores, across_columns(shared.k, 16 * strip), across_columns(shared.q));
  if constexpr (kIsDeltaRule)
    multiply<kKeys>(overlaps, across_columns(shared.k, 16 * strip), across_columns(shared.k));
  EACH(e, 32) {
    const float decay = decay_between(shared.decays, column_of(e), 16 * strip + row_of(e));
    scores[0][e] *= decay;
    overlaps[0][e] *= decay * shared.decays.beta[column_of(e)];
  }
  EACH(square, 4) {
    if (square >= strip)
      store_square(prepared.scores.squares[triangle_index(strip, square)], scores[0] + 8 * square);
  }
  if constexpr (kIsDeltaRule) {
    EACH(p, 16) {
      const float pair[] = {overlaps[0][2 * p], overlaps[0][2 * p + 1]};
      store(&shared.system[16 * strip + row_of(2 * p)][column_of(2 * p)], pair);
    }
    __syncthreads();
    if (threadIdx.x < kChunk) solve_column(prepared.inverse, shared, threadIdx.x);
  }
}
