// What the host passes to the attention kernels. The host includes this file, and the kernels'
// source contains its text, so both see one layout.

namespace flash {

using namespace hopper;

/// Rows that a block owns at a time: queries in forward, keys in backward.
constexpr int kTileRows = 128;
/// The block size of the kernels before and after backward.
constexpr int kSmallThreads = 256;
/// What one block of each of those kernels covers.
constexpr int kPrepareRows = 64;
constexpr int kFinishFragments = kSmallThreads / 64;
/// A step of backward takes this many values of q: as many queries as leave registers for the
/// gradients of k and v.
constexpr int kStepValues = 8192;

/// How blocks share out the tiles. A line is a run of `tiles` tiles along one sequence. A unit is
/// one tile or, if `paired`, two from opposite ends, whose work under a causal mask sums to a
/// constant. Block b takes units b, b + blocks, and so on.
struct Schedule {
  int tiles, units_per_line, units;
  bool paired;
};

/// The probability of keeping a weight, as a binary fraction.
struct Threshold {
  unsigned planes[8]; ///< The first eight bits, least significant first, each filling a word.
  unsigned rest;      ///< The next 32 bits.
};

struct Problem {
  int query_heads, group; ///< `group` query heads share a key head.
  int queries, keys, window;
  float scale;
  float inverse_keep; ///< What dropout multiplies the kept weights by.
  Threshold threshold;
  unsigned stream_id;
  const long long* seed;
  const unsigned char* key_mask;
  const int* documents;
  float* lse;
  Schedule schedule;
};

struct Forward {
  TensorMap q, k, v, out;
  Problem problem;
};

/// A gradient that several blocks add to, in float32. It is stored as [batch, heads, row_groups,
/// head_size / 64] fragments of 16 x 64 values, each in the order of a warp's registers.
struct Sums {
  float* data; ///< Null if one block computes each value whole, and stores it directly.
  int heads, row_groups;
};

struct Backward {
  TensorMap q, k, v, d_out, d_q, d_k, d_v;
  Problem problem;
  const float* delta; ///< [batch, query_heads, queries]: keep * dot(out, d_out).
  Sums q_sums, k_sums, v_sums;
  int heads_per_line; ///< Query heads that a block walks for one key tile. Divides `group`.
};

struct Strided {
  unsigned short* data;
  long long batch_stride, head_stride, row_stride;
};

struct Prepare {
  Strided out, d_out;
  float* delta;
  float keep;
  int heads, rows, blocks_per_head;
  float* zeros;
  long long zero_vectors, zero_vectors_per_block; ///< In vectors of four floats.
};

struct Finish {
  struct Gradient {
    Sums sums;
    Strided target;
    int rows;
    float scale;
    unsigned blocks;
  } q, k, v;
};

} // namespace flash
