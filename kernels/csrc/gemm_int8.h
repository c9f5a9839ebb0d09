// Tiles that multiply by int8 weights. `int8_product` in `formats.py` defines the arithmetic.
//
// Each row of the input is rounded to bytes with its own step and zero point. A 32-bit lane then
// multiplies four of its bytes by four weights of one column. The sums are exact integers, so every
// instruction set gives the same ones, and a tile scales them to floats while they are in
// registers.
#pragma once

#include "gemm.h"

namespace jaxnets {
namespace {

#ifdef __aarch64__
constexpr int kByteOffset = -128;  // NEON multiplies signed bytes only
#else
constexpr int kByteOffset = 0;
#endif

// x86's products of 16-bit lanes and of bytes, each summed in pairs.
#if defined(JN_AVX512)
#define JN_X86(name, a, b) (Ints) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif defined(JN_AVX2)
#define JN_X86(name, a, b) (Ints) _mm256_##name((__m256i)(a), (__m256i)(b))
#elif defined(__SSE2__) && !defined(JAXNETS_LANES)
#define JN_X86(name, a, b) (Ints) _mm_##name((__m128i)(a), (__m128i)(b))
#endif

// Returns `sums` plus, in each lane, the four products of input bytes `a` with the weights `w`.
JN_INLINE Ints dot(Ints sums, Ints a, Ints w) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)w);
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)w);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)w);
#elif defined(__aarch64__)
  const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)w));
  const int16x8_t high = vmull_high_s8((int8x16_t)a, (int8x16_t)w);
  return sums + (Ints)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
#elif defined(JN_X86)
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  return sums + JN_X86(madd_epi16, a & 0x00ff00ff, ((Shorts)w << 8) >> 8) +
         JN_X86(madd_epi16, a >> 8 & 0x00ff00ff, (Shorts)w >> 8);
#else
  repeat<4>([&](int i) JN_LAMBDA {
    sums += (a >> 8 * i & 255) * ((Ints)((Bits)w << (24 - 8 * i)) >> 24);
  });
  return sums;
#endif
}

#if (defined(JN_AVX2) || defined(JN_AVX512)) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kHasShortDot = true;

// Does two `dot`s in half the time. It adds four products in 16 bits, so the weights must be
// bounded as `quantize_columns` in `formats.py` bounds them.
// In assembly, since GCC copies and spills the sums of a tile that uses intrinsics.
JN_INLINE void add_short_dot(Ints& sums, const Ints* a, const Ints* w) {
  static constexpr Ints kOnes = Ints{} + 0x00010001;
  Ints first, second;
  asm volatile(
      "vpmaddubsw %5, %3, %1\n"
      "vpmaddubsw %6, %4, %2\n"
      "vpaddw %2, %1, %1\n"
      "vpmaddwd %7, %1, %1\n"
      "vpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(first), "=&v"(second)
      : "v"(a[0]), "v"(a[1]), "v"(w[0]), "v"(w[1]), "m"(kOnes));
}
#else
constexpr bool kHasShortDot = false;
JN_INLINE void add_short_dot(Ints&, const Ints*, const Ints*) {}
#endif

JN_INLINE bool any(Ints lanes) {
  return combine_lanes<Sum>(__builtin_convertvector(lanes, Vec)) != 0.0f;
}

constexpr float kRound = 12582912.0f;  // adding this leaves the nearest integer in the low bits

JN_INLINE Bytes low_bytes(Ints v) {
#ifdef JN_AVX2
  const __m256i firsts = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  return (Bytes)_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(firsts), _mm256_extracti128_si256(firsts, 1)));
#else
  return __builtin_convertvector(v, Bytes);
#endif
}

// Rows of the input as bytes: x is about (byte - zero) * step. With `paired` (16-bit inputs), each
// row is followed by its quantised rounding error, and the two rows' results are added.
struct QuantizedRows {
  struct Scaling {
    float step;
    int32_t zero;
  };
  RowsOf<uint8_t> bytes;
  Scaling* scalings;
  bool paired;

  QuantizedRows from(Index row) const {
    return {bytes.from(row << paired), scalings + (row << paired), paired};
  }

