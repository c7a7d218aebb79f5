// The mask route, for one output. Its forward saves one bit for each activation, as
// (ceil(n / 16), m) words of 16 samples. The bits past the last sample may hold anything.
#pragma once

#include "../operands.h"

namespace pathnet::mask {

class Saved {
 public:
  explicit Saved(const Call& call)
      : words_(matrix_at(reinterpret_cast<std::uint16_t*>(call.saved), ceil_div(call.n, kWord),
                         call.layer.m)) {}

  static Index floats(Index n, Index m) { return ceil_div(ceil_div(n, kWord) * m, 2); }

  PATHNET_INLINE Ptr<std::uint16_t> words(Index sample, Index neuron) const {
    return words_[word_of(sample)] + neuron;
  }

  // Saves the signs of z. A tile starts at a multiple of two vectors, which can be half a word.
  template <int Vecs>
  PATHNET_INLINE void keep(const Vec (&z)[Vecs], Index sample, Index neuron) const {
    constexpr int kVecsAtOnce = kLanes == kWord ? 1 : 2, kBytes = kVecsAtOnce * kLanes / 8;
#pragma GCC unroll 4
    for (int v = 0; v < Vecs; v += kVecsAtOnce) {
      std::uint16_t bits = active_bits(z[v]);
      if (kVecsAtOnce == 2 && v + 1 < Vecs) bits |= active_bits(z[v + 1]) << kLanes;
      const Index first = sample + v * kLanes, byte = kBytes == 2 ? 0 : place_in_word(first) / 8;
      std::memcpy(reinterpret_cast<char*>(reach(words(first, neuron), 1)) + byte, &bits, kBytes);
    }
  }

 private:
  View<std::uint16_t> words_;
};

}  // namespace pathnet::mask
