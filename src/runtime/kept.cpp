#include "runtime/kept.h"

namespace hotpass::runtime {

Kept::Kept(const Keeping& keeping, std::vector<Item>& results, std::shared_ptr<void> waiting)
    : waiting_(std::move(waiting)) {
  size_t end = keeping.first;
  items_.reserve(results.size() - end);
  for (size_t k = end + keeping.is_kept.size(); k < results.size(); ++k)
    items_.push_back(std::move(results[k]));
  for (size_t k = 0; k < keeping.is_kept.size(); ++k) {
    Item item = std::move(results[keeping.first + k]);
    if (keeping.is_kept[k]) {
      items_.push_back(std::move(item));
    } else {
      gaps_.push_back(items_.size());
      items_.emplace_back();
      results[end++] = std::move(item);
    }
  }
  results.resize(end);
}

std::vector<Item> Kept::complete(std::vector<Item> given, bool again) {
  HOTPASS_CHECK(waiting_ != nullptr, "an earlier backward has freed what this forward saved");
  HOTPASS_CHECK(given.size() >= gaps_.size(), "backward lacks some of its saved tensors");
  std::vector<Item> inputs;
  if (again) {
    for (const Item& item : items_) inputs.push_back(share(item));
  } else {
    inputs.swap(items_);
    waiting_.reset();
  }
  auto next = given.begin();
  for (size_t gap : gaps_) inputs[gap] = std::move(*next++);
  std::move(next, given.end(), std::back_inserter(inputs));
  return inputs;
}

} // namespace hotpass::runtime
