// The parameters' gradients, with the hidden gradient H = (g A) * M:
//
//   dW = H^T x     dc = H^T 1     dA = g^T times the activations
//
// A task owns a block of neurons and columns. It sums dW over all samples in the cache, one chunk
// of them after another, and then streams over the weights once. dA has the neurons on the lanes,
// so that a few outputs leave none of them idle.
#pragma once

#include "../epilogue.h"
#include "../primitives/zero_skipping.h"
#include "hidden_gradient.h"

namespace pathnet::dense {

// Two levels of sums keep the rounding error of dA small, in a long batch.
constexpr Index kShortSum = 8 * kSquare;

// How dW is summed. The last two have the neurons on the lanes, and give its transpose.
enum class Method {
  kOverActivePairs,    // skips the zeros of H
  kOverNonzeroInputs,  // skips the zeros of x
  kFewInputs,          // skips nothing, and multiplies each square of H while it is in L1
};

template <class Rule>
class WeightBackward {
 public:
  WeightBackward(const Call& call, ConstBlock grad_y, const Update<Rule>& update)
      : call_(call),
        saved_(call),
        grad_y_(grad_y),
        epilogue_(call, update, update.hidden_weight.needs_grad()),
        chunks_(call.n, kSquare, kWord),
        method_(fastest_method()),
        hidden_(method_ == Method::kFewInputs ? 0 : stride_for(most_neurons()) * kSquare,
                threads()),
        matmuls_(method_ == Method::kFewInputs ? 0 : threads()),
        inputs_(transposes() ? std::min<Index>(most_columns(), kMostRows) * kSquare : 0, threads()),
        transposed_sums_(transposes() ? most_columns() * stride_for(most_neurons()) : 0, threads()),
        short_sums_(call.layer.k * stride_for(most_neurons()), threads()),
        output_sums_(call.layer.k * stride_for(call.layer.m)) {}

  bool skips_zeros() const { return method_ == Method::kOverNonzeroInputs; }

  void run() const {
    epilogue_.begin();
    const Update<Rule>& update = epilogue_.update();
    if (epilogue_.needs_rows() || update.hidden_bias.needs_grad() ||
        update.output_weight.needs_grad()) {
      epilogue_.grid().run([&](Range neurons, Index column_block, Block room, int thread) {
        run_task(neurons, column_block, room.rows_in({0, neurons.size}), thread);
      });
      epilogue_.finish_neurons(
          [&](Index at, Index count) { return load(epilogue_.bias_sums() + at, count); },
          [&](Index j, Index at, Index count) { return load(output_sums()[j] + at, count); });
    }
    epilogue_.finish_output_bias(grad_y_);
  }

 private:
  struct Task {
    Range neurons, columns;
    int thread;
    bool sums_hidden, sums_outputs;  // dW and dc; dA
    Block sums;                      // of dW and dc, laid out as the method gives them
    Block short_sums;                // of dA, as (k, neurons)
  };

  int threads() const { return epilogue_.grid().threads; }
  Index most_neurons() const { return epilogue_.grid().rows.largest(); }
  Index most_columns() const { return epilogue_.grid().columns.largest(); }
  bool transposes() const { return method_ != Method::kOverActivePairs; }

  Block output_sums() const {
    return padded(output_sums_.get(), call_.layer.k, call_.layer.m, stride_for(call_.layer.m));
  }

  // Each time is in multiply-adds for one pair, and supposes that half of the pairs are active.
  Method fastest_method() const {
    if (!epilogue_.needs_rows()) return Method::kFewInputs;
    constexpr double kListing = 12;  // storing H, and listing or copying it
    const Index n = call_.n, d = call_.layer.d, neurons = most_neurons();
    const double over_pairs =
        round_up(d + 1, kLanes) * std::min(1.0, listed_time(0.5, chunks_.largest(), d + 1)) +
        kListing;
    const double over_inputs =
        d * (skipping_time(density(call_.x, call_.density), neurons, d, n) + 8.0 / neurons) +
        kListing;
    const double few_inputs = round_up(d + 1, kTileRows) * (1 + 8.0 / n + 8.0 / neurons);
    if (most_columns() <= kMostRows && few_inputs < std::min(over_pairs, over_inputs))
      return Method::kFewInputs;
    return over_inputs < over_pairs ? Method::kOverNonzeroInputs : Method::kOverActivePairs;
  }

  void run_task(Range neurons, Index column_block, Block sums, int thread) const {
    const Update<Rule>& update = epilogue_.update();
    const Range columns = epilogue_.columns(column_block);
    const Index stride = stride_for(neurons.size);
    const Task task{
        neurons,
        columns,
        thread,
        epilogue_.needs_rows() || update.hidden_bias.needs_grad(),
        column_block == 0 && update.output_weight.needs_grad(),
        transposes() ? padded(transposed_sums_[thread], columns.size, neurons.size, stride) : sums,
        padded(short_sums_[thread], call_.layer.k, neurons.size, stride)};
    for (Index chunk = 0; chunk < chunks_.count(); ++chunk) add_chunk(task, chunk);
    if (!task.sums_hidden) return;
    if (transposes()) transpose(task.sums, sums);
    epilogue_.finish_rows(neurons, column_block, sums, In{}, Out{});
  }

