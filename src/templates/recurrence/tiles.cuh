// What the tensor-core kernels share. A warp keeps 16 rows of a result as `float[1][n]`, and an
// operand as `u32[1][n / 2]`: see cuda/arch/warp_tiles.cuh.

using namespace warp;

constexpr int kKeySquares = (kKeyWidth + 15) / 16, kKeys = 16 * kKeySquares;
constexpr int kValueStrips = (kValueWidth + 15) / 16;
constexpr int kValueSlices = (kValueWidth + kSlice - 1) / kSlice;

DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

/// Where value `i` of a lane lies in the warp's result.
DEVICE int row_of(int i) { return lane() / 4 + i / 2 % 2 * 8; }
DEVICE int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

/// One chunk of one head.
struct Chunk {
  const Problem& problem;
  int batch, index, head;

  static DEVICE int count(const Problem& problem) {
    return (int(problem.length) + kChunk - 1) / kChunk;
  }
  DEVICE int tokens() const { return min(int(problem.length) - index * kChunk, kChunk); }

  DEVICE u16* rows(const Heads& x, int of_head) const {
    return static_cast<u16*>(x.data) + batch * x.batch_stride + index * kChunk * x.token_stride +
           of_head * x.head_stride;
  }
  /// The position of a token in a tensor of [batch, tokens, heads].
  DEVICE i64 scalar_at(int token) const {
    return (batch * problem.length + index * kChunk + token) * problem.heads + head;
  }

  // The workspace has these arrays, in this order. Only backward has the last three.
  struct StoredState {
    Square squares[kValueStrips][kKeySquares]; ///< Of its transpose.
  };
  struct Update {
    u16 values[kChunk][kValueWidth];
  };
  DEVICE Prepared& prepared() const { return own<Prepared>(0); }
  DEVICE StoredState& state_before() const { return own<StoredState>(sizeof(Prepared)); }
  DEVICE StoredState& d_state_after() const {
    return own<StoredState>(sizeof(Prepared) + sizeof(StoredState));
  }
  DEVICE u16* update() const {
    return own<Update>(sizeof(Prepared) + 2 * sizeof(StoredState)).values[0];
  }

private:
  template <class T> DEVICE T& own(i64 earlier_bytes) const {
    const i64 chunks = count(problem), all = problem.batch * problem.heads * chunks;
    return reinterpret_cast<T*>(
        problem.workspace + all * earlier_bytes)[(batch * problem.heads + head) * chunks + index];
  }
};

/// From token `j` to token `i`.
DEVICE float decay_between(const Decays& decays, int i, int j) {
  const float exponent = decays.level[i] - decays.level[j];
  return flushed_exp2((j <= i) & (j >= decays.oldest[i]) ? exponent : minus_infinity());
}

template <int kColumns> DEVICE char* element_at(Tile<kChunk, kColumns>& tile, int row, int column) {
  return tile.panels[column / kPanelColumns] + row * kRowBytes +
         (column % kPanelColumns / 8 ^ row % 8) * 16 + column % 8 * 2;
}

/// Starts copying a matrix of `rows` by `columns`, and fills the rest of the tile with zeros.
template <int kColumns>
DEVICE void fetch(Tile<kChunk, kColumns>& tile, const u16* from, i64 row_stride, int rows,
                  int columns) {
  constexpr int kAtOnce = kThreads / 8;
  const int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
  const u32 to = address_of(element_at(tile, row, column));
  from += row * row_stride + column;
  EACH(pass, kChunk / kAtOnce) {
    EACH(panel, tile.kPanels) {
      copy_piece(to + panel * tile.kPanelBytes + pass * kAtOnce * kRowBytes,
                 from + panel * kPanelColumns,
                 row + pass * kAtOnce < rows && column + panel * kPanelColumns < columns);
    }
    from += kAtOnce * row_stride;
  }
}

template <class T> DEVICE void fetch(T& to, const T& from) {
  EACH(pass, (int(sizeof(T)) / 16 + kThreads - 1) / kThreads) {
    const int at = 16 * (pass * kThreads + threadIdx.x);
    if (at < sizeof(T))
      copy_piece(address_of(&to) + at, reinterpret_cast<const char*>(&from) + at, true);
  }
}

template <int kPairs, class F> DEVICE void pack_each(u32 (&pairs)[1][kPairs], F value) {
  EACH(p, kPairs) pairs[0][p] = pack(value(2 * p), value(2 * p + 1));
}

template <int kPairs> DEVICE float unpacked(const u32 (&pairs)[1][kPairs], int i) {
  return i % 2 ? Element::high(pairs[0][i / 2]) : Element::low(pairs[0][i / 2]);
}

/// Loads 16 rows of a left operand that is used more than once, or element by element.
template <int kPairs, class A> DEVICE void load_strip(u32 (&pairs)[1][kPairs], A operand) {
  const auto left = left_operand(operand);
  EACH(step, kPairs / 4) left.load(pairs[0] + 4 * step, 0, step);
}

/// From eight values of each lane.
DEVICE void store_square(Square& square, const float* values) {
  EACH(m, 4) square.words[m][lane()] = pack(values[2 * m], values[2 * m + 1]);
}

/// d += a b, for one square `b` in shared memory, summing down its rows or else across its columns.
template <bool kDownRows> DEVICE void multiply_square(float* d, const u32* a, const Square& b) {
  const int matrix = kDownRows ? lane() / 8 : lane() / 8 % 2 * 2 + lane() / 16;
  u32 columns[4];
  load_matrices<kDownRows>(columns, address_of(b.words[matrix]) + lane() % 8 * 16);
  EACH(half, 2) mma_sync<Element>(d + 4 * half, a, columns + 2 * half);
}

DEVICE int triangle_index(int row, int column) { return column * (column + 1) / 2 + row; }

/// d += a b, or with `kTransposes` d += a b'.
template <bool kTransposes>
DEVICE void multiply_triangle(float (&d)[1][32], const u32 (&a)[1][16], const Triangle& b) {
  EACH(step, 4) EACH(square, 4) {
    const int row = kTransposes ? square : step, column = kTransposes ? step : square;
    if (row <= column) {
      multiply_square<!kTransposes>(d[0] + 8 * square, a[0] + 4 * step,
                                    b.squares[triangle_index(row, column)]);
    }
  }
}

enum class Sweep {
  outputs,   ///< Forward.
  states,    ///< Forward again, for backward: stores U and the state before each chunk.
  gradients, ///< Stores the gradient of R, and that of the state after each chunk.
};

/// A warp's 16 columns of the state, transposed.
using State = float[1][kKeys / 2];

/// What a sweep needs of one chunk.
struct Stage {
  Tile<kChunk, kKeys> q, k;
  Tile<kChunk, kSlice> values; ///< Of v or the output's gradient.
  Prepared prepared;
};
