// Without TMA and `wgmma`: a block does one task, and all its warps both load and multiply.
//
// A warp owns `kStrips` strips of 16 rows of the results. Where a row of those is too wide for its
// registers, `kSlices` warps share the row.

namespace flash {

constexpr int kRowWarps = kRows / (kWarpRows * kStrips);
static_assert(kLoaders == 32 * kRowWarps * kSlices);

DEVICE int first_strip() { return uniform(threadIdx.x / 32) % kRowWarps * kStrips; }
DEVICE int slice() { return kSlices == 1 ? 0 : uniform(threadIdx.x / 32) / kRowWarps; }

template <int kHeight, int kWidth>
using ValueTile =
    Tile<kHeight, (kWidth + kPanelColumns - 1) / kPanelColumns * kPanelColumns * kUnits>;

/// d += a b
template <int kTerms, class D, class A, class B> DEVICE void add_product(D& d, const A& a, B b) {
#ifdef IS_FLOAT32
  multiply_float32<kTerms>(d, a, b);
#else
  multiply<kTerms>(d, a, b);
#endif
}

/// Starts copying the rows from `place` on, and fills what lies outside the tensor with zeros.
template <int kWidth, int kHeight, int kPadded>
DEVICE void copy_tile(Tile<kHeight, kPadded>& tile, const Heads& tensor, Place place, int rows) {
  constexpr int kAtOnce = kLoaders / 8;
  const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  const u16* from = row_at(tensor, {place.row + row, place.head, place.batch}) + 8 * chunk;
  const u32 to = unhoisted(tile.address(0, row) + (chunk ^ row % 8) * 16);
  const int rows_left = rows - place.row - row;
  EACH(pass, (kHeight + kAtOnce - 1) / kAtOnce) {
    if (kAtOnce > kHeight && row >= kHeight) continue;
    EACH(panel, tile.kPanels) {
      const int column = panel * kPanelColumns;
      const bool has_column =
          column + kPanelColumns <= kWidth * kUnits || column + 8 * chunk < kWidth * kUnits;
      copy_piece(to + panel * tile.kPanelBytes + pass * kAtOnce * kRowBytes, from + column,
                 has_column && pass * kAtOnce < rows_left);
    }
    from += kAtOnce * tensor.row_stride;
  }
}

/// Rounds a warp's 16 rows and stores them from `column` on.
template <int kWidth, int kValues>
DEVICE void store_strip(const float (&values)[kValues], float2 factors, const Heads& tensor,
                        Place place, int rows, int column) {
  EACH(half, 2) {
    const int row = place.row + 8 * half + lane() / 4;
    const float factor = half ? factors.y : factors.x;
    u16* first =
        row_at(tensor, {row, place.head, place.batch}) + (column + lane() % 4 * 2) * kUnits;
    EACH(block, kValues / 4) {
      const float* pair = values + 4 * block + 2 * half;
      if (row < rows && column + 8 * block < kWidth)
        *reinterpret_cast<Pair*>(first + 8 * block * kUnits) =
            pair_of(pair[0] * factor, pair[1] * factor);
    }
  }
}

} // namespace flash
