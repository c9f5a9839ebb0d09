// Matrix products in float32, with weights in any of the formats of floats in `formats.h`.
// `gemm_int8.h` adds int8 tiles, `gemm_bfloat16.h` rounds both operands to 16 bits, and
// `ops/dense.h` shares a large product among threads.
//
// A tile of a few rows and vectors of the result stays in registers while it walks down a strip of
// packed weights. The strip stays in L1 for a block of rows, and that block stays in L2 for a band
// of strips. Every result is the same chain of multiply-adds whatever tile it falls in, so it does
// not depend on the other rows, on the number of threads, or on the format that holds a weight.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "formats.h"
#include "spans.h"
#include "threads.h"

namespace jaxnets {
namespace {

constexpr int kTileRows = 6;
#if defined(JN_AVX512) || defined(__aarch64__) || JAXNETS_LANES == 16
constexpr int kTileVectors = 4;  // 32 registers
#else
constexpr int kTileVectors = 2;
#endif
constexpr int kMostVectors = 8;                                      // in a tile of a single row
constexpr Index kTileWidth = greater(kStrip, kTileVectors* kLanes);  // in whole strips

// With at most this many rows, a product takes as long as its weights take to come from memory.
// That is quickest with several strips at once, each prefetched a few cache lines ahead.
constexpr Index kFewRows = 3, kLinesAhead = 16;

// A row-major matrix view. Here and in the next three views, element (i, k) is v[i][v.offset(k)].
template <class T>
struct RowsOf {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + row * stride; }
  static constexpr Index offset(Index k) { return k; }  // of an element within its row
  RowsOf from(Index row) const { return {data + row * stride, stride}; }
  operator RowsOf<const T>() const { return {data, stride}; }
};

// The transpose of a row-major matrix.
struct ColumnsOf {
  const float* data;
  Index stride;

  const float* operator[](Index row) const { return data + row; }
  Index offset(Index k) const { return k * stride; }
  ColumnsOf from(Index row) const { return {data + row, stride}; }
};

// The rows with the listed numbers, such as those that a mask keeps.
template <class T>
struct ListedRows {
  T* data;
  Index stride;
  const Index* numbers;

  T* operator[](Index row) const { return data + numbers[row] * stride; }
  static constexpr Index offset(Index k) { return k; }
  ListedRows from(Index row) const { return {data, stride, numbers + row}; }
  ListedRows from_column(Index column) const { return {data + column, stride, numbers}; }
};

// Element (i, k) is data[rows[i] + columns[k]]. The windows of an image form such a matrix.
struct Gathered {
  const float* data;
  const Index *rows, *columns;

