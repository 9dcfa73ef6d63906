// The recurrence of one head in float32, chunk by chunk. The CPU and the GPU both compile this
// file, each with its own `Team`: one thread, or one block. A team has these operations, and each
// ends with a barrier:
//
//     each(count, f)                  calls f(i)
//     fill(c, f)                      c(i, j) = f(i, j), which may read c(i, j)
//     dot_rows(a, b, f)               calls f(i, the sum over j of a(i, j) * b(i, j))
//     multiply(c, a, b, accumulates)  c = a b, or c += a b

constexpr int kFloat32Chunk = 32;

struct Matrix {
  float* data;
  int rows, columns;
  long long row_stride, column_stride = 1;

  /// For a matrix with dense rows.
  DEVICE float& operator()(int i, int j) const { return data[i * row_stride + j]; }
  DEVICE Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

struct HeadSizes {
  int key_width, value_width, group;
  bool is_delta_rule;

  /// The floats of one head's states. Backward keeps that before each chunk, and a gradient.
  DEVICE long long states(long long length, bool is_backward) const {
    const long long count = is_backward ? (length + kFloat32Chunk - 1) / kFloat32Chunk + 1 : 1;
    return count * key_width * value_width;
  }
  /// The floats that the work on one chunk needs.
  DEVICE int scratch() const {
    return kFloat32Chunk * (6 * kFloat32Chunk + key_width + 2 * value_width + 5) + key_width;
  }
};

template <class Team> class Float32Head {
public:
  /// `index` counts the heads of all rows of the batch.
  DEVICE Float32Head(const Problem& problem, HeadSizes sizes, long long index, float* states,
                     float* scratch)
      : p_(problem), sizes_(sizes), index_(index), batch_(index / problem.heads),
        head_(index % problem.heads), states_(states), scratch_(scratch), free_(scratch) {}

  DEVICE void forward() {
    const Matrix state = state_at(0);
    load_state(state, p_.initial);
    for (long long first = 0; first < p_.length; first += kFloat32Chunk) {
      const Chunk c = start_chunk(first, state);
      const Matrix out = rows_of(p_.out, first, head_, sizes_.value_width);
      const Matrix scores = take(c.tokens, c.tokens);
      Team::multiply(scores, c.q, c.k.transposed(), false);
      Team::fill(scores, [=](int i, int j) { return scores(i, j) * c.decay(i, j); });
      Team::multiply(out, c.q, state, false);
      Team::fill(out, [=](int i, int j) { return out(i, j) * c.from_start[i]; });
      Team::multiply(out, scores, c.update, true);
      advance(c, state, state);
    }
    store_state(p_.final, state);
  }

  DEVICE void backward() {
    const long long chunks = (p_.length + kFloat32Chunk - 1) / kFloat32Chunk;
    load_state(state_at(0), p_.initial);
    for (long long k = 0; k + 1 < chunks; ++k)
      advance(start_chunk(k * kFloat32Chunk, state_at(k)), state_at(k), state_at(k + 1));
    const Matrix d_state = state_at(chunks);
    load_state(d_state, p_.final);
    for (long long k = chunks - 1; k >= 0; --k)
      differentiate(start_chunk(k * kFloat32Chunk, state_at(k)), state_at(k), d_state);
    store_state(p_.d_initial, d_state);
  }

private:
  struct Chunk {
    long long first;
    int tokens;
    Matrix q, k;
    Matrix decay; ///< From token j to token i, and zero above the diagonal.
    float *from_start, *to_end, *beta;
    Matrix overlaps, inverse; ///< Of the delta rule: K K', and the T of U = T R.
    Matrix update;            ///< U.
    Matrix spare;             ///< Of the same size.
  };

  DEVICE Matrix state_at(long long k) const {
    return {states_ + k * sizes_.key_width * sizes_.value_width, sizes_.key_width,
            sizes_.value_width, sizes_.value_width};
  }

  /// It lasts until the next chunk starts.
  DEVICE Matrix take(int rows, int columns) {
    const Matrix matrix{free_, rows, columns, columns};
    free_ += rows * matrix.row_stride;
    return matrix;
  }

  DEVICE Matrix rows_of(const Heads& x, long long first, long long head, int width) const {
    const long long left = p_.length - first;
    return {static_cast<float*>(x.data) + batch_ * x.batch_stride + first * x.token_stride +
                head * x.head_stride,
            left < kFloat32Chunk ? static_cast<int>(left) : kFloat32Chunk, width, x.token_stride};
  }

  /// The position of a token in a tensor of [batch, tokens, heads].
  DEVICE long long scalar_at(long long token) const {
    return (batch_ * p_.length + token) * p_.heads + head_;
  }

  DEVICE void load_state(Matrix state, const float* all) const {
    if (all == nullptr) return Team::fill(state, [](int, int) { return 0.0f; });
    const float* own = all + index_ * state.rows * state.columns;
    Team::fill(state, [=](int i, int j) { return own[i * state.row_stride + j]; });
  }

  DEVICE void store_state(float* all, Matrix state) const {
    if (all == nullptr) return;
    Matrix own = state;
    own.data = all + index_ * state.rows * state.columns;
    Team::fill(own, [=](int i, int j) { return state(i, j); });
  }

  /// Works out the decays, and what each token of the chunk adds to the state.
  DEVICE Chunk start_chunk(long long first, Matrix state) {
    free_ = scratch_;
    const Matrix v = rows_of(p_.v, first, head_, sizes_.value_width);
    const int n = v.rows;
    const Matrix decay = take(n, n);
    const Chunk c{first,
                  n,
                  rows_of(p_.q, first, head_ / sizes_.group, sizes_.key_width),
                  rows_of(p_.k, first, head_ / sizes_.group, sizes_.key_width),
                  decay,
                  take(1, n).data,
                  &decay(n - 1, 0),
                  take(1, n).data,
                  take(n, n),
                  take(n, n),
                  take(n, v.columns),
                  take(n, v.columns)};
    float* const step = c.spare.data;
    Team::each(n, [&](int i) {
      step[i] = expf(p_.log_decay[scalar_at(first + i)]);
      c.beta[i] = p_.beta[scalar_at(first + i)];
    });
    Team::each(n, [&](int i) {
      constexpr float kNegligible = 0x1p-60f; // Subnormal numbers would slow a CPU down.
      float product = 1;
      for (int j = n - 1; j > i; --j) decay(i, j) = 0;
      for (int j = i; j >= 0; --j) {
        decay(i, j) = product;
        product *= step[j];
        if (product < kNegligible) product = 0;
      }
      c.from_start[i] = product;
    });
    if (!sizes_.is_delta_rule) {
      Team::fill(c.update, [=](int i, int j) { return c.beta[i] * v(i, j); });
      return c;
    }

    Team::multiply(c.overlaps, c.k, c.k.transposed(), false);
    Team::fill(c.inverse, [](int i, int j) { return i == j ? 1.0f : 0.0f; });
    for (int t = 0; t + 1 < n; ++t) { // Forward substitution, in whole vectors.
      const int columns = t / 8 * 8 + 8;
      const Matrix below{&c.inverse(t + 1, 0), n - t - 1, columns < n ? columns : n, n};
      Team::fill(below, [=](int row, int j) {
        const int i = t + 1 + row;
        return below(row, j) - c.beta[i] * c.overlaps(i, t) * decay(i, t) * c.inverse(t, j);
      });
    }
    Team::multiply(c.spare, c.k, state, false);
    Team::fill(c.spare, [=](int i, int j) {
      return c.beta[i] * (v(i, j) - c.from_start[i] * c.spare(i, j));
    });
    Team::multiply(c.update, c.inverse, c.spare, false);
    return c;
  }

  DEVICE static void advance(const Chunk& c, Matrix state, Matrix next) {
    const float across = c.from_start[c.tokens - 1];
    Team::fill(c.spare, [=](int i, int j) { return c.to_end[i] * c.update(i, j); });
    Team::fill(next, [=](int i, int j) { return across * state(i, j); });
    Team::multiply(next, c.k.transposed(), c.spare, true);
  }

  /// Stores the chunk's gradients, and moves `d_state` from the chunk's end to its start.
  DEVICE void differentiate(const Chunk& c, Matrix state, Matrix d_state) {
    const int n = c.tokens;
    const bool corrects = sizes_.is_delta_rule;
    const Matrix d_out = rows_of(p_.out, c.first, head_, state.columns);
    const Matrix d_residual = rows_of(p_.d_residual, c.first, head_, state.columns);
    const Matrix d_q = rows_of(p_.d_q, c.first, head_, state.rows);
    const Matrix d_k = rows_of(p_.d_k, c.first, head_, state.rows);
    const Matrix scores = take(n, n), d_scores = take(n, n), d_overlaps = take(n, n);
    const Matrix d_keys_read = take(n, state.rows);
    // Gradients of the log decays that a token's terms span: up to it, after it, or all.
    float* const up_to = take(1, n).data;
    float* const after = take(1, n).data;
    float* const all = take(1, state.rows).data;
    float* const d_beta = take(1, n).data;

    Team::multiply(scores, c.q, c.k.transposed(), false);
    Team::fill(scores, [=](int i, int j) { return scores(i, j) * c.decay(i, j); });
    const Matrix d_update = corrects ? c.spare : d_residual;
    Team::multiply(d_update, c.k, d_state, false);
    Team::fill(d_update, [=](int i, int j) { return d_update(i, j) * c.to_end[i]; });
    Team::multiply(d_update, scores.transposed(), d_out, true);
    if (corrects) Team::multiply(d_residual, c.inverse.transposed(), d_update, false);

    // Through the states at both ends of the chunk.
    Team::multiply(d_q, d_out, state.transposed(), false);
    Team::fill(d_q, [=](int i, int j) { return d_q(i, j) * c.from_start[i]; });
    Team::dot_rows(d_q, c.q, [=](int i, float sum) { up_to[i] = sum, d_beta[i] = 0; });
    Team::multiply(d_k, c.update, d_state.transposed(), false);
    Team::fill(d_k, [=](int i, int j) { return d_k(i, j) * c.to_end[i]; });
    Team::dot_rows(d_k, c.k, [=](int i, float sum) { after[i] = sum; });
    const float across = c.from_start[n - 1];
    Team::dot_rows(state, d_state, [=](int i, float sum) { all[i] = across * sum; });
    if (corrects) {
      Team::multiply(d_keys_read, d_residual, state.transposed(), false);
      Team::dot_rows(d_keys_read, c.k, [=](int i, float sum) {
        d_beta[i] = -c.from_start[i] * sum;
        up_to[i] += c.beta[i] * d_beta[i];
      });
      Team::fill(d_k, [=](int i, int j) {
        return d_k(i, j) - c.beta[i] * c.from_start[i] * d_keys_read(i, j);
      });
    }

    // Between the chunk's tokens. `scores` becomes the gradient of the logarithm of `decay`.
    Team::multiply(d_scores, d_out, c.update.transposed(), false);
    Team::fill(scores, [=](int i, int j) { return scores(i, j) * d_scores(i, j); });
    Team::fill(d_scores, [=](int i, int j) { return d_scores(i, j) * c.decay(i, j); });
    Team::multiply(d_q, d_scores, c.k, true);
    Team::multiply(d_k, d_scores.transposed(), c.q, true);
    if (corrects) {
      Team::multiply(d_overlaps, d_residual, c.update.transposed(), false);
      Team::fill(d_overlaps,
                 [=](int i, int j) { return j < i ? -d_overlaps(i, j) * c.decay(i, j) : 0.0f; });
      Team::dot_rows(d_overlaps, c.overlaps, [=](int i, float sum) { d_beta[i] += sum; });
      Team::fill(scores, [=](int i, int j) {
        return scores(i, j) + c.beta[i] * d_overlaps(i, j) * c.overlaps(i, j);
      });
      Team::fill(d_scores, [=](int i, int j) {
        return c.beta[i] * d_overlaps(i, j) + c.beta[j] * d_overlaps(j, i);
      });
      Team::multiply(d_k, d_scores, c.k, true);
    }
    Team::each(n, [&](int i) { // Entry (i, t) becomes the sum of the terms that span token t.
      float sum = up_to[i];
      for (int t = 0; t <= i; ++t) {
        const float next = sum + scores(i, t);
        scores(i, t) = sum;
        sum = next;
      }
    });
    Team::each(1, [&](int) {
      for (int i = 1; i < state.rows; ++i) all[0] += all[i];
    });
    Team::each(n, [&](int t) {
      float sum = all[0];
      for (int i = 0; i < n; ++i) sum += i < t ? after[i] : scores(i, t);
      p_.d_log_decay[scalar_at(c.first + t)] = sum;
      p_.d_beta[scalar_at(c.first + t)] = d_beta[t];
    });

    Team::fill(d_state, [=](int i, int j) { return across * d_state(i, j); });
    Team::fill(c.spare, [=](int i, int j) { return c.from_start[i] * d_out(i, j); });
    Team::multiply(d_state, c.q.transposed(), c.spare, true);
    if (!corrects) return;
    Team::fill(c.spare,
               [=](int i, int j) { return -c.beta[i] * c.from_start[i] * d_residual(i, j); });
    Team::multiply(d_state, c.k.transposed(), c.spare, true);
  }

  const Problem& p_;
  HeadSizes sizes_;
  long long index_, batch_, head_;
  float *states_, *scratch_;
  float* free_; ///< The rest of the scratch.
};
