// Matrix products in float32: the packed layout of weights, the tiles that multiply by them, and
// the driver that shares a large product among threads. `gemm_int8.h` adds int8 tiles.
//
// A tile of a few rows and vectors of the result stays in registers while it walks down a strip of
// packed weights. The strip stays in L1 for a block of rows, and that block stays in L2 for a band
// of strips. Every result is the same chain of multiply-adds whatever tile it falls in, so it does
// not depend on the other rows or on the number of threads.
#pragma once

#include <type_traits>

#include "spans.h"
#include "threads.h"

namespace jaxnets {
namespace {

constexpr int kStrip = 16;  // columns, whatever the instruction set: a cache line of floats
constexpr int kTileRows = 6;
#if defined(JN_AVX512) || defined(__aarch64__) || JAXNETS_LANES == 16
constexpr int kTileVectors = 4;  // 32 registers
#else
constexpr int kTileVectors = 2;
#endif
constexpr int kMostVectors = 8;                                      // in a tile of a single row
constexpr Index kTileWidth = greater(kStrip, kTileVectors* kLanes);  // in whole strips

constexpr Index round_up(Index count, Index multiple) {
  return ceil_div(count, multiple) * multiple;
}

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

// Transposes `count` rows of `width` floats, and stores whole vectors: the one that begins with
// element (row, column) goes to the address place(column, row).
template <class Rows, class F>
JN_INLINE void transpose_rows(Rows rows, Index count, Index width, const F& place) {
  for (Index row = 0; row < count; row += kLanes) {
    const float* from[kLanes];
    repeat<kLanes>([&](int i) JN_LAMBDA { from[i] = rows[lesser(row + i, count - 1)]; });
    for_vectors(width, [&](auto at) JN_LAMBDA {
      Vec square[kLanes];
      repeat<kLanes>([&](int i) JN_LAMBDA { square[i] = at(from[i]); });
      transpose(square);
      repeat<kLanes>([&](int i) JN_LAMBDA {
        if (i < at.count) store(place(at.offset + i, row), square[i]);
      });
    });
  }
}

// Packed weights, `depth` by `width`, stored as strips of `kStrip` columns. A strip has one cache
// line for the bias, and then one for each row.
class Matrix {
 public:
  using Left = ListedRows<const float>;
  static constexpr Index kBlockRows = 16 * kTileRows;

  Matrix() = default;
  Matrix(Index depth, Index width, float* storage)
      : depth(depth), width(width), data_(storage), strip_floats_((depth + 1) * kStrip) {}

  static Index floats(Index depth, Index width) { return round_up(width, kStrip) * (depth + 1); }

  // A view of some rows. Only one that begins with the first row has the bias.
  Matrix rows(Index first, Index count) const {
    Matrix view = *this;
    view.depth = count, view.data_ += first * kStrip, view.has_bias_ &= !first;
    return view;
  }

  // A view that neither reads nor writes the bias.
  Matrix unbiased() const {
    Matrix view = *this;
    view.has_bias_ = false;
    return view;
  }

  float* element(Index k, Index column) const { return top(column) + (k + 1) * kStrip; }

  void clear_row(Index k) const {
    for (Index j = 0; j < width; j += kLanes) store(element(k, j), Vec{});
  }

  // Packs `depth` rows of `width` floats. A null bias means zeros.
  template <class Rows>
  void pack(Rows weights, const float* bias) const {
    for (Index k = -has_bias_; k < depth; ++k) {
      const float* row = k < 0 ? bias : weights[k];
      for_vectors(width,
                  [&](auto at) JN_LAMBDA { store(element(k, at.offset), row ? at(row) : Vec{}); });
    }
  }

  // Packs the transpose of `width` rows of `depth` floats, with a bias of zeros.
  void pack_transposed(RowsOf<const float> weights) const {
    if (has_bias_) clear_row(-1);
    transpose_rows(weights, width, depth,
                   [local = *this](Index k, Index j) JN_LAMBDA { return local.element(k, j); });
  }

