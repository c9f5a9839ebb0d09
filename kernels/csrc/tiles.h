// How to walk a tile: a few of the lines that an op works along.
//
// An array is seen as (outer, length, inner), and a line runs along `length`. Where inner is 1 the
// lines are rows, and a vector holds neighbours from one line. Otherwise they are columns, and a
// vector holds one element of several lines, so memory is still read in order. A tile is cut along
// its lines into leaves, whose size is fixed, and `sweep` combines f's values over one leaf.
#pragma once

#include "memory.h"

namespace jaxnets {
namespace {

constexpr int kMaxLines = 1024;

// One number for each line of a tile.
struct Stat {
  alignas(64) float line[kMaxLines];
};

// The monoid of a pass that only writes.
struct Nothing {
  static constexpr float kIdentity = 0.0f;
  static JN_INLINE Vec combine(Vec a, Vec) { return a; }
};

template <class Monoid>
constexpr bool kHasResult = true;
template <>
constexpr bool kHasResult<Nothing> = false;

// A vector's place in the arrays; a partial one covers only `count` elements.
template <bool kPartial, bool kMasked>
struct Cursor {
  Index offset;    // in the whole array
  Index position;  // in its row
  int count;
  Ints kept;  // by the mask
  Index next_tile;

  template <class T>
  JN_INLINE auto operator()(const T* array) const {
    if constexpr (kPartial) return load(array + offset, count);
    return load(array + offset);
  }

  template <class T>
  JN_INLINE void set(T* array, Vec v) const {
    if constexpr (kPartial) return store(array + offset, v, count);
    store(array + offset, v);
  }

  JN_INLINE Vec unless_masked(Vec v, float fill) const {
    if constexpr (kMasked) return kept ? v : splat(fill);
    return v;
  }

  // The same place in an array that is one row long.
  JN_INLINE Cursor in_row() const { return {position, position, count, kept, 0}; }

  // For a pass that works in cache: keeps memory busy with what the next tile will need.
  template <class T>
  JN_INLINE void prefetch(const T* array) const {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(array + offset) +
                                                     next_tile * sizeof(T)),
                       0, 2);
  }
};

// A stretch of consecutive elements, with its mask.
template <bool kMasked>
struct Strip {
  Index offset;
  const bool* mask;
  bool mask_varies;  // otherwise mask[0] stands for the whole strip
  Index next_tile;

  // f at one vector, with the identity in the lanes that do not count.
  template <class Monoid, bool kPartial, class F, class... Stats>
  JN_INLINE Vec visit(Index position, int count, const F& f, Stats... stats) const {
    Cursor<kPartial, kMasked> at{offset + position, position, count, Ints{}, next_tile};
    if constexpr (kMasked) {
      at.kept = mask_varies ? at.in_row()(mask) : Ints{} - int32_t{mask[0]};
    }
    if constexpr (kHasResult<Monoid>) {
      const Vec v = at.unless_masked(f(at, stats...), Monoid::kIdentity);
      if constexpr (kPartial) return lane_numbers() < count ? v : splat(Monoid::kIdentity);
      return v;
    } else {
      f(at, stats...);
      return Vec{};
    }
  }
};

// Combines term(0) ... term(3) as a tree, evaluating them in order.
template <class Monoid, class Term>
JN_INLINE Vec combine_four(Term term) {
  const Vec a = term(0), b = term(1), c = term(2), d = term(3);
  return Monoid::combine(Monoid::combine(a, b), Monoid::combine(c, d));
}

template <bool kMasked>
struct Rows {
  static constexpr int kMostLines = 128;
  static constexpr Index kRun = 32 * kLanes;  // at most eight additions in a chain
  static constexpr Index kLeaf = 32 * kRun;

  Index first_line;
  int lines;
  Index length;
  const bool* masks[kMasked ? kMostLines : 1];
  bool mask_varies;

  // Enough rows to overlap their latencies, few enough to stay in the L1 cache between passes.
  static int lines_for(Index length) {
    return greater<Index>(1, lesser<Index>(kMostLines, 2048 / length));
  }

  int width() const { return lines; }
  Index leaves() const { return ceil_div(length, kLeaf); }
  template <class Monoid>
  void finish(Stat&) const {}

  template <class Monoid, class F, class... Stats>
  JN_INLINE void sweep(Index leaf, Stat& out, const F f, const Stats&... stats) const {
    const Index n = length, begin = leaf * kLeaf, end = lesser(n, begin + kLeaf);
    const int count = lines;
    Strip<kMasked> row{first_line * n, nullptr, kMasked && mask_varies, lesser(count * n, kLeaf * 8)};
    if constexpr (kHasResult<Monoid>) store(out.line + (count - 1) / kLanes * kLanes, Vec{});
    for (int r = 0; r < count; ++r, row.offset += n) {
      if constexpr (kMasked) row.mask = masks[r];
      const Vec v = along<Monoid>(row, begin, end, f, splat(stats.line[r])...);
      if constexpr (kHasResult<Monoid>) out.line[r] = combine_lanes<Monoid>(v);
    }
  }