  const float* operator[](Index row) const { return data + rows[row]; }
  Index offset(Index k) const { return columns[k]; }
};

// Writes the indices in [first, last) that `mask` keeps, or all if it is null. Returns their count.
inline Index list_rows(const bool* mask, Index first, Index last, Index* numbers) {
  Index count = 0;
  for (Index row = first; row < last; ++row) {
    if (!mask || mask[row]) numbers[count++] = row;
  }
  return count;
}

// `count` tiles of one height, stacked from `row` down, over the columns [begin, end).
struct Tiles {
  Index row, count, begin, end;
  // The tiles of a strip share the prefetching of the next strip. Each fetches `pace` bytes for
  // every cache line that it reads. `before` is the number of tiles above this group.
  Index pace, before;
};

// Covers `rows` rows and the columns [begin, end) with tiles of nearly equal height, because a
// leftover tile of one row would leave the multipliers half idle. Calls f(height, group).
template <int kMostRows, class F>
JN_INLINE void for_tiles(Index rows, Index begin, Index end, const F& f) {
  const uint32_t tiles = ceil_div<Index>(rows, kMostRows);
  const Index height = uint32_t(rows) / tiles, taller = uint32_t(rows) % tiles;
  const Index step = tiles == 1 ? end - begin : kTileWidth, pace = ceil_div(64u, tiles);
  for (Index first = begin; first < end; first += step) {
    const Index last = lesser(end, first + step);
    if (taller) f(height + 1, Tiles{0, taller, first, last, pace, 0});
    f(height, Tiles{taller * (height + 1), tiles - taller, first, last, pace, taller});
  }
}

// Calls f(row, column, ahead) for each tile of `group` that is `kVectors` wide, and returns the
// remaining columns. With `kRagged`, a tile's last vector may be partial. `ahead` is where the
// tile's share of the prefetching starts, in bytes for each cache line of a strip.
template <int kRows, int kVectors, bool kRagged = kVectors == 1, class F>
JN_INLINE Tiles for_each_of(Tiles group, const F& f) {
  constexpr Index kWidth = kVectors * kLanes, kLeast = kRagged ? kWidth - kLanes + 1 : kWidth;
  for (; group.begin + kLeast <= group.end; group.begin += kWidth) {
    for (Index t = 0; t < group.count; ++t) {
      f(group.row + t * kRows, group.begin, (group.before + t) * group.pace);
    }
  }
  return group;
}

// Prefetches a tile's outputs before its arithmetic, so that its stores do not stall the next tile.
template <int kRows, int kStrips, class Out>
JN_INLINE void prefetch_results(Out out, Index column) {
  repeat<kRows * kStrips>([&](int i) JN_LAMBDA {
    __builtin_prefetch(out[i / kStrips] + column + i % kStrips * kStrip, 1);
  });
}

template <int kDistance = 1>
JN_INLINE void transpose(Vec* square) {
  if constexpr (kDistance < kLanes) {
    repeat<kLanes>([&](int i) JN_LAMBDA {
      if (i & kDistance) return;
      const Vec a = square[i], b = square[i | kDistance];
      square[i] = interleave<kDistance>(a, swap_lanes<kDistance>(b));
      square[i | kDistance] = interleave<kDistance>(swap_lanes<kDistance>(a), b);
    });
    transpose<2 * kDistance>(square);
  }
}

template <class At>
JN_INLINE Vec vector_of(const float* row, At at) {
  return at(row);
}

// Transposes `count` rows of `width` floats, and stores whole vectors: the one that begins with
// element (row, column) goes to the address place(column, row).
template <class Rows, class F>
JN_INLINE void transpose_rows(Rows rows, Index count, Index width, const F& place) {
  for (Index row = 0; row < count; row += kLanes) {
    decltype(rows[0]) from[kLanes];
    repeat<kLanes>([&](int i) JN_LAMBDA { from[i] = rows[lesser(row + i, count - 1)]; });
    for_vectors(width, [&](auto at) JN_LAMBDA {
      Vec square[kLanes];
      repeat<kLanes>([&](int i) JN_LAMBDA { square[i] = vector_of(from[i], at); });
      transpose(square);
      repeat<kLanes>([&](int i) JN_LAMBDA {
        if (i < at.count) store(place(at.offset + i, row), square[i]);
      });
    });
  }
}

// The weights to prefetch while a matrix is multiplied: a matrix with as many rows and columns.
struct Upcoming {
  const float* top;  // the header of its first strip
  Index strip_floats;
  bool is_halved;  // whether its weights are narrower than float32
};

// Packed weights, `depth` by `width`. They have no bias until `with_bias` gives one. Only a matrix
// with one row to a word can be written through these methods.
template <class Format>
class MatrixOf {
 public:
  using Left = ListedRows<const float>;
  static constexpr Index kBlockRows = 16 * kTileRows;

  MatrixOf() = default;
  MatrixOf(Index depth, Index width, float* storage)
      : depth(depth),
        width(width),
        data_(storage),
        strip_floats_(floats(depth, kStrip)),
        bias_(nullptr),
        bias_step_(kStrip) {}

  static Index floats(Index depth, Index width) { return Format::words(depth, width); }

  // A view of some rows, from the start of a word. Only one from the first row has the bias.
  MatrixOf rows(Index first, Index count) const {
    MatrixOf view = with_bias(first ? nullptr : bias_);
    view.depth = count, view.data_ += first / kPerWord * kStrip;
    return view;
  }

