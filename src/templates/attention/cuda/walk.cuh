// The walk of one task along its columns, and the notes that go with each tile: where it belongs,
// which scores are masked and which weights are dropped. The `kLoaders` threads that load the tiles
// also write the notes.

namespace flash {

/// A value for each query of an iteration by keys, ordered so that a thread reads its four of every
/// 16 in one access.
template <class T> struct alignas(16) Four {
  T values[4];
};

template <class T, bool kIsUsed> struct PerQuery {
  Four<T> fours[kIsUsed ? kColumns / 4 : 1];

  DEVICE void write(int query, T value) {
    if (kIsUsed)
      fours[query / 16 * 4 + query % 8 / 2].values[query % 16 / 8 * 2 + query % 2] = value;
  }
  DEVICE Four<T> read(int sixteen) const { return fours[kIsUsed ? 4 * sixteen + lane() % 4 : 0]; }
};

/// Goes with the tile of q or k.
struct ScoreNote {
  Visibility visibility;
  PerQuery<float, kByKeys> lse;
  PerQuery<float, kByKeys && kScoreMod> peaks;
  Place place; ///< Its row is the first column, and its head is that of the queries.
  int is_partial;
};

/// Goes with the tile of v or d_out.
struct ValueNote {
  PerQuery<float, kByKeys> delta;
  PerQuery<u32, kByKeys && kDropout> kept_by_keys[Bits<kRows>::kWords];
  Bits<kColumns> kept_by_queries[!kByKeys && kDropout ? kRows : 1];
};

/// What backward knows of a query.
struct Statistics {
  float lse; ///< In base 2.
  float peak, delta;

  static DEVICE Statistics load(const Problem& problem, Place query) {
    if (query.row >= problem.queries) return {};
    const u64 index = query_index(problem, query);
    return {problem.lse[index], kScoreMod ? problem.peaks[index] : 0, problem.delta[index]};
  }
  /// For a query that sees nothing, these give weights of zero.
  DEVICE Statistics usable() const {
    return {lse == minus_infinity() ? -lse : lse * kLog2E, peak == minus_infinity() ? 0 : peak,
            delta};
  }
};

/// The rows that a block owns next. By keys, the head is a key head. No iterations means stop.
struct alignas(16) Task {
  Place place;
  int iterations;
};

/// As in `AttentionArgument::classes`.
enum TileClass { kEmpty, kPartial, kFull };

struct Iteration {
  Place place; ///< As in its note.
  int tile_class;
  Statistics statistics;   ///< By keys: of this thread's column.
  Bits<kColumns> key_mask; ///< By queries.
};

/// Whole warps call its functions together.
class Walk {
public:
  DEVICE Walk(const Problem& problem, u32 number) : problem_(problem) {
    const Schedule& schedule = problem.schedule;
    const u32 section_tasks = schedule.section_lines * schedule.tiles;
    const u32 section = min(number / section_tasks, schedule.sections - 1);
    const u32 first_line = section * schedule.section_lines,
              within = number - section * section_tasks;
    const u32 lines =
        section == schedule.sections - 1 ? schedule.lines - first_line : schedule.section_lines;
    const u32 rank = within / lines, line = (first_line + within % lines) * heads();
    const int batch = line / problem.query_heads;
    head_ = line % problem.query_heads;
    const int first = (kByKeys ? rank : schedule.tiles - 1 - rank) * kRows;
    const int last = min(first + kRows, row_count(problem)) - 1;
    task.place = {first, kByKeys ? int(u32(head_) / problem.group) : head_, batch};
    find_tiles(last);

    // Queries past the end copy the last one's mask, so that they make no tile need one.
    const int row = first + threadIdx.x, nearest = min(row, last);
    seen_ = visible_columns(problem, batch, nearest, nearest);
    if (kByKeys && !key_is_visible(problem, batch, row)) seen_ = {0, 0};
    dropout_ = Dropout(problem, batch, head_);
  }

  /// Starts loading what the notes of the next iteration need.
  DEVICE Iteration next() {
    int tile_class = kPartial;
    while (true) {
      if (kByKeys && tile_ >= tiles_.end) {
        tile_ = tiles_.begin;
        dropout_ = Dropout(problem_, task.place.batch, ++head_);
      }
      if (!kClasses) break;
      const int mine = class_of(head_, tile_ + lane());
      const u32 wanted = skips_ ? __ballot_sync(kWholeWarp, mine != kEmpty) : 1;
      const int ahead = wanted ? __ffs(wanted) - 1 : 32;
      tile_ += ahead;
      tile_class = __shfl_sync(kWholeWarp, mine, ahead % 32);
      if (wanted) break;
    }
    Iteration result{{tile_++ * kColumns, head_, task.place.batch}, tile_class};
    const Place& place = result.place;
    if (kByKeys && threadIdx.x < kColumns)
      result.statistics =
          Statistics::load(problem_, {place.row + int(threadIdx.x), head_, place.batch});
    if (!kByKeys && kKeyMask)
      result.key_mask = key_mask_bits<kColumns>(problem_, place.batch, place.row);
    return result;
  }

