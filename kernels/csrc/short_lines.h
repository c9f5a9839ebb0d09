// Sums or maxima of short lines, where the tiles of `lines.h` would cost more than the arithmetic.
// The input is read once.
#pragma once

#include "threads.h"

namespace jaxnets {
namespace {

// The longest such lines, and the most elements in one (length, inner) block of columns.
constexpr Index kShortRow = 4 * kLanes, kShortColumn = 32, kSmallBlock = 2048;

// A tile is as many rows as a vector has lanes. Each row is reduced to one vector, and those are
// combined in a tree that ends in one vector of results, so a row costs one shuffle and no scalar
// store. The tiles come from four streams in turn, which one core reads faster than a single one.
template <class Monoid, class T>
struct ShortRows {
  const T* x;
  float* y;
  Index count, length;

  void run(const Call& call) const {
    // A row's last vector reaches into the next rows, so the last rows are loaded with a count.
    const Index tiles = greater<Index>(count - ceil_div<Index>(kLanes, length), 0) / kLanes;
    const Index elements = tiles * kLanes * greater<Index>(length, kLanes);
    const Index pieces = elements < 4 * kTaskElements
                             ? 1
                             : lesser<Index>(elements / kTaskElements, 16 * call.threads());
    parallel_for(call, pieces, [&](Index piece) { reduce(Range{0, tiles}.part(piece, pieces)); });
    for (Index row = tiles * kLanes; row < count; ++row) {
      Vec total = splat(Monoid::kIdentity);
      for_vectors(length, [&](auto at) JN_LAMBDA {
        total = Monoid::combine(total, only(lane_numbers() < at.count, at(x + row * length)));
      });
      y[row] = combine_lanes<Monoid>(total);
    }
  }

 private:
  static JN_INLINE Vec only(Ints kept, Vec v) { return kept ? v : splat(Monoid::kIdentity); }

  __attribute__((noinline)) void reduce(Range tiles) const {
    const Index n = length, last = (n - 1) / kLanes * kLanes;
    const Ints kept = lane_numbers() < int(n - last);
    float* const results = y;
    const uint64_t size = tiles.size(), quarter = size / 4;
    for (uint64_t t = 0; t < size; ++t) {
      const Index tile = tiles.begin + (t < 4 * quarter ? t % 4 * quarter + t / 4 : t);
      const T* const rows = x + tile * kLanes * n;
      Vec totals[kLanes];
      repeat<kLanes>([&](int r) JN_LAMBDA { totals[r] = splat(Monoid::kIdentity); });
      const char* ahead = reinterpret_cast<const char*>(rows + kLanes * n) + kAhead;
      const auto include = [&](const T* column, const auto& f) JN_LAMBDA {
        repeat<ceil_div<int>(kLanes * kLanes * sizeof(T), 64)>(
            [&](int) JN_LAMBDA { __builtin_prefetch(ahead), ahead += 64; });
        repeat<kLanes>([&](int r) JN_LAMBDA {
          totals[r] = Monoid::combine(totals[r], f(load(column))), column = opaque(column + n);
        });
      };
      for (Index i = 0; i < last; i += kLanes) include(rows + i, [](Vec v) JN_LAMBDA { return v; });
      include(rows + last, [&](Vec v) JN_LAMBDA { return only(kept, v); });
      store(results + tile * kLanes, lanes_of_each(totals));
    }
  }

  // Lane r of the result is combine_lanes(v[r]).
  template <int kCount = kLanes>
  static JN_INLINE Vec lanes_of_each(const Vec* v) {
    if constexpr (kCount == 1) {
      return v[0];
    } else {
      constexpr int kHalf = kCount / 2;
      return combine_pairs<Monoid, kHalf>(lanes_of_each<kHalf>(v), lanes_of_each<kHalf>(v + kHalf));
    }
  }

  static constexpr Index kAhead = 1536;  // bytes
};

// Reduces the middle axis of (outer, length, inner), with each vector of results in a register.
template <class Monoid, class T>
void reduce_short_columns(const Call& call, const T* x, float* y, Index outer, Index length,
                          Index inner) {
  const Index pieces = ceil_div(outer * length * inner, 2 * kTaskElements);
  parallel_for(call, pieces, [&](Index piece) {
    const Range own = Range{0, outer}.part(piece, pieces);
    for (Index i = own.begin, step = inner, size = length * step; i < own.end; ++i) {
      const T* const block = x + i * size;
      for_vectors(step, [&](auto at) JN_LAMBDA {
        Vec total = splat(Monoid::kIdentity);
        for (Index k = 0; k < size; k += step) {
          __builtin_prefetch(block + k + at.offset + kSmallBlock);
          total = Monoid::combine(total, at(block + k));
        }
        at.set(y + i * step, total);
      });
    }
  });
}

}  // namespace
}  // namespace jaxnets
