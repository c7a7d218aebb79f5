// What the CPU and CUDA libraries share. kernels/native.py holds the Python side.
//
// n samples, d inputs, m neurons, k outputs. Every array is dense and row-major, and float32 unless
// its struct has an element size.
#pragma once

#include <cstdint>

#if defined(_WIN32)
#define PATHNET_EXPORT extern "C" __declspec(dllexport)
#else
#define PATHNET_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace pathnet {

// Raise this, and ABI_VERSION in kernels/native.py, when an exported signature changes.
constexpr int kAbiVersion = 8;

using Index = std::int64_t;

// The type of `torch_parallel_for`, in PyTorch's stable C interface. It cuts [begin, end) into
// chunks, one for each of its threads, and returns 0 when `chunk` has run on all of them.
using ParallelFor = std::int32_t (*)(Index begin, Index end, Index least_size,
                                     void (*chunk)(Index begin, Index end, void* context),
                                     void* context);

struct Layer {
  float* hidden_weight;  // (m, d)
  float* hidden_bias;    // (m), or null
  float* output_weight;  // (k, m)
  float* output_bias;    // (k), or null
  Index d, m, k;
  Index order;  // of the path norm: 1 or 2, or 0 where there is none
};

// A layer's arrays, without their sizes.
struct Parameters {
  float* hidden_weight;
  float* hidden_bias;
  float* output_weight;
  float* output_bias;
};

// A null pointer marks a gradient that is not needed.
using Gradients = Parameters;

// The CPU kernels' cache blocks. Each is a multiple of 16.
struct CacheBlocks {
  Index samples, depth;  // of the forward's matmul
  Index rows, columns;   // of a backward matmul's result; at most 768 rows
};

enum RouteCode : Index { kMask, kDense, kSparse };

// What is the same in every call of a CPU route. No kernel writes to it, so threads may share it.
struct RouteSpec {
  RouteCode route;
  CacheBlocks blocks;
  Index d, m, k;
  Index order;          // of the path norm: 1 or 2, or 0 where there is none
  double output_scale;  // multiplies the output weights, in the output and in the norm
};

// One parameter's optimiser settings. SGD's momentum is beta1.
struct Settings {
  double lr, beta1, beta2, eps, coupled_decay, decoupled_decay;
};

// One parameter's optimiser state: Adam's count and moments, or SGD's momentum as `mean`.
struct State {
  float* step;
  float* mean;
  float* square;
  const Settings* settings;  // null if the parameter is frozen
};

enum StepKind : Index { kAdam, kSgd };

struct Step {
  StepKind kind;
  State hidden_weight, hidden_bias, output_weight, output_bias;
  Index* skipped;  // counts the steps that were not taken
  // (d), or null. Adam then runs in the coordinates of x - centre, which needs a hidden bias, and
  // no frozen parameter.
  const float* centre;
};

// On the sparse route's activations.
struct Dropout {
  double probability;
  std::uint64_t seed;
};

enum LossKind : Index { kSquared, kTruncatedSquared, kLogistic, kHinge, kCrossEntropy };

// A run of training steps on rows of a table.
struct StepRun {
  const void* x;               // (table_rows, d) of bytes, float32 or float64
  const float* targets;        // (table_rows, k), or null
  const Index* labels;         // (table_rows) classes, in place of targets
  const float* weights;        // (table_rows), or null
  const Index* rows;           // (steps, n)
  const double* rate_factors;  // (steps): they multiply each learning rate
  float* losses;               // (steps), written
  Index element_size, table_rows, steps, n;
  LossKind loss;
  double loss_parameter, penalty, allowance;
  double density;  // the fraction of x that is not zero
};

// The dot products left[i] . right[j] of a (rows, width) and a (terms, width) array.
struct Factor {
  const void* left;
  const void* right;
  Index width;
};

// As `pair_sum` in kernels/reference.py.
struct PairSum {
  const Factor* factors;
  const void* values;  // (terms, outputs)
  void* out;           // (rows, outputs)
  Index factor_count, rows, terms, outputs;
  Index power;         // from 0 to 4
  Index element_size;  // of float32 or float64
};

// What a CPU kernel returns.
enum Status { kDone, kSkippedZeros, kOutOfMemory, kNotSparse };

}  // namespace pathnet
