// A tile of columns. A vector holds one element from each of several columns, so memory is still
// read along rows.
#pragma once

#include "cursor.h"

namespace jaxnets {
namespace {

// With few columns a vector would have empty lanes. So `fold` consecutive rows are treated as one
// long row, and `finish` merges the partial results of each column.
template <bool kMasked>
struct Columns {
  static constexpr Index kLeaf = 64;  // folded rows, which makes a chain of 16 additions

  Index first_line;
  int lines;
  Index length;
  Index offset, stride;  // of the first element, and between rows
  int fold;              // a power of two; above 1 only where lines == stride
  const bool* mask;
  Index mask_stride;
  bool mask_varies;

  float* place_in(Scratch&) const { return nullptr; }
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
    if constexpr (kHasResult<Monoid>) {
      const Index gap = (end - row) / (4 * fold) * fold;  // four rows at once, from four streams
      for (Index i = 0; i < gap; i += fold)
        across<Monoid, 4>(row + i, gap, width(), out, f, stats...);
      row += 4 * gap;
    }
    for (; row < end; row += fold) {
      across<Monoid, 1>(row, 0, lesser<Index>(fold, end - row) * lines, out, f, stats...);
    }
  }

 private:
  template <class Monoid, int kRows, class F, class... Stats>
  JN_INLINE void across(Index row, Index gap, int width, Stat& out, const F& f,
                        const Stats&... stats) const {
    const Index first = offset + row * stride, step = gap * stride, mask_step = gap * mask_stride;
    const bool* const first_mask = kMasked ? mask + row * mask_stride : nullptr;
    const bool varies = mask_varies;
    const Hints hints{0, 0, false, false};
    const auto strip = [=](int k) JN_LAMBDA {
      return Strip<kMasked>{first + k * step, kMasked ? first_mask + k * mask_step : nullptr,
                            varies, hints};
    };
    const auto accumulate = [&](int c, auto term) JN_LAMBDA {
      Vec terms[4];
      repeat<kRows>([&](int k) JN_LAMBDA { terms[k] = term(k); });
      const Vec v = kRows == 4 ? combine_four<Monoid>(terms) : terms[0];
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
