#pragma once

#include <cstdint>
#include <string_view>

namespace hotpass {

/// Hashes that are the same in every process, because they also fix the order of generated code.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t x = (seed * 0x9e3779b97f4a7c15) ^ (value + 0x632be59bd9b4e019);
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  return x ^ (x >> 27);
}

constexpr uint64_t hash_text(std::string_view text) {
  uint64_t hash = 0;
  for (char c : text) hash = mix(hash, static_cast<unsigned char>(c));
  return hash;
}

} // namespace hotpass
