#include "runtime/sizes.h"

#include "support/hash.h"

namespace hotpass {

size_t SizeTable::ShapeHash::operator()(const Shape& shape) const {
  uint64_t hash = 0;
  for (Expr e : shape) hash = mix(hash, e.hash());
  return hash;
}

void SizeTable::expect_bound(Expr e) const {
  for_each_atom(e, [&](const Atom& atom) {
    HOTPASS_CHECK(!atom.is_leaf() || symbols_.contains(&atom), "nothing gives the size ",
                  Expr(atom), " a value");
  });
}

SizeSlot SizeTable::add(const Shape& shape) {
  auto [entry, is_new] = shapes_.emplace(shape, static_cast<SizeSlot>(constants_.size()));
  if (!is_new) return entry->second;
  for (Expr e : shape) {
    expect_bound(e);
    if (!e.constant()) epochs_.back().emplace_back(static_cast<SizeSlot>(constants_.size()), e);
    constants_.push_back(e.constant().value_or(0));
  }
  return entry->second;
}

std::optional<SizeSlot> SizeTable::bind(Expr e) {
  const Atom* atom = e.atom();
  auto slot = static_cast<SizeSlot>(constants_.size());
  if (atom == nullptr || atom->kind != Atom::symbol || !symbols_.emplace(atom, slot).second)
    return std::nullopt;
  constants_.push_back(0);
  return slot;
}

size_t SizeTable::start_epoch() {
  epochs_.emplace_back();
  return epochs_.size() - 1;
}

void SizeTable::evaluate_epoch(size_t epoch, std::vector<int64_t>& values) const {
  for (auto [slot, e] : epochs_[epoch]) values[slot] = evaluate(e, values);
}

int64_t SizeTable::evaluate(Expr e, const std::vector<int64_t>& values) const {
  return hotpass::evaluate(e, [&](const Atom& symbol) { return values[symbols_.at(&symbol)]; });
}

std::map<std::string, int64_t, std::less<>>
SizeTable::symbols_in(const std::vector<int64_t>& values) const {
  std::map<std::string, int64_t, std::less<>> result;
  for (auto [symbol, slot] : symbols_) result[symbol->name] = values[slot];
  return result;
}

} // namespace hotpass