  void set(Index row, const float* x, Index depth) const {
    Vec low{}, high{};
    Ints is_nan{};
    for_vectors(depth, [&](auto at) JN_LAMBDA {
      const Vec v = at(x);
      low = smaller(v, low), high = larger(v, high), is_nan |= v != v;
    });
    const float below = combine_lanes<QuickMax>(-low), above = combine_lanes<QuickMax>(high);
    const float half_range = greater(0.5f * below + 0.5f * above, 1e-30f);
    const float gain = 127.5f / half_range, zero = __builtin_rintf(below * gain);
    const bool finite = !any(is_nan) && half_range < kInf;
    const int32_t offset = finite ? int32_t(zero) + kByteOffset : 0;
    row <<= paired;
    scalings[row] = {finite ? 1.0f / gain : kNan, offset};
    if (paired) scalings[row + 1] = {1.0f / gain / 254, 128 + kByteOffset};
    uint8_t *const out = bytes[row], *const rest = paired ? bytes[row + 1] : nullptr;
    for_vectors(depth, [=](auto at) JN_LAMBDA {
      const auto put = [=](uint8_t* to, Vec rounded, int32_t offset) JN_LAMBDA {
        const Bytes narrow = low_bytes((Ints)rounded + offset);
        std::memcpy(to + at.offset, &narrow, sizeof narrow);
      };
      const Vec scaled = at(x) * gain;
      const Vec rounded = larger(splat(-zero), smaller(splat(255.0f - zero), scaled)) + kRound;
      put(out, rounded, offset);
      if (rest) put(rest, (scaled - (rounded - kRound)) * 254 + kRound, 128 + kByteOffset);
    });
  }
};

// Packed int8 weights, `depth` by `width`. A column's word in the header is twice the sum of its
// weights, plus one if they are too large for `add_short_dot`.
class Int8Matrix {
 public:
  using Left = QuantizedRows;

  // `bias` and `scale` are padded to whole vectors.
  Int8Matrix(Index depth, Index width, float* storage, const float* bias, const float* scale)
      : depth(depth),
        width(width),
        data_(storage),
        strip_floats_(format::Int8::words(depth, kStrip)),
        bias_(bias),
        scale_(scale) {}

  // Returns the header of the vector of columns that has its header at `top`.
  static Ints header(const float* top, Index depth) {
    using Signed = int8_t __attribute__((vector_size(4 * kLanes)));
    using Unsigned = uint8_t __attribute__((vector_size(4 * kLanes)));
    using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
    Ints total{}, unbounded{};
    for (Index k = 0; k < depth; k += 8) {
      // A 16-bit lane sums the four weights that `add_short_dot` multiplies by bytes in it.
      Pairs above{}, below{};
      repeat<2>([&](int) JN_LAMBDA {
        const Signed w = (Signed)load(top += kStrip);
        const Pairs positive = (Pairs)(w & (w > 0)), negative = (Pairs)(-(Unsigned)(w & (w < 0)));
        above += (positive & 255) + (positive >> 8), below += (negative & 255) + (negative >> 8);
      });
      unbounded |= (Ints)((above > 128) | (below > 128));
      const Bits sums = (Bits)(above - below);
      total += ((Ints)(sums << 16) >> 16) + ((Ints)sums >> 16);
    }
    return 2 * total - (unbounded != 0);
  }

  // out = a @ (this * scale) + bias
  void multiply_block(Left a, Index rows, ListedRows<float> out) const {
    const auto run = [&](int height, Tiles group) {
      group.row <<= a.paired;
      of_height<kRows>(height << a.paired, a, out, group);
    };
    a.paired ? for_tiles<kRows / 2>(rows, 0, width, run) : for_tiles<kRows>(rows, 0, width, run);
  }

  const Index depth, width;

 private:
  static constexpr int kRows = kHasShortDot || kLanes == 4 ? 4 : kTileRows;

  JN_INLINE Index offset(Index column) const {
    return column / kStrip * strip_floats_ + column % kStrip;
  }

  template <int kHeight, class... Arguments>
  JN_INLINE void of_height(int height, const Arguments&... arguments) const {
    if constexpr (kHeight > 1) {
      if (height < kHeight) return of_height<kHeight - 1>(height, arguments...);
    }
    constexpr int kWidest = lesser(4 * kStrip / kLanes, 4 * kTileVectors / kHeight);
    tiles<kHeight, kHeight <= 2 ? kWidest : kTileVectors>(arguments...);
  }

