// One neuron's weights, for kernels in which a warp owns a neuron.
//
// The kernels in this folder are written once, over a Warp type, and compiled for both the GPU
// (32 threads) and the CPU (one thread and its vector lanes). A Warp has:
//   for_each(count, f)   calls f(i) for each i < count, divided among the lanes
//   sum<T>(count, f)     the sum of f(i), with the same bits in every lane
//   sync()               orders the lanes' earlier reads before their later writes
#pragma once

#include <cmath>

#include "../abi.h"

#if defined(__CUDACC__)
#define PATHNET_BODY __device__ __forceinline__
#else
#define PATHNET_BODY inline
#endif

namespace pathnet {

// 0 * value is NaN for an infinity and for NaN, and zero for any other value.
template <class T>
PATHNET_BODY bool is_finite(T value) {
  return 0 * value == 0;
}

struct Neuron {
  PATHNET_BODY Neuron(const Layer& layer, Index index)
      : row(layer.hidden_weight + index * layer.d),
        bias(layer.hidden_bias ? layer.hidden_bias[index] : 0),
        outputs(layer.output_weight + index),
        d(layer.d),
        m(layer.m),
        k(layer.k) {}

  PATHNET_BODY float& output(Index j) const { return outputs[j * m]; }

  float* row;
  float bias;
  float* outputs;
  Index d, m, k;
};

}  // namespace pathnet
