// What the forward leaves for the backward, in words of 16 samples.
#pragma once

#include "simd.h"

namespace pathnet {

constexpr int kWord = 16;
constexpr int kMostOutputs = 16;  // FUSED_OUTPUTS in kernels/contract.py

struct Saved {
  void* data;  // null when no backward will follow
  Index m;

  // One output: (ceil(n / 16), m) words, with one bit for each activation.
  std::uint16_t* mask(Index sample, Index neuron) const {
    return static_cast<std::uint16_t*>(data) + sample / kWord * m + neuron;
  }

  // Several outputs: (ceil(n / 16), m, 16) activations.
  float* activations(Index sample, Index neuron) const {
    return static_cast<float*>(data) + (sample / kWord * m + neuron) * kWord + sample % kWord;
  }
};

}  // namespace pathnet
