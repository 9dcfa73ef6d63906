#include "program/sizes.h"

#include "support/hash.h"

namespace hotpass {

size_t SizeTable::ShapeHash::operator()(const Shape& shape) const {
  uint64_t hash = 0;
  for (Expr e : shape) hash = mix(hash, e.hash());
  return hash;
}

size_t SizeTable::epoch_of(Expr e) const {
  size_t epoch = 0;
  for_each_atom(e, [&](const Atom& atom) {
    if (!atom.is_leaf()) return;
    auto symbol = symbols_.find(&atom);
    HOTPASS_CHECK(symbol != symbols_.end(), "nothing gives the size ", Expr(atom), " a value");
    epoch = std::max(epoch, symbol->second.epoch);
  });
  return epoch;
}

SizeSlot SizeTable::add(const Shape& shape) {
  auto [entry, is_new] = shapes_.emplace(shape, static_cast<SizeSlot>(constants_.size()));
  if (!is_new) return entry->second;
  for (Expr e : shape) {
    if (!e.constant())
      epochs_.at(epoch_of(e)).emplace_back(static_cast<SizeSlot>(constants_.size()), e);
    constants_.push_back(e.constant().value_or(0));
  }
  return entry->second;
}

std::optional<SizeSlot> SizeTable::bind(Expr e) {
  const Atom* atom = e.atom();
  auto slot = static_cast<SizeSlot>(constants_.size());
  if (atom == nullptr || atom->kind != Atom::symbol) return std::nullopt;
  if (!symbols_.try_emplace(atom, Symbol{slot, epochs_.size()}).second) return std::nullopt;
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
  return hotpass::evaluate(e,
                           [&](const Atom& symbol) { return values[symbols_.at(&symbol).slot]; });
}

std::map<std::string, int64_t, std::less<>>
SizeTable::symbols_in(const std::vector<int64_t>& values) const {
  std::map<std::string, int64_t, std::less<>> result;
  for (auto [atom, symbol] : symbols_) result[atom->name] = values[symbol.slot];
  return result;
}

} // namespace hotpass
