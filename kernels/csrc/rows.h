// A tile of rows: a vector holds neighbours from one row.
//
// Four strips advance together: four rows where they are short, or else the quarters of one. That
// hides the latency of the arithmetic, and one core reads four streams from memory about a third
// faster than one.
#pragma once

#include "cursor.h"

namespace jaxnets {
namespace {

// How many rows make a tile, and from what length a row is walked in quarters.
struct RowTiling {
  Index elements, long_row;

  Index lines(Index length) const {
    const Index fitting = lesser<Index>(elements / length, kMostRows);
    return length < long_row ? greater<Index>(4, fitting / 4 * 4) : greater<Index>(1, fitting);
  }

  static constexpr int kMostRows = 1024;
};

constexpr RowTiling kSeveralPasses{1536, 400};  // stays in L1 between passes
constexpr RowTiling kOnePass{1 << 15, 7000};    // makes long streams

template <bool kMasked>
struct Rows {
  static constexpr Index kRun = 16 * kLanes;  // a chain of additions; the runs are added pairwise
  static constexpr int kLevels = 7;
  static constexpr Index kLeaf = 31936;  // its quarters fall in different cache sets
  static_assert(kLeaf / 4 <= kRun << kLevels && kOnePass.long_row <= kLeaf / 4);

  Index first_line;
  int lines;
  Index length;
  bool in_quarters;
  Hints hints;
  bool mask_varies;
  const bool* masks[kMasked ? RowTiling::kMostRows : 1];

  // Returns a base pointer at which this tile's offsets fall in `scratch`; null if it does not fit.
  float* place_in(Scratch& scratch) const {
    const uintptr_t start = uintptr_t(scratch.data) - first_line * length * sizeof(float);
    return lines * length <= Scratch::kSize ? reinterpret_cast<float*>(start) : nullptr;
  }

  int width() const { return lines; }
  Index leaves() const { return ceil_div(length, kLeaf); }
  template <class Monoid>
  void finish(Stat&) const {}

  template <class Monoid, class F, class... Stats>
  JN_INLINE void sweep(Index leaf, Stat& out, const F f, const Stats&... stats) const {
    // Copies, which the compiler may keep in registers across the stores.
    const Index n = length, origin = first_line * n;
    const Index begin = leaf * kLeaf, end = lesser(n, begin + kLeaf);
    const Hints own_hints = hints;
    const bool varies = kMasked && mask_varies;
    const int count = lines;
    const auto strip = [&](int r) JN_LAMBDA {
      return Strip<kMasked>{origin + r * n, kMasked ? masks[r] : nullptr, varies, own_hints};
    };
    if constexpr (kHasResult<Monoid>) {
      store(out.line + (count - 1) / kLanes * kLanes, Vec{});
      const auto visit = [&](auto partial, int r, Index position, int lanes) JN_LAMBDA {
        return strip(r).template visit<Monoid, decltype(partial)::value>(position, lanes, f,
                                                                         splat(stats.line[r])...);
      };
      Vec totals[4];
      const int gap = in_quarters ? 0 : count / 4;
      for (int r = 0; r < gap; ++r) {
        along<Monoid, true>(totals, n, [&](auto partial, int k, Index i, int lanes) JN_LAMBDA {
          return visit(partial, r + k * gap, i, lanes);
        });
        const Vec four = combine_lanes_of_four<Monoid>(totals);
        repeat<4>([&](int k) JN_LAMBDA { out.line[r + k * gap] = four[k]; });
      }
      const Index quarter = (end - begin) / (4 * kLanes) * kLanes;
      for (int r = 4 * gap; r < count; ++r) {
        along<Monoid, false>(totals, quarter,
                             [&](auto partial, int k, Index i, int lanes) JN_LAMBDA {
                               return visit(partial, r, begin + k * quarter + i, lanes);
                             });
        const Vec rest =
            finish_row<Monoid>(strip(r), begin + 4 * quarter, end, f, splat(stats.line[r])...);
        out.line[r] = combine_lanes<Monoid>(Monoid::combine(combine_four<Monoid>(totals), rest));
      }
    } else {
      for (int r = 0; r < count; ++r) write_row(strip(r), begin, end, f, splat(stats.line[r])...);
    }
  }

 private:
  template <bool kValue>
  struct Partial {
    static constexpr bool value = kValue;
  };

  template <class Monoid, class F, class... Vecs>
  static JN_INLINE Vec finish_row(const Strip<kMasked>& row, Index i, Index end, const F& f,
                                  Vecs... stats) {
    Vec total = splat(Monoid::kIdentity);
    for (; i + kLanes <= end; i += kLanes) {
      total = Monoid::combine(total, row.template visit<Monoid, false>(i, kLanes, f, stats...));
    }
    if (i == end) return total;
    return Monoid::combine(total, row.template visit<Monoid, true>(i, end - i, f, stats...));
  }

  // Writes one strip at a time: there is no sum's latency to hide, and non-temporal stores are
  // fastest in a single stream.
  template <class F, class... Vecs>
  static JN_INLINE void write_row(const Strip<kMasked>& row, Index i, Index end, const F& f,
                                  Vecs... stats) {
    const auto unrolled = [&](bool bypass_cache) JN_LAMBDA {
      for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
        repeat<2>([&](int k) JN_LAMBDA {
          Strip<kMasked> known = row;
          known.hints.bypass_cache = bypass_cache;
          known.hints.fetch = k * kLanes % 16 == 0;  // once a cache line
          known.template visit<Nothing, false>(i + k * kLanes, kLanes, f, stats...);
        });
      }
    };
    row.hints.bypass_cache ? unrolled(true) : unrolled(false);
    finish_row<Nothing>(row, i, end, f, stats...);
  }

  // totals[k] combines visit(partial, k, position, lanes) over the positions below `size`.
  template <class Monoid, bool kRagged, class Visit>
  static JN_INLINE void along(Vec* totals, Index size, const Visit& visit) {
    Vec runs[kLevels][4];
    const Index whole = size / kLanes * kLanes;
    Index i = 0;
    int count = 0;
    for (;;) {
      repeat<4>([&](int k) JN_LAMBDA { totals[k] = splat(Monoid::kIdentity); });
      for (const Index end = lesser(whole, i + kRun); i < end; i += kLanes) {
        repeat<4>([&](int k) JN_LAMBDA {
          totals[k] = Monoid::combine(totals[k], visit(Partial<false>{}, k, i, kLanes));
        });
      }
      if (i == whole) break;
      // Pairwise summation: as with carries in a binary counter, only equal-sized runs are added.
      int level = 0;
      for (; count >> level & 1; ++level) {
        repeat<4>([&](int k) JN_LAMBDA { totals[k] = Monoid::combine(runs[level][k], totals[k]); });
      }
      repeat<4>([&](int k) JN_LAMBDA { runs[level][k] = totals[k]; });
      ++count;
    }
    if (kRagged && i < size) {
      repeat<4>([&](int k) JN_LAMBDA {
        totals[k] = Monoid::combine(totals[k], visit(Partial<true>{}, k, i, size - i));
      });
    }
    for (int level = 0; count >> level; ++level) {
      if (!(count >> level & 1)) continue;
      repeat<4>([&](int k) JN_LAMBDA { totals[k] = Monoid::combine(runs[level][k], totals[k]); });
    }
  }
};

}  // namespace
}  // namespace jaxnets
