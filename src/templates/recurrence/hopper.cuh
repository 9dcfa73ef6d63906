// The functions of ampere.cuh, on `wgmma` and TMA.

template <int kTerms, int kValues, class A, class B>
DEVICE void start_matmul(float (&d)[1][kValues], const A& a, B b, bool accumulates) {
  hopper::start_mma<kTerms>(d[0], a, b, accumulates);
}

template <int kTerms, int kValues, int kPairs, class B>
DEVICE void start_matmul(float (&d)[1][kValues], const u32 (&a)[1][kPairs], B b, bool accumulates) {
  pin(const_cast<u32(&)[kPairs]>(a[0])); // They must be in their registers before the fence.
  hopper::start_mma<kTerms>(d[0], a[0], b, accumulates);
}

template <class... Results> DEVICE void await_matmuls(Results&... results) {
  hopper::await_wgmma<0>();
  (pin(results[0]), ...);
}

DEVICE void share_tiles() {
  hopper::publish_to_async_units();
  __syncthreads();
}

template <class T> DEVICE auto all_rows(const T& tile) { return across_columns(tile); }
template <class T> DEVICE auto all_columns(const T& tile) { return down_rows(tile); }

struct RoundedState {
  u32 pairs[1][kKeys / 4];
  DEVICE explicit RoundedState(const State& state) {
    pack_each(pairs, [&](int e) { return state[0][e]; });
    pin(pairs[0]);
  }
};

template <int kTerms, int kValues, class B>
DEVICE void start_matmul(float (&d)[1][kValues], const RoundedState& a, B b, bool accumulates) {
  hopper::start_mma<kTerms>(d[0], a.pairs[0], b, accumulates);
}

struct Feed {
  hopper::Barrier landed[kMostStages];

  DEVICE void initialize() {
    if (threadIdx.x == 0) EACH(slot, kMostStages) landed[slot].initialize(kThreads / 32);
  }

  DEVICE void fetch_tiles(Stage& stage, int slot, const SweepArguments& arguments,
                          const Chunk& chunk, int column, Sweep sweep) {
    if (warp_index() == 0 && hopper::is_leader()) {
      const Place keys{chunk.index * kChunk, chunk.head / kGroup, chunk.batch};
      hopper::load_tile(stage.k, arguments.k, keys, landed[slot]);
      hopper::load_tile(stage.values, sweep == Sweep::gradients ? arguments.d_out : arguments.v,
                        {keys.row, chunk.head, chunk.batch}, landed[slot], column);
      if (sweep != Sweep::states) hopper::load_tile(stage.q, arguments.q, keys, landed[slot]);
    }
    __syncwarp();
    landed[slot].arrive_after_pieces();
  }

  DEVICE void await_tiles(int slot, int round) {
    __syncthreads();
    landed[slot].wait(round % 2);
  }
};
