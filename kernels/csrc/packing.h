// Reads weights as they lie in a caller's array or a file, and packs them as `formats.h` describes.
#pragma once

#include "gemm_int8.h"

namespace jaxnets {
namespace {

// A matrix whose rows, or if `transposed` whose columns, are consecutive elements, each `stride`
// elements after the last. It need not be aligned.
template <class Element>
struct Strided {
  static constexpr int kBlockRows = greater(8, kLanes);

  const char* data;
  Index depth, width, stride;
  bool transposed;

  Strided rows(Index first, Index count) const {
    return {address(first, 0), count, width, stride, transposed};
  }
  Strided columns(Index first, Index count) const {
    return {address(0, first), depth, count, stride, transposed};
  }

  // Calls f(k, j, block) for each block of `kBlockRows` rows by a vector of columns, in the order
  // of memory. block[i] has the bits of row k + i from column j on, and zeros beyond the edges.
  template <class F>
  JN_INLINE void for_blocks(const F& f) const {
    const Strided local = *this;  // a copy, which no store can change
    Bits block[kBlockRows];
    if (transposed) {
      for (Index j = 0; j < local.width; j += kLanes) {
        for (Index k = 0; k < local.depth; k += kBlockRows) {
          repeat<kBlockRows / kLanes>([&](int i) JN_LAMBDA {
            const Index first = k + i * kLanes;
            local.read_lines<kLanes>(local.address(first, j), local.width - j, local.depth - first,
                                     block + i * kLanes);
            Vec square[kLanes];
            repeat<kLanes>([&](int n) JN_LAMBDA { square[n] = (Vec)block[i * kLanes + n]; });
            transpose(square);
            repeat<kLanes>([&](int n) JN_LAMBDA { block[i * kLanes + n] = (Bits)square[n]; });
          });
          f(k, j, block);
        }
      }
    } else {
      for (Index k = 0; k < local.depth; k += kBlockRows) {
        for (Index j = 0; j < local.width; j += kLanes) {
          local.read_lines<kBlockRows>(local.address(k, j), local.depth - k, local.width - j,
                                       block);
          f(k, j, block);
        }
      }
    }
  }

 private:
  JN_INLINE const char* address(Index k, Index j) const {
    return data + (transposed ? j * stride + k : k * stride + j) * Index{sizeof(Element)};
  }

  static JN_INLINE Bits extended(const void* p) {
    if constexpr (sizeof(Element) == 4) {
      return read<Bits>(p);
    } else if constexpr (sizeof(Element) == 2) {
      return (Bits)widen(read<Halves>(p)) >> 16;
    } else {
#if defined(JN_AVX512)
      return (Bits)_mm512_cvtepu8_epi32(read<__m128i>(p));
#elif defined(JN_AVX2)
      return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<long long>(p)));
#else
      return __builtin_convertvector(read<Bytes>(p), Bits);
#endif
    }
  }

  // Reads a vector from each of `kCount` lines, of which only `lines` by `length` elements exist.
  template <int kCount>
  JN_INLINE void read_lines(const char* p, Index lines, Index length, Bits* out) const {
    Index step = stride * Index{sizeof(Element)};
    Element edge[kCount][kLanes];
    if (lines < kCount || length < kLanes) {
      std::memset(edge, 0, sizeof edge);
      for (Index i = 0; i < lesser<Index>(kCount, lines) && length > 0; ++i) {
        std::memcpy(edge[i], p + i * step, lesser<Index>(kLanes, length) * sizeof(Element));
      }
      p = reinterpret_cast<const char*>(edge), step = sizeof edge[0];
    }
    repeat<kCount>([&](int i) JN_LAMBDA { out[i] = extended(p + i * step); });
  }
};

// The first operand, with the attributes that `run_on_matrix` in `native/direct.py` gives.
template <class Element>
Strided<Element> strided_operand(const Call& call) {
  return {static_cast<const char*>(call.operands[0].data), Index(call.number("depth")),
          Index(call.number("width")), Index(call.number("stride")),
          call.number("transposed") != 0};
}

// Packs `source` into `storage`. Elements that are wider than the format's are float32, and
// are rounded to bfloat16.
template <class Format, class Element>
__attribute__((noinline)) void pack_strips(const Strided<Element>& source, float* storage) {
  constexpr int kPerWord = Format::kPerWord, kBits = 32 / kPerWord;
  const Index lines = Format::lines(source.depth), strip = Format::words(source.depth, kStrip);
  const auto top = [=](Index j) JN_LAMBDA { return storage + j / kStrip * strip + j % kStrip; };
  source.for_blocks([=](Index k, Index j, const Bits* block) JN_LAMBDA {
    float* const out = top(j) + (1 + k / kPerWord) * kStrip;
    repeat<Strided<Element>::kBlockRows / kPerWord>([&](int line) JN_LAMBDA {
      Bits words{};
      repeat<kPerWord>([&](int i) JN_LAMBDA {
        Bits bits = block[line * kPerWord + i];
        if constexpr (8 * sizeof(Element) > kBits) bits = in_upper_half((Vec)bits) >> 16;
        if constexpr (std::is_same_v<Format, format::Rounded>) {
          bits = sizeof(Element) == 2 ? bits << 16 : (Bits)round_to_bfloat16((Vec)bits);
        }
        words |= bits << kBits * i;
      });
      if (k / kPerWord + line < lines) store(out + line * kStrip, (Vec)words);
    });
  });
  for (Index j = 0; j < round_up(source.width, kStrip); j += kLanes) {
    for (Index line = 1; j >= source.width && line <= lines; ++line) {
      store(top(j) + line * kStrip, Vec{});
    }
    constexpr bool kIsInt8 = std::is_same_v<Format, format::Int8>;
    store(top(j), kIsInt8 ? (Vec)Int8Matrix::header(top(j), source.depth) : Vec{});
  }
}

}  // namespace
}  // namespace jaxnets
