// The tiles of a grouped GEMM, whose groups' ends are known only on the device.

namespace gemm {

/// The rows that no group has are one more group. Ends that are out of order do no harm to memory.
DEVICE Span rows_of(const Parameters& p, int group) {
  if (group > p.groups) return {0, 0};
  const int all = kIsWeightGradient ? p.terms : p.rows;
  constexpr int kUnit = kIsWeightGradient ? kTermsInElement : 1;
  const int begin = group == 0 ? 0 : min(max(p.ends[group - 1] / kUnit, 0), all);
  return {begin, group == p.groups ? all : min(max(p.ends[group] / kUnit, begin), all)};
}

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
    const Corner corner = corner_of(number_ - __reduce_max_sync(kWholeWarp, is_past ? through_ : 0),
                                    divide_up(rows.size(), kTileRows), across());
    number_ += gridDim.x;
    const int group = first_group_ + owner;
    const int iterations = group < p_.groups ? divide_up(p_.terms, kTileK) : 1;
    return {{rows.begin + corner.row, rows.end, corner.column, iterations}, group};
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
      const int term = group < p.groups ? iteration * kTileK : p.terms;
      const auto load_boxes = [&](int slot, Barrier& landed) {
        if (!kGathers) load_tile(shared.a[slot], p.a.map, {task.row, 0, 0}, landed, term);
        load_b(shared.b[slot], p, task.column, term, group, landed);
      };
      sender.send(task, load_boxes, [&](int slot) {
        if (kGathers) gather.load(shared.a[slot], p.a, term, p.terms);
      });
    }
  }
}

DEVICE void meet_producers() { sync_named_barrier<kGathers ? kProducerThreads : 32>(1); }

/// For each group, the transpose of its rows of `a` times its rows of `b`. A tile takes as long as
/// its group is large, so whichever block is free takes the next, and the largest go first.
DEVICE void produce_weight_gradient(const Parameters& p, Shared& shared, Sender& sender) {
  const u32 down = divide_up(p.rows, kTileRows), across = divide_up(p.width, kTileColumns);
  u32 number = blockIdx.x;
  for (int turn = 0; number < p.groups * down * across; turn ^= 1) {
    const int group = shared.by_size[number / (down * across)];
    const Corner corner = corner_of(number % (down * across), down, across);
    const Span rows = rows_of(p, group);
    const Task task{group * p.rows + corner.row, (group + 1) * p.rows, corner.column,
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
          if (kTermsAcrossA) {
            // Such groups are padded to whole iterations. An empty one reads beyond the last term.
            const int term = row < 0 ? p.terms : rows.begin + row;
            load_tile(shared.a[slot], p.a.map, {corner.row, 0, 0}, landed, term);
            return load_b(shared.b[slot], p, corner.column, term, 0, landed);
          }
          if (!kGathersA)
            load_tile(shared.a[slot], p.a.map, {row, rows.begin, 0}, landed, corner.row);
          if (!kGathersB)
            load_tile(shared.b[slot], p.b.map, {row, rows.begin, 0}, landed, corner.column);
        };
        const Gather<kTileK> gather(looked_up, half * kTileK);
        sender.send(task, load_boxes, [&](int slot) {
          if (kGathersA) gather.load(shared.a[slot], p.a, corner.row, p.rows);
          if (kGathersB) gather.load(shared.b[slot], p.b, corner.column, p.width);
        });
        row += kTileK;
      }
    }
    if (threadIdx.x == 0) shared.next_tiles[turn] = gridDim.x + atomicAdd(p.counters, 1);
    meet_producers();
    number = shared.next_tiles[turn];
  }
}

/// Called by the whole block. Sorts the groups by size, in the staging buffers.
DEVICE void prepare_block(const Parameters& p, Shared& shared) {
  if (!kIsWeightGradient) return;
  await_previous_kernel();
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

} // namespace gemm
