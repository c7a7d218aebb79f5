// The built-in losses of pathnet/optim/losses.py, with their gradients.
#pragma once

#include "../operands.h"

namespace pathnet {

struct Term {
  float value, gradient;
};

inline Term elementwise_term(LossKind kind, float parameter, float y, float target) {
  const float error = y - target, flip = target > 0 ? -1 : 1, z = flip * y;
  if (kind == kSquared) return {error * error, 2 * error};
  if (kind == kTruncatedSquared)  // in this order, NaN passes
    return std::abs(error) > parameter ? Term{parameter * parameter, 0}
                                       : Term{error * error, 2 * error};
  if (kind == kHinge) return parameter + z <= 0 ? Term{0, 0} : Term{parameter + z, flip};
  const float small = std::exp(-std::abs(z));
  return {std::max(z, 0.0f) + std::log1p(small), flip * (z > 0 ? 1 : small) / (1 + small)};
}

// Replaces one sample's k outputs by the gradient of its loss, and returns that loss. `target` has
// k numbers, or is null for the class `label`.
inline float sample_loss(const StepRun& run, Out y, Index k, In target, Index label) {
  float total = 0;
  if (run.loss != kCrossEntropy) {
    for (Index j = 0; j < k; ++j) {
      const Term term = elementwise_term(run.loss, run.loss_parameter, y[j], target[j]);
      total += term.value, y[j] = term.gradient / k;
    }
    return total / k;
  }
  const auto probability = [&](Index j) { return target ? target[j] : j == label; };
  float top = y[0], sum = 0, mass = 0;
  for (Index j = 1; j < k; ++j) top = std::max(top, y[j]);
  for (Index j = 0; j < k; ++j) {
    total -= probability(j) * (y[j] - top), mass += probability(j);
    sum += y[j] = std::exp(y[j] - top);
  }
  for (Index j = 0; j < k; ++j) y[j] = y[j] / sum * mass - probability(j);
  return total + mass * std::log(sum);
}

}  // namespace pathnet
