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
constexpr Index kShortRow = 63;     // inputs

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
        grid_(layer_.m, layer_.d + 1 - first_column_, call.blocks, backward_threads(call)),
        outgoing_(layer_.m),
        bias_sums_(layer_.m) {}

  // Before the other calls of each pass.
  void begin() const {
    if (layer_.norm.order) outgoing_norms(layer_, 0, layer_.m, outgoing_.get());
  }

  const Update<Rule>& update() const { return update_; }
  const Grid& grid() const { return grid_; }
  bool needs_rows() const { return needs_rows_; }

  Range columns(Index column_block) const {
    return {first_column_ + grid_.columns[column_block].begin, grid_.columns[column_block].size};
  }

  // Updates a block of the hidden weights, if the rows are needed, and keeps the sums of the bias's
  // column. A neuron's data term is its sums, times its factor unless `factors` is null. `dots`,
  // unless it is null, gets the dot product of its sums with its old weights.
  void finish_rows(Range neurons, Index column_block, ConstBlock sums, In factors, Out dots) const {
    const Range all = columns(column_block), weights = at_most(all.size, all.begin, layer_.d);
    for (Index r = 0; weights.size < all.size && r < neurons.size; ++r)
      bias_sums_[neurons.begin + r] = sums[r][weights.size];
    if (!needs_rows_) return;
    const Index ahead = layer_.d * ceil_div(kFetchAhead, weights.size + 1);
    const Rows rows{neurons, weights, sums, factors, dots, ahead};
    if (weights.size == layer_.d && layer_.d <= kShortRow)
      finish_short_rows(rows);
    else
      finish_long_rows(rows);
  }

  In bias_sums() const { return bias_sums_.get(); }

  // The data terms of at most `count` neurons from `at` on are bias_term(at, count) for c, and
  // output_term(j, at, count) for output j's weights.
  template <class BiasTerm, class OutputTerm>
  void finish_neurons(BiasTerm bias_term, OutputTerm output_term) const {
    const int threads = threads_for(64.0 * layer_.m * layer_.k, grid_.threads);
    run_tasks(grid_.rows.count(), threads,
              [&](Index block, int) { finish_block(grid_.rows[block], bias_term, output_term); });
  }

  void finish_output_bias(ConstBlock grad_y) const {
    if (!update_.output_bias.needs_grad()) return;
    Array<double, kMostOutputs> sums = {};
    for (Index i = 0; i < grad_y.rows; ++i)
      for (Index j = 0; j < layer_.k; ++j) sums[j] += grad_y[i][j];
    for (Index j = 0; j < layer_.k; ++j)
      update_.output_bias.put(j, splat(static_cast<float>(sums[j])), 1);
  }

 private:
  struct Rows {
    Range neurons, columns;
    ConstBlock sums;
    In factors;
    Out dots;
    Index ahead;  // whole rows' worth of elements
  };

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

  // Calls put(column, gradient, count) for each vector of row r. It fetches what the rule will need
  // `rows.ahead` elements later.
  template <class Put>
  PATHNET_INLINE void finish_row(const Rows& rows, Index r, const Rule& rule, Put put) const {
    const Index neuron = rows.neurons.begin + r, size = rows.columns.size;
    const Index ahead = neuron * layer_.d + rows.columns.begin + rows.ahead;
    const float scale = layer_.output_scale * (rows.factors ? rows.factors[neuron] : 1);
    const Norm norm = layer_.norm;
    const Vec pull = splat(pulls(neuron).incoming);
    const In weights = layer_.hidden_matrix().columns_in(rows.columns)[neuron], sums = rows.sums[r];
    Vec dot{};
    const auto finish = [&](Index c, Index count) PATHNET_INLINED {
      const Vec weight = load(weights + c, count), sum = load(sums + c, count);
      dot += weight * sum;
      if (rule.needs_grad()) put(c, scale * sum + pulled(norm, pull, weight), count);
    };
    Index c = 0;
    for (; c + kLine <= size; c += kLine) {
      prefetch<2>(weights + rows.ahead + c);
      if (rule.needs_grad()) rule.for_each_array([&](In array) { prefetch<2>(array + ahead + c); });
#pragma GCC unroll 4
      for (int v = 0; v < kLine; v += kLanes) finish(c + v, kLanes);
    }
    for (; c < size; c += kLanes) finish(c, size - c);
    if (rows.dots) rows.dots[neuron] = sum_lanes(dot);
  }

  PATHNET_NOINLINE void finish_long_rows(Rows rows) const {
    const Rule rule = update_.hidden_weight;  // a copy, which no store below can alias
    for (Index r = 0; r < rows.neurons.size; ++r) {
      const Index offset = (rows.neurons.begin + r) * layer_.d + rows.columns.begin;
      finish_row(rows, r, rule, [&](Index c, Vec gradient, Index count) PATHNET_INLINED {
        rule.put(offset + c, gradient, count);
      });
    }
  }

  // A short row would leave lanes idle in the update, whose partial stores also stall the next
  // row's loads. So the gradients of several rows are joined, and updated in whole vectors.
  PATHNET_NOINLINE void finish_short_rows(Rows rows) const {
    const Rule rule = update_.hidden_weight;
    const Index d = layer_.d;
    Array<float, kLine * kShortRow + kLanes> joined;
    for (Index first = 0; first < rows.neurons.size; first += kLine) {
      const Range own = at_most(kLine, first, rows.neurons.size);
      for (Index r = 0; r < own.size; ++r)
        finish_row(rows, first + r, rule, [&](Index c, Vec gradient, Index) PATHNET_INLINED {
          store(joined.get() + r * d + c, gradient);  // the next row overwrites the idle lanes
        });
      if (rule.needs_grad())
        put_all(rule, (rows.neurons.begin + first) * d, joined.get(), own.size * d);
    }
  }

  template <class BiasTerm, class OutputTerm>
  void finish_block(Range neurons, BiasTerm bias_term, OutputTerm output_term) const {
    const auto for_each_vector = [&](auto body) PATHNET_INLINED {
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
    if (update_.hidden_bias.needs_grad())
      for_each_vector([&](Index r, Index at, Index count) {
        const Vec pull = load(on_bias.get() + r, count),
                  bias = load(layer_.hidden_bias + at, count);
        store(grad_bias.get() + r, scale * bias_term(at, count) + pulled(layer_.norm, pull, bias));
      });
    for (Index j = 0; update_.output_weight.needs_grad() && j < layer_.k; ++j)
      for_each_vector([&](Index r, Index at, Index count) {
        const Index offset = j * layer_.m + at;
        const Vec pull = load(on_outputs.get() + r, count),
                  weight = load(layer_.output_weight + offset, count);
        update_.output_weight.put(
            offset, scale * output_term(j, at, count) + pulled(layer_.norm, pull, weight), count);
      });
    if (update_.hidden_bias.needs_grad())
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