  void add_chunk(const Task& task, Index chunk) const {
    constexpr Index kChunks = kShortSum / kSquare;
    const Range samples = chunks_[chunk];
    if (task.sums_outputs || transposes()) add_squares(task, samples, chunk % kChunks > 0);
    if (task.sums_outputs && ((chunk + 1) % kChunks == 0 || chunk + 1 == chunks_.count()))
      copy(task.short_sums, output_sums().columns_in(task.neurons), chunk >= kChunks);
    if (method_ == Method::kOverActivePairs) add_over_pairs(task, samples);
    if (method_ == Method::kOverNonzeroInputs) add_over_inputs(task, samples);
  }

  // All that has the neurons on the lanes and reads the activations, a square of them at a time.
  void add_squares(const Task& task, Range samples, bool continues_short_sums) const {
    const ConstBlock grad_y = grad_y_.rows_in(samples);
    const bool forms_hidden = task.sums_hidden && transposes();
    const bool multiplies_inputs = task.sums_hidden && method_ == Method::kFewInputs;
    const Block inputs =
        multiplies_inputs ? transposed_inputs(task, samples, task.columns) : Block{};
    Index tiles = 0;
    if (task.sums_outputs) tiles += tile_count(grad_y.columns, kSquare);
    if (forms_hidden) tiles += tile_count(samples.size, kSquare);
    if (multiplies_inputs) tiles += tile_count(inputs.rows, kSquare);
    if (tiles == 0) return;
    Square room;
    for (Index first = 0; first < task.neurons.size; first += kSquare) {
      const Range own = at_most(kSquare, first, task.neurons.size);
      const Range neurons = own.shifted(task.neurons.begin);
      Prefetcher later =
          own.end() < task.neurons.size
              ? saved_.prefetcher(samples, neurons.shifted(kSquare))
              : saved_.prefetcher(samples.shifted(samples.size), {task.neurons.begin, kSquare});
      later.spread(tiles);
      const Block square = room.view(samples.size, own.size);
      saved_.read_by_sample(samples, neurons, square);
      if (task.sums_outputs)
        matmul(Left::transposed(grad_y), square, task.short_sums.columns_in(own),
               continues_short_sums, later);
      if (forms_hidden)
        hidden_by_sample(grad_y, call_.layer.output_matrix().columns_in(neurons), square,
                         multiplies_inputs ? square : stored_hidden(task, samples).columns_in(own),
                         later);
      if (multiplies_inputs)
        matmul(Left::plain(inputs), square, task.sums.columns_in(own), samples.begin > 0, later);
    }
  }

  void add_over_pairs(const Task& task, Range samples) const {
    const Block hidden = padded(hidden_[task.thread], task.neurons.size, samples.size, kSquare);
    hidden_by_neuron(grad_y_, call_.layer.output_matrix(), saved_, task.neurons, samples, hidden);
    matmuls_[task.thread].run(hidden, {call_.x}, samples, task.columns, task.sums,
                              samples.begin > 0);
  }

  void add_over_inputs(const Task& task, Range samples) const {
    const Blocks parts(task.columns.size, kMostRows, kLine);
    for (Index index = 0; index < parts.count(); ++index) {
      const Range part = parts[index];
      matmuls_[task.thread].run(transposed_inputs(task, samples, part.shifted(task.columns.begin)),
                                {stored_hidden(task, samples)}, {0, samples.size},
                                {0, task.neurons.size}, task.sums.rows_in(part), samples.begin > 0);
    }
  }

  // Where add_squares leaves H for add_over_inputs, as (samples, neurons).
  Block stored_hidden(const Task& task, Range samples) const {
    return padded(hidden_[task.thread], samples.size, task.neurons.size,
                  stride_for(task.neurons.size));
  }

  // At most kMostRows columns of x with its column of ones, as (columns, samples).
  Block transposed_inputs(const Task& task, Range samples, Range columns) const {
    const Block to = padded(inputs_[task.thread], columns.size, samples.size, kSquare);
    const Range of_x = at_most(columns.size, columns.begin, call_.layer.d);
    transpose(call_.x.part(samples, of_x), to);
    if (of_x.size < columns.size)
      std::fill_n(reach(to[of_x.size], samples.size), samples.size, 1.0f);
    return to;
  }

  const Call call_;
  const Saved saved_;
  const ConstBlock grad_y_;
  const Epilogue<Rule> epilogue_;
  const Blocks chunks_;  // of the samples
  const Method method_;
  PerThread<float> hidden_;
  Buffer<Matmul> matmuls_;  // for each thread
  PerThread<float> inputs_, transposed_sums_, short_sums_;
  Buffer<float> output_sums_;
};

}  // namespace pathnet::dense
