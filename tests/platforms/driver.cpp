// `driver LIBRARY LEVEL` checks a CPU library against float64 through its C interface, with no
// Python, so that it runs under an emulator. It prints the name of each function that it called.
// It does nothing with a library whose instruction level this CPU lacks.
#include <optional>

#include "harness.h"

namespace {

constexpr int kThreads = 3;
constexpr CacheBlocks kBlocks = {192, 400, 768, 4096}, kTinyBlocks = {32, 32, 48, 48};
constexpr float kPull = 0.25f;

void begin(const char* name, const Problem& p) {
  current_case = name;
  for (const Index size : {p.n, p.d, p.m, p.k, p.order}) current_case += " " + std::to_string(size);
}

Floats unwritten(Index size) { return Floats(size, NAN); }

Parameters pointers(Each<float>& arrays) {
  return {arrays[0].data(), arrays[1].data(), arrays[2].data(), arrays[3].data()};
}

struct Forward {
  Forward(Problem& p, const CacheBlocks& blocks)
      : spec(p.spec(blocks)),
        weights(pointers(p.weights)),
        saved(unwritten((p.n + 64) * (p.m + 64))),
        y(unwritten(p.n * p.k)) {
    status = EXPORTED(pathnet_forward)(&spec, &weights, p.x.data(), p.n, saved.data(), y.data(),
                                       norm.data(), kThreads);
  }

