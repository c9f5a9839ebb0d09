// How a pass reads and writes a tile, which is a few of the lines that an op works along.
//
// An array is seen as (outer, length, inner), and a line runs along `length`. Where inner is 1 the
// lines are rows (rows.h), and otherwise columns (columns.h). A tile is cut along its lines into
// leaves, whose size is fixed, and its `sweep` combines a function's values over one leaf.
#pragma once

#include "memory.h"

namespace jaxnets {
namespace {

constexpr int kMaxLines = 2048;

// One number for each line of a tile.
struct Stat {
  alignas(64) float line[kMaxLines + 16];  // the extra keeps two Stats out of one cache set
};

// Stack space for the elements of a small tile.
struct Scratch {
  static constexpr Index kSize = 4096;
  alignas(64) float data[kSize];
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

struct Hints {
  Index next_tile;        // how far ahead the next tile is, in elements
  Index next_small_tile;  // the same, or 0 where fetching it would evict this one
  bool bypass_cache;      // the output is too large to stay in cache, and its vectors are aligned
  bool fetch = true;      // whether to prefetch at all
};

// One vector's position in the arrays. `at(x)` loads it from x, and `at.set(y, v)` stores it to y.
// A partial cursor covers only `count` elements.
template <bool kPartial, bool kMasked>
struct Cursor {
  Index offset;    // in the whole array
  Index position;  // in its row
  int count;
  Ints kept;  // the lanes that the mask keeps
  Hints hints;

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

  // Writes a result that this op will not read again.
  template <class T>
  JN_INLINE void emit(T* array, Vec v) const {
    if constexpr (!kPartial) {
      if (hints.bypass_cache) return store_nontemporal(array + offset, v);
    }
    set(array, v);
  }

  JN_INLINE Vec unless_masked(Vec v, float fill) const {
    if constexpr (kMasked) return kept ? v : splat(fill);
    return v;
  }

  // The cursor at the same column of an array that is one row long.
  JN_INLINE Cursor in_row() const { return {position, position, count, kept, {}}; }

  // Prefetches the next tile, so that memory stays busy during a pass that works in cache.
  template <class T>
  JN_INLINE void prefetch(const T* array) const {
    if (hints.fetch) __builtin_prefetch(ahead(array, hints.next_small_tile));
  }

  // Prefetches to L2, for a pass so slow that this helps even if two tiles do not fit in L1.
  template <class T>
  JN_INLINE void prefetch_always(const T* array) const {
    if (hints.fetch) __builtin_prefetch(ahead(array, hints.next_tile), 0, 2);
  }

  template <class T>
  JN_INLINE const void* ahead(const T* array, Index distance) const {  // may lie past the array
    return reinterpret_cast<const void*>(uintptr_t(array + offset) + distance * sizeof(T));
  }

  // Prefetches the address that `emit` will write later. It is for a pass that only reads.
  template <class T>
  JN_INLINE void prepare(const T* array) const {
    if (hints.fetch && !hints.bypass_cache) __builtin_prefetch(array + offset);
  }
};

// A stretch of consecutive elements, with its mask.
template <bool kMasked>
struct Strip {
  Index offset;
  const bool* mask;
  bool mask_varies;  // otherwise mask[0] stands for the whole strip
  Hints hints;

  // Evaluates f on one vector. Lanes that are masked or past the end get the monoid's identity.
  template <class Monoid, bool kPartial, class F, class... Stats>
  JN_INLINE Vec visit(Index position, int count, const F& f, Stats... stats) const {
    Cursor<kPartial, kMasked> at{offset + position, position, count, Ints{}, hints};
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

template <class Monoid>
JN_INLINE Vec combine_four(const Vec* v) {
  return Monoid::combine(Monoid::combine(v[0], v[1]), Monoid::combine(v[2], v[3]));
}

}  // namespace
}  // namespace jaxnets