 private:
  template <class Monoid, class F, class... Vecs>
  static JN_INLINE Vec along(const Strip<kMasked>& row, Index i, Index end, const F& f,
                             Vecs... stats) {
    Vec total = splat(Monoid::kIdentity);
    if (end - i >= 4 * kLanes) {
      Vec runs[kLeaf / kRun];
      int count = 0;
      do {
        const Index last = lesser(end, i + kRun) - 4 * kLanes;
        total = splat(Monoid::kIdentity);
        for (; i <= last; i += 4 * kLanes) {
          total = Monoid::combine(total, combine_four<Monoid>([&](int k) JN_LAMBDA {
            return row.template visit<Monoid, false>(i + k * kLanes, kLanes, f, stats...);
          }));
        }
        if constexpr (kHasResult<Monoid>) runs[count++] = total;
      } while (end - i >= 4 * kLanes);
      for (; count > 1; count -= count / 2) {
        for (int k = 0; k < count / 2; ++k) {
          runs[k] = Monoid::combine(runs[k], runs[k + count - count / 2]);
        }
        total = runs[0];
      }
    }
    for (; i + kLanes <= end; i += kLanes) {
      total = Monoid::combine(total, row.template visit<Monoid, false>(i, kLanes, f, stats...));
    }
    if (i < end) {
      total = Monoid::combine(total, row.template visit<Monoid, true>(i, end - i, f, stats...));
    }
    return total;
  }
};

// Few columns would leave lanes empty, so `fold` rows are taken as one long one, and `finish`
// merges the copies of each column.
template <bool kMasked>
struct Columns {
  static constexpr Index kLeaf = 32;  // folded rows; at most eight additions in a chain

  Index first_line;
  int lines;
  Index length;
  Index offset, stride;  // of the first element, and between rows
  int fold;              // a power of two; above 1 only where lines == stride
  const bool* mask;
  Index mask_stride;
  bool mask_varies;

  int width() const { return lines * fold; }
  Index leaves() const { return ceil_div(length, kLeaf * fold); }

  template <class Monoid>
  void finish(Stat& stat) const {
    for (int half = width() / 2; half >= lines; half /= 2) {
      int c = 0;
      for (; c + kLanes <= half; c += kLanes) {
        store(stat.line + c, Monoid::combine(load(stat.line + c), load(stat.line + half + c)));
      }
      for (; c < half; ++c) {
        stat.line[c] = Monoid::combine(splat(stat.line[c]), splat(stat.line[half + c]))[0];
      }
    }
    for (int done = lines; done < width(); done *= 2) {
      std::memcpy(stat.line + done, stat.line, done * sizeof(float));
    }
  }

  template <class Monoid, class F, class... Stats>
  JN_INLINE void sweep(Index leaf, Stat& out, const F f, const Stats&... stats) const {
    if constexpr (kHasResult<Monoid>) {
      for (int c = 0; c < width(); c += kLanes) store(out.line + c, splat(Monoid::kIdentity));
    }
    Index row = leaf * kLeaf * fold;
    const Index end = lesser(length, row + kLeaf * fold);
    for (; row + 4 * fold <= end; row += 4 * fold) across<Monoid, 4>(row, width(), out, f, stats...);
    for (; row < end; row += fold) {
      across<Monoid, 1>(row, lesser<Index>(fold, end - row) * lines, out, f, stats...);
    }
  }

 private:
  template <class Monoid, int kRows, class F, class... Stats>
  JN_INLINE void across(Index row, int width, Stat& out, const F& f, const Stats&... stats) const {
    const Index first = offset + row * stride, step = fold * stride, mask_step = fold * mask_stride;
    const bool* const first_mask = kMasked ? mask + row * mask_stride : nullptr;
    const bool varies = mask_varies;
    const auto strip = [=](int k) JN_LAMBDA {
      return Strip<kMasked>{first + k * step, kMasked ? first_mask + k * mask_step : nullptr,
                            varies, kRows * step};
    };
    const auto accumulate = [&](int c, auto term) JN_LAMBDA {
      const Vec v = kRows == 4 ? combine_four<Monoid>(term) : term(0);
      if constexpr (kHasResult<Monoid>) store(out.line + c, Monoid::combine(load(out.line + c), v));
    };
    int c = 0;
    for (; c + kLanes <= width; c += kLanes) {
      accumulate(c, [&](int k) JN_LAMBDA {
        return strip(k).template visit<Monoid, false>(c, kLanes, f, load(stats.line + c)...);
      });
    }
    if (c < width) {
      accumulate(c, [&](int k) JN_LAMBDA {
        return strip(k).template visit<Monoid, true>(c, width - c, f, load(stats.line + c)...);
      });
    }
  }
};

}  // namespace
}  // namespace jaxnets
