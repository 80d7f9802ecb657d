// Finds the shortest prefix of an order that holds a given mass, without sorting.
#pragma once

#include <cstdint>
#include <vector>

namespace lockstep {

struct Candidate {
  Candidate(uint32_t rank, int32_t token_id, uint64_t token_mass)
      : key(uint64_t{rank} << 32 | static_cast<uint32_t>(token_id)), mass(token_mass) {}
  int32_t token_id() const { return static_cast<int32_t>(key); }

  uint64_t key;  // lower comes first
  uint64_t mass;
};

// Keeps the first candidates, at least one, whose masses add up to `needed`; all, if they fall
// short. What is kept is in no particular order.
void keep_prefix(std::vector<Candidate>& candidates, uint64_t needed);

}  // namespace lockstep
