// Many training steps in one call: gathering rows, the loss, the schedule and the update.
//
// Each thread keeps its own neurons, and so their weights stay in its cache. The threads meet once
// a step, to add up their outputs. A step's result does not depend on where a stretch begins.
#pragma once

#include <memory>
#include <vector>

#include "worker.h"

namespace pathnet {

template <class Route, class Rule>
void run_stretch(const Layer& layer, const Step& step, const Stretch& stretch, const Tiles& tiles,
                 int threads) {
  threads = threads_for(0.5 * stretch.n * layer.m * (layer.d + 8), threads);
  const Blocks ranges = Blocks(layer.m, round_up(layer.m, kLine), kLine).at_least(threads);
  const Index count = ranges.count(), stride = round_up(stretch.n * layer.k + 1, kLine);
  std::vector<std::unique_ptr<Worker<Route, Rule>>> workers;
  for (Index index = 0; index < count; ++index)
    workers.push_back(
        std::make_unique<Worker<Route, Rule>>(layer, step, stretch, tiles, ranges[index]));
  // Steps alternate between two halves, so a thread may begin the next while another still reads.
  const Buffer<float> parts(2 * count * stride);

#pragma omp parallel num_threads(threads) if (count > 1)
  {
    [[maybe_unused]] FlushDenormals flush;
    const int first = omp_get_thread_num(), team = omp_get_num_threads();
    for (Index at = 0; at < stretch.steps; ++at) {
      const Out half = parts.get() + at % 2 * count * stride;
      for (Index i = first; i < count; i += team) workers[i]->forward(at, half + i * stride);
#pragma omp barrier
      for (Index i = first; i < count; i += team) workers[i]->finish(at, half, count, stride);
    }
  }
  for (const auto& worker : workers) worker->write_back();
}

}  // namespace pathnet
