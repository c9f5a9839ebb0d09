// Int8 tiles for the driver in `gemm.h`. `_int8.py` defines the arithmetic.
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
// bounded as `quantize_columns` in `_int8.py` bounds them.
JN_INLINE Ints short_dot(Ints sums, const Ints* a, const Ints* w) {
  const Ints fours =
      JN_X86(add_epi16, JN_X86(maddubs_epi16, a[0], w[0]), JN_X86(maddubs_epi16, a[1], w[1]));
  sums += JN_X86(madd_epi16, fours, Ints{} + 0x00010001);
  pin_to_register(sums);
  return sums;
}
#else
constexpr bool kHasShortDot = false;
JN_INLINE Ints short_dot(Ints sums, const Ints*, const Ints*) { return sums; }
#endif

JN_INLINE bool any(Ints lanes) {
  return combine_lanes<Sum>(__builtin_convertvector(lanes, Vec)) != 0.0f;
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
    constexpr float kRound = 12582912.0f;  // adding this leaves the nearest integer in the low bits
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

 private:
  static JN_INLINE Bytes low_bytes(Ints v) {
#ifdef JN_AVX2
    const __m256i firsts = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
    return (Bytes)_mm_cvtsi128_si64(
        _mm_unpacklo_epi32(_mm256_castsi256_si128(firsts), _mm256_extracti128_si256(firsts, 1)));
#else
    return __builtin_convertvector(v, Bytes);
#endif
  }
};

// Packed int8 weights, `depth` by `width`. A strip has the cache lines of its header, and then one
// for every four rows, in which each column's four weights are adjacent. The depth is padded with
// zeros to a multiple of eight.
class Int8Matrix {
 public:
  using Left = QuantizedRows;
  static constexpr Index kBlockRows = 96;

  Int8Matrix(Index depth, Index width, float* storage)
      : depth(depth), width(width), data_(storage), strip_floats_(floats(depth, kStrip)) {}

  static Index floats(Index depth, Index width) {
    return round_up(width, kStrip) * (kHeader + 2 * ceil_div<Index>(depth, 8));
  }

  // Packs `depth` rows of `width` weights. A null bias means zeros.
  void pack(RowsOf<const int8_t> weights, const float* bias, const float* scale) const {
    for (Index j = 0; j < round_up(width, kStrip); j += kLanes) {
      const int count = greater<Index>(0, lesser<Index>(kLanes, width - j));
      const auto floats_at = [=](const float* p) {
        return count < kLanes ? load(p + j, count) : load(p + j);
      };
      const auto row = [=](Index k) JN_LAMBDA {
        using Signed = int8_t __attribute__((vector_size(kLanes)));
        if (k >= depth || !count) return Ints{};
        const int8_t* p = weights[k] + j;
        return __builtin_convertvector(
            count < kLanes ? read_part<Signed>(p, count) : read<Signed>(p), Ints);
      };
      Ints total{}, unbounded{};
      for (Index k = 0; k < depth; k += 8) {
        Ints w[8];
        repeat<8>([&](int i) JN_LAMBDA { total += w[i] = row(k + i); });
        repeat<2>([&](int half) JN_LAMBDA {
          // `short_dot` adds the products with these four weights, and a byte can be 255.
          Ints above{}, below{};
          Bits line{};
          repeat<4>([&](int i) JN_LAMBDA {
            const Ints v = w[2 * half + i % 2 + i / 2 * 4];
            above += v & (v > 0), below -= v & (v < 0);
            line |= ((Bits)w[4 * half + i] & 255) << 8 * i;
          });
          unbounded |= (above > 128) | (below > 128);
          store(top(j) + (kHeader + k / 4 + half) * kStrip, (Vec)line);
        });
      }
      store(top(j) + kBias * kStrip, bias && count ? floats_at(bias) : Vec{});
      store(top(j) + kScale * kStrip, count ? floats_at(scale) : Vec{});
      store(top(j) + kTotal * kStrip, (Vec)total);
      store(top(j) + kUnbounded * kStrip, (Vec)unbounded);
    }
  }

  // out = a @ this + bias
  void multiply_block(Left a, Index rows, ListedRows<float> out) const {
    const bool bounded = kHasShortDot && is_bounded();
    const auto run = [&](int height, Tiles group) {
      height <<= a.paired, group.row <<= a.paired;
      bounded ? of_height<kRows, kHasShortDot>(height, a, out, group)
              : of_height<kRows, false>(height, a, out, group);
    };
    a.paired ? for_tiles<kRows / 2>(rows, 0, width, run) : for_tiles<kRows>(rows, 0, width, run);
  }

