// The dense route, for up to kMostOutputs outputs. Its forward saves the activations, as
// (ceil(n / 16), m, 16) floats. The places past the last sample may hold anything.
#pragma once

#include "../operands.h"
#include "../primitives/prefetcher.h"

namespace pathnet::dense {

class Saved {
 public:
  explicit Saved(const Call& call)
      : words_(matrix_at(call.saved, ceil_div(call.n, kWord), call.layer.m * kWord)) {}

  static Index floats(Index n, Index m) { return round_up(n, kWord) * m; }

  // One neuron's activations, from `sample` up to the end of its word.
  PATHNET_INLINE Out activations(Index sample, Index neuron) const {
    return narrowed(words_[word_of(sample)] + neuron * kWord, kWord) + place_in_word(sample);
  }

  // Saves relu(z).
  template <int Vecs>
  PATHNET_INLINE void keep(const Vec (&z)[Vecs], Index sample, Index neuron) const {
#pragma GCC unroll 4
    for (int v = 0; v < Vecs; ++v) {
      const Out to = activations(sample + v * kLanes, neuron);
      if (v * kLanes % kWord == 0) prefetch<2>(to + kNeuronsAhead * kWord);
      store(to, where_active(z[v], z[v]));
    }
  }

  // Writes the activations to `to`, as (samples, neurons). The samples start a word.
  void read_by_sample(Range samples, Range neurons, Block to) const {
    for (Index i = 0; i < samples.size; i += kWord) {
      const Range own = at_most(kWord, i, samples.size);
      const Out word = words_[word_of(samples.begin + i)] + neurons.begin * kWord;
      transpose(matrix(word, neurons.size, kWord).columns_in({0, own.size}), to.rows_in(own));
    }
  }

  Prefetcher prefetcher(Range samples, Range neurons) const {
    return {activations(samples.begin, neurons.begin), ceil_div(samples.size, kWord),
            neurons.size * kWord, words_.stride};
  }

 private:
  static constexpr Index kNeuronsAhead = 12;

  Block words_;
};

}  // namespace pathnet::dense
