// For an op that sums along each float32 row and then writes the row, with little arithmetic.
//
// One loop writes a row while it sums the next. So loads from beyond L1 and stores overlap, where
// two passes would have them take turns. Each input comes from memory once, and then from L1 or L2.
#pragma once

#include "lines.h"

namespace jaxnets {
namespace {

// term(a, b) gives the terms of the sum from a vector of each of the call's first two operands, and
// result(a, b, sum) a vector of its result.
template <class Term, class Result>
struct PipelinedRows {
  const float *a, *b;
  float* y;
  Index length;
  Term term;
  Result result;

  // A row's sum is two levels of chains, of 16 additions and of up to 32.
  static constexpr Index kRun = 32 * kLanes, kLongest = 32 * kRun;

  template <bool kBypass>
  __attribute__((noinline)) void over(Range rows) const {
    const PipelinedRows local = *this;  // a copy, which no store can change
    Vec sum = local.step<kBypass, false, true>(rows.begin - 1, Vec{});
    for (Index r = rows.begin; r + 1 < rows.end; ++r) sum = local.step<kBypass, true, true>(r, sum);
    local.step<kBypass, true, false>(rows.end - 1, sum);
  }

  // Writes this row, given its sum in every lane, and returns the next row's.
  template <bool kBypass, bool kWrites, bool kSums>
  JN_INLINE Vec step(Index row, Vec sum) const {
    const Index start = row * length, next = start + length;
    const auto write = [&](auto at) JN_LAMBDA {
      const Vec v = result(at(a + start), at(b + start), sum);
      kBypass ? store_nontemporal(y + start + at.offset, v) : at.set(y + start, v);
    };
    const auto visit = [&](auto at, Vec& total) JN_LAMBDA {
      if constexpr (kSums) total += term(at(a + next), at(b + next));  // 0 beyond the row's end
      if constexpr (kWrites) write(at);
    };
    const Index pairs = length / (2 * kLanes) * (2 * kLanes);
    Vec total{};
    Index i = 0;
    while (i < pairs) {
      Vec even{}, odd{};
      for (const Index end = lesser(pairs, i + kRun); i < end; i += 2 * kLanes) {
        repeat<kBypass ? ceil_div(2 * kLanes, 16) : 0>([&](int line) JN_LAMBDA {
          prefetch_ahead(a + next + i + 16 * line), prefetch_ahead(b + next + i + 16 * line);
        });
        visit(Place<false>{i, kLanes}, even), visit(Place<false>{i + kLanes, kLanes}, odd);
      }
      total += even + odd;
    }
    if (i + kLanes <= length) visit(Place<false>{i, kLanes}, total), i += kLanes;
    if (!kBypass && i < length) visit(Place<true>{i, int(length - i)}, total);
    return combine_apart<Sum, 1>(total);
  }
};

// Returns false, and does nothing, unless the lines are unmasked rows that fit in the cache.
template <class Term, class Result>
bool in_pipelined_rows(const Call& call, const Array& mask, Term term, Result result) {
  const Shape shape(call);
  const Array& out = call.results[0];
  const PipelinedRows<Term, Result> rows{
      floats(shape.x), floats(call.operands[1]), floats(out), shape.length, term, result};
  if (mask.data || shape.inner > 1 || out.dtype != DType::kFloat32 ||
      shape.length > rows.kLongest) {
    return false;
  }
  const bool bypass = bypasses_cache(out, shape.length);
  const Index pieces = clamp(out.elements / kTaskElements, 1, ceil_div<Index>(shape.outer, 8));
  parallel_for(call, pieces, [&](Index piece) {
    const Range own = Range{0, shape.outer}.part(piece, pieces);
    bypass ? rows.template over<true>(own) : rows.template over<false>(own);
  });
  return true;
}

}  // namespace
}  // namespace jaxnets
