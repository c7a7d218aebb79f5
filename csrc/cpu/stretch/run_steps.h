// Many training steps in one call: gathering rows, the loss, the schedule and the update.
//
// Each thread keeps its own neurons, and so their weights stay in its cache. The threads meet once
// a step, to add up their outputs. A step's result does not depend on where a run begins.
#pragma once

#include <memory>
#include <vector>

#include "worker.h"

namespace pathnet {

template <class Route, class Rule>
void run_steps(const RouteSpec& spec, const Parameters& parameters, const Step& step,
               const StepRun& run, int threads) {
  threads = threads_for(0.5 * run.n * spec.m * (spec.d + 8), threads);
  const Blocks ranges = Blocks(spec.m, round_up(spec.m, kLine), kLine).at_least(threads);
  const Index count = ranges.count(), stride = round_up(run.n * spec.k + 1, kLine);
  std::vector<std::unique_ptr<Worker<Route, Rule>>> workers;
  for (Index index = 0; index < count; ++index)
    workers.push_back(
        std::make_unique<Worker<Route, Rule>>(spec, parameters, step, run, ranges[index]));
  // Steps alternate between two halves, so a thread may begin the next while another still reads.
  const Buffer<float> parts(2 * count * stride);
  const auto parts_of = [&](Index at) { return parts.get() + at % 2 * count * stride; };

  // A round ends one step and begins the next.
  run_rounds(run.steps + 1, count, [&](Index round, int index) {
    auto& worker = *workers[index];
    if (round != 0) worker.finish(round - 1, parts_of(round - 1), count, stride);
    if (round != run.steps) worker.forward(round, parts_of(round) + index * stride);
  });
  for (const auto& worker : workers) worker->write_back();
}

}  // namespace pathnet
