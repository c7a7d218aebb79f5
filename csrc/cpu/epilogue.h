// The end of the weights' backward, on any route: add the norm's subgradient to each gradient of
// the data term, and hand the sum to the update rule.
//
// The routes sum their data terms without the output scale. It is applied here, to those terms and
// to the norm's gradient.
//
// The hidden weights are finished block by block, while their sums are in the cache. A second,
// small pass finishes c and A, whose old values every block needs.
#pragma once

#include "backward.h"
#include "rules.h"

namespace pathnet {

constexpr Index kFetchAhead = 512;  // weights

template <class Rule>
class Epilogue {
 public:
  // The columns are those of x with its column of ones. Without `needs_rows` only that one is left.
  Epilogue(const Call& call, const Update<Rule>& update, bool needs_rows)
      : layer_(call.layer),
        incoming_(call.incoming),
        update_(update),
        needs_rows_(needs_rows),
        first_column_(needs_rows ? 0 : layer_.d),
        grid_(layer_.m, layer_.d + 1 - first_column_, call.tiles, backward_threads(call)),
        outgoing_(layer_.m),
        bias_sums_(layer_.m) {}

  // Before the other calls of each pass.
  void begin() const {
    if (layer_.norm.order) outgoing_norms(layer_, 0, layer_.m, outgoing_.get());
  }

  const Update<Rule>& update() const { return update_; }
  const Grid& grid() const { return grid_; }
  bool needs_rows() const { return needs_rows_; }

  Range columns(Index chunk) const {
    return {first_column_ + grid_.columns[chunk].begin, grid_.columns[chunk].size};
  }

  // Those of them that are weights. The bias follows, if there are fewer.
  Range weight_columns(Index chunk) const {
    const Range all = columns(chunk);
    return {all.begin, std::min(all.end(), layer_.d) - all.begin};
  }

  // Calls finish(neuron, its sums) if the rows are needed, and keeps the sums of the bias's column.
  template <class Finish>
  void finish_rows(Range neurons, Index chunk, Block sums, Finish finish) const {
    const Index weights = weight_columns(chunk).size;
    const bool has_bias = weights < columns(chunk).size;
    for (Index r = 0; r < neurons.size; ++r) {
      if (needs_rows_) finish(neurons.begin + r, sums[r]);
      if (has_bias) bias_sums_[neurons.begin + r] = sums[r][weights];
    }
  }

  In bias_sums() const { return bias_sums_.get(); }

  // The data term is factor * sums. Returns the old weights . sums.
  float finish_row(Index neuron, Index chunk, float factor, In sums) const {
    const float scale = layer_.output_scale * factor;
    const Rule rule = update_.hidden_weight;  // a copy, which no store below can alias
    const bool wanted = rule.wanted();
    const Norm norm = layer_.norm;
    const Vec pull = splat(pulls(neuron).incoming);
    const Range weights = weight_columns(chunk);
    const Index offset = neuron * layer_.d + weights.begin;
    const In row = layer_.hidden_weight + offset;

    Vec dot{};
    const auto finish = [&](Index c, Index count) __attribute__((always_inline)) {
      const Vec weight = load(row + c, count), sum = load(sums + c, count);
      dot += weight * sum;
      if (wanted) rule.put(offset + c, scale * sum + pulled(norm, pull, weight), count);
    };
    Index c = 0;
    const Index ahead = offset + layer_.d * ceil_div(kFetchAhead, weights.size + 1);
    for (; c + kLine <= weights.size; c += kLine) {
      prefetch<2>(layer_.hidden_weight + ahead + c);
      if (wanted) rule.for_each_array([&](In array) { prefetch<2>(array + ahead + c); });
#pragma GCC unroll 4
      for (int v = 0; v < kLine; v += kLanes) finish(c + v, kLanes);
    }
    for (; c < weights.size; c += kLanes) finish(c, weights.size - c);
    return sum_lanes(dot);
  }

  // The data terms of at most `count` neurons from `at` on are bias_term(at, count) for c, and
  // output_term(j, at, count) for output j's weights.
  template <class BiasTerm, class OutputTerm>
  void finish_neurons(BiasTerm bias_term, OutputTerm output_term) const {
    const int threads = threads_for(64.0 * layer_.m * layer_.k, grid_.threads);
    run_tasks(grid_.rows.count(), threads,
              [&](Index block, int) { finish_block(grid_.rows[block], bias_term, output_term); });
  }

  void finish_output_bias(In grad_y, Index n) const {
    if (!update_.output_bias.wanted()) return;
    Array<double, kMostOutputs> sums = {};
    for (Index i = 0; i < n; ++i)
      for (Index j = 0; j < layer_.k; ++j) sums[j] += grad_y[i * layer_.k + j];
    for (Index j = 0; j < layer_.k; ++j)
      update_.output_bias.put(j, splat(static_cast<float>(sums[j])), 1);
  }

 private:
  struct Pulls {
    float incoming, outgoing;
  };

  PATHNET_INLINE Pulls pulls(Index neuron) const {
    const Norm norm = layer_.norm;
    if (!norm.order) return {0, 0};
    const float in = incoming_[neuron], out = outgoing_[neuron];
    const float p = layer_.output_scale * update_.p;
    return {norm.pull(p, in, out), norm.pull(p, out, in)};
  }

  template <class BiasTerm, class OutputTerm>
  void finish_block(Range neurons, BiasTerm bias_term, OutputTerm output_term) const {
    const auto for_each_vector = [&](auto body) __attribute__((always_inline)) {
      for (Index r = 0; r < neurons.size; r += kLanes)
        body(r, neurons.begin + r, std::min<Index>(kLanes, neurons.size - r));
    };
    const float scale = layer_.output_scale;
    Array<float, kMostRows> on_bias, on_outputs, grad_bias;
    for (Index r = 0; r < neurons.size; ++r) {
      const Pulls pull = pulls(neurons.begin + r);
      on_bias[r] = pull.incoming, on_outputs[r] = pull.outgoing;
    }
    // Each term is formed from old weights: dc before A changes, and dA before c does.
    if (update_.hidden_bias.wanted())
      for_each_vector([&](Index r, Index at, Index count) {
        const Vec pull = load(on_bias.get() + r, count),
                  bias = load(layer_.hidden_bias + at, count);
        store(grad_bias.get() + r, scale * bias_term(at, count) + pulled(layer_.norm, pull, bias));
      });
    for (Index j = 0; update_.output_weight.wanted() && j < layer_.k; ++j)
      for_each_vector([&](Index r, Index at, Index count) {
        const Index offset = j * layer_.m + at;
        const Vec pull = load(on_outputs.get() + r, count),
                  weight = load(layer_.output_weight + offset, count);
        update_.output_weight.put(
            offset, scale * output_term(j, at, count) + pulled(layer_.norm, pull, weight), count);
      });
    if (update_.hidden_bias.wanted())
      for_each_vector([&](Index r, Index at, Index count) {
        update_.hidden_bias.put(at, load(grad_bias.get() + r), count);
      });
  }

  const Weights layer_;
  const In incoming_;
  const Update<Rule>& update_;
  const bool needs_rows_;  // a pass over the hidden weights
  const Index first_column_;
  const Grid grid_;
  Buffer<float> outgoing_, bias_sums_;
};

}  // namespace pathnet
