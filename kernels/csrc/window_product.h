// The product of a block of windows by a few strips of packed weights, for a direct convolution.
//
// A tile of up to 6 pixels by `kTileVectors` vectors stays in registers while it walks down the
// strips, and goes through the epilogue before it is stored, so the result is written once and
// never read. The strips stay in L1 for all the tiles of a block, which meanwhile fetch the next.
// With `kPairs`, both operands are words that hold two bfloat16.
#pragma once

#include "epilogue.h"

namespace jaxnets {
namespace {

struct WindowProduct {
  static constexpr Index kWidth = kTileVectors * kLanes;  // the most columns

  Gathered windows;
  Index pixels, depth, width;
  const float *weights, *next_weights;  // the first row of this product's, and of the next one's
  Index strip_step;
  // A deep product is taken in stages, between which the sums are in `partial`: (pixels, kWidth).
  float* partial;
  bool is_first, is_last;
  ListedRows<float> y;
  const float* residual;  // corresponds to `y.data`; may be null
  Index channel;          // of the first column

  // The tiles have nearly equal heights: a leftover of one row would leave the multipliers idle.
  void run(const Epilogue& epilogue) const {
    const uint32_t count = ceil_div<uint32_t>(pixels, kTileRows);
    const uint32_t height = uint32_t(pixels) / count, taller = uint32_t(pixels) % count;
    const Index split = taller * (height + 1), pace = lesser(64u, ceil_div(kUnrolled * 64, count));
    if (taller) of_height(height + 1, {0, split}, {0, pace}, epilogue);
    of_height(height, {split, pixels}, {taller * pace * (depth / kUnrolled), pace}, epilogue);
  }

 private:
  static constexpr uint32_t kUnrolled = 4;
  using Format = std::conditional_t<kPairs, format::Pairs, format::Float32>;

  // Where in `next_weights` the prefetching is, and how far it moves in a turn of the loop: bytes.
  struct Ahead {
    Index start, pace;
  };

  template <int kRows = kTileRows>
  JN_INLINE void of_height(int height, Range rows, Ahead ahead, const Epilogue& epilogue) const {
    if constexpr (kRows > 1) {
      if (height < kRows) return of_height<kRows - 1>(height, rows, ahead, epilogue);
    }
    of_width<kRows>(rows, ahead, epilogue);
  }

  template <int kRows, int kVectors = kTileVectors>
  JN_INLINE void of_width(Range rows, Ahead ahead, const Epilogue& epilogue) const {
    if constexpr (kVectors > 1) {
      if (width <= (kVectors - 1) * kLanes)
        return of_width<kRows, kVectors - 1>(rows, ahead, epilogue);
    }
    tiles<kRows, kVectors>(rows, ahead, epilogue);
  }

  template <int kRows, int kVectors>
  __attribute__((noinline)) void tiles(Range rows, Ahead ahead, const Epilogue& epilogue) const {
    constexpr int kStrips = ceil_div(kVectors * kLanes, kStrip);
    const WindowProduct p = *this;  // a copy, which no store can change
    const char* next = reinterpret_cast<const char*>(p.next_weights) + ahead.start;
    for (Index row = rows.begin; row < rows.end; row += kRows) {
      const float* left[kRows];
      repeat<kRows>([&](int r) JN_LAMBDA { left[r] = opaque(p.windows[row + r]); });
      if (p.is_last) p.prefetch_pixels<kRows, kStrips>(row);
      Vec sums[kRows][kVectors];
      repeat<kRows * kVectors>([&](int i) JN_LAMBDA { sums[i / kVectors][i % kVectors] = Vec{}; });
      const float* b = p.weights;
      const Index *k = p.windows.columns, *const end = k + p.depth;
      for (const Index* const whole = end - p.depth % kUnrolled; k < whole; k += kUnrolled) {
        repeat<kStrips>([&](int s) JN_LAMBDA { prefetch(next + 4 * s * p.strip_step); });
        next += ahead.pace;
        repeat<kUnrolled>([&](int i) JN_LAMBDA { p.step(sums, left, k[i], b + i * kStrip); });
        b += kUnrolled * kStrip;
      }
      for (; k < end; ++k, b += kStrip) p.step(sums, left, *k, b);
      p.put(sums, row, epilogue);
    }
  }

  template <int kRows, int kVectors>
  JN_INLINE void step(Vec (&sums)[kRows][kVectors], const float* const* left, Index at,
                      const float* row) const {
    repeat<kRows * kVectors>([&](int i) JN_LAMBDA {
      const int r = i / kVectors, column = i % kVectors * kLanes;
      const Vec factor = load(row + column / kStrip * strip_step + column % kStrip);
      Format::accumulate(sums[r][i % kVectors], left[r] + at, factor);
    });
  }

  // Fetches a tile's results and residuals before its arithmetic, so that nothing waits for them.
  template <int kRows, int kStrips>
  JN_INLINE void prefetch_pixels(Index row) const {
    const auto fetch = [&](const float* data) JN_LAMBDA {
      repeat<kRows * kStrips>([&](int i) JN_LAMBDA {
        __builtin_prefetch(data + y.numbers[row + i / kStrips] * y.stride + i % kStrips * kStrip);
      });
    };
    fetch(y.data);
    if (residual) fetch(residual);
  }

  template <int kRows, int kVectors>
  JN_INLINE void put(Vec (&sums)[kRows][kVectors], Index row, const Epilogue& epilogue) const {
    const auto with_partial = [&](const auto& f) JN_LAMBDA {
      float* const held = opaque(partial + row * kWidth);
      repeat<kRows * kVectors>([&](int i) JN_LAMBDA {
        f(sums[i / kVectors][i % kVectors], held + i / kVectors * kWidth + i % kVectors * kLanes);
      });
    };
    if (!is_first) with_partial([](Vec& sum, float* held) JN_LAMBDA { sum += load(held); });
    if (!is_last) return with_partial([](Vec& sum, float* held) JN_LAMBDA { store(held, sum); });
    const Index* const numbers = opaque(y.numbers + row);
    Index offsets[kRows];
    repeat<kRows>([&](int r) JN_LAMBDA { offsets[r] = numbers[r] * y.stride; });
    const auto put_vector = [&](int v, auto at) JN_LAMBDA {
      const auto f = epilogue.begin(at, channel);
      if (residual) {
        repeat<kRows>([&](int r) JN_LAMBDA {
          at.set(y.data + offsets[r], f(sums[r][v], at(residual + offsets[r])));
        });
      } else {
        repeat<kRows>([&](int r) JN_LAMBDA { at.set(y.data + offsets[r], f(sums[r][v])); });
      }
    };
    repeat<kVectors - 1>([&](int v) JN_LAMBDA { put_vector(v, Place<false>{v * kLanes, kLanes}); });
    constexpr Index kLast = (kVectors - 1) * kLanes;
    width < kLast + kLanes ? put_vector(kVectors - 1, Place<true>{kLast, int(width - kLast)})
                           : put_vector(kVectors - 1, Place<false>{kLast, kLanes});
  }
};

}  // namespace
}  // namespace jaxnets
