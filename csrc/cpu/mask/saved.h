// The mask route, for one output. Its forward saves one bit for each activation, as
// (ceil(n / 16), m) words of 16 samples.
#pragma once

#include "../operands.h"
#include "../primitives/product.h"

namespace pathnet::mask {

class Saved {
 public:
  explicit Saved(const Call& call)
      : words_(bounded(static_cast<std::uint16_t*>(call.saved),
                       ceil_div(call.n, kWord) * call.layer.m)),
        m_(call.layer.m) {}

  static Index floats(Index n, Index m) { return ceil_div(ceil_div(n, kWord) * m, 2); }

  Ptr<std::uint16_t> words(Index sample, Index neuron) const {
    return words_ + sample / kWord * m_ + neuron;
  }

  // The forward's epilogue: saves the signs of z + c, and adds a relu(z + c) to y.
  void finish_forward(const Weights& layer, Range neurons, Range samples, Block z, Block y) const {
    constexpr int kVecs = kWord / kLanes;
    for (Index i = 0; i < samples.size; i += kWord) {
      const Index vecs = ceil_div(samples.size - i, kLanes);
      const auto mask = words_ ? words(samples.begin + i, neurons.begin) : words_;
      Vec sum[kVecs] = {};
      for (Index r = 0; r < neurons.size; ++r) {
        const Vec c = splat(layer.bias(neurons.begin + r));
        const Vec a = splat(layer.output_weight[neurons.begin + r]);
        unsigned bits = 0;
#pragma GCC unroll 4
        for (int v = 0; v < kVecs; ++v) {
          if (v >= vecs) break;
          const Vec value = load(z[r] + i + v * kLanes) + c;
          bits |= active_bits(value) << v * kLanes;
          sum[v] += a * where_active(value, value);
        }
        if (mask) mask[r] = static_cast<std::uint16_t>(bits);
      }
      for (int v = 0; v < kVecs; ++v)
        store(y[0] + i + v * kLanes, load(y[0] + i + v * kLanes) + sum[v]);
    }
  }

 private:
  Ptr<std::uint16_t> words_;
  Index m_;
};

}  // namespace pathnet::mask
