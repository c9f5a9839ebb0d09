// Hands work to the call's threads.
#pragma once

#include "call.h"
#include "simd.h"

namespace jaxnets {
namespace {

// Less work than this is done before a sleeping thread wakes.
constexpr Index kTaskElements = 1 << 15;
constexpr Index kTaskProducts = 1 << 18;  // multiply-adds

// How many threads are worth waking for this many multiply-adds, in at most this many pieces.
inline Index count_workers(const Call& call, Index pieces, Index products) {
  return greater<Index>(1, lesser(lesser<Index>(call.threads(), pieces), products / kTaskProducts));
}

// Calls f(worker, piece) for each piece. A worker has one at a time, so it can own scratch space.
template <class F>
void share_out(const Call& call, Index workers, Index pieces, const F& f) {
  const auto run = [](const void* f, Index piece, Index worker) {
    (*static_cast<const F*>(f))(worker, piece);
  };
  if (workers > 1) return call.parallel_for(pieces, workers, {run, &f});
  for (Index piece = 0; piece < pieces; ++piece) run(&f, piece, 0);
}

template <class F>
void parallel_for(const Call& call, Index count, const F& f) {
  share_out(call, lesser<Index>(call.threads(), count), count, [&](Index, Index i) { f(i); });
}

}  // namespace
}  // namespace jaxnets
