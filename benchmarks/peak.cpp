// Multiply-adds that wait for nothing, in the widest vectors of the CPU that compiles this.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 12;
#elif defined(__AVX__)
constexpr int kLanes = 8, kSums = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kSums = 24;
#else
constexpr int kLanes = 4, kSums = 12;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));

// Returns how many it did.
extern "C" double multiply_adds(int turns) {
  static thread_local volatile Vec unknown = {};
  const Vec factor = unknown, term = unknown;
  Vec sums[kSums];
  for (Vec& sum : sums) sum = unknown;
  for (int turn = 0; turn < turns; ++turn) {
#pragma GCC unroll 24
    for (Vec& sum : sums) sum = sum * factor + term;
  }
  for (const Vec& sum : sums) unknown = sum;
  return 1.0 * turns * kSums * kLanes;
}
