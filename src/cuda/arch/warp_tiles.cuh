// Tiles in shared memory and in registers, which `mma.sync` and `wgmma` lay out alike.
//
// A tile in shared memory is a row of panels. A panel is 64 columns of 16-bit values, so 128 bytes
// a row, with the 128-byte swizzle: the 16-byte chunk c of row r lies at chunk c ^ (r % 8).
//
// A warp holds 16 rows of a result. Of each block of 8 columns, lane 4g + t has four values:
// columns 2t and 2t + 1 of row g, then the same columns of row g + 8.

namespace warp {

DEVICE int lane() { return threadIdx.x % 32; }

/// For a value that all lanes share: tells the compiler so, which frees a register.
DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

DEVICE float minus_infinity() { return bit_cast<f32>(0xff800000); }

DEVICE u32 pack(float low, float high) { return Element::pack(low, high); }

template <class T, int kCount> DEVICE void pin(T (&values)[kCount]) {
  EACH(i, kCount) pin(values[i]);
}

template <class Shared> DEVICE Shared& shared_memory() {
  return *reinterpret_cast<Shared*>(dynamic_shared_memory());
}

/// Where a tile begins in a [batch, heads, rows, columns] tensor.
struct Place {
  int row, head, batch;
};

template <int kRows, int kColumns> struct alignas(1024) Tile {
  static constexpr int kPanels = (kColumns + kPanelColumns - 1) / kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  char panels[kPanels][kPanelBytes];

  DEVICE u32 address(int panel = 0, int row = 0) const {
    return address_of(this) + panel * kPanelBytes + row * kRowBytes;
  }
};

/// A lane's addresses for moving squares of 16 by 16 values as four matrices, which are numbered
/// down the square first, or else across it.
template <int kPanelBytes, bool kAcrossFirst = false> class Squares {
public:
  /// The squares start at `column` of the row at `first_row`. If that is inside a panel, it must be
  /// a multiple of the width that is used.
  DEVICE explicit Squares(u32 first_row, int column = 0) {
    const int row = kAcrossFirst ? lane() % 8 + lane() / 16 * 8 : lane() % 16;
    const int chunk = (kAcrossFirst ? lane() / 8 % 2 : lane() / 16) + column % kPanelColumns / 8;
    first_ = unhoisted(first_row + column / kPanelColumns * kPanelBytes + row * kRowBytes +
                       (chunk ^ lane() % 8) * 16);
  }

  DEVICE u32 at(int down, int across) const {
    return (first_ ^ across % 4 * 32) + (across / 4 * kPanelBytes + down * 16 * kRowBytes);
  }

private:
  u32 first_;
};

/// A tile as an operand of a matmul, which sums either across its columns or down its rows.
template <int kPanelBytes, bool kDownRows> struct Operand {
  u32 first_row;
  int column;
};

template <class T>
DEVICE Operand<T::kPanelBytes, false> across_columns(const T& tile, int row = 0) {
  return {tile.address(0, row), 0};
}

template <class T> DEVICE Operand<T::kPanelBytes, true> down_rows(const T& tile, int column = 0) {
  return {tile.address(), column};
}

/// The left operand of `multiply`: 16 terms for the 16 rows of strip `strip`.
template <int kPanelBytes, bool kDownRows> struct LeftSquares : Squares<kPanelBytes, kDownRows> {
  DEVICE void load(u32* four, int strip, int step) const {
    load_matrices<kDownRows>(four, kDownRows ? this->at(step, strip) : this->at(strip, step));
  }
};

template <int kStrips, int kPairs> struct LeftRegisters {
  const u32 (&pairs)[kStrips][kPairs];
  DEVICE void load(u32* four, int strip, int step) const {
    EACH(i, 4) four[i] = pairs[strip][4 * step + i];
  }
};

template <int kPanelBytes, bool kDownRows>
DEVICE LeftSquares<kPanelBytes, kDownRows> left_operand(Operand<kPanelBytes, kDownRows> a) {
  return {Squares<kPanelBytes, kDownRows>(a.first_row, a.column)};
}

template <int kStrips, int kPairs>
DEVICE LeftRegisters<kStrips, kPairs> left_operand(const u32 (&pairs)[kStrips][kPairs]) {
  return {pairs};
}

/// d += a b over `kTerms` terms with `mma.sync`, for `kStrips` strips of 16 rows, which share each
/// load of `b`. `a` is a tile, or a result that has been packed.
template <int kTerms, int kStrips, int kValues, class A, int kPanelBytes, bool kDownRows>
DEVICE void multiply(float (&d)[kStrips][kValues], const A& a, Operand<kPanelBytes, kDownRows> b) {
  const auto left = left_operand(a);
  const Squares<kPanelBytes, !kDownRows> right(b.first_row, b.column);
  EACH(step, kTerms / 16) {
    u32 rows[kStrips][4];
    EACH(strip, kStrips) left.load(rows[strip], strip, step);
    EACH(square, kValues / 8) {
      u32 columns[4];
      load_matrices<kDownRows>(columns,
                               kDownRows ? right.at(step, square) : right.at(square, step));
      EACH(strip, kStrips) {
        EACH(half, 2)
        mma_sync<Element>(d[strip] + 8 * square + 4 * half, rows[strip], columns + 2 * half);
      }
    }
  }
}

} // namespace warp
