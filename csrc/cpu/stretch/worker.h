// One thread's neurons during a run of steps, with all the scratch memory that they need.
//
// A worker has a layer of its own. Its hidden weights stay where they are. Its columns of the
// output weights, and of their state, are copied in at the start and out at the end.
#pragma once

#include "../centred.h"
#include "../route.h"
#include "losses.h"

namespace pathnet {

// Each of the run's batches, as float32 rows.
class Batches {
 public:
  Batches(const StepRun& run, Index d) : run_(run), d_(d) {}

  Index row(Index step, Index i) const {
    return bounded(run_.rows, run_.steps * run_.n)[step * run_.n + i];
  }

  void gather(Index step, Out to) const {
    if (run_.element_size == 1) return gather_from<std::uint8_t>(step, to);
    run_.element_size == 4 ? gather_from<float>(step, to) : gather_from<double>(step, to);
  }

 private:
  template <class T>
  void gather_from(Index step, Out to) const {
    const auto table = bounded(static_cast<const T*>(run_.x), run_.table_rows * d_);
    for (Index i = 0; i < run_.n; ++i) {
      for (Index c = 0; i + 2 < run_.n && c < d_; c += 64 / sizeof(T))
        prefetch<2>(table + row(step, i + 2) * d_ + c);
      std::copy_n(reach(table + row(step, i) * d_, d_), d_, reach(to + i * d_, d_));
    }
  }

  const StepRun& run_;
  const Index d_;
};

// With the rule Store, the update is `centred_step`.
template <class Route, class Rule>
class Worker {
  static constexpr bool kCentred = std::is_same_v<Rule, Store>;

 public:
  Worker(const RouteSpec& whole, const Parameters& parameters, const Step& step, const StepRun& run,
         Range neurons)
      : whole_(whole),
        whole_parameters_(parameters),
        whole_step_(step),
        run_(run),
        neurons_(neurons),
        columns_(3 * whole.k * neurons.size),
        x_(run.n * whole.d),
        grad_y_(run.n * whole.k),
        saved_(round_up(neurons.size, kLine) + Route::Saved::floats(run.n, neurons.size)),
        stored_(kCentred ? gradient_floats(whole.d, neurons.size, whole.k) : 0),
        step_(own_step()),
        call_(own_spec(), own_parameters(), reach(x_.get(), 0), run.n, reach(saved_.get(), 0), 1,
              run.density),
        update_(rules(0)),
        forward_(call_),
        backward_(call_, matrix(grad_y_.get(), run.n, whole.k), update_) {
    copy_columns(true);
  }

  // This worker's part of the outputs, and then of the norm.
  void forward(Index step, Out to) {
    Batches(run_, whole_.d).gather(step, x_.get());
    to[run_.n * whole_.k] = forward_.run(to);
  }

  // Every worker sums the parts in the same order, and so comes to the same decisions.
  void finish(Index step, In parts, Index count, Index stride) {
    const Index size = run_.n * whole_.k;
    float norm = 0;
    zero(grad_y_.get(), size);
    for (Index part = 0; part < count; ++part) {
      for (Index i = 0; i < size; ++i) grad_y_[i] += parts[part * stride + i];
      norm += parts[part * stride + size];
    }
    const float loss = loss_and_gradient(step);
    const bool finite = is_finite(loss) && is_finite(norm) && all_finite(grad_y_.get(), size);
    if (is_first()) bounded(run_.losses, run_.steps)[step] = loss;
    if (!finite) {
      if (is_first()) ++*whole_step_.skipped;
      return;
    }
    for (int p = 0; p < 4; ++p)
      if (const Settings* given = state(whole_step_, p).settings)
        settings_[p].lr = given->lr * bounded(run_.rate_factors, run_.steps)[step];
    update_ = rules(norm > run_.allowance ? static_cast<float>(run_.penalty) : 0);
    backward_.run();
    if constexpr (kCentred)
      centred_step(call_.layer, bounded(step_.centre, whole_.d),
                   gradients_in(stored_.get(), call_.layer), stepping<Adam>(call_.layer, step_, 0));
    count_step(step_);
  }

