// A vector of floats as wide as the instruction set, and its arithmetic. Written in the vector
// extensions of GCC and Clang, so one source gives SSE2, AVX2, AVX-512 and NEON.
#pragma once

#include <cstdint>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define JN_INLINE inline __attribute__((always_inline))
#define JN_LAMBDA __attribute__((always_inline))

namespace jaxnets {
namespace {

// JAXNETS_LANES overrides the width, to test 16-lane code on a machine without AVX-512.
#if defined(JAXNETS_LANES)
constexpr int kLanes = JAXNETS_LANES;
#elif defined(__AVX512F__)
#define JN_AVX512
constexpr int kLanes = 16;
#elif defined(__AVX2__)
#define JN_AVX2
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Whether products use the dot product of bfloat16, which multiplies pairs of values in each lane.
#ifdef JAXNETS_BFLOAT16_ONLY
constexpr bool kPairs = true;
#if defined(JN_AVX512)
#define JN_AVX512_BF16
#elif defined(__aarch64__) && !defined(JAXNETS_LANES)
#define JN_NEON_BF16
#endif
#else
constexpr bool kPairs = false;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // also comparisons: 0 or -1
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInf = __builtin_inff();
constexpr float kNan = __builtin_nanf("");

template <class T>
constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T greater(T a, T b) {
  return a > b ? a : b;
}
template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class Indices>
struct Unrolled;
template <int... kIndices>
struct Unrolled<std::integer_sequence<int, kIndices...>> {
  template <class F>
  JN_INLINE void operator()(const F& f) const {
    (void(f(kIndices)), ...);
  }
};

// repeat<n>(f) calls f(0) ... f(n - 1), each with a constant, so that small arrays stay in
// registers. It is a single call deep, because GCC optimises inlined code again at every level.
template <int kCount>
constexpr Unrolled<std::make_integer_sequence<int, kCount>> repeat{};

// Left to itself, GCC reorders a tile's arithmetic until it runs out of AVX2's 16 registers, or
// reloads an operand for each use. The next two functions prevent that with inline assembly.

// Forces the value to be in a register at this point.
template <class V>
JN_INLINE void pin_to_register([[maybe_unused]] V& v) {
#if defined(JN_AVX2) || defined(JN_AVX512)
  asm volatile("" : "+v"(v));
#endif
}

// sum += a * b, rounded in the same way at every call: it is fused wherever the processor can.
JN_INLINE void multiply_add(Vec& sum, Vec a, Vec b) {
#if defined(JN_AVX2) || defined(JN_AVX512)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__aarch64__)
  sum = (Vec)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
#elif defined(__FP_FAST_FMAF)
  for (int i = 0; i < kLanes; ++i) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
#else
  sum += a * b;
#endif
}

// The same for lanes that each hold two bfloat16: both of their products are added.
JN_INLINE void multiply_add_pairs(Vec& sum, Bits a, Bits b) {
#if defined(JN_AVX512_BF16)
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(JN_NEON_BF16)
  sum = (Vec)vbfdotq_f32((float32x4_t)sum, (bfloat16x8_t)a, (bfloat16x8_t)b);
#else
  sum += (Vec)(a & 0xffff0000) * (Vec)(b & 0xffff0000);
  sum += (Vec)(a << 16) * (Vec)(b << 16);
#endif
}

// Hides where a pointer came from. In a loop, GCC would otherwise keep and advance a pointer of its
// own for each of the many places that are reached from this one.
template <class T>
JN_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

JN_INLINE Vec splat(float x) { return x - Vec{}; }

JN_INLINE Ints lane_numbers() {
  alignas(64) static constexpr int32_t kNumbers[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                     8, 9, 10, 11, 12, 13, 14, 15};
  return *reinterpret_cast<const Ints*>(kNumbers);
}

// `larger` and `smaller` return `b` where either argument is NaN.
JN_INLINE Vec larger(Vec a, Vec b) {
#if defined(JN_AVX512)
  return _mm512_max_ps(a, b);
#elif defined(JN_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

JN_INLINE Vec smaller(Vec a, Vec b) {
#if defined(JN_AVX512)
  return _mm512_min_ps(a, b);
#elif defined(JN_AVX2)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

// Exchanges each lane with the one `kDistance` away.
template <int kDistance>
JN_INLINE Vec swap_lanes(Vec v) {
#ifdef __clang__
  Vec swapped;
  for (int i = 0; i < kLanes; ++i) swapped[i] = v[i ^ kDistance];
  return swapped;
#else
  return __builtin_shuffle(v, lane_numbers() ^ kDistance);
#endif
}

// `kWidth` lanes from a, then the next from b, and so on.
template <int kWidth>
JN_INLINE Vec interleave(Vec a, Vec b) {
#ifdef __clang__
  return (lane_numbers() & kWidth) == 0 ? a : b;
#else
  return __builtin_shuffle(a, b, lane_numbers() + (lane_numbers() & kWidth) * (kLanes / kWidth));
#endif
}

// exp(x) = power * exp(r), and exp(r) is about 1 + r + high * r^2.
struct ExpParts {
  Vec power, r, high;
};

JN_INLINE ExpParts exp_parts(Vec x) {
  // Adding this rounds to an integer and leaves 2^n's biased exponent in the low bits.
  constexpr float kRound = 12582912.0f + 127.0f;
  x = larger(splat(-88.0f), x);
  const Vec rounded = x * 1.44269504f + kRound;
  const Vec n = rounded - kRound;
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  const Vec r = x - n * 0.693147182f;
#else
  const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // the first product is exact
#endif
  // The minimax polynomial on [-ln 2 / 2, ln 2 / 2] that is exactly 1 at 0.
  const Vec high =
      (r * 0.00829028338f + 0.0418980978f) * (r * r) + (r * 0.166676372f + 0.499991477f);
  return {(Vec)((Bits)rounded << 23), r, high};
}

// exp(x) for x <= 88, to about 2e-7; 0 below -87.7. NaN stays NaN.
JN_INLINE Vec exp_bounded(Vec x) {
  const auto [power, r, high] = exp_parts(x);
  return (high * (r * r) + (r * 0.999999702f + 1.0f)) * power;
}

JN_INLINE Vec exp(Vec x) { return exp_bounded(smaller(splat(89.0f), x)); }

// exp(x) - 1 for x <= 88, with its relative accuracy kept near 0.
JN_INLINE Vec expm1_bounded(Vec x) {
  const auto [power, r, high] = exp_parts(x);
  return (high * (r * r) + r * 0.999999702f) * power + (power - 1.0f);
}

// log(x) for x that is zero, normal and positive, infinite or NaN.
JN_INLINE Vec log(Vec x) {
  constexpr uint32_t kRootHalf = 0x3f3504f3;
  const Ints exponent = (Ints)((Bits)x - kRootHalf) >> 23;
  const Vec m = (Vec)((Bits)x - ((Bits)exponent << 23));  // in [sqrt(1/2), sqrt(2))
  const Vec s = (m - 1.0f) / (m + 1.0f), s2 = s * s;      // log m = 2 atanh s
  const Vec series = (((s2 * (2.0f / 9) + 2.0f / 7) * s2 + 2.0f / 5) * s2 + 2.0f / 3) * s2 + 2.0f;
  const Vec y = __builtin_convertvector(exponent, Vec) * 0.693147182f + s * series;
  return x == 0.0f ? splat(-kInf) : x < kInf ? y : x;
}

JN_INLINE Vec sqrt(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// The monoids that reductions use.

struct Sum {
  static constexpr float kIdentity = 0.0f;
  static JN_INLINE Vec combine(Vec a, Vec b) { return a + b; }
};

struct Max {
  static constexpr float kIdentity = -kInf;
  static JN_INLINE Vec combine(Vec a, Vec b) { return (Vec)((Ints)larger(a, b) | (a != a)); }
};

// May lose a NaN: for shifting exponents, where the NaN reaches the sum anyway.
struct QuickMax {
  static constexpr float kIdentity = -kInf;
  static JN_INLINE Vec combine(Vec a, Vec b) { return larger(a, b); }
};

// Combines the lanes that are a multiple of `kDistance` apart.
template <class Monoid, int kDistance>
JN_INLINE Vec combine_apart(Vec v) {
  if constexpr (kDistance == kLanes) {
    return v;
  } else {
    return combine_apart<Monoid, 2 * kDistance>(Monoid::combine(v, swap_lanes<kDistance>(v)));
  }
}

template <class Monoid>
JN_INLINE float combine_lanes(Vec v) {
  return combine_apart<Monoid, 1>(v)[0];
}

// Combines pairs of lanes `kDistance` apart: a's into the lower lane, and b's into the higher.
template <class Monoid, int kDistance>
JN_INLINE Vec combine_pairs(Vec a, Vec b) {
  return Monoid::combine(interleave<kDistance>(a, b),
                         swap_lanes<kDistance>(interleave<kDistance>(b, a)));
}

// Lane k of the result is combine_lanes(v[k]), for k below 4.
template <class Monoid>
JN_INLINE Vec combine_lanes_of_four(const Vec* v) {
  return combine_apart<Monoid, 4>(combine_pairs<Monoid, 2>(combine_pairs<Monoid, 1>(v[0], v[1]),
                                                           combine_pairs<Monoid, 1>(v[2], v[3])));
}

}  // namespace
}  // namespace jaxnets
