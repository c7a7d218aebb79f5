// What the CPU and CUDA libraries share. kernels/native.py holds the Python side.
//
// n samples, d inputs, m neurons, k outputs. Every array is dense, row-major float32.
#pragma once

#include <cstdint>

#define PATHNET_EXPORT extern "C" __attribute__((visibility("default")))

namespace pathnet {

// Raise this, and ABI_VERSION in kernels/native.py, when an exported signature changes.
constexpr int kAbiVersion = 1;

using Index = std::int64_t;

struct Layer {
  float* hidden_weight;  // (m, d)
  float* hidden_bias;    // (m), or null
  float* output_weight;  // (k, m)
  float* output_bias;    // (k), or null
  Index d, m, k;
};

// Shaped as the layer's arrays. A null pointer marks a gradient that is not wanted.
struct Gradients {
  float* hidden_weight;
  float* hidden_bias;
  float* output_weight;
  float* output_bias;
};

}  // namespace pathnet
