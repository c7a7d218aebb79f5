// Seeded problems, and their answers by plain loops in float64.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "../../csrc/cpu/exports.h"

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

// The standard fixes this engine's output, but not that of its distributions.
inline double uniform() {
  static std::mt19937 engine;
  return engine() * 0x1p-32;
}

// In [-1, 1]. With `steps`, they are multiples of 1 / steps.
template <class T = float>
std::vector<T> drawn(Index size, int steps = 0) {
  std::vector<T> values(size);
  for (T& value : values) {
    const double any = 2 * uniform() - 1;
    value = static_cast<T>(steps ? std::round(any * steps) / steps : any);
  }
  return values;
}

// Arrays in the order of a Layer's.
enum Parameter { kRows, kBiases, kColumns, kOffsets, kParameters };
template <class T>
using Each = std::array<std::vector<T>, kParameters>;

// Pre-activations are exact in float32 and never zero, so that no rounding moves one over the kink.
struct Problem {
  Problem(Index n, Index d, Index m, Index k, Index order = 1)
      : n(n), d(d), m(m), k(k), order(order), x(drawn(n * d, 8)), grad_y(drawn(n * k)) {
    weights = {drawn(m * d, 64), drawn(m, 64), drawn(k * m), drawn(k)};
    for (float& bias : weights[kBiases]) bias += 0x1p-10f;
  }

  Layer layer() {
    auto& [rows, biases, columns, offsets] = weights;
    return {rows.data(), biases.data(), columns.data(), offsets.data(), d, m, k, order};
  }

  RouteSpec spec(const CacheBlocks& blocks) const {
    return {k == 1 ? kMask : kDense, blocks, d, m, k, order, output_scale};
  }

  // Pointers to neuron j's weights or gradients: (b, c) on side 0, and a on side 1.
  template <class Arrays>
  auto side(Arrays& arrays, Index j, int which) const {
    std::vector<decltype(&arrays[0][0])> found;
    for (Index c = 0; which == 0 && c < d; ++c) found.push_back(&arrays[kRows][j * d + c]);
    for (Index o = 0; which == 1 && o < k; ++o) found.push_back(&arrays[kColumns][o * m + j]);
    if (which == 0) found.push_back(&arrays[kBiases][j]);
    return found;
  }

  template <class T>
  Each<T> filled(T value) const {
    Each<T> arrays;
    for (int p = 0; p < kParameters; ++p) arrays[p].assign(weights[p].size(), value);
    return arrays;
  }

  Index n, d, m, k, order;
  double output_scale = 1;
  Floats x, grad_y;
  Each<float> weights;
};

// Returns the path norm, and adds `pull` times its subgradient to `gradients`.
inline double path_norm(const Problem& p, double pull, Each<double>& gradients) {
  double norm = 0;
  for (Index j = 0; j < p.m; ++j) {
    double size[2] = {};
    for (int side : {0, 1}) {
      for (const float* w : p.side(p.weights, j, side))
        size[side] += p.order == 2 ? double{*w} * *w : std::abs(*w);
      if (p.order == 2) size[side] = std::sqrt(size[side]);
    }
    norm += size[0] * size[1];
    for (int side : {0, 1}) {
      const auto from = p.side(p.weights, j, side);
      const auto to = p.side(gradients, j, side);
      for (std::size_t i = 0; i < from.size(); ++i) {
        const double w = *from[i], direction = p.order == 2 ? w / size[side] : (w > 0) - (w < 0);
        *to[i] += pull * size[1 - side] * direction;
      }
    }
  }
  return norm;
}

// The forward, and the gradients of <grad_y, y> + pull * norm + <grad_activity, activity>.
struct Answer {
  explicit Answer(const Problem& p, double pull = 0, const Floats& grad_activity = {})
      : y(p.n * p.k), activity(p.m), grad_x(p.n * p.d), gradients(p.filled(0.0)) {
    const auto& [rows, biases, columns, offsets] = p.weights;
    const double s = p.output_scale;
    norm = s * path_norm(p, s * pull, gradients);
    for (Index i = 0; i < p.n; ++i) {
      for (Index o = 0; o < p.k; ++o)
        y[i * p.k + o] = offsets[o], gradients[kOffsets][o] += p.grad_y[i * p.k + o];
      for (Index j = 0; j < p.m; ++j) {
        double z = biases[j], grad_z = grad_activity.empty() ? 0 : grad_activity[j];
        for (Index c = 0; c < p.d; ++c) z += double{p.x[i * p.d + c]} * rows[j * p.d + c];
        if (z <= 0) continue;
        activity[j] += z;
        for (Index o = 0; o < p.k; ++o) {
          const double a = columns[o * p.m + j], g = p.grad_y[i * p.k + o];
          y[i * p.k + o] += s * a * z, gradients[kColumns][o * p.m + j] += s * g * z;
          grad_z += s * a * g;
        }
        gradients[kBiases][j] += grad_z;
        for (Index c = 0; c < p.d; ++c) {
          gradients[kRows][j * p.d + c] += grad_z * p.x[i * p.d + c];
          grad_x[i * p.d + c] += grad_z * rows[j * p.d + c];
        }
      }
    }
  }