  // Adds the products of some rows of bytes with the strips from `top` on.
  template <bool kShort, int kHeight, int kVectors>
  JN_INLINE void accumulate(Ints (&sums)[kHeight][kVectors], RowsOf<uint8_t> bytes,
                            const float* top, Index ahead, Index pace) const {
    constexpr int kStrips = ceil_div(kVectors * kLanes, kStrip);
    const float *b = top + kStrip, *const next_top = top + kStrips * strip_floats_;
    const auto step = [&](Index k) JN_LAMBDA {
      const auto four = [&](int r, int half)
                            JN_LAMBDA { return broadcast(bytes[r] + k + 4 * half); };
      const auto line = [&](int s, int half) JN_LAMBDA {
        return (Ints)load(b + half * kStrip + offset(s * kLanes));
      };
      repeat<kShort ? 1 : 2>([&](int half) JN_LAMBDA {
        repeat<kHeight * kVectors>([&](int i) JN_LAMBDA {
          const bool by_columns = kVectors > kTileVectors;
          const int r = by_columns ? i % kHeight : i / kVectors;
          const int s = by_columns ? i / kHeight : i % kVectors;
          if constexpr (kShort) {
            const Ints inputs[] = {four(r, 0), four(r, 1)}, weights[] = {line(s, 0), line(s, 1)};
            add_short_dot(sums[r][s], inputs, weights);
          } else {
            sums[r][s] = dot(sums[r][s], four(r, half), line(s, half));
          }
        });
      });
      b += 2 * kStrip;
    };
    if constexpr (kHeight <= 2) {
      // The prefetches run to the end of these strips, and on into the next ones.
      constexpr Index kAhead = kLinesAhead * (kStrips > 2 ? 1 : 2);
      const float* line = b + kAhead * kStrip;
      Index k = 0;
      for (const Index last : {depth - 4 * kAhead, depth}) {
        for (; k < last; k += 8, line += 2 * kStrip) {
          repeat<2 * kStrips>([&](int i) JN_LAMBDA {
            __builtin_prefetch(line + i / 2 * strip_floats_ + i % 2 * kStrip);
          });
          step(k);
        }
        line = next_top;
      }
    } else {
      auto* share = reinterpret_cast<const char*>(next_top) + ahead * (strip_floats_ / kStrip);
      for (Index k = 0; k < depth; k += 8, share += 2 * pace) {
        repeat<kStrips>([&](int s) JN_LAMBDA { prefetch(share + 4 * s * strip_floats_); });
        step(k);
      }
    }
  }

  template <int kHeight, int kVectors>
  __attribute__((noinline)) void tiles(const Left& rows_in, const ListedRows<float>& rows_out,
                                       const Tiles& group) const {
    constexpr int kStrips = ceil_div(kVectors * kLanes, kStrip);
    const Int8Matrix local = *this;  // copies, which no store can change
    const Left all = rows_in;
    const ListedRows<float> all_out = rows_out;
    const Index end = group.end, pace = group.pace;
    const Tiles rest = for_each_of<kHeight, kVectors>(group, [&](Index row, Index begin,
                                                                 Index ahead) JN_LAMBDA {
      const Left a = all.from(row >> all.paired);
      const ListedRows<float> out = all_out.from(row >> a.paired);
      if (!a.paired) prefetch_results<kHeight, kStrips>(out, begin);
      const float* const top = local.data_ + local.offset(begin);
      const auto header = [&](int s)
                              JN_LAMBDA { return (Ints)load(top + local.offset(s * kLanes)); };
      Ints sums[kHeight][kVectors] = {}, flags{};
      repeat<kVectors>([&](int s) JN_LAMBDA { flags |= header(s); });
      if (can_use_short_dot(flags)) {
        local.accumulate<kHasShortDot>(sums, a.bytes, top, ahead, pace);
      } else {
        local.accumulate<false>(sums, a.bytes, top, ahead, pace);
      }
      Vec above[kVectors];
      repeat<kHeight * kVectors>([&](int i) JN_LAMBDA {
        const int r = i / kVectors, s = i % kVectors;
        const Index column = begin + s * kLanes;
        const auto [step, zero] = a.scalings[r];
        const Ints exact = sums[r][s] - zero * (header(s) >> 1);
        // Left to itself, the compiler fuses this in some rows of a tile and not in others.
        Vec y = r % 2 && a.paired ? above[s] : load(local.bias_ + column);
        multiply_add(y, __builtin_convertvector(exact, Vec) * step, load(local.scale_ + column));
        above[s] = y;
        float* const target = out[r >> a.paired] + column;
        kVectors == 1 && begin + kLanes > end ? store(target, y, end - begin) : store(target, y);
      });
    });
    if constexpr (kVectors > 1) {
      constexpr int kNarrower = kHeight <= 2 ? kVectors / 2 : 1;
      if (rest.begin < end) tiles<kHeight, kNarrower>(rows_in, rows_out, rest);
    }
  }

  static JN_INLINE bool can_use_short_dot([[maybe_unused]] Ints headers) {
#ifdef JN_AVX2
    return kHasShortDot && _mm256_testz_si256((__m256i)headers, _mm256_set1_epi32(1));
#else
    return kHasShortDot && !any(headers & 1);
#endif
  }

  static JN_INLINE Ints broadcast(const uint8_t* four) {
#ifdef JN_AVX2  // on AMD, only the float form leaves the vector units free
    return (Ints)_mm256_broadcast_ss(reinterpret_cast<const float*>(four));
#else
    return Ints{} + read<int32_t>(four);
#endif
  }

  float* const data_;
  const Index strip_floats_;
  const float *const bias_, *const scale_;
};

}  // namespace
}  // namespace jaxnets
