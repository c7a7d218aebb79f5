// What the driver has in place of ctypes, PyTorch's threads and pytest.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <limits>
#include <set>
#include <string>
#include <thread>

#include "reference.h"

#if defined(_WIN32)
#define NOMINMAX 1
#include <windows.h>
#else
#include <dlfcn.h>
#endif

inline const char* library_path;
inline std::set<std::string> called;
inline std::string current_case;
inline long comparisons = 0;

#define EXPECT(condition) expect(condition, #condition, __LINE__)
inline void expect(bool holds, const std::string& what, int line) {
  if (holds) return;
  std::fprintf(stderr, "line %d, %s: %s\n", line, current_case.c_str(), what.c_str());
  std::exit(1);
}

// The library's function of this name, with the type that exports.h gives it.
#define EXPORTED(name) reinterpret_cast<decltype(&name)>(find(#name))
inline void* find(const char* name) {
#if defined(_WIN32)
  static const HMODULE library = LoadLibraryA(library_path);
  void* function = library ? reinterpret_cast<void*>(GetProcAddress(library, name)) : nullptr;
#else
  static void* const library = dlopen(library_path, RTLD_NOW);
  void* function = library ? dlsym(library, name) : nullptr;
#endif
  expect(function, library ? name + std::string(" is missing") : "it does not load", __LINE__);
  called.insert(name);
  return function;
}

// Every element must be within 64 roundings of the largest that is expected.
#define EXPECT_CLOSE(found, exact) expect_close(found, exact, #found, __LINE__)
template <class T, class U>
void expect_close(const std::vector<T>& found, const std::vector<U>& exact, const char* name,
                  int line) {
  double largest = 1;
  for (const double value : exact) largest = std::max(largest, std::abs(value));
  const double tolerance = 64 * std::numeric_limits<T>::epsilon() * largest;
  expect(found.size() == exact.size(), "the sizes differ", line);
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (std::abs(found[i] - exact[i]) <= tolerance) continue;
    char text[200];
    std::snprintf(text, sizeof text, "%s[%d] is %.9g, not %.9g", name, int(i), found[i], exact[i]);
    expect(false, text, line);
  }
  ++comparisons;
}

template <class T, class U>
void expect_close(const Each<T>& found, const Each<U>& exact, const char* name, int line) {
  for (int p = 0; p < kParameters; ++p)
    expect_close(found[p], exact[p], (name + ("[" + std::to_string(p) + "]")).c_str(), line);
}

// The two things that PyTorch's pool may do: run the chunks at the same time, or one by one.
using Chunk = void (*)(Index, Index, void*);

inline std::int32_t all_at_once(Index begin, Index end, Index, Chunk chunk, void* context) {
  std::vector<std::thread> others;
  for (Index i = begin + 1; i < end; ++i) others.emplace_back(chunk, i, i + 1, context);
  chunk(begin, begin + 1, context);
  for (std::thread& other : others) other.join();
  return 0;
}

inline std::int32_t last_to_first(Index begin, Index end, Index, Chunk chunk, void* context) {
  for (Index i = end; i > begin; --i) chunk(i - 1, i, context);
  return 0;
}
