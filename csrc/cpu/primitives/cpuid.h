// Which build this CPU runs. `__builtin_cpu_supports` would need a runtime library, which clang
// does not link on every system.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace pathnet {

inline int instruction_level() {
#if defined(__x86_64__)
  const auto has = [](unsigned bits, unsigned required) { return (bits & required) == required; };
  unsigned basic, extended, state, a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &basic, &d) || !has(basic, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
  if (!__get_cpuid_count(7, 0, &a, &extended, &c, &d)) return 0;

  // Registers are of use only if the operating system saves them when it switches threads.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe0;
  asm volatile("xgetbv" : "=a"(state), "=d"(d) : "c"(0));
  if (!has(state, kYmmState) || !has(extended, bit_AVX2)) return 0;
  constexpr unsigned kAvx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  return has(state, kZmmState) && has(extended, kAvx512) ? 2 : 1;
#else
  return 0;
#endif
}

}  // namespace pathnet