  RouteSpec spec;
  Parameters weights;
  Floats saved, y, norm = {NAN};
  int status;
};

// `status` is what both passes must return, unless either way will do.
void check_layer(Problem p, const CacheBlocks& blocks, std::optional<Status> status = kDone) {
  begin("layer", p);
  const Answer exact(p, kPull);
  Forward forward(p, blocks);
  const auto is_right = [&](int found) {
    return status ? found == *status : found == kDone || found == kSkippedZeros;
  };
  EXPECT(is_right(forward.status));
  Floats inferred = unwritten(p.n * p.k);
  EXPECT(is_right(EXPORTED(pathnet_forward)(&forward.spec, &forward.weights, p.x.data(), p.n,
                                            nullptr, inferred.data(), nullptr, kThreads)));
  EXPECT_CLOSE(inferred, exact.y);
  EXPECT_CLOSE(forward.y, exact.y);
  EXPECT_CLOSE(forward.norm, Doubles{exact.norm});

  Floats grad_x = unwritten(p.n * p.d);
  Each<float> gradients = p.filled(NAN);
  const Gradients out = pointers(gradients);
  EXPECT(is_right(EXPORTED(pathnet_backward)(&forward.spec, &forward.weights, p.x.data(), p.n,
                                             forward.saved.data(), p.grad_y.data(), &kPull,
                                             grad_x.data(), &out, kThreads)));
  EXPECT_CLOSE(grad_x, exact.grad_x);
  EXPECT_CLOSE(gradients, exact.gradients);
}

void check_zeros_are_skipped() {
  Problem p(112, 112, 384, 2);
  for (float& value : p.x) value *= uniform() < 0.05;
  check_layer(p, kBlocks, kSkippedZeros);
}

struct Span {
  Index begin, end;
};

// Keeps about `density` of a matrix's elements in the given rows and columns, and zeros the others.
void thin(Floats& matrix, Index width, Span rows, Span columns, double density) {
  for (Index r = rows.begin; r < rows.end; ++r)
    for (Index c = columns.begin; c < columns.end; ++c)
      if (uniform() >= density) matrix[r * width + c] = 0;
}

// The kernels choose their path block by block, from what the data hold. So dense and sparse
// patches meet here, in x, in the mask and in the output's gradient.
void check_patchy_inputs() {
  // The backward cuts the columns into parts of at most 768. One is dense, and ends within a tile.
  Problem one_hot(40, 2047, 100, 2);
  thin(one_hot.x, one_hot.d, {0, one_hot.n}, {672, one_hot.d}, 0.001);
  check_layer(one_hot, kBlocks, std::nullopt);

  for (const Index k : {1, 3}) {
    for (const Index d : {13, 130}) {
      for (const bool dense_inside : {true, false}) {
        Problem p(137, d, 131, k);
        const auto patch = [&](Floats& matrix, Index width, Span rows, Span columns) {
          if (!dense_inside) return thin(matrix, width, rows, columns, 0.02);
          const Floats before = matrix;
          thin(matrix, width, {0, p.n}, {0, width}, 0.02);
          for (Index r = rows.begin; r < rows.end; ++r)
            for (Index c = columns.begin; c < columns.end; ++c)
              matrix[r * width + c] = before[r * width + c];
        };
        patch(p.x, d, {45, 100}, {d / 5, d / 2});
        patch(p.grad_y, k, {0, 70}, {0, k});
        for (Index j = 50; j < 120; ++j) p.weights[kBiases][j] += dense_inside ? 4 : -4;
        check_layer(p, dense_inside ? kBlocks : kTinyBlocks, std::nullopt);
      }
    }
  }
}

void expect_same_run(const Problem& p, const Optimiser& ours, const Problem& twin,
                     const Optimiser& exact) {
  EXPECT_CLOSE(p.weights, twin.weights);
  EXPECT_CLOSE(ours.means, exact.means);
  EXPECT_CLOSE(ours.squares, exact.squares);
  EXPECT(ours.counts == exact.counts && ours.skipped == exact.skipped);
}

// One step that is skipped, and one that is taken.
void check_step(Problem p, StepKind kind) {
  begin("step", p);
  Problem twin = p;
  Optimiser ours(p, kind), exact = ours;
  Forward forward(p, kTinyBlocks);
  const Step step = ours.step();
  for (const float loss : {INFINITY, 1.0f})
    EXPECT(EXPORTED(pathnet_step)(&forward.spec, &forward.weights, p.x.data(), p.n,
                                  forward.saved.data(), p.grad_y.data(), &kPull, nullptr, &step,
                                  &loss, forward.norm.data(), kThreads) == kDone);
  exact.skipped = 1;
  exact.take(twin.weights, Answer(twin, kPull).gradients);
  expect_same_run(p, ours, twin, exact);
}

void check_run_of_steps(Problem p, StepKind kind) {
  begin("run of steps", p);
  constexpr Index kSteps = 4, kTableRows = 50;
  const Floats table = drawn(kTableRows * p.d, 8), targets = drawn(kTableRows * p.k);
  const Doubles rate_factors = {0.1, 0.05, 0.2, 0.1};
  std::vector<Index> rows(kSteps * p.n);
  for (Index& row : rows) row = static_cast<Index>(uniform() * kTableRows);

  Problem twin = p;
  Optimiser ours(p, kind), exact = ours;
  Doubles exact_losses(kSteps);
  for (Index at = 0; at < kSteps; ++at) {
    const Index* batch = &rows[at * p.n];
    for (Index i = 0; i < p.n; ++i) std::copy_n(&table[batch[i] * p.d], p.d, &twin.x[i * p.d]);
    const Doubles y = Answer(twin).y;
    for (Index i = 0; i < p.n * p.k; ++i) {
      const double error = y[i] - targets[batch[i / p.k] * p.k + i % p.k];
      exact_losses[at] += error * error / y.size(), twin.grad_y[i] = 2 * error / y.size();
    }
    exact.take(twin.weights, Answer(twin, kPull).gradients, rate_factors[at]);
  }

  Floats losses = unwritten(kSteps);
  StepRun run = {};
  run.x = table.data(), run.element_size = sizeof(float), run.table_rows = kTableRows;
  run.targets = targets.data(), run.loss = kSquared, run.losses = losses.data();
  run.rows = rows.data(), run.steps = kSteps, run.n = p.n, run.density = 1;
  run.rate_factors = rate_factors.data(), run.penalty = kPull;
  const RouteSpec spec = p.spec(kBlocks);
  const Parameters weights = pointers(p.weights);
  const Step step = ours.step();
  EXPECT(EXPORTED(pathnet_run_steps)(&spec, &weights, &step, &run, kThreads) == kDone);
  EXPECT_CLOSE(losses, exact_losses);
  expect_same_run(p, ours, twin, exact);
}

void check_sparse(Problem p) {
  begin("sparse", p);
  for (float& bias : p.weights[kBiases]) bias -= 1;
  const Floats grad_activity = drawn(p.m);
  const Answer exact(p, 0, grad_activity);
  const RouteSpec spec = p.spec(kBlocks);
  const Parameters weights = pointers(p.weights);
  const Dropout none = {};
  const Index capacity = p.n * p.m;
  std::vector<Index> saved(p.m + 1 + capacity);
  Floats y = unwritten(p.n * p.k), activity = unwritten(p.m), grad_x = unwritten(p.n * p.d);
  EXPECT(EXPORTED(pathnet_sparse_forward)(&spec, &weights, p.x.data(), p.n, &none, saved.data(),
                                          capacity, y.data(), activity.data(), kThreads) == kDone);
  EXPECT_CLOSE(y, exact.y);
  EXPECT_CLOSE(activity, exact.activity);

  for (float& gradient : p.grad_y) gradient *= p.output_scale;
  Each<float> gradients = p.filled(NAN);
  const Gradients out = pointers(gradients);
  EXPECT(EXPORTED(pathnet_sparse_backward)(&spec, &weights, p.x.data(), p.n, &none, saved.data(),
                                           capacity, p.grad_y.data(), grad_activity.data(),
                                           grad_x.data(), &out, kThreads) == kDone);
  EXPECT_CLOSE(grad_x, exact.grad_x);
  for (const int written : {kRows, kBiases, kColumns})
    EXPECT_CLOSE(gradients[written], exact.gradients[written]);
}

void check_neurons(Problem p) {
  begin("neurons", p);
  const Layer layer = p.layer();
  Floats norm = {NAN};
  for (const bool accumulate : {false, true}) {
    Each<float> gradients = p.filled(1.0f);
    Each<double> exact = p.filled(1.0 * accumulate);
    exact[kOffsets].assign(p.k, 1);  // the norm leaves it alone
    EXPECT(EXPORTED(pathnet_path_norm)(&layer, norm.data(), kThreads) == kDone);
    EXPECT_CLOSE(norm, Doubles{path_norm(p, kPull, exact)});
    const Gradients out = pointers(gradients);
    EXPECT(EXPORTED(pathnet_path_norm_backward)(&layer, &kPull, &out, accumulate, kThreads) ==
           kDone);
    EXPECT_CLOSE(gradients, exact);
  }
  for (const double t : {0.03, 0.7}) {
    Problem twin = p;
    for (Index j = 0; j < p.m; ++j) prox(twin, j, t);
    EXPECT(EXPORTED(pathnet_prox)(&layer, t, kThreads) == kDone);
    EXPECT_CLOSE(p.weights, twin.weights);
  }
}

template <class T>
void check_pair_sum(Index rows, Index terms, Index outputs) {
  const Index power = (rows + terms + outputs) % 5, factor_count = 1 + rows % 2;
  begin(sizeof(T) == 4 ? "float32 pair sum" : "float64 pair sum", {rows, 1, terms, outputs, power});
  const auto first_left = drawn<T>(rows * 5, 8), first_right = drawn<T>(terms * 5, 8);
  const auto left = drawn<T>(rows * 2), right = drawn<T>(terms * 2);
  const auto values = drawn<T>(terms * outputs);
  const Factor factors[] = {{first_left.data(), first_right.data(), 5},
                            {left.data(), right.data(), 2}};
  std::vector<T> out(rows * outputs, NAN);
  const PairSum sum = {factors, values.data(), out.data(), factor_count, rows,
                       terms,   outputs,       power,      sizeof(T)};
  EXPECT(EXPORTED(pathnet_pair_sum)(&sum, kThreads) == kDone);
  EXPECT_CLOSE(out, pair_sum<T>(sum));
}

void check_nan_passes(Index k) {
  Problem p(37, 5, 21, k);
  begin("NaN", p);
  p.x[33 * p.d + 2] = NAN;
  const Forward forward(p, kBlocks);
  for (Index i = 0; i < p.n * k; ++i) EXPECT(std::isnan(forward.y[i]) == (i / k == 33));
}

// Each pre-activation is a sum of denormals, which the output weights would make large again.
void check_denormals_are_flushed() {
  Problem p(64, 16, 400, 1);
  begin("denormals", p);
  p.x.assign(p.x.size(), 1e-30f);
  p.weights = {Floats(p.m * p.d, 1e-10f), Floats(p.m), Floats(p.m, 1e30f), Floats(1)};
  EXPECT(Forward(p, kBlocks).y == Floats(p.n));
  volatile float tiny = 1e-30f;
  EXPECT(tiny * 1e-10f != 0);  // the caller has its own mode back
}

void check_a_failed_allocation_returns() {
  Problem p(192, 1, 1, 1);
  begin("allocation", p);
  p.d = Index{1} << 40;  // the scratch memory is asked for before anything is read
  EXPECT(Forward(p, kBlocks).status == kOutOfMemory);
}

// One short of each size, the size itself, and one over.
std::set<Index> edges(const Index* sizes) {
  std::set<Index> found;
  for (; *sizes; ++sizes) found.insert({std::max<Index>(*sizes - 1, 1), *sizes, *sizes + 1});
  return found;
}

void check_the_edges_of_blocks() {
  BlockSizes sizes;
  EXPECT(EXPORTED(pathnet_block_sizes)(&sizes) == kDone && sizes.samples[0] > 0);
  for (const Index k : {1, 3}) {
    for (const Index n : edges(sizes.samples)) check_layer({n, 5, 9, k, 1 + n % 2}, kBlocks);
    for (const Index d : edges(sizes.inputs)) check_layer({7, d, 9, k, 1 + d % 2}, kBlocks);
    for (const Index m : edges(sizes.neurons)) check_layer({7, 5, m, k, 1 + m % 2}, kBlocks);
  }
  const std::set<Index> outputs = edges(sizes.outputs);
  for (const Index k : outputs) {
    if (k != *outputs.rbegin()) check_layer({7, 5, 9, k}, kBlocks);  // that one is past the limit
    check_sparse({7, 5, 9, k});
  }
  for (const Index size : edges(sizes.lists))
    check_sparse({size, 5, 9, 3}), check_sparse({7, 5, size, 3});
  const auto both = [](auto... shape) {
    check_pair_sum<float>(shape...), check_pair_sum<double>(shape...);
  };
  for (const Index rows : edges(sizes.pair_rows)) both(rows, 11, 2);
  for (const Index terms : edges(sizes.pair_terms)) both(3, terms, 1), both(4, terms, 3);
  for (const Index outputs : edges(sizes.pair_outputs)) both(5, 11, outputs);
}

Problem scaled(Problem p) {
  p.output_scale = 0.6;
  return p;
}

// Each has enough work for several threads.
void check_many_blocks(StepKind kind, Index order) {
  for (const Index k : {1, 10}) {
    check_layer(scaled({70, 67, 131, k, order}), kTinyBlocks);
    check_step(scaled({50, 67, 131, k, order}), kind);
    check_run_of_steps(scaled({50, 35, 203, k, order}), kind);
    check_nan_passes(k);
  }
  check_sparse(scaled({70, 35, 300, 150}));
  check_neurons({1, 18, 1200, 3, order});
  check_pair_sum<float>(70, 400, 4), check_pair_sum<double>(71, 400, 4);
  check_denormals_are_flushed();
}

// By the compiler's own runtime library, which the kernels do without.
int level_of_this_cpu() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return 1 + (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
              __builtin_cpu_supports("avx512vl"));
#else
  return 0;
#endif
}

}  // namespace

int main(int count, char** arguments) {
  EXPECT(count == 3);
  library_path = arguments[1];
  if (std::atoi(arguments[2]) > level_of_this_cpu()) return 0;
  EXPECT(EXPORTED(pathnet_abi_version)() == kAbiVersion);
  EXPECT(EXPORTED(pathnet_instruction_level)() == level_of_this_cpu());

  EXPORTED(pathnet_use_threads)(all_at_once);
  check_many_blocks(kAdam, 1);
  check_a_failed_allocation_returns();
  EXPORTED(pathnet_use_threads)(last_to_first);
  check_many_blocks(kSgd, 2);
  check_zeros_are_skipped();
  check_patchy_inputs();
  check_the_edges_of_blocks();
  for (const std::string& name : called) std::printf("%s\n", name.c_str());
  std::fprintf(stderr, "%s: %ld arrays match float64\n", library_path, comparisons);
}