  // A view whose bias is `row`, which is padded to whole vectors.
  MatrixOf with_bias(const float* row) const {
    MatrixOf view = *this;
    view.bias_ = row;
    return view;
  }

  float* element(Index k, Index column) const { return top(column) + (k + 1) * kStrip; }

  void clear_row(Index k) const {
    for (Index j = 0; j < width; j += kLanes) store(element(k, j), Vec{});
  }

  // Packs `depth` rows of `width` floats.
  template <class Rows>
  void pack(Rows weights) const {
    for (Index k = 0; k < depth; ++k) {
      const float* row = weights[k];
      for_vectors(width, [&](auto at) JN_LAMBDA { store(element(k, at.offset), at(row)); });
    }
  }

  // Packs the transpose of `width` rows of `depth` floats.
  void pack_transposed(RowsOf<const float> weights) const {
    transpose_rows(weights, width, depth,
                   [local = *this](Index k, Index j) JN_LAMBDA { return local.element(k, j); });
  }

  // Computes out = a @ this + bias, or with `adding`, out += a @ this, in the columns [begin, end).
  // `begin` must start a strip. If `out` has the space, an `end` in whole vectors is faster.
  template <class A, class Out>
  void multiply(A a, Index rows, Out out, Index begin, Index end, bool adding = false) const {
    multiply(a, rows, out, begin, end, adding, upcoming(0, kTileWidth));
  }

  // Computes out = a @ this + bias in every column, at most `kBlockDepth` of the depth at a time.
  void multiply_block(Left a, Index rows, ListedRows<float> out) const {
    const Index step =
        round_up(ceil_div(depth, ceil_div(depth, kBlockDepth)), greater(2, kPerWord));
    // While all of `a` stays in cache, the weights are read in the order that they are stored.
    const bool in_order = rows <= kFewRows || (rows <= 4 * kTileRows && rows * depth <= 1 << 16);
    const Index across = rows <= kFewRows ? kMostVectors * kLanes : in_order ? kTileWidth : width;
    for (Index begin = 0; begin < width; begin += across) {
      const Index end = lesser(width, begin + across);
      for (Index k = 0; k < depth; k += step) {
        const Upcoming next = !in_order          ? upcoming(k, kTileWidth)
                              : k + step < depth ? upcoming(k + step, 0)
                                                 : upcoming(0, end - begin);
        const MatrixOf block = this->rows(k, lesser(step, depth - k));
        if constexpr (kPerWord > 1) {
          if (rows > kMostRowsThatWiden) {
            block.widen_and_multiply(a.from_column(k), rows, out, begin, end, k > 0, next);
            continue;
          }
        }
        if constexpr (kPerWord <= 2) {
          block.multiply(a.from_column(k), rows, out, begin, end, k > 0, next);
        }
      }
    }
  }

  Index whole_width() const { return round_up(width, kLanes); }

  Index depth, width;

 private:
  template <class>
  friend class MatrixOf;

  static constexpr int kPerWord = Format::kPerWord;
  static constexpr Index kBlockDepth = 384;  // a strip of 24 KB in float32
  // Widening float16 takes registers. Widening bfloat16 is one instruction, which with AVX2 mostly
  // runs beside the multiply-adds. Beyond `kMostRowsThatWiden`, the tiles share a widened strip.
  // They read at most two rows from a word, so a format of 8 bits always has its strips widened.
  static constexpr bool kIsFloat16 = std::is_same_v<Format, format::Float16>;
  static constexpr int kMostRows = kIsFloat16 ? 4 : kTileRows;
  static constexpr Index kMostRowsThatWiden = kPerWord > 2  ? 0
                                              : kIsFloat16  ? 8
                                              : kLanes == 8 ? 48
                                                            : 24;

  JN_INLINE Index offset(Index column) const {
    return column / kStrip * strip_floats_ + column % kStrip;
  }
  float* top(Index column) const { return data_ + offset(column); }

  // The weights that lie `k` rows down and `columns` to the right.
  Upcoming upcoming(Index k, Index columns) const {
    return {top(columns) + k / kPerWord * kStrip, strip_floats_, kPerWord > 1};
  }

