// The two path norms. A neuron's mass is the product of its sides' sizes: |a| |(b, c)|.
#pragma once

#include "neuron.h"

namespace pathnet {

struct Norm {
  Index order;

  // A side's size is size(the sum of its weights' terms).
  PATHNET_BODY float term(float weight) const {
    return order == 2 ? weight * weight : fabsf(weight);
  }
  PATHNET_BODY float size(float sum) const { return order == 2 ? sqrtf(sum) : sum; }

  // The subgradient of p * mass in a weight is pull * direction(weight). It is 0 at a zero side.
  PATHNET_BODY float pull(float p, float own_size, float other_size) const {
    return order != 2 ? p * other_size : own_size == 0 ? 0 : p * other_size / own_size;
  }
  PATHNET_BODY float direction(float weight) const {
    return order == 2 ? weight : (weight > 0 ? 1.0f : 0.0f) - (weight < 0 ? 1.0f : 0.0f);
  }
};

}  // namespace pathnet
