// What a generated epilogue is made of. A lane works on a run of 8 columns of one row, and a warp
// on 4 rows of a strip of 64 columns. Nothing here branches, so the compiler can put arithmetic
// between an access and whatever waits for it.

namespace gemm {

constexpr int kStripLanes = kPanelColumns / kRun;
constexpr int kTurnRows = 32 / kStripLanes;
using StripRow = uint4[kStripLanes];

/// A lane's row, and the first of its columns within a part. Outside the result both are 0.
struct Spot {
  u32 row, column;
  bool is_inside;
};

/// Values are kept as they lie in memory, so that nothing waits for a load until they are opened.
template <class T> struct Run {
  using Access = typename Chunk<T, kRun>::Access;
  static constexpr int kAccesses = Chunk<T, kRun>::kAccesses;
  Access words[kAccesses];

  DEVICE void fetch(const T* from, bool guard) {
    if constexpr (kIsGeneral) {
      T elements[kRun] = {};
      EACH(l, kRun) if (guard) elements[l] = from[l];
      memcpy(words, elements, sizeof words);
    } else {
      EACH(k, kAccesses) words[k] = guard ? reinterpret_cast<const Access*>(from)[k] : Access{};
    }
  }
  template <class Value> DEVICE void open(Value (&values)[kRun]) const {
    load(values, reinterpret_cast<const T*>(words));
  }
  template <class Value> static DEVICE Run of(const Value (&values)[kRun]) {
    Run run;
    store(reinterpret_cast<T*>(run.words), values);
    return run;
  }
  DEVICE void write(T* to, bool guard) const {
    EACH(k, kAccesses) store_if(guard, reinterpret_cast<Access*>(to) + k, words[k]);
  }

  /// For 16-bit rows that start at any address. The warp's runs pass through `spare`, its four rows
  /// of shared memory, so that adjacent lanes can write adjacent elements. `wanted` has a bit for
  /// each element of the run.
  DEVICE void write_unaligned(T* to, u32 wanted, StripRow* spare) const {
    __syncwarp();
    spare[lane() / kStripLanes][lane() % kStripLanes] = words[0];
    __syncwarp();
    EACH(row, kTurnRows) {
      const u64 first = __shfl_sync(kWholeWarp, reinterpret_cast<u64>(to), row * kStripLanes);
      EACH(half, 2) {
        const int column = 32 * half + lane();
        const u32 bits = __shfl_sync(kWholeWarp, wanted, row * kStripLanes + column / kRun);
        store_if(bits >> column % kRun & 1, reinterpret_cast<u16*>(first) + column,
                 reinterpret_cast<const u16*>(spare[row])[column]);
      }
    }
  }
};

DEVICE u32 bits_of(const bool (&guards)[kRun], Spot spot) {
  u32 bits = 0;
  EACH(l, kRun) bits |= guards[l] << l;
  return spot.is_inside ? bits : 0;
}

/// One value for a whole run.
template <class T> struct Single {
  T value;

  DEVICE void fetch(const T* from, bool guard) { value = guard ? *from : T{}; }
  template <class Value> DEVICE void open(Value (&values)[kRun]) const {
    EACH(l, kRun) values[l] = load(&value);
  }
};

/// Gives each element the reduction of its row within the strip.
template <class Op>
DEVICE void across_strip(f32 (&totals)[kRun], const f32 (&values)[kRun], Spot spot, f32 identity) {
  f32 total = values[0];
  EACH(l, kRun - 1) total = Op::of(total, values[l + 1]);
  total = across_lanes<Op, kStripLanes>(spot.is_inside ? total : identity);
  EACH(l, kRun) totals[l] = total;
}

/// Likewise the sum of exp(value - maximum).
DEVICE void sum_exponentials(f32 (&totals)[kRun], const f32 (&values)[kRun], f32 maximum,
                             Spot spot) {
  constexpr f32 kLog2OfE = 1.44269504f;
  const f32 shift = maximum == minus_infinity() ? 0 : maximum;
  f32 terms[kRun];
  EACH(l, kRun) terms[l] = flushed_exp2((values[l] - shift) * kLog2OfE);
  across_strip<Add>(totals, terms, spot, 0);
}

/// Reduces each column of a strip over the warp's 16 rows.
template <class Op> class ColumnTotals {
public:
  DEVICE explicit ColumnTotals(f32 identity) : identity_(identity) {
    EACH(l, kRun) totals_[l] = identity;
  }

  DEVICE void add(const f32 (&values)[kRun], Spot spot) {
    EACH(l, kRun) if (spot.is_inside) totals_[l] = Op::of(totals_[l], values[l]);
  }

  /// Also starts on the next strip.
  DEVICE void take(f32 (&totals)[kRun]) {
    EACH(l, kRun) {
      totals[l] = Op::of(totals_[l], __shfl_xor_sync(kWholeWarp, totals_[l], kStripLanes));
      totals[l] = Op::of(totals[l], __shfl_xor_sync(kWholeWarp, totals[l], 2 * kStripLanes));
      totals_[l] = identity_;
    }
  }

private:
  const f32 identity_;
  f32 totals_[kRun];
};

} // namespace gemm
