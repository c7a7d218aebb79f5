// Where a parameter's gradient goes: into memory, into an Adam update, or nowhere.
#pragma once

#include "simd.h"

namespace pathnet {

struct AdamSettings {
  double lr, beta1, beta2, eps;
};

// torch.optim.Adam's state for one parameter. All null if the parameter is frozen.
struct AdamState {
  float* step;
  float* mean;
  float* square;
};

class Target {
 public:
  explicit Target(float* gradient) : gradient_(gradient) {}

  // The update that takes the step count to *state.step + 1. The caller stores that count.
  Target(float* parameter, AdamState state, const AdamSettings& adam) {
    if (!state.step) return;
    parameter_ = parameter, mean_ = state.mean, square_ = state.square;
    const double step = *state.step + 1.0;
    const double correction = std::sqrt(1 - std::pow(adam.beta2, step));
    step_size_ = static_cast<float>(adam.lr * correction / (1 - std::pow(adam.beta1, step)));
    eps_ = static_cast<float>(adam.eps * correction);
    mean_rate_ = static_cast<float>(1 - adam.beta1);
    square_rate_ = static_cast<float>(1 - adam.beta2);
    beta2_ = static_cast<float>(adam.beta2);
  }

  bool wanted() const { return gradient_ || parameter_; }

  // Takes the gradient of at most `count` elements from `offset` on.
  PATHNET_INLINE void put(Index offset, Vec gradient, Index count) const {
    if (gradient_) store(gradient_ + offset, gradient, count);
    if (!parameter_) return;
    Vec mean = load(mean_ + offset, count);
    mean += mean_rate_ * (gradient - mean);
    const Vec square = beta2_ * load(square_ + offset, count) + square_rate_ * gradient * gradient;
    const Vec change = step_size_ * mean / (root(square) + eps_);
    store(mean_ + offset, mean, count);
    store(square_ + offset, square, count);
    store(parameter_ + offset, load(parameter_ + offset, count) - change, count);
  }

  // Calls visit(array) for each array that `put` touches, other than the parameter itself.
  template <class Visit>
  void for_each_array(Visit visit) const {
    for (const float* array : {gradient_, mean_, square_})
      if (array) visit(array);
  }

 private:
  float *gradient_ = nullptr, *parameter_ = nullptr, *mean_ = nullptr, *square_ = nullptr;
  float step_size_ = 0, eps_ = 0, mean_rate_ = 0, square_rate_ = 0, beta2_ = 0;
};

struct Targets {
  Target hidden_weight, hidden_bias, output_weight, output_bias;
};

}  // namespace pathnet
