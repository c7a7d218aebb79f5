// Update rules: what the backward does with a parameter's gradient, a vector at a time.
//
// A rule has:
//   needs_grad()                  whether this parameter's gradient is needed at all
//   put(offset, gradient, count)  takes that of at most `count` elements from `offset` on
//   for_each_array(visit)         the arrays that `put` reads, other than the parameter
#pragma once

#include "operands.h"

namespace pathnet {

class Store {
 public:
  Store(float* gradient, Index size) : gradient_(bounded(gradient, size)) {}

  bool needs_grad() const { return static_cast<bool>(gradient_); }

  PATHNET_INLINE void put(Index offset, Vec gradient, Index count) const {
    store(gradient_ + offset, gradient, count);
  }

  template <class Visit>
  void for_each_array(Visit) const {}

 private:
  Out gradient_;
};

// The update that takes the step count to *state.step + 1. `count_step` stores that count.
class Adam {
 public:
  Adam(Out parameter, Index size, const State& state)
      : parameter_(parameter),
        mean_(bounded(state.mean, size)),
        square_(bounded(state.square, size)) {
    if (!state.settings) return;
    const Settings& adam = *state.settings;
    const double step = *state.step + 1.0;
    const double correction = std::sqrt(1 - std::pow(adam.beta2, step));
    step_size_ = static_cast<float>(adam.lr * correction / (1 - std::pow(adam.beta1, step)));
    eps_ = static_cast<float>(adam.eps * correction);
    mean_rate_ = static_cast<float>(1 - adam.beta1);
    square_rate_ = static_cast<float>(1 - adam.beta2);
    beta2_ = static_cast<float>(adam.beta2);
    decay_ = static_cast<float>(adam.coupled_decay);
    kept_ = static_cast<float>(1 - adam.lr * adam.decoupled_decay);
  }

  bool needs_grad() const { return static_cast<bool>(mean_); }

  // Returns how far the parameter moved.
  PATHNET_INLINE Vec put(Index offset, Vec gradient, Index count) const {
    const Vec value = load(parameter_ + offset, count);
    gradient += decay_ * value;
    Vec mean = load(mean_ + offset, count);
    mean += mean_rate_ * (gradient - mean);
    const Vec square = beta2_ * load(square_ + offset, count) + square_rate_ * gradient * gradient;
    const Vec change = step_size_ * mean / (root(square) + eps_);
    store(mean_ + offset, mean, count);
    store(square_ + offset, square, count);
    const Vec updated = kept_ * value - change;
    store(parameter_ + offset, updated, count);
    return updated - value;
  }

  template <class Visit>
  void for_each_array(Visit visit) const {
    visit(mean_);
    visit(square_);
  }

 private:
  Out parameter_, mean_, square_;
  float step_size_ = 0, eps_ = 0, mean_rate_ = 0, square_rate_ = 0, beta2_ = 0;
  float decay_ = 0, kept_ = 1;
};

// Without momentum it has no state.
class Sgd {
 public:
  Sgd(Out parameter, Index size, const State& state)
      : parameter_(state.settings ? parameter : Out{}), velocity_(bounded(state.mean, size)) {
    if (!state.settings) return;
    lr_ = static_cast<float>(state.settings->lr);
    momentum_ = static_cast<float>(state.settings->beta1);
    decay_ = static_cast<float>(state.settings->coupled_decay);
  }

  bool needs_grad() const { return static_cast<bool>(parameter_); }

  PATHNET_INLINE void put(Index offset, Vec gradient, Index count) const {
    const Vec value = load(parameter_ + offset, count);
    gradient += decay_ * value;
    if (velocity_) {
      gradient += momentum_ * load(velocity_ + offset, count);
      store(velocity_ + offset, gradient, count);
    }
    store(parameter_ + offset, value - lr_ * gradient, count);
  }

  template <class Visit>
  void for_each_array(Visit visit) const {
    if (velocity_) visit(velocity_);
  }

 private:
  Out parameter_, velocity_;
  float lr_ = 0, momentum_ = 0, decay_ = 0;
};

// Hands a rule the gradients of `size` elements from `offset` on.
template <class Rule>
PATHNET_INLINE void put_all(const Rule& rule, Index offset, In gradients, Index size) {
  Index at = 0;
  for (; at + kLanes <= size; at += kLanes) rule.put(offset + at, load(gradients + at), kLanes);
  if (at < size) rule.put(offset + at, load(gradients + at, size - at), size - at);
}

// A rule for each parameter, on the gradient of <g, y> + p * norm.
template <class Rule>
struct Update {
  Rule hidden_weight, hidden_bias, output_weight, output_bias;
  float p;
};

inline Update<Store> storing(const Weights& layer, const Gradients& out, float p) {
  return {{out.hidden_weight, layer.m * layer.d},
          {out.hidden_bias, layer.m},
          {out.output_weight, layer.k * layer.m},
          {out.output_bias, layer.k},
          p};
}

template <class Rule>
Update<Rule> stepping(const Weights& layer, const Step& step, float p) {
  return {{layer.hidden_weight, layer.m * layer.d, step.hidden_weight},
          {layer.hidden_bias, layer.m, step.hidden_bias},
          {layer.output_weight, layer.k * layer.m, step.output_weight},
          {layer.output_bias, layer.k, step.output_bias},
          p};
}

inline void count_step(const Step& step) {
  for (const State& state :
       {step.hidden_weight, step.hidden_bias, step.output_weight, step.output_bias})
    if (state.step) *state.step += 1;
}

}  // namespace pathnet
