// Loads and stores between memory (float32, bfloat16 or bool) and vectors. The forms that take a
// count touch only that many elements, fewer than a vector holds.
#pragma once

#include <cstring>

#include "call.h"
#include "simd.h"

namespace jaxnets {
namespace {

enum class Bfloat16 : uint16_t {};

using LooseVec = float __attribute__((vector_size(4 * kLanes), aligned(4)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <class V>
JN_INLINE V read(const void* p) {
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

// Reads up to eight bytes, little-endian, with two loads that may overlap.
JN_INLINE uint64_t read_word(const uint8_t* p, int bytes) {
  if (bytes >= 4) {
    return read<uint32_t>(p) | uint64_t{read<uint32_t>(p + bytes - 4)} << 8 * (bytes - 4);
  }
  if (bytes >= 2) return read<uint16_t>(p) | uint64_t{p[bytes - 1]} << 8 * (bytes - 1);
  return bytes ? p[0] : 0;
}

// Reads the first `bytes` of a V, and zeroes the rest. Up to 16 bytes are assembled in registers,
// because a wide load that follows narrow stores would stall.
template <class V>
JN_INLINE V read_part(const void* source, int bytes) {
  const auto* p = static_cast<const uint8_t*>(source);
  if constexpr (sizeof(V) <= 8) {
    const uint64_t word = read_word(p, bytes);
    return read<V>(&word);
  } else if constexpr (sizeof(V) == 16) {
    using Words = uint64_t __attribute__((vector_size(16)));
    return (V)(bytes > 8 ? Words{read<uint64_t>(p), read_word(p + 8, bytes - 8)}
                         : Words{read_word(p, bytes), 0});
  } else {
    V v{};
    std::memcpy(&v, p, bytes);
    return v;
  }
}

// Writes `count` elements in pieces of fixed size, because AVX2's masked store is very slow on AMD.
template <class T, class V>
JN_INLINE void write_part(T* p, V v, int count) {
  const auto* source = reinterpret_cast<const char*>(&v);
#pragma GCC unroll 4
  for (int piece = kLanes / 2; piece; piece /= 2) {
    if (count & piece) {
      std::memcpy(p, source, piece * sizeof(T));
      p += piece;
      source += piece * sizeof(T);
    }
  }
}

JN_INLINE Vec widen(Halves h) {
#if defined(JN_AVX512)
  return (Vec)((Bits)_mm512_cvtepu16_epi32((__m256i)h) << 16);
#elif defined(JN_AVX2)
  return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)h) << 16);
#else
  return (Vec)(__builtin_convertvector(h, Bits) << 16);
#endif
}

JN_INLINE Ints widen(Bytes b) {
#if defined(JN_AVX512)
  return (Ints)_mm512_cvtepu8_epi32((__m128i)b) > 0;
#elif defined(JN_AVX2)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)b)) > 0;
#else
  return __builtin_convertvector(b, Ints) > 0;
#endif
}

// The upper half of each lane is the nearest bfloat16, with ties to even. A NaN stays one.
JN_INLINE Bits in_upper_half(Vec v) {
  const Bits bits = (Bits)v;
  return (bits + 0x7fff + (bits >> 16 & 1)) | (Bits)(v != v);
}

JN_INLINE Halves narrow(Vec v) {
#if defined(JN_AVX512_BF16)
  return (Halves)_mm512_cvtneps_pbh(v);
#elif defined(JN_NEON_BF16)
  return (Halves)vcvt_bf16_f32((float32x4_t)v);
#elif defined(JN_AVX2)
  const __m256i rounded = (__m256i)(in_upper_half(v) >> 16);
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(rounded),
                                  _mm256_extracti128_si256(rounded, 1));
#else
  return __builtin_convertvector(in_upper_half(v) >> 16, Halves);
#endif
}

JN_INLINE Vec round_to_bfloat16(Vec v) {
#if defined(JN_AVX512_BF16) || defined(JN_NEON_BF16)
  return widen(narrow(v));
#else
  return (Vec)(in_upper_half(v) & 0xffff0000);
#endif
}

JN_INLINE float scalar(float x) { return x; }
JN_INLINE float scalar(Bfloat16 x) {
  const uint32_t bits = uint32_t(x) << 16;
  return read<float>(&bits);
}

JN_INLINE Vec load(const float* p) { return *reinterpret_cast<const LooseVec*>(p); }
JN_INLINE Vec load(const Bfloat16* p) { return widen(read<Halves>(p)); }
JN_INLINE Ints load(const bool* p) { return widen(read<Bytes>(p)); }

JN_INLINE void store(float* p, Vec v) { *reinterpret_cast<LooseVec*>(p) = v; }
JN_INLINE void store(Bfloat16* p, Vec v) {
  const Halves h = narrow(v);
  std::memcpy(p, &h, sizeof h);
}

JN_INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }  // to L2

