// A large, fresh output costs more in page faults than in arithmetic. Huge pages cut their number
// 512-fold.
#pragma once

#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#endif

#include "memory.h"

namespace pathnet {

// This is only advice to the system, so its result is ignored. `data` may be null.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index floats) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kHugePage = 2 << 20;
  const Index begin = reinterpret_cast<std::intptr_t>(data), first = round_up(begin, kHugePage);
  const Index size = (begin + floats * Index{sizeof(float)} - first) / kHugePage * kHugePage;
  if (data && size >= 2 * kHugePage) madvise(reinterpret_cast<void*>(first), size, MADV_HUGEPAGE);
#endif
}

}  // namespace pathnet
