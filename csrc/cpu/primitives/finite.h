// The test for NaN and infinity, on vectors. As in `is_finite`, 0 * v is zero only for a finite v.
#pragma once

#include "../../neuron/neuron.h"
#include "simd.h"

namespace pathnet {

class FiniteCheck {
 public:
  PATHNET_INLINE void add(Vec v) { bits_ |= (IntVec)(0 * v); }
  PATHNET_INLINE bool passed() const { return !nonzero_bits((Vec)bits_); }

 private:
  IntVec bits_{};
};

inline bool all_finite(In values, Index count) {
  FiniteCheck check;
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) check.add(load(values + i));
  if (i < count) check.add(load(values + i, count - i));
  return check.passed();
}

}  // namespace pathnet