  /// Where an iteration's tiles begin in their tensors.
  DEVICE Place source_of(const Iteration& iteration) const {
    const Place& place = iteration.place;
    return {place.row, kByKeys ? place.head : int(u32(place.head) / problem_.group), place.batch};
  }

  DEVICE void describe(const Iteration& iteration, ScoreNote& note) const {
    note.visibility.write(iteration.tile_class == kEmpty ? Span{0, 0} : seen_, iteration.place.row,
                          !kByKeys && kKeyMask ? &iteration.key_mask : nullptr);
    if ((kByKeys || kMaskMod || kScoreMod) && threadIdx.x == 0) {
      note.place = iteration.place;
      if (kMaskMod) note.is_partial = iteration.tile_class == kPartial;
    }
    if (!kByKeys || threadIdx.x >= kColumns) return;
    const Statistics statistics = iteration.statistics.usable();
    note.lse.write(threadIdx.x, statistics.lse);
    note.peaks.write(threadIdx.x, statistics.peak);
  }

  DEVICE void describe(const Iteration& iteration, ValueNote& note) const {
    if (kByKeys && threadIdx.x < kColumns)
      note.delta.write(threadIdx.x, iteration.statistics.delta);
    if (!kDropout) return;
    constexpr u32 kQueries = kByKeys ? kColumns : kRows;
    constexpr u32 kWords = Bits<(kByKeys ? kRows : kColumns)>::kWords;
    const int first_query = kByKeys ? iteration.place.row : task.place.row;
    const u32 first_key = kByKeys ? task.place.row : iteration.place.row;
#pragma unroll 2
    for (u32 turn = 0; turn < (kQueries * kWords + kLoaders - 1) / kLoaders; ++turn) {
      const u32 i = turn * kLoaders + threadIdx.x % kLoaders, query = i % kQueries,
                word = i / kQueries;
      if (word >= kWords) break;
      const u32 bits =
          dropout_.kept(problem_.threshold, first_query + query, first_key / 32 + word);
      if (kByKeys)
        note.kept_by_keys[word].write(query, bits);
      else
        note.kept_by_queries[query].words[word] = bits;
    }
  }

  Task task;

private:
  DEVICE int heads() const { return kByKeys ? problem_.heads_per_task : 1; }

  DEVICE int class_of(int head, int tile) const {
    if (tile >= tiles_.end) return kEmpty;
    const int row = u32(task.place.row) / kLargestTile,
              column = u32(tile) * kColumns / kLargestTile;
    return row_at(problem_.classes,
                  {kByKeys ? column : row, head, task.place.batch})[kByKeys ? row : column];
  }

  /// Rows that see nothing get one tile, in which all is masked, and so their zeros.
  DEVICE void find_tiles(int last) {
    const int first = task.place.row, batch = task.place.batch;
    Span span = visible_columns(problem_, batch, first, last);
    if (kByKeys && key_mask_hides_tile<kRows>(problem_, batch, first)) span = {0, 0};
    // Where the gradient of q is stored directly, the queries that see nothing need their zeros.
    const bool visits_all = kByKeys && kGivesQ && !problem_.q_sums.data;
    if (visits_all) span = {0, problem_.queries};
    tiles_ = {int(u32(span.begin) / kColumns), int(u32(span.end + kColumns - 1) / kColumns)};
    if (span.begin >= span.end) tiles_ = {0, 1};
    const auto is_spare = [&](int tile) {
      return !kByKeys && tiles_.end - tiles_.begin > 1 &&
             key_mask_hides_tile<kColumns>(problem_, batch, tile * kColumns);
    };
    while (is_spare(tiles_.end - 1)) --tiles_.end;
    while (is_spare(tiles_.begin)) ++tiles_.begin;
    tile_ = tiles_.begin;
    task.iterations = heads() * (tiles_.end - tiles_.begin);
    skips_ = kClasses && !visits_all;
    if (!skips_) return;

    task.iterations = 0;
    for (int head = head_; head < head_ + heads(); ++head) {
      for (int tile = tiles_.begin; tile < tiles_.end; tile += 32)
        task.iterations +=
            __popc(__ballot_sync(kWholeWarp, class_of(head, tile + lane()) != kEmpty));
    }
    skips_ = task.iterations > 0;
    task.iterations = max(task.iterations, 1);
  }

  const Problem& problem_;
  Span tiles_;
  Span seen_; ///< By the row of this thread's number.
  int head_, tile_;
  bool skips_;
  Dropout dropout_;
};

} // namespace flash