  // Computes out = a @ this + bias, or with `adding`, out += a @ this, in the columns [begin, end).
  // `begin` must start a strip. If `out` has the space, an `end` in whole vectors is faster.
  template <class A, class Out>
  void multiply(A a, Index rows, Out out, Index begin, Index end, bool adding = false) const {
    for_tiles<kTileRows>(rows, begin, end, [&](int height, const Tiles& group) JN_LAMBDA {
      of_height<kTileRows>(height, a, out, group, adding);
    });
  }

  // Computes out = a @ this + bias in every column, at most `kBlockDepth` of the depth at a time.
  void multiply_block(Left a, Index rows, ListedRows<float> out) const {
    const Index step = ceil_div(depth, ceil_div(depth, kBlockDepth));
    // With few rows no weight is reused, so a few strips at a time are read in memory order.
    const Index across = rows <= kFewRows ? kMostVectors * kLanes : width;
    for (Index begin = 0; begin < width; begin += across) {
      for (Index k = 0; k < depth; k += step) {
        this->rows(k, lesser(step, depth - k))
            .multiply(a.from_column(k), rows, out, begin, lesser(width, begin + across), k > 0);
      }
    }
  }

  Index whole_width() const { return round_up(width, kLanes); }

  Index depth, width;

 private:
  static constexpr Index kBlockDepth = 384;  // a strip of 24 KB
  static constexpr Index kFewRows = 3;

  JN_INLINE Index offset(Index column) const {
    return column / kStrip * strip_floats_ + column % kStrip;
  }
  float* top(Index column) const { return data_ + offset(column); }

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
    tiles<kRows, (kRows > kFewRows || !kHasFewRows<A>) ? kTileVectors : kWidest>(a, arguments...);
  }