  const Index depth, width;

 private:
  // The header's cache lines hold each column's bias and scale (floats), the sum of its weights,
  // and whether they are too large for `short_dot`.
  enum { kBias, kScale, kTotal, kUnbounded, kHeader };
  static constexpr int kRows = kHasShortDot || kLanes == 4 ? 4 : kTileRows;

  JN_INLINE Index offset(Index column) const {
    return column / kStrip * strip_floats_ + column % kStrip;
  }
  float* top(Index column) const { return data_ + offset(column); }

  bool is_bounded() const {
    Ints unbounded{};
    for (Index j = 0; j < width; j += kLanes) unbounded |= (Ints)load(top(j) + kUnbounded * kStrip);
    return !any(unbounded);
  }

  template <int kHeight, bool kShort, class... Arguments>
  JN_INLINE void of_height(int height, const Arguments&... arguments) const {
    if constexpr (kHeight > 1) {
      if (height < kHeight) return of_height<kHeight - 1, kShort>(height, arguments...);
    }
    tiles<kHeight, kTileVectors, kShort>(arguments...);
  }

  template <int kHeight, int kVectors, bool kShort>
  __attribute__((noinline)) void tiles(const Left& rows_in, const ListedRows<float>& rows_out,
                                       const Tiles& group) const {
    constexpr int kStrips = ceil_div(kVectors * kLanes, kStrip);
    const Int8Matrix local = *this;  // copies, which no store can change
    const Left all = rows_in;
    const ListedRows<float> all_out = rows_out;
    const Index end = group.end, pace = group.pace;
    const Tiles rest =
        for_each_of<kHeight, kVectors>(group, [&](Index row, Index begin, Index ahead) JN_LAMBDA {
          const Left a = all.from(row >> all.paired);
          const ListedRows<float> out = all_out.from(row >> a.paired);
          if (!a.paired) prefetch_results<kHeight, kStrips>(out, begin);
          const float* const header = local.top(begin);
          const auto line = [&](const float* b, int number, int s) JN_LAMBDA {
            return load(b + number * kStrip + local.offset(s * kLanes));
          };
          const float* b = header + kHeader * kStrip;
          const char* next = reinterpret_cast<const char*>(header + kStrips * local.strip_floats_) +
                             ahead * (local.strip_floats_ / kStrip);
          Ints sums[kHeight][kVectors] = {};
          for (Index k = 0; k < local.depth; k += 8, b += 2 * kStrip, next += 2 * pace) {
            repeat<kStrips>([&](int s) JN_LAMBDA { prefetch(next + 4 * s * local.strip_floats_); });
            const auto four = [&](int r, int half)
                                  JN_LAMBDA { return broadcast(a.bytes[r] + k + 4 * half); };
            repeat<kShort ? 1 : 2>([&](int half) JN_LAMBDA {
              repeat<kHeight * kVectors>([&](int i) JN_LAMBDA {
                const int r = i / kVectors, s = i % kVectors;
                if constexpr (kShort) {
                  const Ints bytes[] = {four(r, 0), four(r, 1)};
                  const Ints weights[] = {(Ints)line(b, 0, s), (Ints)line(b, 1, s)};
                  sums[r][s] = short_dot(sums[r][s], bytes, weights);
                } else {
                  sums[r][s] = dot(sums[r][s], four(r, half), (Ints)line(b, half, s));
                }
              });
            });
          }
          Vec above[kVectors];
          repeat<kHeight * kVectors>([&](int i) JN_LAMBDA {
            const int r = i / kVectors, s = i % kVectors;
            const auto [step, zero] = a.scalings[r];
            const Ints exact = sums[r][s] - zero * (Ints)line(header, kTotal, s);
            // Left to itself, the compiler fuses this in some rows of a tile and not in others.
            Vec y = r % 2 && a.paired ? above[s] : line(header, kBias, s);
            multiply_add(y, __builtin_convertvector(exact, Vec) * step, line(header, kScale, s));
            above[s] = y;
            float* const target = out[r >> a.paired] + begin + s * kLanes;
            kVectors == 1 && begin + kLanes > end ? store(target, y, end - begin)
                                                  : store(target, y);
          });
        });
    if constexpr (kVectors > 1) {
      if (rest.begin < end) tiles<kHeight, 1, kShort>(rows_in, rows_out, rest);
    }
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
};

}  // namespace
}  // namespace jaxnets
