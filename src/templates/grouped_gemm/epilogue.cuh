// What a generated epilogue is made of. A lane works on a run of 8 columns of one row. Nothing here
// branches, so the compiler can put arithmetic between an access and whatever waits for it.

namespace grouped {

constexpr int kRun = 8;
/// A tile takes the same columns of each part of the result, so that a gate meets its value.
constexpr int kPartColumns = kTileColumns / kParts;
constexpr int kRowLanes = kPartColumns / kRun;

/// A lane's row, and the first of its columns within a part. Outside the result both are 0.
struct Spot {
  u32 row, column;
  bool is_inside;

  template <class T> DEVICE T* in(const Access& access, u32 element) const {
    return reinterpret_cast<T*>(access.data +
                                (u64(row) * access.row_bytes + element * u32(sizeof(T))));
  }
};

/// Values are kept as they lie in memory, so that nothing waits for a load until they are opened.
template <class T> struct Run {
  static constexpr int kWords = kRun * sizeof(T) / sizeof(uint4);
  uint4 words[kWords];

  DEVICE void fetch(const Access& access, Spot spot) {
    EACH(k, kWords) words[k] = reinterpret_cast<const uint4*>(spot.in<T>(access, spot.column))[k];
  }
  static DEVICE void prefetch_inputs(const Access& access, Spot spot) {
    prefetch(spot.in<T>(access, spot.column));
  }
  template <class Value> DEVICE void open(Value (&values)[kRun]) const {
    load(values, reinterpret_cast<const T*>(words));
  }
  template <class Value> static DEVICE Run of(const Value (&values)[kRun]) {
    Run run;
    store(reinterpret_cast<T*>(run.words), values);
    return run;
  }
  DEVICE void write(const Access& access, Spot spot) const {
    EACH(k, kWords) {
      asm volatile("{ .reg .pred inside; setp.ne.b32 inside, %5, 0;"
                   "@inside st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
                       reinterpret_cast<uint4*>(spot.in<T>(access, spot.column)) + k),
                   "r"(words[k].x), "r"(words[k].y), "r"(words[k].z), "r"(words[k].w),
                   "r"(int(spot.is_inside)));
    }
  }
};

/// One value for a whole row.
template <class T> struct Single {
  T value;

  DEVICE void fetch(const Access& access, Spot spot) { value = *spot.in<T>(access, 0); }
  static DEVICE void prefetch_inputs(const Access& access, Spot spot) {
    prefetch(spot.in<T>(access, 0));
  }
  template <class Value> DEVICE void open(Value (&values)[kRun]) const {
    EACH(l, kRun) values[l] = load(&value);
  }
};

/// The sum of a row within a tile. The lanes add up their shares a turn late, when that need not be
/// waited for.
class RowSum {
public:
  /// `access` has a column for each tile of a row.
  DEVICE void begin(const Access& access, Spot spot, const f32 (&values)[kRun]) {
    f32 share = values[0];
    EACH(l, kRun - 1) share += values[l + 1];
    share_ = spot.is_inside ? share : 0;
    const bool writes = spot.is_inside && lane() % kRowLanes == 0;
    place_ = writes ? spot.in<f32>(access, spot.column / kPartColumns) : nullptr;
  }

  DEVICE void finish() const {
    asm volatile(
        "{ .reg .pred writes; setp.ne.b64 writes, %0, 0; @writes st.global.f32 [%0], %1; }" ::"l"(
            place_),
        "f"(across_lanes<Add, kRowLanes>(share_)));
  }

private:
  f32 share_ = 0;
  f32* place_ = nullptr;
};

} // namespace grouped
