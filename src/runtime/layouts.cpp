#include "runtime/layouts.h"

namespace hotpass::runtime {
namespace {

constexpr size_t kMostLayouts = 64;
constexpr uint64_t kRunsUntilLayoutIsStale = 1024;

} // namespace

SegmentReplayer* Layout::replayer(Runner& runner, size_t begin, size_t end) {
  if (!has_recurred_ || end - begin < kFewestGraphActions) return nullptr;
  const std::scoped_lock lock(mutex_);
  auto [entry, is_new] = replayers_.try_emplace({begin, end});
  if (is_new) entry->second = SegmentReplayer::make(runner, begin, end);
  return entry->second.get();
}

std::shared_ptr<Layout> LayoutCache::find(size_t phase, std::span<const int64_t> sizes,
                                          const RunStyle& style) {
  std::vector<int64_t> key;
  key.reserve(phases_[phase].sizes.size());
  for (SizeSlot slot : phases_[phase].sizes) key.push_back(sizes[slot]);

  const std::scoped_lock lock(mutex_);
  std::vector<Entry>& list = entries_[phase].list;
  const uint64_t now = ++entries_[phase].runs;
  auto found = std::ranges::find_if(
      list, [&](const Entry& entry) { return entry.sizes == key && entry.style == style; });
  if (found != list.end()) {
    found->last_run = now;
    ++found->runs;
    found->layout->has_recurred_ = true;
    return found->layout;
  }
  std::erase_if(list,
                [&](const Entry& old) { return now - old.last_run > kRunsUntilLayoutIsStale; });
  if (list.size() == kMostLayouts) {
    list.erase(std::ranges::min_element(
        list, {}, [](const Entry& entry) { return std::pair(entry.runs, entry.last_run); }));
  }
  auto layout = std::make_shared<Layout>(plan_phase(program_, phases_[phase], sizes, style));
  list.push_back({std::move(key), style, layout, now});
  return layout;
}

} // namespace hotpass::runtime