  double norm;
  Doubles y, activity, grad_x;
  Each<double> gradients;
};

// It starts in the middle of a run, where Adam's step depends smoothly on the gradient.
struct Optimiser {
  Optimiser(const Problem& p, StepKind kind)
      : kind(kind), means(p.filled(0.5f)), squares(p.filled(2.0f)) {}

  Step step() {
    const auto state = [&](int p) -> State {
      if (kind == kSgd) return {nullptr, means[p].data(), nullptr, &settings};
      return {&counts[p], means[p].data(), squares[p].data(), &settings};
    };
    return {kind,     state(kRows), state(kBiases), state(kColumns), state(kOffsets),
            &skipped, nullptr};
  }

  void take(Each<float>& weights, const Each<double>& gradients, double rate_factor = 1) {
    const auto& [rate, beta1, beta2, eps, decay, decoupled_decay] = settings;
    for (int p = 0; p < kParameters; ++p) {
      const double count = counts[p] += kind == kAdam;
      const double first = 1 - std::pow(beta1, count), second = 1 - std::pow(beta2, count);
      for (std::size_t i = 0; i < weights[p].size(); ++i) {
        const double w = weights[p][i], g = gradients[p][i] + decay * w;
        double move = means[p][i] = beta1 * means[p][i] + (kind == kAdam ? 1 - beta1 : 1) * g;
        if (kind == kAdam) {
          squares[p][i] = beta2 * squares[p][i] + (1 - beta2) * g * g;
          move = move / first / (std::sqrt(squares[p][i] / second) + eps) + decoupled_decay * w;
        }
        weights[p][i] = w - rate * rate_factor * move;
      }
    }
  }

  StepKind kind;
  Each<float> means, squares;
  Floats counts = Floats(kParameters, 20);
  Settings settings = {0.01, 0.8, 0.95, 1e-3, 0.1, 0};
  Index skipped = 0;
};

// The proximal step of neuron j, as the cheapest of all its candidates. Each is the stationary
// point for one count of survivors on each side. Under the l2 norm a side survives whole, or dies.
inline void prox(Problem& p, Index j, double t) {
  const std::vector<float*> sides[2] = {p.side(p.weights, j, 0), p.side(p.weights, j, 1)};
  Doubles sizes[2], sums[2] = {{0}, {0}};
  for (int s : {0, 1}) {
    double squares = 0;
    for (const float* w : sides[s]) sizes[s].push_back(std::abs(*w)), squares += double{*w} * *w;
    if (p.order == 2) sizes[s] = {std::sqrt(squares)};
    std::sort(sizes[s].rbegin(), sizes[s].rend());
    for (const double size : sizes[s]) sums[s].push_back(sums[s].back() + size);
  }
  double least = INFINITY;
  std::array<double, 2> best = {};
  for (std::size_t a = 0; a < sums[0].size(); ++a) {
    for (std::size_t b = 0; b < sums[1].size(); ++b) {
      const double scale = t / (1 - t * t * a * b);
      const std::array<double, 2> cuts = {std::max(0.0, scale * (sums[1][b] - t * b * sums[0][a])),
                                          std::max(0.0, scale * (sums[0][a] - t * a * sums[1][b]))};
      double cost = 0, left[2] = {};
      for (int s : {0, 1}) {
        for (const double size : sizes[s]) {
          const double cut = std::min(size, cuts[s]);
          cost += cut * cut / 2, left[s] += size - cut;
        }
      }
      cost += t * left[0] * left[1];
      if (cost < least) least = cost, best = cuts;
    }
  }
  for (int s : {0, 1})
    for (float* w : sides[s])
      if (*w != 0) *w *= std::max(0.0, 1 - best[s] / (p.order == 2 ? sizes[s][0] : std::abs(*w)));
}

template <class T>
Doubles pair_sum(const PairSum& sum) {
  const auto at = [](const void* array, Index i) -> double {
    return static_cast<const T*>(array)[i];
  };
  Doubles out(sum.rows * sum.outputs);
  for (Index i = 0; i < sum.rows; ++i) {
    for (Index j = 0; j < sum.terms; ++j) {
      double pair = 1;
      for (Index f = 0; f < sum.factor_count; ++f) {
        const auto& [left, right, width] = sum.factors[f];
        double dot = 0;
        for (Index c = 0; c < width; ++c) dot += at(left, i * width + c) * at(right, j * width + c);
        pair *= f > 0 ? dot : dot > 0 ? std::pow(dot, sum.power) : 0;
      }
      for (Index o = 0; o < sum.outputs; ++o)
        out[i * sum.outputs + o] += pair * at(sum.values, j * sum.outputs + o);
    }
  }
  return out;
}
