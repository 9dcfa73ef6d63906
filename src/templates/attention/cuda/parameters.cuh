// What the host passes to the attention kernels. The host includes this file, and the kernels'
// source contains its text, so both see one layout.

namespace flash {

using namespace warp;

/// The most rows or columns of a tile of scores. Any tile lies within one such square.
constexpr int kLargestTile = 128;
/// The block size of the kernels before and after backward.
constexpr int kSmallThreads = 256;
constexpr int kPrepareRows = 64;
constexpr int kMostPasses = 3;

/// The order in which tasks are handed out. A task is one of the `tiles` tiles along a line, and a
/// line is one sequence of one head. A section is a few lines, so that what is being read stays in
/// the L2 cache, and the last takes all the rest. Within it, the tiles with the most work go first.
struct Schedule {
  unsigned tiles, lines, section_lines, sections;
  unsigned* counter; ///< The next task. Null if each block does one.
};

/// The probability of keeping a weight, as a binary fraction.
struct Threshold {
  unsigned planes[8]; ///< The first eight bits, least significant first, each filling a word.
  unsigned rest;      ///< The next 32 bits.
};

/// A [batch, heads, rows, columns] tensor that is dense within a row.
template <class T> struct Strided {
  T* data;
  long long batch_stride, head_stride, row_stride;
};
using Heads = Strided<unsigned short>;

/// A gradient that several blocks add to, in float32. It is stored as [batch, heads, strips,
/// width / 8] blocks of 16 x 8 values, each in the order of a warp's registers.
struct Sums {
  float* data; ///< Null if one block computes each value whole, and stores it directly.
  int heads, strips;
};

struct Problem {
  int query_heads, group; ///< `group` query heads share a key head.
  int heads_per_task;     ///< Query heads that a block walks for one tile of keys. Divides `group`.
  int queries, keys;
  int lookback, lookahead;
  float scale;
  float gradient_scale; ///< Of the gradients of q and k.
  float inverse_keep;   ///< What dropout multiplies the kept weights by.
  Threshold threshold;
  unsigned stream_id;
  const long long* seed;
  const unsigned char* key_mask;
  const int *document_starts, *document_ends;
  Strided<const signed char> classes;
  Strided<const float> sinks;
  float *lse, *peaks;
  const float* delta; ///< [batch, query_heads, queries]: keep * (dot(out, d_out) - d_lse).
  Sums q_sums, k_sums, v_sums;
  Schedule schedule;
};

/// `Tensor` is a tensor map on Hopper, and else `Heads`. The words that the hooks read follow.
template <class Tensor> struct Parameters {
  Tensor q, k, v;
  Tensor out; ///< In backward, its gradient.
  Tensor remainder;
  Tensor d_q, d_k, d_v;
  Problem problem;
};

struct Prepare {
  Heads out, d_out;
  Heads remainder;    ///< Or null.
  const float* d_lse; ///< Or null.
  float* delta;
  unsigned* counters; ///< Of `kMostPasses` schedules.
  float keep;
  int heads, rows, blocks_per_head;
  float* zeros;
  long long zero_vectors, zero_vectors_per_block; ///< In vectors of four floats.
};

struct Finish {
  struct Gradient {
    Sums sums;
    Heads target;
    int batches, rows;
    float scale;
    unsigned blocks;
  } q, k, v;
};

} // namespace flash
