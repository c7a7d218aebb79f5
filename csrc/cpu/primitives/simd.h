// The vector type of this build. All that depends on the instruction set is in this file.
//
// Each instruction set is compiled into a shared library of its own, so the linker can never
// hand an AVX-512 copy of an inline function to the portable build.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "memory.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace pathnet {

// PATHNET_LANES=16 runs the AVX-512 tiling on a CPU that lacks the instructions.
#if defined(PATHNET_LANES)
constexpr int kLanes = PATHNET_LANES;
#elif defined(__AVX512F__)
#define PATHNET_AVX512
constexpr int kLanes = 16;
#elif defined(__AVX2__)
#define PATHNET_AVX2
constexpr int kLanes = 8;
#elif defined(__SSE2__)
#define PATHNET_SSE2
constexpr int kLanes = 4;
#elif defined(__aarch64__)
#define PATHNET_NEON
constexpr int kLanes = 4;
#else
constexpr int kLanes = 4;
#endif

#if defined(PATHNET_NEON)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#endif

constexpr int kLine = 16;  // floats in a cache line
constexpr int kWord = 16;  // samples that the saved layouts keep together

constexpr Index word_of(Index sample) { return static_cast<std::uint64_t>(sample) / kWord; }
constexpr Index place_in_word(Index sample) { return static_cast<std::uint64_t>(sample) % kWord; }

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = std::int32_t __attribute__((vector_size(4 * kLanes)));
using DoubleVec = double __attribute__((vector_size(4 * kLanes)));

template <class T>
using VecOf = std::conditional_t<std::is_same_v<T, double>, DoubleVec, Vec>;

PATHNET_INLINE Vec splat(float value) { return value - Vec{}; }

PATHNET_INLINE Vec load(In from) {
  Vec v;
  std::memcpy(&v, reach(from, kLanes), sizeof v);
  return v;
}

PATHNET_INLINE void store(Out to, Vec v) { std::memcpy(reach(to, kLanes), &v, sizeof v); }

// Keeps the optimiser from loading a value anew for each use.
PATHNET_INLINE Vec in_register(Vec v) {
#if defined(PATHNET_AVX512) || defined(PATHNET_AVX2)
  asm("" : "+v"(v));
#endif
  return v;
}

// All ones in the first `count` lanes.
PATHNET_INLINE IntVec first_lanes(Index count) {
  IntVec lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  return lane < static_cast<std::int32_t>(count);
}

// Reads at most `count` > 0 floats, and zeros the other lanes.
PATHNET_INLINE Vec load(In from, Index count) {
  if (count >= kLanes) return load(from);
#if defined(PATHNET_AVX512)
  return _mm512_maskz_loadu_ps((1u << count) - 1, reach(from, count));
#elif defined(PATHNET_AVX2)
  return _mm256_maskload_ps(reach(from, count), (__m256i)first_lanes(count));
#else
  Vec v{};
  for (Index i = 0; i < count; ++i) v[i] = from[i];
  return v;
#endif
}

// Writes at most `count` > 0 floats.
PATHNET_INLINE void store(Out to, Vec v, Index count) {
  if (count >= kLanes) return store(to, v);
#if defined(PATHNET_AVX512)
  _mm512_mask_storeu_ps(reach(to, count), (1u << count) - 1, v);
#elif defined(PATHNET_AVX2)
  _mm256_maskstore_ps(reach(to, count), (__m256i)first_lanes(count), v);
#else
  for (Index i = 0; i < count; ++i) to[i] = v[i];
#endif
}

// In each group of four lanes: two lanes of a and two of b, as `Pick` lists them (4 is b's first).
template <int... Pick, std::size_t... Lane>
PATHNET_INLINE Vec mix_quads(Vec a, Vec b, std::index_sequence<Lane...>) {
  constexpr int kPick[] = {Pick...};
  return Vec{(kPick[Lane % 4] < 4 ? a : b)[Lane / 4 * 4 + kPick[Lane % 4] % 4]...};
}

// columns[c][lane] = row[lane][t + c]. The loads do the moves that cross groups of four lanes.
PATHNET_INLINE void load_columns(const In (&row)[kLanes], Index t, Vec (&columns)[4]) {
  const auto quad = [&](int r) PATHNET_INLINED { return reach(row[r] + t, 4); };
  Vec q[4];
  for (int r = 0; r < 4; ++r) {
#if defined(PATHNET_AVX512)
    q[r] = _mm512_zextps128_ps512(_mm_loadu_ps(quad(r)));
    q[r] = _mm512_insertf32x4(q[r], _mm_loadu_ps(quad(r + 4)), 1);
    q[r] = _mm512_insertf32x4(q[r], _mm_loadu_ps(quad(r + 8)), 2);
    q[r] = _mm512_insertf32x4(q[r], _mm_loadu_ps(quad(r + 12)), 3);
#elif defined(PATHNET_AVX2)
    q[r] = _mm256_set_m128(_mm_loadu_ps(quad(r + 4)), _mm_loadu_ps(quad(r)));
#else
    for (int i = 0; i < kLanes; i += 4)
      std::memcpy(reinterpret_cast<float*>(&q[r]) + i, quad(r + i), 4 * sizeof(float));
#endif
  }
  constexpr std::make_index_sequence<kLanes> kAll;
  const Vec low01 = mix_quads<0, 4, 1, 5>(q[0], q[1], kAll);
  const Vec low23 = mix_quads<0, 4, 1, 5>(q[2], q[3], kAll);
  const Vec high01 = mix_quads<2, 6, 3, 7>(q[0], q[1], kAll);
  const Vec high23 = mix_quads<2, 6, 3, 7>(q[2], q[3], kAll);
  columns[0] = mix_quads<0, 1, 4, 5>(low01, low23, kAll);
  columns[1] = mix_quads<2, 3, 6, 7>(low01, low23, kAll);
  columns[2] = mix_quads<0, 1, 4, 5>(high01, high23, kAll);
  columns[3] = mix_quads<2, 3, 6, 7>(high01, high23, kAll);
}