// Prefetches for a sequential pass, since the hardware prefetcher stops at the end of each page.
JN_INLINE void prefetch_ahead(const float* p) { __builtin_prefetch(p + 512); }

// Unlike an ordinary store, this does not first read the cache line. `p` must be aligned.
JN_INLINE void store_nontemporal(float* p, Vec v) {
#if defined(JN_AVX512)
  _mm512_stream_ps(p, v);
#elif defined(JN_AVX2)
  _mm256_stream_ps(p, v);
#else
  store(p, v);
#endif
}
// The bfloat16 kernels are compute-bound, so they use ordinary stores.
JN_INLINE void store_nontemporal(Bfloat16* p, Vec v) { store(p, v); }

#ifdef JN_AVX512

JN_INLINE __mmask16 first_lanes(int count) { return (1u << count) - 1; }
JN_INLINE Vec load(const float* p, int count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), p);
}
JN_INLINE Vec load(const Bfloat16* p, int count) {
  return widen((Halves)_mm256_maskz_loadu_epi16(first_lanes(count), p));
}
JN_INLINE Ints load(const bool* p, int count) {
  return widen((Bytes)_mm_maskz_loadu_epi8(first_lanes(count), p));
}
JN_INLINE void store(float* p, Vec v, int count) {
  _mm512_mask_storeu_ps(p, first_lanes(count), v);
}
JN_INLINE void store(Bfloat16* p, Vec v, int count) {
  _mm256_mask_storeu_epi16(p, first_lanes(count), (__m256i)narrow(v));
}

#else

// Without masked moves these have several branches, and inlining them all makes the kernels slow to
// compile. So they are called for bfloat16, and for every type with SSE2, which few machines need.
#define JN_CALLED [[maybe_unused]] __attribute__((noinline))
#if defined(__SSE2__) && !defined(JN_AVX2)
#define JN_PARTIAL JN_CALLED
#else
#define JN_PARTIAL JN_INLINE
#endif

JN_PARTIAL Vec load(const float* p, int count) {
#ifdef JN_AVX2
  return _mm256_maskload_ps(p, (__m256i)(lane_numbers() < count));
#else
  return read_part<Vec>(p, 4 * count);
#endif
}
JN_CALLED Vec load(const Bfloat16* p, int count) { return widen(read_part<Halves>(p, 2 * count)); }
JN_PARTIAL Ints load(const bool* p, int count) { return widen(read_part<Bytes>(p, count)); }
JN_PARTIAL void store(float* p, Vec v, int count) { write_part(p, v, count); }
JN_CALLED void store(Bfloat16* p, Vec v, int count) { write_part(p, narrow(v), count); }

#endif

// Consecutive values of float32 or bfloat16.
struct Floats {
  Floats(const float* data) : data(data), is_bfloat16(false) {}
  Floats(const Array& array) : data(array.data), is_bfloat16(array.dtype == DType::kBfloat16) {}

  Floats operator+(Index count) const {
    Floats later = *this;
    later.data = static_cast<const char*>(data) + count * (is_bfloat16 ? 2 : 4);
    return later;
  }
  const float* in_float32() const { return static_cast<const float*>(data); }

  // Calls f with a pointer to the values' own type.
  template <class F>
  JN_INLINE void visit(const F& f) const {
    is_bfloat16 ? f(static_cast<const Bfloat16*>(data)) : f(in_float32());
  }

  const void* data;
  bool is_bfloat16;
};

// The data of an array that has the element type of `like`.
template <class T>
JN_INLINE T* data_like(const T* /*like*/, const Array& array) {
  return static_cast<T*>(array.data);
}

JN_INLINE float* floats(const Array& array) { return static_cast<float*>(array.data); }

}  // namespace
}  // namespace jaxnets
