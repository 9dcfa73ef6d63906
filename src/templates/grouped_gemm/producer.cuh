// The producer of a grouped GEMM: it finds the block's tiles, and loads their factors. The copy
// engine loads a factor whose rows are in order, and the producer's threads gather any other.

namespace grouped {

constexpr int kSlots = 4;
constexpr bool kGathers = kGathersA || kGathersB;
constexpr int kProducerThreads = 32 * kProducerWarps;
constexpr int kProducerRegisters = 56;
/// Tiles are walked down bands this high, so that those in flight share both of their factors.
constexpr u32 kBandTiles = 16;

using TileA = Tile<kIsWeightGradient ? kTileK : kTileRows, kIsWeightGradient ? kTileRows : kTileK>;
using TileB = Tile<kTermsAcrossB ? kTileColumns : kTileK, kTermsAcrossB ? kTileK : kTileColumns>;

/// A tile of the result, of which the rows from `end` on are not wanted. No iterations means stop.
struct alignas(16) Task {
  int row, end, column, iterations;
};

struct Shared {
  TileA a[kSlots];
  TileB b[kSlots];
  uint4 staging[kConsumerWarps][kWarpRows / 2][kTileColumns / kRun];
  Task tasks[kSlots]; ///< Beside a tile's first iteration.
  Ring<kSlots> ring;
  u32 next_tiles[2];
  u16 by_size[kMostGroups];

  DEVICE void initialize() { ring.initialize(1 + (kGathers ? kProducerWarps : 0)); }
};

DEVICE u32 divide_up(u32 count, u32 size) { return (count + size - 1) / size; }

struct Span {
  int begin, end;
  DEVICE int size() const { return end - begin; }
};

/// The rows that no group has are one more group. Ends that are out of order do no harm to memory.
DEVICE Span rows_of(const Parameters& p, int group) {
  if (group > p.groups) return {0, 0};
  const int begin = group == 0 ? 0 : min(max(p.ends[group - 1], 0), p.rows);
  return {begin, group == p.groups ? p.rows : min(max(p.ends[group], begin), p.rows)};
}

/// The first row and column of tile `number`, in a result that is `down` by `across` tiles.
DEVICE int2 corner_of(u32 number, u32 down, u32 across) {
  const u32 top = number / (kBandTiles * across) * kBandTiles;
  const u32 height = min(kBandTiles, down - top), rest = number - top * across;
  return make_int2((top + rest % height) * kTileRows, rest / height * kPartColumns);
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

  /// One thread calls `load_boxes(slot, landed)`, and all call `gather(slot)`.
  template <class Boxes, class Pieces>
  DEVICE void send(Task task, Boxes load_boxes, Pieces gather) {
    const int slot = cursor_.next_empty(shared_.ring);
    Barrier& landed = shared_.ring.full[slot];
    if (leads_) {
      if (is_leader()) {
        shared_.tasks[slot] = task;
        load_boxes(slot, landed);
      }
      landed.arrive();
    }
    if (!kGathers) return;
    gather(slot);
    landed.arrive_after_pieces();
  }

  DEVICE void stop() {
    send({}, [](int, Barrier&) {}, [](int) {});
    await_pieces();
  }

private:
  Shared& shared_;
  Cursor<kSlots> cursor_;
  const bool leads_ = uniform(threadIdx.x / 32) == 0;
};

/// Lists the tiles of a GEMM by rows. They take equal time, so the blocks take them in turn.
/// Each lane keeps one of 32 groups.
class RowTiles {
public:
  struct Entry {
    Task task;
    int group;
  };

  DEVICE explicit RowTiles(const Parameters& p) : p_(p) { read_groups(); }

  DEVICE Entry next() {
    for (u32 all; number_ >= (all = __shfl_sync(kWholeWarp, through_, 31)); read_groups()) {
      if (first_group_ + 32 > p_.groups) return {};
      number_ -= all;
      first_group_ += 32;
    }
    const bool is_past = through_ <= number_;
    const int owner = __popc(__ballot_sync(kWholeWarp, is_past));
    const Span rows{__shfl_sync(kWholeWarp, rows_.begin, owner),
                    __shfl_sync(kWholeWarp, rows_.end, owner)};
    const int2 corner = corner_of(number_ - __reduce_max_sync(kWholeWarp, is_past ? through_ : 0),
                                  divide_up(rows.size(), kTileRows), across());
    number_ += gridDim.x;
    const int group = first_group_ + owner;
    const int iterations = group < p_.groups ? divide_up(p_.a_columns, kTileK) : 1;
    return {{rows.begin + corner.x, rows.end, corner.y, iterations}, group};
  }

private:
  DEVICE u32 across() const { return divide_up(p_.width, kPartColumns); }

  DEVICE void read_groups() {
    rows_ = rows_of(p_, first_group_ + lane());
    through_ = divide_up(rows_.size(), kTileRows) * across();
    EACH(k, 5) {
      const u32 below = __shfl_up_sync(kWholeWarp, through_, 1 << k);
      if (lane() >= 1 << k) through_ += below;
    }
  }

