// Moving and multiplying tiles on Hopper: barriers, TMA and `wgmma`.

namespace hopper {

/// A barrier whose phase ends when enough warps have arrived and all expected bytes have landed.
struct Barrier {
  u64 state;

  DEVICE void initialize(int warps, int more_threads = 0) {
    initialize_barrier(address_of(this), 32 * warps + more_threads);
  }
  DEVICE void expect(int bytes) { expect_bytes(address_of(this), bytes); }

  /// Called by a whole warp. Every lane arrives: one on behalf of all is no faster, and racecheck
  /// cannot follow it.
  DEVICE void arrive() {
    __syncwarp();
    arrive_at(address_of(this));
  }

  /// The thread arrives once the pieces that it has started with `copy_piece` have landed.
  DEVICE void arrive_after_pieces() { arrive_after_pieces_at(address_of(this)); }
  DEVICE void wait(u32 parity) { await_phase(address_of(this), parity); }
};

/// Starts copying one box of `map` to `address`, in each of the `kCluster` blocks of the cluster.
/// Its bytes count towards `landed`.
template <int kCluster = 1>
DEVICE void load_box(u32 address, const TensorMap& map, int column, Place place, Barrier& landed) {
  const auto [row, head, batch] = place;
  if constexpr (kCluster == 1)
    tma_load(address, &map, column, row, head, batch, address_of(&landed));
  else
    tma_multicast(address, &map, column, row, head, batch, address_of(&landed),
                  (1 << kCluster) - 1);
}

/// Called by one thread. The tile's bytes count towards `landed`.
template <class T>
DEVICE void load_tile(T& tile, const TensorMap& map, Place place, Barrier& landed, int column = 0) {
  landed.expect(sizeof tile.panels);
  EACH(panel, T::kPanels)
  load_box(tile.address(panel), map, column + panel * kPanelColumns, place, landed);
}

/// Brings a tile into the L2 cache while its place in shared memory is still taken.
template <class T> DEVICE void prefetch_tile(const TensorMap& map, Place place) {
  EACH(panel, T::kPanels)
  tma_prefetch(&map, panel * kPanelColumns, place.row, place.head, place.batch);
}

/// A warp's 16 rows of a tile from `row` on, laid out like a packed result.
template <int kPairs, class T> DEVICE void load_rows(u32 (&pairs)[kPairs], const T& tile, int row) {
  const Squares<T::kPanelBytes> squares(tile.address(0, row));
  EACH(i, kPairs / 4) load_matrices<false>(pairs + 4 * i, squares.at(0, i));
}

template <int kPairs, class T>
DEVICE void store_rows(const u32 (&pairs)[kPairs], T& tile, int row) {
  const Squares<T::kPanelBytes> squares(tile.address(0, row));
  EACH(i, kPairs / 4) store_matrices(pairs + 4 * i, squares.at(0, i));
}

/// One warp's buffer for results, which TMA carries out while the warp goes on. A result that is
/// wider than the buffer goes through it in rounds.
template <int kPanels> struct StagingBuffer {
  using Rows = Tile<kWarpRows, kPanels * kPanelColumns>;
  Rows rows;

  /// Waits until the last copy has read the buffer. A warp must do so before it exits.
  DEVICE void drain() {
    await_stores();
    __syncwarp();
  }

  /// Rounds the warp's rows and stores them from `column` on. A thread's upper and lower row each
  /// have their own factor.
  template <int kValues>
  DEVICE void store(const float (&values)[kValues], float upper, float lower, const TensorMap& map,
                    Place place, int column = 0) {
    constexpr int kSquares = kValues / 8, kAtOnce = 4 * kPanels;
    EACH(round, (kSquares + kAtOnce - 1) / kAtOnce) {
      const int first = round * kAtOnce, count = min(kAtOnce, kSquares - first);
      u32 pairs[4 * kAtOnce];
      EACH(i, 4 * kAtOnce) {
        if (i >= 4 * count) continue;
        const float factor = i % 2 ? lower : upper;
        pairs[i] = pack(values[8 * first + 2 * i] * factor, values[8 * first + 2 * i + 1] * factor);
      }
      drain();
      const Squares<Rows::kPanelBytes> squares(rows.address());
      EACH(i, kAtOnce) if (i < count) store_matrices(pairs + 4 * i, squares.at(0, i));
      send([&] {
        EACH(panel, kPanels) {
          if (4 * panel >= count) continue;
          tma_store(rows.address(panel), &map, column + 16 * first + panel * kPanelColumns,
                    place.row, place.head, place.batch);
        }
      });
    }
  }

  /// Adds the first `blocks` blocks of 8 columns to `sums`, atomically, in the order of the warp's
  /// registers: 128 floats for each block, four from each lane.
  template <int kValues> DEVICE void add(const float (&values)[kValues], float* sums, int blocks) {
    constexpr int kBlocks = kValues / 4, kAtOnce = 4 * kPanels;
    EACH(round, (kBlocks + kAtOnce - 1) / kAtOnce) {
      const int first = round * kAtOnce, count = min(kAtOnce, blocks - first);
      if (count <= 0) continue;
      drain();
      EACH(i, kAtOnce) {
        if (first + i >= kBlocks) continue;
        const float* four = values + 4 * (first + i);
        reinterpret_cast<float4*>(&rows)[32 * i + lane()] = {four[0], four[1], four[2], four[3]};
      }
      send([&] { tma_add(rows.address(), sums + 128 * first, 512 * count); });
    }
  }

private:
  template <class Copy> DEVICE void send(Copy copy) {
    publish_to_async_units();
    __syncwarp();
    if (is_leader()) {
      copy();
      commit_stores();
    }
    __syncwarp();
  }
};

/// The matrix descriptors of an operand of `wgmma`, one for each 16 terms of the sum.
template <int kPanelBytes, bool kDownRows> struct Descriptors {
  static constexpr int kTransposed = kDownRows;
  u32 start; ///< In units of 16 bytes.

  DEVICE u64 at(int step) const {
    constexpr u32 kSwizzle128 = 1u << 30;
    constexpr u32 kBetweenEightRows = 8 * kRowBytes / 16;
    constexpr u32 kBetweenPanels = kDownRows ? kPanelBytes / 16 : 1;
    const int bytes = kDownRows ? step * 16 * kRowBytes : step / 4 * kPanelBytes + step % 4 * 32;
    return u64(kSwizzle128 | kBetweenEightRows) << 32 |
           (start + (bytes / 16 + (kBetweenPanels << 16)));
  }
};

template <int kPanelBytes, bool kDownRows>
DEVICE Descriptors<kPanelBytes, kDownRows> describe(Operand<kPanelBytes, kDownRows> operand) {
  const u32 column = operand.column;
  const u32 address =
      operand.first_row + column / kPanelColumns * kPanelBytes + column % kPanelColumns * 2;
  return {unhoisted(address % 0x40000 / 16)};
}

template <int kPairs> DEVICE const u32* describe(const u32 (&pairs)[kPairs]) { return pairs; }

template <int kValues, int kPanelBytes, bool kDownRows, class B>
DEVICE void multiply_step(float (&d)[kValues], Descriptors<kPanelBytes, kDownRows> a, B b, int step,
                          int accumulate) {
  wgmma<int(kDownRows), B::kTransposed>(d, a.at(step), b.at(step), accumulate);
}

template <int kValues, class B>
DEVICE void multiply_step(float (&d)[kValues], const u32* a, B b, int step, int accumulate) {
  wgmma<B::kTransposed>(d, a + 4 * step, b.at(step), accumulate);
}

/// Starts d = a b, or d += a b, over `kTerms` terms, for the warpgroup's 64 rows. `a` is a tile, or
/// a result that has been packed.
template <int kTerms, int kValues, class A, class B>
DEVICE void start_mma(float (&d)[kValues], const A& a, B b, bool accumulate) {
  const auto left = describe(a);
  const auto right = describe(b);
  if (accumulate) pin(d);
  fence_wgmma();
  EACH(step, kTerms / 16) multiply_step(d, left, right, step, accumulate || step > 0);
  commit_wgmma();
}

/// Waits for the matmul into `d`, after which `kLater` more were started.
template <int kLater, int kValues> DEVICE void await_mma(float (&d)[kValues]) {
  await_wgmma<kLater>();
  pin(d);
}

} // namespace hopper
