// A warp's scores of one iteration, and the hooks and masks that apply to them.

namespace flash {

struct Arguments : Parameters<Tensor> {
  u64 hook_words[kHookWords];
};

using Scores = float[kStripColumns / 2];
using Pairs = Pair[kStripColumns / 4]; ///< Scores that are rounded for the next matmul.

/// One warp's part of a tile of scores.
class Strip {
public:
  /// `number` counts the strips down the tile whose first row is `first_row`, and `across` those
  /// side by side.
  DEVICE Strip(const Arguments& arguments, const ScoreNote& note, int first_row, int number,
               int across = 0)
      : arguments(arguments), note(note), number(number), row(first_row + kWarpRows * number),
        first_column(kStripColumns * across), place_(note.place),
        is_masked_(note.visibility.affects(number)),
        is_partial_(kMaskMod && uniform(note.is_partial)) {
    if (!is_partial_) return;
#pragma unroll(kIsForward ? 4 : 2)
    for (int block = 0; block < kStripColumns / 8; ++block) {
      EACH(i, 4) {
        const bool is_seen = mask_mod(arguments.hook_words, site_of(block, i));
        seen_[word_of(i)] |= u32(is_seen) << (2 * block + bit_of(i));
      }
    }
  }

  /// Of value `i` of this thread's four in a block of 8 columns.
  DEVICE Site site_of(int block, int i) const {
    const Problem& problem = arguments.problem;
    const int nearest = min(row + 8 * (i / 2) + lane() / 4, row_count(problem) - 1);
    const int first = first_column + lane() % 4 * 2;
    const int even = first + 8 * block, column = place_.row + even + i % 2;
    const int room = column_count(problem) - place_.row - first;
    const bool is_inside = !kIsRagged || 8 * block + i % 2 < room;
    if (kByKeys) return {place_.batch, place_.head, column, nearest, 0, 0, is_inside};
    const int chunk = u32(place_.row) / kColumns;
    return {place_.batch, place_.head, nearest,   chunk,
            even,         i % 2,       is_inside, !kIsRagged || 8 * block < room};
  }

  DEVICE void modify(Scores& scores) const {
    if (!kScoreMod) return;
    if (kChecksIndices) hide(scores, minus_infinity());
    EACH(i, kStripColumns / 2)
    scores[i] = score_mod(arguments.hook_words, site_of(i / 4, i % 4), scores[i]);
  }

  /// Replaces the values of the scores that are masked.
  DEVICE void hide(Scores& values, float hidden) const {
    if (is_masked_) note.visibility.apply(values, number, first_column, hidden);
    if (!is_partial_) return;
    EACH(i, kStripColumns / 2)
    values[i] = seen_[word_of(i % 4)] & 1u << (i / 4 * 2 + bit_of(i % 4)) ? values[i] : hidden;
  }

  const Arguments& arguments;
  const ScoreNote& note;
  const int number, row;
  const int first_column; ///< Within the tile.

private:
  // Where a thread's four bits of the first block lie. Up to 64 columns, its two rows share a word.
  static DEVICE int word_of(int i) { return kStripColumns > 64 ? i / 2 : 0; }
  static DEVICE int bit_of(int i) { return i % 2 + (kStripColumns > 64 ? 0 : i / 2 * 16); }

  const Place place_;
  const bool is_masked_, is_partial_;
  u32 seen_[2] = {}; ///< What `mask_mod` has said of this thread's two rows.
};

} // namespace flash
