// The pool of recurrent states. Python decides who owns a slot; this only knows where it lies.
#pragma once

#include "base/memory.h"

namespace lockstep {

// A slot holds all recurrent layers of one sequence, each at its own offset.
class StatePool {
 public:
  StatePool() = default;
  StatePool(int num_slots, size_t slot_floats)
      : num_slots_(num_slots),
        slot_floats_(slot_floats),
        memory_(num_slots * slot_floats * sizeof(float)) {}

  int num_slots() const { return num_slots_; }
  size_t slot_floats() const { return slot_floats_; }
  float* slot(int index) const { return memory_.data<float>() + index * slot_floats_; }

 private:
  int num_slots_ = 0;
  size_t slot_floats_ = 0;
  Memory memory_;
};

}  // namespace lockstep