// One bit for each lane that ReLU lets through. As in PyTorch, that includes NaN.
PATHNET_INLINE unsigned active_bits(Vec z) {
#if defined(PATHNET_AVX512)
  return _mm512_cmp_ps_mask(z, Vec{}, _CMP_NLE_UQ);
#elif defined(PATHNET_AVX2)
  return _mm256_movemask_ps(_mm256_cmp_ps(z, Vec{}, _CMP_NLE_UQ));
#elif defined(PATHNET_SSE2)
  return _mm_movemask_ps(_mm_cmpnle_ps(z, Vec{}));
#elif defined(PATHNET_NEON)
  return vaddvq_s32((int32x4_t)(IntVec{1, 2, 4, 8} & ~(z <= 0)));
#else
  unsigned bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= unsigned{!(z[i] <= 0)} << i;
  return bits;
#endif
}

// `value` in the lanes where z is active, and zero in the others.
// On x86 it shares its comparison with `active_bits`.
PATHNET_INLINE Vec where_active(Vec z, Vec value) {
#if defined(PATHNET_AVX512)
  return _mm512_maskz_mov_ps(active_bits(z), value);
#elif defined(PATHNET_AVX2)
  return _mm256_and_ps(_mm256_cmp_ps(z, Vec{}, _CMP_NLE_UQ), value);
#elif defined(PATHNET_SSE2)
  return _mm_and_ps(_mm_cmpnle_ps(z, Vec{}), value);
#else
  return (Vec)((IntVec)value & ~(z <= 0));
#endif
}

// relu(z), which keeps NaN: x86's maximum is its second operand unless the first is greater.
#if defined(PATHNET_AVX512)
PATHNET_INLINE Vec rectified(Vec z) { return _mm512_maskz_max_ps(0xffff, Vec{}, z); }
PATHNET_INLINE DoubleVec rectified(DoubleVec z) {
  return _mm512_maskz_max_pd(0xff, DoubleVec{}, z);
}
#elif defined(PATHNET_AVX2)
PATHNET_INLINE Vec rectified(Vec z) { return _mm256_max_ps(Vec{}, z); }
PATHNET_INLINE DoubleVec rectified(DoubleVec z) { return _mm256_max_pd(DoubleVec{}, z); }
#else
template <class V>
PATHNET_INLINE V rectified(V z) {
  return z <= 0 ? V{} : z;
}
#endif

PATHNET_INLINE Vec magnitude(Vec v) { return (Vec)((IntVec)v & INT32_MAX); }

// One bit for each lane that is not zero, which includes NaN.
PATHNET_INLINE unsigned nonzero_bits(Vec v) { return active_bits(magnitude(v)); }

// scale * sign(v), which is 0 for 0 and NaN. It reads the bits, so a denormal keeps its sign.
PATHNET_INLINE Vec times_sign(Vec scale, Vec v) {
  const IntVec one = ((IntVec)v & INT32_MIN) | (IntVec)splat(1);
  return scale * (Vec)(one & ((IntVec)magnitude(v) > 0) & (v == v));
}

PATHNET_INLINE Vec root(Vec v) {
#if defined(PATHNET_AVX512)
  return _mm512_maskz_sqrt_ps(0xffff, v);
#elif defined(PATHNET_AVX2)
  return _mm256_sqrt_ps(v);
#elif defined(PATHNET_SSE2)
  return _mm_sqrt_ps(v);
#elif defined(PATHNET_NEON)
  return (Vec)vsqrtq_f32((float32x4_t)v);
#else
  for (int i = 0; i < kLanes; ++i) v[i] = std::sqrt(v[i]);
  return v;
#endif
}

PATHNET_INLINE float sum_lanes(Vec v) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  Quad q = quads[0];
  for (int i = 1; i < kLanes / 4; ++i) q += quads[i];
  return (q[0] + q[2]) + (q[1] + q[3]);
}

// Lanes `Step` apart are added. A lane whose number has that bit gets b's sum, and the others a's.
template <int Step, std::size_t... Lane>
PATHNET_INLINE Vec fold_lanes(Vec a, Vec b, std::index_sequence<Lane...>) {
  return Vec{(Lane & Step ? b[Lane ^ Step] : a[Lane])...} +
         Vec{(Lane & Step ? b[Lane] : a[Lane ^ Step])...};
}

// Lane i is the sum of the lanes of vectors[i]. That is far cheaper than sum_lanes on each.
template <int Count = kLanes>
PATHNET_INLINE Vec sum_each(Ptr<const Vec> vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    return fold_lanes<Count / 2>(sum_each<Count / 2>(vectors),
                                 sum_each<Count / 2>(vectors + Count / 2),
                                 std::make_index_sequence<kLanes>{});
  }
}

// Dead weights and Adam's moments decay into denormals, which cost up to 150 cycles apiece.
class FlushDenormals {
#if defined(__SSE2__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#elif defined(__aarch64__)
 public:
  FlushDenormals() { set_control(saved_ | kFlushToZero); }
  ~FlushDenormals() { set_control(saved_); }

 private:
  static constexpr std::uint64_t kFlushToZero = 1 << 24;  // both operands and results

  static std::uint64_t control() {
    std::uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_control(std::uint64_t bits) {
    asm volatile("msr fpcr, %0" ::"r"(bits) : "memory");
  }

  std::uint64_t saved_ = control();
#endif
};

}  // namespace pathnet