  template <class A, class Out>
  JN_INLINE void multiply(A a, Index rows, Out out, Index begin, Index end, bool adding,
                          const Upcoming& next) const {
    for_tiles<kMostRows>(rows, begin, end, [&](int height, const Tiles& group) JN_LAMBDA {
      of_height<kMostRows>(height, a, out, group, adding, next);
    });
  }

  // With many rows, each strip is widened once, into L1, and not again by every tile.
  __attribute__((noinline)) void widen_and_multiply(Left a, Index rows, ListedRows<float> out,
                                                    Index begin, Index end, bool adding,
                                                    const Upcoming& next) const {
    alignas(64) float storage[format::Float32::words(kBlockDepth, kTileWidth)];
    for (Index column = begin; column < end; column += kTileWidth) {
      MatrixOf<format::Float32> wide(round_up(depth, kPerWord), lesser(kTileWidth, end - column),
                                     storage);
      for (Index j = 0; j < wide.width; j += kStrip) {
        const float* from = top(column + j) + kStrip;
        float *to = wide.element(0, j), *const last = wide.element(depth, j);
        for (; to < last; from += kStrip, to += kPerWord * kStrip) {
          repeat<kPerWord * kStrip / kLanes>([&](int i) JN_LAMBDA {
            const int part = i * kLanes / kStrip;
            store(to + i * kLanes, Format::widen((Bits)load(from + i * kLanes % kStrip), part));
          });
        }
      }
      wide.depth = depth, wide.bias_ = bias_ ? bias_ + column : nullptr;
      wide.multiply(a, rows, out.from_column(column), 0, wide.width, adding,
                    {next.top + offset(column), strip_floats_, true});
    }
  }

  // Only dense layers pass `ListedRows`, and only their weights are too large to stay in cache.
  template <class A>
  static constexpr bool kPrefetches = std::is_same_v<A, Left>;

  // Tiles of few rows get wider variants, but only for the views that are often short.
  template <class A>
  static constexpr bool kHasFewRows = !std::is_same_v<A, Gathered> && !std::is_same_v<A, ColumnsOf>;

  template <int kRows, class A, class... Arguments>
  JN_INLINE void of_height(int height, const A& a, const Arguments&... arguments) const {
    if constexpr (kRows > 1) {
      if (height < kRows) return of_height<kRows - 1>(height, a, arguments...);
    }
    constexpr int kWidest = kRows > 1 ? 2 * kTileVectors : kMostVectors;
    constexpr bool kIsWide = kHasFewRows<A> && kRows <= kFewRows - (kPerWord > 1);
    tiles<kRows, kIsWide ? kWidest : kTileVectors>(a, arguments...);
  }