  const Parameters& p_;
  int first_group_ = 0;
  u32 number_ = blockIdx.x; ///< Of the next tile, counted from the first of the 32 groups.
  Span rows_;
  u32 through_; ///< The tiles of the lane's group and of those before it.
};

/// Each group's rows times its own matrix.
DEVICE void produce_rows(const Parameters& p, Shared& shared, Sender& sender) {
  RowTiles tiles(p);
  RowTiles::Entry next;
  u32 looked_up = 0;
  const auto look_ahead = [&] {
    next = tiles.next();
    if (kGathers) looked_up = look_up(p.a, next.task.row, {0, next.task.end});
  };
  for (look_ahead(); next.task.iterations > 0;) {
    const Task task = next.task;
    const int group = next.group;
    const Gather<kTileRows> gather(looked_up, 0);
    look_ahead();
#pragma unroll 1
    for (int iteration = 0; iteration < task.iterations; ++iteration) {
      // Rows with no group take one iteration, beyond the last term, where both factors are zero.
      const int term = group < p.groups ? iteration * kTileK : p.a_columns;
      const auto load_boxes = [&](int slot, Barrier& landed) {
        if (!kGathers) load_tile(shared.a[slot], p.a.map, {task.row, 0, 0}, landed, term);
        constexpr int kBoxColumns = kTermsAcrossB ? kPartColumns : kPanelColumns;
        landed.expect(sizeof(TileB));
        EACH(box, kTileColumns / kBoxColumns) {
          const int at = box * kBoxColumns;
          const int column = at / kPartColumns * p.width + task.column + at % kPartColumns;
          load_box(shared.b[slot].address() + at * kRowBytes, p.b.map,
                   kTermsAcrossB ? term : column, {kTermsAcrossB ? column : term, group, 0},
                   landed);
        }
      };
      sender.send(task, load_boxes,
                  [&](int slot) { gather.load(shared.a[slot], p.a, term, p.a_columns); });
    }
  }
}

DEVICE void meet_producers() { sync_named_barrier<kGathers ? kProducerThreads : 32>(1); }

/// For each group, the transpose of its rows of `a` times its rows of `b`. A tile takes as long as
/// its group is large, so whichever block is free takes the next, and the largest go first.
DEVICE void produce_weight_gradient(const Parameters& p, Shared& shared, Sender& sender) {
  const u32 down = divide_up(p.a_columns, kTileRows), across = divide_up(p.width, kTileColumns);
  u32 number = blockIdx.x;
  for (int turn = 0; number < p.groups * down * across; turn ^= 1) {
    const int group = shared.by_size[number / (down * across)];
    const int2 corner = corner_of(number % (down * across), down, across);
    const Span rows = rows_of(p, group);
    const Task task{group * p.a_columns + corner.x, (group + 1) * p.a_columns, corner.y,
                    max(int(divide_up(rows.size(), kTileK)), 1)};
    // The iterations end with the group. The maps count rows from its beginning, along an axis of
    // their own, so what the first iteration has before that is out of bounds, and zero.
    int row = rows.size() - task.iterations * kTileK;
    const auto look_ahead = [&](int iterations) {
      return kGathers ? look_up(kGathersA ? p.a : p.b, rows.begin + row + iterations * kTileK, rows)
                      : 0;
    };
#pragma unroll 1
    for (u32 next = look_ahead(0); row < rows.size();) {
      const u32 looked_up = next;
      next = look_ahead(2);
      EACH(half, 2) {
        if (row == rows.size()) break;
        const auto load_boxes = [&](int slot, Barrier& landed) {
          if (!kGathersA)
            load_tile(shared.a[slot], p.a.map, {row, rows.begin, 0}, landed, corner.x);
          if (!kGathersB)
            load_tile(shared.b[slot], p.b.map, {row, rows.begin, 0}, landed, corner.y);
        };
        const Gather<kTileK> gather(looked_up, half * kTileK);
        sender.send(task, load_boxes, [&](int slot) {
          if (kGathersA) gather.load(shared.a[slot], p.a, corner.x, p.a_columns);
          if (kGathersB) gather.load(shared.b[slot], p.b, corner.y, p.width);
        });
        row += kTileK;
      }
    }
    if (threadIdx.x == 0) shared.next_tiles[turn] = gridDim.x + atomicAdd(p.tile_counter, 1);
    meet_producers();
    number = shared.next_tiles[turn];
  }
}

/// Called by the whole block. It borrows the staging.
DEVICE void sort_groups(const Parameters& p, Shared& shared) {
  int* sizes = reinterpret_cast<int*>(shared.staging);
  for (int group = threadIdx.x; group < p.groups; group += kThreads)
    sizes[group] = rows_of(p, group).size();
  __syncthreads();
  for (int group = threadIdx.x; group < p.groups; group += kThreads) {
    int rank = 0;
    for (int other = 0; other < p.groups; ++other)
      rank += sizes[other] + (other < group) > sizes[group];
    shared.by_size[rank] = group;
  }
  __syncthreads();
}

DEVICE void produce(const Parameters& p, Shared& shared) {
  if (!kGathers && uniform(threadIdx.x / 32) > 0) return;
  Sender sender(shared);
  if (kIsWeightGradient)
    produce_weight_gradient(p, shared, sender);
  else
    produce_rows(p, shared, sender);
  sender.stop();
}

} // namespace grouped
