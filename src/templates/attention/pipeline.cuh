// What forward and backward share. The producer's note beside a tile says where it belongs, which
// scores are masked and which weights are dropped.

namespace flash {

constexpr int kPanels = kHeadSize / kPanelColumns;
constexpr float kLog2E = 1.4426950408889634f;
/// Random numbers need more than loading does.
constexpr int kProducerRegisters = kDropout ? 40 : 24;

template <int kRows> using HeadTile = Tile<kRows, kHeadSize>;

/// Makes the consumer warpgroups start their products in turn, so that one does its exponentials
/// while the other has the tensor cores.
class Turns {
public:
  DEVICE explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == 1) pass();
  }
  DEVICE void take() { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup_) : "memory"); }
  DEVICE void pass() { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup_) : "memory"); }

private:
  int warpgroup_;
};

/// The tile that the consumers own next, and the number of steps it takes. No steps means stop.
struct alignas(16) Task {
  Place place;
  int steps;
};

/// Calls `visit(line, rank)` for each of this block's tiles. Rank 0 has the most work.
template <class Visit> DEVICE void for_each_tile(const Schedule& schedule, Visit visit) {
  for (u32 turn = 0;; ++turn) {
    const u32 unit = blockIdx.x + (schedule.paired ? turn / 2 : turn) * gridDim.x;
    if (unit >= schedule.units) return;
    const int rank = unit % schedule.units_per_line;
    const int opposite = schedule.tiles - 1 - rank;
    const bool second = schedule.paired && turn % 2;
    if (!second || opposite != rank)
      visit(unit / schedule.units_per_line, second ? opposite : rank);
  }
}

} // namespace flash
