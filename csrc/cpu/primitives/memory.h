// Pointers and scratch memory that know their size.
//
// The routes reach each array, their own and the caller's, through a Ptr. In a release build it is
// a plain pointer. With PATHNET_CHECKED it carries its array's bounds, any access past them aborts,
// and fresh scratch memory holds NaN. ASan cannot do this: it sees neither an overrun from one
// member of a struct into the next, nor one into the next thread's part of a buffer. The norm's
// subgradient and the proximal step use plain pointers, since they also compile for CUDA.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <type_traits>
#include <utility>

#include "../../abi.h"

#define PATHNET_INLINED __attribute__((always_inline))  // for a lambda
#define PATHNET_INLINE inline PATHNET_INLINED
#define PATHNET_NOINLINE __attribute__((noinline))

namespace pathnet {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

#if defined(PATHNET_CHECKED)
constexpr bool kChecked = true;

[[noreturn]] __attribute__((noinline, cold)) inline void trap(Index first, Index count,
                                                              Index size) {
  std::fprintf(stderr, "pathnet: access to %lld elements from %lld on, in an array of %lld\n",
               static_cast<long long>(count), static_cast<long long>(first),
               static_cast<long long>(size));
  std::abort();
}

template <class T>
struct Ptr {
  T* array = nullptr;
  Index size = 0, at = 0;

  operator Ptr<const T>() const { return {array, size, at}; }
  explicit operator bool() const { return array; }
  Ptr operator+(Index offset) const { return {array, size, at + offset}; }
  T& operator[](Index i) const { return *reach(*this + i, 1); }
};

template <class T>
PATHNET_INLINE Ptr<T> bounded(T* array, Index size) {
  return {array, array ? size : 0, 0};
}

template <class T>
PATHNET_INLINE Ptr<T> narrowed(Ptr<T> from, Index count) {
  return {from.array + from.at, from.at < 0 ? 0 : std::min(count, from.size - from.at), 0};
}

PATHNET_INLINE void check_range(Index first, Index count, Index size) {
  if (first < 0 || first + count > size) trap(first, count, size);
}

template <class T>
PATHNET_INLINE T* reach(Ptr<T> from, Index count) {
  check_range(from.at, count, from.size);
  return from.array + from.at;
}

template <int Locality, class T>
PATHNET_INLINE void prefetch(Ptr<T>) {}
#else
constexpr bool kChecked = false;

template <class T>
using Ptr = T*;

// The start of an array of `size` elements, or null.
template <class T>
PATHNET_INLINE Ptr<T> bounded(T* array, Index /*size*/) {
  return array;
}

// The same place, from which only the next `count` elements may be accessed.
template <class T>
PATHNET_INLINE Ptr<T> narrowed(Ptr<T> from, Index /*count*/) {
  return from;
}

// States that `count` items from `first` on lie among `size`.
PATHNET_INLINE void check_range(Index /*first*/, Index /*count*/, Index /*size*/) {}

// A raw pointer, through which `count` elements will be accessed.
template <class T>
PATHNET_INLINE T* reach(Ptr<T> from, Index /*count*/) {
  return from;
}

// May point anywhere.
template <int Locality, class T>
PATHNET_INLINE void prefetch(Ptr<T> at) {
  __builtin_prefetch(at, 0, Locality);
}
#endif

// The same value, but the optimiser cannot fold what made it into what uses it.
template <class T>
PATHNET_INLINE T opaque(T value) {
  if constexpr (!kChecked) asm("" : "+r"(value));
  return value;
}

using In = Ptr<const float>;
using Out = Ptr<float>;

template <class T>
PATHNET_INLINE void zero(Ptr<T> to, Index count) {
  std::memset(reach(to, count), 0, count * sizeof(T));
}

PATHNET_INLINE void copy(In from, Index count, Out to) {
  std::memcpy(reach(to, count), reach(from, count), count * sizeof(float));
}

// Scratch memory of a fixed size, on the stack or inside an object.
template <class T, Index Size>
struct alignas(64) Array {
  PATHNET_INLINE Ptr<T> get() { return bounded(items, Size); }
  PATHNET_INLINE Ptr<const T> get() const { return bounded(items, Size); }
  PATHNET_INLINE T& operator[](Index i) { return get()[i]; }
  PATHNET_INLINE const T& operator[](Index i) const { return get()[i]; }

  T items[Size];
};

// Uninitialised scratch memory. Allocate it before the threads start and before any weight
// changes: std::bad_alloc can then reach the caller, and nothing is half done.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index size)
      : data_(size ? static_cast<T*>(::operator new(size * sizeof(T), kAlign)) : nullptr),
        size_(size) {
    if (kChecked && size) std::memset(static_cast<void*>(data_), 0xff, size * sizeof(T));
  }
  Buffer(Buffer&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}
  ~Buffer() { ::operator delete(data_, kAlign); }

  PATHNET_INLINE Ptr<T> get() const { return bounded(data_, size_); }
  PATHNET_INLINE T& operator[](Index i) const { return get()[i]; }

 private:
  static constexpr std::align_val_t kAlign{64};
  T* data_;
  Index size_;
};

// An array for each thread. No two share a cache line.
template <class T>
class PerThread {
 public:
  PerThread(Index size, int threads)
      : size_(size), pitch_(round_up(size, 64)), all_(pitch_ * threads) {}

  Ptr<T> operator[](int thread) const {
    return bounded(reach(all_.get() + thread * pitch_, size_), size_);
  }

 private:
  Index size_, pitch_;
  Buffer<T> all_;
};

}  // namespace pathnet