  template <int kRows, int kVectors, class A, class Out>
  __attribute__((noinline)) void tiles(const A& rows_in, const Out& rows_out, const Tiles& group,
                                       bool adding) const {
    constexpr int kStrips = ceil_div(kVectors * kLanes, kStrip);
    const Matrix local = *this;  // copies, which no store can change
    const A a{rows_in};
    const Out out{rows_out};
    const Index end = group.end, pace = group.pace;
    const bool from_zero = adding || !has_bias_;
    const Tiles rest = for_each_of<kRows, kVectors, true>(group, [&](Index row, Index begin,
                                                                     Index ahead) JN_LAMBDA {
      const float* left[kRows];
      repeat<kRows>([&](int r) JN_LAMBDA { left[r] = a[row + r]; });
      if constexpr (kPrefetches<A>) prefetch_results<kRows, kStrips>(out.from(row), begin);
      const float* b = local.top(begin);
      const char* next =
          reinterpret_cast<const char*>(b + kStrips * local.strip_floats_) + ahead * local.depth;
      Vec sums[kRows][kVectors];
      repeat<kRows * kVectors>([&](int i) JN_LAMBDA {
        sums[i / kVectors][i % kVectors] =
            from_zero ? Vec{} : load(b + local.offset(i % kVectors * kLanes));
      });
      const auto step = [&](Index k) JN_LAMBDA {
        b += kStrip;
        const Index at = a.offset(k);
        // Operands along the tile's shorter side stay in registers while the others are loaded.
        constexpr int kShorter = lesser(kRows, kVectors);
        repeat<kRows * kVectors>([&](int i) JN_LAMBDA {
          const int r = kRows < kVectors ? i % kShorter : i / kShorter;
          const int s = kRows < kVectors ? i / kShorter : i % kShorter;
          multiply_add(sums[r][s], splat(left[r][at]), load(b + local.offset(s * kLanes)));
        });
      };
      Index k = 0;
      for (; k + 2 <= local.depth; k += 2, next += 2 * pace) {
        // A wide tile reads several strips at once, which the hardware prefetcher handles better.
        if constexpr (kPrefetches<A> && kVectors <= kTileVectors) {
          repeat<kStrips>([&](int s) JN_LAMBDA { prefetch(next + 4 * s * local.strip_floats_); });
        }
        step(k), step(k + 1);
      }
      if (k < local.depth) step(k);
      const auto finish = [&](auto last) JN_LAMBDA {
        const auto for_sums = [&](const auto& f) JN_LAMBDA {
          repeat<kRows>([&](int r) JN_LAMBDA {
            float* const y = opaque(out[row + r] + begin);
            repeat<kVectors - 1>(
                [&](int s) JN_LAMBDA { f(sums[r][s], y, Place<false>{s * kLanes, kLanes}); });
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
      if (rest.begin < end) tiles<kRows, kNarrower>(rows_in, rows_out, rest, adding);
    }
  }

  float* data_;
  Index strip_floats_;
  bool has_bias_ = true;
};

// The driver: `out = left @ weights`, for the `rows` that `left` and `out` list.
//
// A piece of work is a block of rows by a band of columns. The pieces are small, because XLA may
// run another op beside this one and a thread may join late. If `packed` is null, each worker packs
// the bands that it needs into its scratch space, with pack(band, column). finish(out, count,
// column, width) is called on each piece of the result while it is in cache.
template <class Packed, class Pack, class Finish>
void gemm(const Call& call, typename Packed::Left left, Index rows, Index depth, Index width,
          float* packed, ListedRows<float> out, const Pack& pack, const Finish& finish) {
  constexpr Index kBandWidth = 512, kBandWeights = 1 << 19, kPiecesPerWorker = 4;
  if (!rows) return;
  const Index fewest_blocks = ceil_div(rows, Packed::kBlockRows);
  const Index units = ceil_div(width, kTileWidth);
  // Fetching a weight takes as long as multiplying some rows by it.
  const Index workers = count_workers(call, fewest_blocks * units, (rows + 8) * depth * width);
  // A worker keeps to its own rows where it can, since those are in its cache from the last op.
  const bool by_rows = packed && fewest_blocks >= workers;
  const Index blocks = by_rows ? round_up(fewest_blocks, workers) : fewest_blocks;
  const Index dozens = ceil_div<Index>(rows, 12);  // every full tile's height divides 12
  const Index widest = greater(kTileWidth, lesser(kBandWidth, kBandWeights / depth));
  const Index wanted =
      greater(ceil_div(width, widest), ceil_div(kPiecesPerWorker * workers, blocks));
  const Index bands = lesser(units, packed ? wanted : round_up(wanted, lesser<Index>(workers, 2)));
  const Index band_floats = packed ? 0 : Packed::floats(depth, ceil_div(units, bands) * kTileWidth);
  float* const scratch = call.scratch(workers * band_floats);
  // The band that each worker has packed.
  Index* const packed_band = reinterpret_cast<Index*>(call.scratch(2 * workers));
  std::memset(packed_band, -1, workers * sizeof(Index));

  run_pieces(call, workers, bands * blocks, [&](Index worker, Index piece) {
    const Index band = by_rows ? piece % bands : piece / blocks;
    const Index block = by_rows ? piece / bands : piece % blocks;
    const Index column = units * band / bands * kTileWidth;
    const Index end = lesser(width, units * (band + 1) / bands * kTileWidth);
    const Packed weights(
        depth, end - column,
        packed ? packed + Packed::floats(depth, column) : scratch + worker * band_floats);
    if (!packed && packed_band[worker] != band) pack(weights, column), packed_band[worker] = band;
    const Index row = dozens * block / blocks * 12;
    const Index count = lesser(rows, dozens * (block + 1) / blocks * 12) - row;
    const ListedRows<float> part = out.from(row).from_column(column);
    weights.multiply_block(left.from(row), count, part);
    finish(part, count, column, weights.width);
  });
}

}  // namespace
}  // namespace jaxnets
