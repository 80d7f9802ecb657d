#pragma once

#include <stdexcept>

namespace lockstep {

// Guards memory safety against a caller's mistake. Users' input is checked, and explained, in
// Python.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace lockstep
