// Matmuls and loads for any GPU from Ampere on. hopper.cuh has the same functions, and there a
// matmul runs between its start and its wait.

/// d = a b, or d += a b. The block's four warps have 16 rows each, and all must call it.
template <int kTerms, int kValues, class A, class B>
DEVICE void start_matmul(float (&d)[1][kValues], const A& a, B b, bool accumulates) {
  if (!accumulates) EACH(e, kValues) d[0][e] = 0;
  multiply<kTerms>(d, a, b);
}

/// Waits for all matmuls that have been started, whose results these are.
template <class... Results> DEVICE void await_matmuls(Results&...) {}

/// A barrier, after which matmuls see what all threads have written to shared memory.
DEVICE void share_tiles() { __syncthreads(); }

/// A tile as a left operand, either as it stands or transposed.
template <class T> DEVICE auto all_rows(const T& tile) {
  return across_columns(tile, 16 * warp_index());
}
template <class T> DEVICE auto all_columns(const T& tile) {
  return down_rows(tile, 16 * warp_index());
}

/// The state as a left operand. To save registers, it is rounded as it is needed.
struct RoundedState {
  const State& state;
  DEVICE void load(u32* four, int, int step) const {
    EACH(i, 4) four[i] = pack(state[0][8 * step + 2 * i], state[0][8 * step + 2 * i + 1]);
  }
};
DEVICE RoundedState left_operand(RoundedState state) { return state; }

/// Brings the chunks of a sweep into one stage, or into two in turn.
struct Feed {
  DEVICE void initialize() {}

  DEVICE void fetch_tiles(Stage& stage, int, const SweepArguments& arguments, const Chunk& chunk,
                          int column, Sweep sweep) {
    const Problem& problem = arguments.problem;
    const Heads& values = sweep == Sweep::gradients ? problem.out : problem.v;
    const int key_head = chunk.head / kGroup, tokens = chunk.tokens();
    fetch(stage.k, chunk.rows(problem.k, key_head), problem.k.token_stride, tokens, kKeyWidth);
    fetch(stage.values, chunk.rows(values, chunk.head) + column, values.token_stride, tokens,
          kValueWidth - column);
    if (sweep != Sweep::states)
      fetch(stage.q, chunk.rows(problem.q, key_head), problem.q.token_stride, tokens, kKeyWidth);
  }

  /// A barrier, which also waits for the tiles of a stage and the pieces started before them.
  DEVICE void await_tiles(int, int) {
    await_pieces();
    __syncthreads();
  }
};
