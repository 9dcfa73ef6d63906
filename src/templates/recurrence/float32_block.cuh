// The float32 recurrence on any GPU: a block takes one head. Its scratch is in shared memory if it
// fits there.

struct BlockTeam {
  template <class F> static DEVICE void each(int count, F f) {
    for (int i = threadIdx.x; i < count; i += kThreads) f(i);
    __syncthreads();
  }

  template <class F> static DEVICE void fill(Matrix c, F f) {
    for (int i = threadIdx.x / 32; i < c.rows; i += kThreads / 32) {
      for (int j = threadIdx.x % 32; j < c.columns; j += 32) c(i, j) = f(i, j);
    }
    __syncthreads();
  }

  template <class F> static DEVICE void dot_rows(Matrix a, Matrix b, F f) {
    for (int i = threadIdx.x / 32; i < a.rows; i += kThreads / 32) {
      float sum = 0;
      for (int j = threadIdx.x % 32; j < a.columns; j += 32) sum += a(i, j) * b(i, j);
      sum = across_lanes<Add, 32>(sum);
      if (threadIdx.x % 32 == 0) f(i, sum);
    }
    __syncthreads();
  }

  /// In tiles of 32 by 128, of which a thread has 4 by 4. Inlined at its many calls, it would take
  /// long to compile.
  static __device__ __attribute__((noinline)) void multiply(Matrix c, Matrix a, Matrix b,
                                                            bool accumulates) {
    __shared__ float left[kTerms][32 + 1], right[kTerms][128 + 1];
    const int row = threadIdx.x / 32 * 4, column = threadIdx.x % 32;
    for (int top = 0; top < c.rows; top += 32) {
      for (int side = 0; side < c.columns; side += 128) {
        float sums[4][4] = {};
        for (int term = 0; term < a.columns; term += kTerms) {
          stage(left, a.transposed(), term, top);
          stage(right, b, term, side);
          __syncthreads();
#pragma unroll 8
          for (int t = 0; t < kTerms; ++t)
            EACH(i, 4) EACH(j, 4) sums[i][j] += left[t][row + i] * right[t][column + 32 * j];
          __syncthreads();
        }
        EACH(i, 4) EACH(j, 4) {
          const int y = top + row + i, x = side + column + 32 * j;
          if (y < c.rows && x < c.columns) c(y, x) = sums[i][j] + (accumulates ? c(y, x) : 0.0f);
        }
      }
    }
    __syncthreads();
  }

private:
  static constexpr int kTerms = 32;
  static_assert(kThreads == 256);

  /// Copies a tile of `from`, with zeros beyond its edges. Neighbouring threads read neighbours.
  template <int kPadded>
  static DEVICE void stage(float (&tile)[kTerms][kPadded], Matrix from, int top, int side) {
    constexpr int kColumns = kPadded - 1;
    const bool has_dense_rows = from.column_stride == 1;
    EACH(pass, kTerms * kColumns / kThreads) {
      const int e = pass * kThreads + threadIdx.x;
      const int i = has_dense_rows ? e / kColumns : e % kTerms;
      const int j = has_dense_rows ? e % kColumns : e / kTerms;
      tile[i][j] = top + i < from.rows && side + j < from.columns
                       ? from.data[(top + i) * from.row_stride + (side + j) * from.column_stride]
                       : 0.0f;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) KERNEL_NAME(const Problem problem) {
  const HeadSizes sizes{kKeyWidth, kValueWidth, kGroup, kIsDeltaRule};
  const long long floats = sizes.states(problem.length, kIsBackward);
  float* states =
      reinterpret_cast<float*>(problem.workspace) + blockIdx.x * (floats + sizes.scratch());
  float* scratch =
      kSharesScratch ? reinterpret_cast<float*>(warp::dynamic_shared_memory()) : states + floats;
  Float32Head<BlockTeam> head(problem, sizes, blockIdx.x, states, scratch);
  if constexpr (kIsBackward)
    head.backward();
  else
    head.forward();
}
