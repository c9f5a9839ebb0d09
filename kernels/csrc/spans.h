// Elementwise loops over spans of consecutive floats.
#pragma once

#include "memory.h"

namespace jaxnets {
namespace {

// One vector's position in a span. `at(p)` loads it, and `at.set(p, v)` stores it. At a span's
// ragged end, only `count` lanes are used.
template <bool kRagged>
struct Place {
  Index offset;
  int count;

  template <class T>
  JN_INLINE auto operator()(const T* p) const {
    return kRagged ? load(p + offset, count) : load(p + offset);
  }
  JN_INLINE Vec operator()(Floats p) const {
    return p.is_bfloat16 ? (*this)(static_cast<const Bfloat16*>(p.data)) : (*this)(p.in_float32());
  }
  JN_INLINE Vec streaming(const float* p) const { return prefetch_ahead(p + offset), (*this)(p); }
  template <class T>
  JN_INLINE void set(T* p, Vec v) const {
    kRagged ? store(p + offset, v, count) : store(p + offset, v);
  }
};

// Calls f(at) for each vector of a span of `length` floats.
template <class F>
JN_INLINE void for_vectors(Index length, const F& f) {
  Index i = 0;
  for (; i + kLanes <= length; i += kLanes) f(Place<false>{i, kLanes});
  if (i < length) f(Place<true>{i, int(length - i)});
}

template <class T>
JN_INLINE void copy(const T* from, float* to, Index length) {
  for_vectors(length, [=](auto at) JN_LAMBDA { at.set(to, at(from)); });
}

JN_INLINE float* fill(float* to, Index length, float value) {
  for_vectors(length, [=](auto at) JN_LAMBDA { at.set(to, splat(value)); });
  return to;
}

JN_INLINE void add(const float* from, float* to, Index length) {
  for_vectors(length, [=](auto at) JN_LAMBDA { at.set(to, at(to) + at(from)); });
}

// A row stride with room for whole vectors. It is an odd number of cache lines, so that the rows
// fall in different cache sets.
constexpr Index padded(Index width) { return (ceil_div<Index>(width, 16) | 1) * 16; }

}  // namespace
}  // namespace jaxnets
