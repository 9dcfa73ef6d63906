// The producer of a GEMM: how it loads the factors. TMA loads a factor whose rows are in order, and
// the producer's threads gather any other. dense.cuh and grouped.cuh say which tiles to load.

namespace gemm {

constexpr bool kGathers = kGathersA || kGathersB;
constexpr bool kIsScaled = kTermsInElement > 1 && !kIsGrouped;
constexpr int kProducerThreads = 32 * kProducerWarps;
constexpr int kProducerRegisters = kIsGrouped ? 56 : 40;
constexpr int kPanels = kTileColumns / kPanelColumns;
/// A tile takes the same columns of each part of the result, so that a gate meets its value.
constexpr int kPartColumns = kTileColumns / kParts;
/// Tiles are walked down bands this high, so that those in flight share both of their factors.
constexpr u32 kBandTiles = 16 / kCluster;

using TileA = Tile<kTermsAcrossA ? kTileRows : kTileK, kTermsAcrossA ? kTileK : kTileRows>;
using TileB = Tile<kTermsAcrossB ? kTileColumns : kTileK, kTermsAcrossB ? kTileK : kTileColumns>;
using Staging = Tile<kWarpRows, 2 * kPanelColumns>;
constexpr int kSlots = 192 * 1024 / (sizeof(TileA) + sizeof(TileB));

/// A tile of the result, of which the rows from `end` on are not wanted. No iterations means stop.
struct alignas(16) Task {
  int row, end, column, iterations;
};

struct Shared {
  TileA a[kSlots];
  TileB b[kSlots];
  Staging staging[kConsumerWarps];
  Task tasks[kSlots]; ///< Beside a tile's first iteration, as is its bias.
  union {
    uint4 bias[kSlots][kTileColumns / kRun];
    u16 by_size[kMostGroups];
  };
  Ring<kSlots, kCluster> ring;
  u32 next_tiles[2];
  float scale; ///< Is written before the first tile is sent.

  DEVICE void initialize() { ring.initialize(1 + (kGathers ? kProducerWarps : 0)); }
};

DEVICE u32 divide_up(u32 count, u32 size) { return (count + size - 1) / size; }

struct Span {
  int begin, end;
  DEVICE int size() const { return end - begin; }
};

struct Corner {
  int row, column;
};

/// Where tile `number` begins, in a result that is `down` by `across` tiles.
DEVICE Corner corner_of(u32 number, u32 down, u32 across) {
  const u32 top = number / (kBandTiles * across) * kBandTiles;
  const u32 height = min(kBandTiles, down - top), rest = number - top * across;
  return {int((top + rest % height) * (kCluster * kTileRows)), int(rest / height * kPartColumns)};
}

/// The column of the result at which a tile's panel begins. `column` is the tile's first within a
/// part. Parts that are further apart than a panel take the panels in turn.
DEVICE int panel_start(const Parameters& p, u32 column, int panel) {
  if (kParts == 1 || kPartRun < kPanelColumns) return kParts * column + panel * kPanelColumns;
  column += panel / 2 * kPanelColumns;
  return column + (column / p.part_distance + panel % 2) * p.part_distance;
}

/// Called by one thread. The blocks of a cluster each load their share of `b` for all.
DEVICE void load_b(TileB& tile, const Parameters& p, int column, int term, int group,
                   Barrier& landed) {
  const int share = block_in_cluster<kCluster>() * (kPanelColumns / kCluster);
  landed.expect(sizeof(TileB));
  EACH(panel, kPanels) {
    const int start = panel_start(p, column, panel);
    load_box<kCluster>(tile.address(0, panel * kPanelColumns + share), p.b.map,
                       kTermsAcrossB ? term : start,
                       {(kTermsAcrossB ? start : term) + share, group, 0}, landed);
  }
}

/// Eight threads share a row of a panel, so the producer covers this many rows at a time.
constexpr int kPassRows = kProducerThreads / 8;

/// This thread's share of the 128 entries of the index from `first` on. Those outside `wanted` are
/// out of range. A load waits behind all the pieces before it, so this is called well ahead.
DEVICE u32 look_up(const Factor& factor, int first, Span wanted) {
  const int row = first + lane() / 4 * kPassRows + threadIdx.x / 32 * 4 + lane() % 4;
  return row >= wanted.begin && row < wanted.end ? factor.index[row] : -1;
}

/// Loads tiles of kRows rows that lie anywhere.
template <int kRows> class Gather {
public:
  /// Takes the rows from `first` on of those that were looked up.
  DEVICE Gather(u32 looked_up, int first) {
    EACH(i, kPasses)
    sources_[i] = __shfl_sync(kWholeWarp, looked_up, first / 4 + 4 * i + lane() / 8);
  }

  template <class T>
  DEVICE void load(T& tile, const Factor& factor, int column, int columns) const {
    const u32 row = threadIdx.x / 8, piece = threadIdx.x % 8;
    const u32 address = tile.address(0, row) + (piece ^ row % 8) * 16;
    column += 8 * piece;
    EACH(i, kPasses) {
      const char* from = factor.data + 2 * column + u64(sources_[i]) * factor.row_bytes;
      EACH(panel, T::kPanels) {
        copy_piece(address + panel * T::kPanelBytes + i * kPassRows * kRowBytes,
                   from + panel * kRowBytes,
                   sources_[i] < factor.rows && column + panel * kPanelColumns < columns);
      }
    }
  }

private:
  static constexpr int kPasses = kRows / kPassRows;
  u32 sources_[kPasses];
};

/// Fills the ring's slots in turn.
class Sender {
public:
  DEVICE explicit Sender(Shared& shared) : shared_(shared) {}

  /// One thread calls `load_boxes(slot, landed)`, and all call `by_threads(slot)`.
  template <class Boxes, class Threads>
  DEVICE void send(Task task, Boxes load_boxes, Threads by_threads) {
    const int slot = cursor_.next_empty(shared_.ring);
    Barrier& landed = shared_.ring.full[slot];
    if (leads_ && is_leader()) {
      shared_.tasks[slot] = task;
      load_boxes(slot, landed);
    }
    if (!kGathers) by_threads(slot);
    if (leads_) landed.arrive();
    if (!kGathers) return;
    by_threads(slot);
    landed.arrive_after_pieces();
  }

  DEVICE void stop() {
    send({}, [](int, Barrier&) {}, [](int) {});
    await_pieces();
    // The block must outlive the arrivals that the rest of its cluster still owes it.
    if (kCluster > 1) EACH(slot, kSlots - 1) cursor_.next_empty(shared_.ring);
  }

private:
  Shared& shared_;
  Cursor<kSlots> cursor_;
  const bool leads_ = uniform(threadIdx.x / 32) == 0;
};

} // namespace gemm
