// Runs the CUDA kernels' bodies on the host, with 32 threads as the lanes of one warp.
#include <barrier>
#include <thread>
#include <vector>

#include "../../csrc/neuron/prox.h"
#include "../../csrc/neuron/prox_l2.h"

using namespace pathnet;

namespace {

constexpr int kLanes = 32;

struct Shared {
  std::barrier<> barrier{kLanes};
  double partial[kLanes];
};

struct ThreadWarp {
  int lane;
  Shared* shared;

  template <class F>
  void for_each(Index count, F f) const {
    for (Index i = lane; i < count; i += kLanes) f(i);
  }

  template <class T, class F>
  T sum(Index count, F f) const {
    T own = 0, total = 0;
    for_each(count, [&](Index i) { own += f(i); });
    shared->partial[lane] = own;
    sync();
    for (double partial : shared->partial) total += static_cast<T>(partial);
    sync();
    return total;
  }

  void sync() const { shared->barrier.arrive_and_wait(); }
};

template <class Body>
void for_each_neuron(const Layer& layer, Body body) {
  Shared shared;
  std::vector<std::jthread> lanes;
  for (int lane = 0; lane < kLanes; ++lane)
    lanes.emplace_back([&, lane] {
      for (Index index = 0; index < layer.m; ++index) body(ThreadWarp{lane, &shared}, index);
    });
}

}  // namespace

PATHNET_EXPORT void run_masses(const Layer* layer, float* masses) {
  for_each_neuron(*layer,
                  [&](ThreadWarp warp, Index index) { put_mass(warp, *layer, index, masses); });
}

PATHNET_EXPORT void run_subgradient(const Layer* layer, const Gradients* out, int accumulate) {
  for_each_neuron(*layer, [&](ThreadWarp warp, Index index) {
    subgradient(warp, *layer, index, 0.25f, *out, accumulate);
  });
}

PATHNET_EXPORT void run_prox(const Layer* layer, double step) {
  for_each_neuron(*layer, [&](ThreadWarp warp, Index index) {
    layer->order == 2 ? prox_l2(warp, *layer, index, step)
                      : prox_one_output(warp, *layer, index, step);
  });
}