  template <int kRows, int kVectors, class A, class Out>
  __attribute__((noinline)) void tiles(const A& rows_in, const Out& rows_out, const Tiles& group,
                                       bool adding, const Upcoming& upcoming) const {
    constexpr int kStrips = ceil_div(kVectors * kLanes, kStrip);
    const MatrixOf local = *this;  // copies, which no store can change
    const A a{rows_in};
    const Out out{rows_out};
    const Upcoming next = upcoming;
    const Index end = group.end, pace = 2 * group.pace >> next.is_halved;
    const bool from_zero = adding || !bias_;
    const Tiles rest = for_each_of<kRows, kVectors, true>(group, [&](Index row, Index begin,
                                                                     Index ahead) JN_LAMBDA {
      const float* left[kRows];
      repeat<kRows>([&](int r) JN_LAMBDA { left[r] = a[row + r]; });
      if constexpr (kPrefetches<A>) prefetch_results<kRows, kStrips>(out.from(row), begin);
      const float* b = local.top(begin);
      Vec sums[kRows][kVectors];
      repeat<kRows * kVectors>([&](int i) JN_LAMBDA {
        const Index j = i % kVectors * kLanes;
        const Index at = (begin / kStrip + j / kStrip) * local.bias_step_ + begin % kStrip;
        sums[i / kVectors][i % kVectors] = from_zero ? Vec{} : load(local.bias_ + at + j % kStrip);
      });
      const auto step = [&](Index k, int parity) JN_LAMBDA {
        if (parity % kPerWord == 0) {
          b += kStrip;
        } else if (kRows > 4) {
          b = opaque(b);  // no register is free to keep the words, so they are loaded again
        }
        const Index at = a.offset(k);
        // Operands along the tile's shorter side stay in registers while the others are loaded.
        constexpr int kShorter = lesser(kRows, kVectors);
        repeat<kRows * kVectors>([&](int i) JN_LAMBDA {
          const int r = kRows < kVectors ? i % kShorter : i / kShorter;
          const int s = kRows < kVectors ? i / kShorter : i % kShorter;
          const Vec weights = Format::widen((Bits)load(b + local.offset(s * kLanes)), parity);
          Format::accumulate(sums[r][s], left[r] + at, weights);
        });
      };
      const float* const next_top = next.top + begin / kStrip * next.strip_floats;
      Index k = 0;
      if constexpr (kPrefetches<A> && kRows <= kFewRows) {
        // The prefetches run to the end of these strips, and on into the upcoming ones.
        const Index turn = local.depth - kLinesAhead * kPerWord;
        const float* line = b + kLinesAhead * kStrip;
        for (const Index last : {turn, local.depth - 1}) {
          for (; k < last; k += 2, line += 2 / kPerWord * kStrip) {
            repeat<kStrips * 2 / kPerWord>([&](int i) JN_LAMBDA {
              __builtin_prefetch(line + i % kStrips * local.strip_floats_ + i / kStrips * kStrip);
            });
            step(k, 0), step(k + 1, 1);
          }
          line = next_top;
        }
      } else {
        auto* share = reinterpret_cast<const char*>(next_top);
        share += ahead * local.depth >> next.is_halved;
        for (; k + 2 <= local.depth; k += 2, share += pace) {
          if constexpr (kPrefetches<A>) {
            repeat<kStrips>([&](int s) JN_LAMBDA { prefetch(share + 4 * s * next.strip_floats); });
          }
          step(k, 0), step(k + 1, 1);
        }
      }
      if (k < local.depth) step(k, 0);
      const auto finish = [&](auto last) JN_LAMBDA {
        const auto for_sums = [&](const auto& f) JN_LAMBDA {
          repeat<kRows>([&](int r) JN_LAMBDA {
            float* const y = opaque(out[row + r] + begin);
            repeat<kVectors - 1>([&](int s) JN_LAMBDA {
              f(sums[r][s], y, Place<false>{s * kLanes, kLanes});
            });
            f(sums[r][kVectors - 1], y, last);
          });
        };
        if (adding) for_sums([](Vec& sum, float* y, auto at) JN_LAMBDA { sum += at(y); });
        for_sums([](Vec& sum, float* y, auto at) JN_LAMBDA { at.set(y, sum); });
      };
      constexpr Index kLast = (kVectors - 1) * kLanes;
      const Index count = end - begin - kLast;
      count < kLanes ? finish(Place<true>{kLast, int(count)}) : finish(Place<false>{kLast, kLanes});
    });
    if constexpr (kVectors > 1) {
      // Tall tiles are the most common, so they are compiled in one more width.
      constexpr int kNarrower = kRows > 4 && kVectors <= 4 ? kVectors - 1 : kVectors / 2;
      if (rest.begin < end) tiles<kRows, kNarrower>(rows_in, rows_out, rest, adding, upcoming);
    }
  }

  float* data_;
  Index strip_floats_;
  const float* bias_;  // null if there is none
  // Always `kStrip`. With a constant here, GCC spills registers in some of AVX-512's largest tiles.
  Index bias_step_;
};

using Matrix = MatrixOf<format::Float32>;

// The numbers of a block's rows, for `ListedRows` that skip none.
constexpr struct InOrder {
  Index numbers[Matrix::kBlockRows] = {};
  constexpr InOrder() {
    for (Index i = 0; i < Matrix::kBlockRows; ++i) numbers[i] = i;
  }
} kInOrder;

}  // namespace
}  // namespace jaxnets
