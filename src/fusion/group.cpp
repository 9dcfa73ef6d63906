#include "fusion/group.h"

namespace hotpass {
namespace {

constexpr size_t kMostUses = 96;
constexpr size_t kLongestKernel = 1500;

/// Whether a value that is written at level `written` is at hand where level `read` needs it.
bool is_at_hand(Level written, Level read, bool rows_are_split) {
  return written == read || (written == Level::row && read == Level::element && !rows_are_split);
}

} // namespace

Group::Group(Statement statement, int position)
    : positions_{position}, rows_(statement.kernel.rows), columns_(statement.kernel.columns),
      rowwise_(statement.kernel.is_rowwise()), columnwise_(statement.kernel.is_columnwise()),
      scans_rows_(statement.kernel.has(Code::scan_row)),
      scans_columns_(statement.kernel.has(Code::scan_column)),
      scatters_(statement.kernel.scatters()), length_(statement.kernel.code.size()) {
  for (const Instruction& i : statement.kernel.code) {
    if (!i.is_access()) continue;
    Expr at = position_of(statement.kernel, i);
    uses_.push_back({i.buffer, i.code == Code::store, at, i.level});
    if (i.scattered) uses_.push_back({i.buffer, false, at, i.level});
  }
  if (statement.node != nullptr) {
    statement.for_each_buffer([&](int buffer, bool is_written) {
      uses_.push_back({buffer, is_written, 0, Level::element});
    });
  }
  members_.push_back({std::move(statement), is_flat(), Level::element});
}

Expr Group::flat_position(Level level) const {
  Expr row = Expr::variable(kRow, rows_);
  Expr column = Expr::variable(kColumn, columns_);
  return level == Level::row ? row : level == Level::column ? column : row * columns_ + column;
}

std::vector<Group::Use> Group::uses_within(const Group& host, Level level) const {
  if (!is_flat() || host.is_flat()) return uses_;
  std::vector<Use> uses = uses_;
  Substitution place(kColumn, host.flat_position(level));
  for (Use& use : uses) {
    use.position = place(use.position);
    use.level = level;
  }
  return uses;
}

std::string_view Group::obstacle_to(const Group& other, const Target& target) const {
  if (!is_kernel() || !other.is_kernel()) return "one of them is not generated code";
  if (first().device != other.first().device) return "they run on different devices";
  if (scatters_ || other.scatters_) return "one of them writes to places that data decides";
  if (uses_.size() + other.uses_.size() > kMostUses || length_ + other.length_ > kLongestKernel)
    return "together they would be too large";
  if (is_flat() != other.is_flat())
    return in_place_ || other.in_place_ ? "one of them overwrites what it reads" : "";
  if (rows_ != other.rows_ || columns_ != other.columns_)
    return "they run over different rows and columns";
  if (scans_columns_ != other.scans_columns_) return "one of them must walk its columns in order";
  if (scans_rows_ != other.scans_rows_ && splits_rows(rows_, columns_, target))
    return "one of them must walk its long rows in order";
  if (!(rowwise_ || other.rowwise_) || !(columnwise_ || other.columnwise_)) return "";
  bool is_resident = !scans_rows_ && !other.scans_rows_ && columns_ != 0 &&
                     columns_.constant().value_or(kUnbounded) <= kLongestResidentRow;
  return is_resident ? "" : "one reduces rows and one columns, and a row may not fit in registers";
}

std::optional<Group::Match> Group::match(const Group& later, const Plan& plan,
                                         const Target& target) const {
  if (!obstacle_to(later, target).empty()) return std::nullopt;
  const Group& host = is_flat() ? later : *this;
  const Group& guest = is_flat() ? *this : later;
  bool is_split = host.rowwise_ && splits_rows(host.rows_, host.columns_, target);

  auto saving_at = [&](Level level) -> int64_t {
    int64_t saving = 0;
    std::vector<Use> mine = uses_within(host, level);
    for (const Use& second : later.uses_within(host, level)) {
      int64_t best = 0;
      for (const Use& earlier : mine) {
        if (earlier.buffer != second.buffer) continue;
        const Buffer& buffer = plan.buffers[second.buffer];
        bool coincide = earlier.position == second.position;
        if (second.is_written && !(coincide && host.is_flat() && !buffer.is_shared)) return 0;
        if (earlier.is_written && !(coincide && is_at_hand(earlier.level, second.level, is_split)))
          return 0;
        // Sharing the read of something small, such as a weight or a number from the host, is no
        // reason to fuse. A buffer that the kernel reads with a little padding is not small.
        const int64_t elements = (guest.rows_ * guest.columns_).hint();
        bool is_large = buffer.type.device == first().device &&
                        buffer.type.numel().hint() >= elements - elements / 8;
        if (coincide && (earlier.is_written || is_large)) {
          best = std::max(best, (std::max<int64_t>(buffer.type.bytes_hint(), 1) >> 1) *
                                        (earlier.is_written ? 2 : 1) +
                                    1);
        }
      }
      saving = saturating_add(saving, best);
    }
    return saving;
  };

  for (Level level : {Level::element, Level::row, Level::column}) {
    bool fits = level == Level::element ? guest.rows_ * guest.columns_ == host.rows_ * host.columns_
                : level == Level::row
                    ? guest.is_flat() && host.rowwise_ && guest.columns_ == host.rows_
                    : guest.is_flat() && host.columnwise_ && !host.scans_columns_ &&
                          guest.columns_ == host.columns_;
    if (int64_t saving = fits ? saving_at(level) : 0; saving > 0) return Match{level, saving};
  }
  return std::nullopt;
}

void Group::absorb(Group later, Level level) {
  if (is_flat() != later.is_flat()) {
    Group& guest = is_flat() ? *this : later;
    const Group& host = is_flat() ? later : *this;
    guest.uses_ = guest.uses_within(host, level);
    for (Member& member : guest.members_) member.level = level;
    rows_ = host.rows_;
    columns_ = host.columns_;
  }
  for (const Use& use : later.uses_) {
    in_place_ |= use.is_written && std::any_of(uses_.begin(), uses_.end(), [&](const Use& u) {
                   return u.buffer == use.buffer;
                 });
  }
  in_place_ |= later.in_place_;
  rowwise_ |= later.rowwise_;
  columnwise_ |= later.columnwise_;
  scans_rows_ |= later.scans_rows_;
  scans_columns_ |= later.scans_columns_;
  length_ += later.length_;
  positions_.insert(positions_.end(), later.positions_.begin(), later.positions_.end());
  for (const Use& use : later.uses_) {
    // The kernel will make a repeated load only once.
    auto is_same = [&](const Use& u) {
      return u.buffer == use.buffer && u.position == use.position && u.level == use.level &&
             !u.is_written;
    };
    if (use.is_written || std::ranges::none_of(uses_, is_same)) uses_.push_back(use);
  }
  std::move(later.members_.begin(), later.members_.end(), std::back_inserter(members_));
}

Statement Group::merge(const std::function<bool(int)>& needs) && {
  if (!is_kernel()) return std::move(members_[0].statement);
  Statement merged{.device = first().device};
  KernelBuilder out(rows_, columns_);
  for (const Member& member : members_) {
    out.splice(member.statement.kernel, out.kernel.row(),
               member.is_flat ? flat_position(member.level) : out.kernel.column(),
               [&](Id, Instruction& i) -> std::optional<Id> {
                 if (member.is_flat && i.is_sink()) i.level = member.level;
                 return {};
               });
    merged.origins.insert(merged.origins.end(), member.statement.origins.begin(),
                          member.statement.origins.end());
  }
  // An instruction that is neither used nor a sink is pruned.
  for (Instruction& i : out.kernel.code) {
    if (i.code == Code::store && !needs(i.buffer)) i = {};
  }
  merged.kernel = pruned(out.kernel);
  return merged;
}

} // namespace hotpass