  void write_back() {
    copy_columns(false);
    for (int p = 0; is_first() && p < 4; ++p)
      if (float* count = state(whole_step_, p).step) *count = counts_[p];
  }

 private:
  bool is_first() const { return neurons_.begin == 0; }

  template <class AnyStep>
  static auto& state(AnyStep& step, int parameter) {
    return parameter == 0   ? step.hidden_weight
           : parameter == 1 ? step.hidden_bias
           : parameter == 2 ? step.output_weight
                            : step.output_bias;
  }

  static float* from(float* array, Index offset) { return array ? array + offset : nullptr; }
  float* own_columns(int array) const {
    const Index size = whole_.k * neurons_.size;
    return reach(columns_.get() + array * size, size);
  }

  RouteSpec own_spec() const {
    RouteSpec own = whole_;
    own.m = neurons_.size;
    return own;
  }

  Parameters own_parameters() const {
    return {whole_parameters_.hidden_weight + neurons_.begin * whole_.d,
            from(whole_parameters_.hidden_bias, neurons_.begin), own_columns(0),
            is_first() ? whole_parameters_.output_bias : nullptr};
  }

  Step own_step() {
    Step own = whole_step_;
    if (!is_first()) own.output_bias = {};
    const Index offsets[] = {neurons_.begin * whole_.d, neurons_.begin, 0, 0};
    for (int p = 0; p < 4; ++p) {
      State& mine = state(own, p);
      if (!mine.settings) continue;
      settings_[p] = *mine.settings, mine.settings = &settings_[p];
      if (mine.step) counts_[p] = *mine.step, mine.step = &counts_[p];
      mine.mean = from(mine.mean, offsets[p]), mine.square = from(mine.square, offsets[p]);
    }
    if (own.output_weight.mean) own.output_weight.mean = own_columns(1);
    if (own.output_weight.square) own.output_weight.square = own_columns(2);
    return own;
  }

  void copy_columns(bool inward) {
    float* arrays[] = {whole_parameters_.output_weight, whole_step_.output_weight.mean,
                       whole_step_.output_weight.square};
    for (int array = 0; array < 3; ++array) {
      for (Index j = 0; arrays[array] && j < whole_.k; ++j) {
        const Out theirs =
            bounded(arrays[array], whole_.k * whole_.m) + j * whole_.m + neurons_.begin;
        const Out mine = columns_.get() + (array * whole_.k + j) * neurons_.size;
        copy(inward ? theirs : mine, neurons_.size, inward ? mine : theirs);
      }
    }
  }

  Update<Rule> rules(float p) const {
    if constexpr (kCentred)
      return storing(call_.layer, gradients_in(stored_.get(), call_.layer), p);
    else
      return stepping<Rule>(call_.layer, step_, p);
  }

  // Replaces the outputs in grad_y_ by the mean loss's gradient.
  float loss_and_gradient(Index step) {
    const Index n = run_.n, k = whole_.k, rows = run_.table_rows;
    const In targets = bounded(run_.targets, rows * k), weights = bounded(run_.weights, rows);
    double total = 0;
    for (Index i = 0; i < n; ++i) {
      const Index row = Batches(run_, whole_.d).row(step, i);
      const Out y = grad_y_.get() + i * k;
      const float weight = weights ? weights[row] : 1;
      total += weight * (targets ? sample_loss(run_, y, k, targets + row * k, 0)
                                 : sample_loss(run_, y, k, In{}, bounded(run_.labels, rows)[row]));
      for (Index j = 0; j < k; ++j) y[j] *= weight / n;
    }
    return static_cast<float>(total / n);
  }

  const RouteSpec& whole_;
  const Parameters& whole_parameters_;
  const Step& whole_step_;
  const StepRun& run_;
  const Range neurons_;
  Buffer<float> columns_;  // (3, k, neurons): the output weights, their mean and their square
  Buffer<float> x_, grad_y_, saved_, stored_;
  Array<Settings, 4> settings_;
  Array<float, 4> counts_;
  const Step step_;
  const Call call_;
  Update<Rule> update_;
  Forward<typename Route::Saved> forward_;
  typename Route::template WeightBackward<Rule> backward_;
};

}  // namespace pathnet
