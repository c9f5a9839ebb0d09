// The formats that weights are stored in. `FORMATS` in `formats.py` is the same table.
//
// A packed weight is a row of strips, each of `kStrip` columns. A strip is one cache line of header
// and then the lines of the weights. In a line each column has a 32-bit word, which holds
// `kPerWord` consecutive rows of it, the first in the lowest bits. All padding is zeros.
#pragma once

#include "memory.h"

namespace jaxnets {
namespace {

constexpr int kStrip = 16;  // whatever the instruction set: a cache line of words

constexpr Index round_up(Index count, Index multiple) {
  return ceil_div(count, multiple) * multiple;
}

namespace format {

// `Unsigned` holds the bits of one weight. The depth is padded to a multiple of `kRowGroup`.
template <class Unsigned, int kRowGroup>
struct Words {
  using Element = Unsigned;
  static constexpr int kPerWord = 4 / sizeof(Element);

  static constexpr Index lines(Index depth) { return round_up(depth, kRowGroup) / kPerWord; }
  // The size of a packed weight.
  static constexpr Index words(Index depth, Index width) {
    return round_up(width, kStrip) * (1 + lines(depth));
  }

  // One step of a tile: sum += the left operand's word, in every lane, times the weights.
  static JN_INLINE void accumulate(Vec& sum, const float* left, Vec weights) {
    multiply_add(sum, splat(*left), weights);
  }
};

// In each format of floats, widen(words, i) gives the exact values of the words' i-th weights.

struct Float32 : Words<uint32_t, 1> {
  static JN_INLINE Vec widen(Bits words, int) { return (Vec)words; }
};

// Float32 that is packed from bfloat16, or rounded to it on the way.
struct Rounded : Float32 {};

struct Bfloat16 : Words<uint16_t, 2> {
  static JN_INLINE Vec widen(Bits words, int i) {
    return (Vec)(i ? words & 0xffff0000 : words << 16);
  }
};

// `Bfloat16` as its dot product reads it: a row is a line of words, and the left operand has pairs
// too.
struct Pairs : Float32 {
  static JN_INLINE void accumulate(Vec& sum, const float* left, Vec weights) {
    multiply_add_pairs(sum, Bits{} + read<uint32_t>(left), (Bits)weights);
  }
};

struct Float16 : Words<uint16_t, 2> {
  static JN_INLINE Vec widen(Bits words, int i) {
    [[maybe_unused]] const Bits half = i ? words >> 16 : words & 0xffff;
#if defined(JN_AVX512)
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)half));
#elif defined(JN_AVX2)
    const __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i both = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)words, order), 0xd8);
    return _mm256_cvtph_ps(i ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both));
#elif defined(__aarch64__) && !defined(JAXNETS_LANES)
    return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)half)));
#else
    // Moves the exponent's bias from 15 to 127. Subnormals are converted as integers, since
    // arithmetic on a subnormal float32 may give zero.
    const Ints magnitude = (Ints)(half & 0x7fff);
    const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & 112 << 23);
    const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
    return (Vec)((Bits)(magnitude < 0x400 ? subnormal : normal) | half >> 15 << 31);
#endif
  }
};

// `gemm_int8.h` multiplies these, and says what their header holds. That of the others is zeros.
struct Int8 : Words<uint8_t, 8> {};

// A format's number is its position in `FORMATS`.
enum Number { kFloat32, kBfloat16, kFloat16, kInt8 };

// Calls f with the format of floats that has this number.
template <class F>
JN_INLINE void with_floats(int number, const F& f) {
  switch (number) {
    case kFloat32:
      return f(Float32{});
    case kBfloat16:
      return f(Bfloat16{});
    case kFloat16:
      return f(Float16{});
  }
}

}  // namespace format
}  // namespace
}  // namespace jaxnets
