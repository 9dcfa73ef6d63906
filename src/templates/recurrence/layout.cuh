// The sizes of what the tensor-core kernels hand to each other. The host includes this file too.

constexpr int kChunk = 64;
constexpr int kThreads = 128;
/// The value columns that a block of the sweep takes, and the key columns for the gradients.
constexpr int kSlice = 64;

/// 16 by 16 values of 16 bits, as the four 8 by 8 matrices of a left operand of `mma.sync`, each in
/// 128 bytes of its own. A warp writes those from its registers, and `ldmatrix` reads them.
struct alignas(16) Square {
  unsigned words[4][32];
};

/// An upper-triangular matrix over the tokens of a chunk, without its squares of zeros.
struct Triangle {
  Square squares[10];
};

/// For each token of a chunk. A token that forgets the state counts as having no decay in `level`.
struct alignas(16) Decays {
  float from_start[kChunk]; ///< What is left of the state before the chunk, after this token.
  float to_end[kChunk];     ///< What is left of this token's update, after the chunk.
  float beta[kChunk];
  float level[kChunk]; ///< The base-2 logarithm of the decay since the start of the chunk.
  int oldest[kChunk];  ///< The last token up to this one that forgets the state, or -1.
};

/// All that one chunk of one head needs and that does not depend on the state.
struct Prepared {
  Decays decays;
  Triangle scores;  ///< The transpose of (Q K') * decay.
  Triangle inverse; ///< The transpose of the T of U = T R. Only the delta rule has one.
};

constexpr int kMostStages = 3;

struct SweepArguments {
  TensorMap q, k, v, d_out; ///< On Hopper.
  Problem problem;
  int stages; ///< How many chunks fit in the block's shared memory.
};
