// Products of a few rows with a weight matrix that is used again and again.
//
// The weights are packed once, into strips a cache line wide. A tile of rows and vectors stays in
// registers for the whole depth. Every result is the same chain of multiply-adds whatever tile it
// falls in, so it does not depend on the other rows or on the number of threads.
#pragma once

#include "spans.h"

namespace jaxnets {
namespace {

constexpr int kStrip = 16;
constexpr int kTileRows = 6;
#if defined(JN_AVX512) || defined(__aarch64__)
constexpr int kTileVectors = 4;  // 32 registers
#else
constexpr int kTileVectors = 2;
#endif
constexpr int kMostVectors = 8;  // in the tile of a lone row

template <class T>
struct RowsOf {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + row * stride; }
  T& operator()(Index row, Index column) const { return data[row * stride + column]; }
  RowsOf from(Index row) const { return {data + row * stride, stride}; }
  operator RowsOf<const T>() const { return {data, stride}; }
};

// The transpose of what is in memory.
struct ColumnsOf {
  const float* data;
  Index stride;

  float operator()(Index row, Index column) const { return data[column * stride + row]; }
  ColumnsOf from(Index row) const { return {data + row, stride}; }
};

// `depth` by `width`. Each strip begins with its part of the bias.
class Matrix {
 public:
  Matrix() = default;
  Matrix(Index depth, Index width, float* room)
      : depth(depth), width(width), data_(room), strip_floats_((depth + 1) * kStrip) {}

  static Index floats(Index depth, Index width) {
    return ceil_div<Index>(width, kStrip) * (depth + 1) * kStrip;
  }
  Index vectors() const { return ceil_div<Index>(width, kLanes); }

  // A view for multiplying.
  Matrix first_rows(Index count) const {
    Matrix view = *this;
    view.depth = count;
    return view;
  }

  void clear_row(Index k) const {
    for (Index j = 0; j < width; j += kLanes) store(top(j) + (k + 1) * kStrip, Vec{});
  }

  // From `depth` rows of `width`. A null bias is zeros.
  void pack(RowsOf<const float> weights, const float* bias) const {
    for (Index k = -1; k < depth; ++k) {
      const float* row = k < 0 ? bias : weights[k];
      for_vectors(width, [&](auto at) JN_LAMBDA {
        store(top(at.offset) + (k + 1) * kStrip, row ? at(row) : Vec{});
      });
    }
  }

  // From `width` rows of `depth`, with no bias.
  void pack_transposed(RowsOf<const float> weights) const {
    std::memset(data_, 0, floats(depth, width) * sizeof(float));
    for (Index j = 0; j < width; ++j) {
      float* column = top(j) + kStrip;
      for (Index k = 0; k < depth; ++k) column[k * kStrip] = weights(j, k);
    }
  }

  // out = a @ this + bias, for the vectors of columns from `begin` to `end`. It writes whole
  // vectors. `begin` is a multiple of kMostVectors.
  template <class Left>
  void multiply(Left a, Index rows, RowsOf<float> out, Index begin, Index end) const {
    // Tiles of nearly equal height: one of a single row would leave the multipliers half idle.
    const Index tiles = ceil_div<Index>(rows, kTileRows);
    const Index step = tiles == 1 ? end - begin : greater(kTileVectors, kStrip / kLanes);
    for (Index first = begin; first < end; first += step) {
      const Index last = lesser(end, first + step);
      for (Index t = 0, row = 0; t < tiles; ++t) {
        const int height = rows / tiles + (t < rows % tiles);
        band<kTileRows>(height, a.from(row), out.from(row), first, last);
        row += height;
      }
    }
  }

  // The whole product, set in `out` or added to it. Only `spare` needs room for whole vectors.
  template <class Left>
  void multiply_into(RowsOf<float> out, bool adding, Left a, Index rows,
                     RowsOf<float> spare) const {
    const bool directly = !adding && width % kLanes == 0;
    multiply(a, rows, directly ? out : spare, 0, vectors());
    for (Index r = 0; !directly && r < rows; ++r) {
      adding ? add(spare[r], out[r], width) : copy(spare[r], out[r], width);
    }
  }

  Index depth, width;

 private:
  JN_INLINE Index offset(Index column) const {
    return column / kStrip * strip_floats_ + column % kStrip;
  }
  float* top(Index column) const { return data_ + offset(column); }

  template <int kRows, class Left>
  JN_INLINE void band(int height, Left a, RowsOf<float> out, Index begin, Index end) const {
    if constexpr (kRows > 1) {
      if (height < kRows) return band<kRows - 1>(height, a, out, begin, end);
    }
    constexpr int kVectors = kRows > 3 ? kTileVectors : kRows > 1 ? 2 * kTileVectors : kMostVectors;
    tiles<kRows, kVectors>(a, out, begin, end);
  }

  template <int kRows, int kVectors, class Left>
  __attribute__((noinline)) void tiles(Left a, RowsOf<float> out, Index begin, Index end) const {
    const Matrix local = *this;  // which no store can change
    for (; begin + kVectors <= end; begin += kVectors) {
      const float* b = top(begin * kLanes);
      Vec sums[kRows][kVectors];
      repeat<kRows * kVectors>([&](int i) JN_LAMBDA {
        sums[i / kVectors][i % kVectors] = load(b + local.offset(i % kVectors * kLanes));
      });
#pragma GCC unroll 2
      for (Index k = 0; k < local.depth; ++k) {
        b += kStrip;
        repeat<kRows * kVectors>([&](int i) JN_LAMBDA {
          const int r = i / kVectors, s = i % kVectors;
          sums[r][s] += splat(a(r, k)) * load(b + local.offset(s * kLanes));
        });
      }
      repeat<kRows * kVectors>([&](int i) JN_LAMBDA {
        store(out[i / kVectors] + (begin + i % kVectors) * kLanes,
              sums[i / kVectors][i % kVectors]);
      });
    }
    if constexpr (kVectors > 1) {
      if (begin < end) tiles<kRows, kVectors / 2>(a, out, begin, end);
    }
  }

  float* data_;
  Index strip_floats_;
};

}  // namespace
}  // namespace jaxnets
