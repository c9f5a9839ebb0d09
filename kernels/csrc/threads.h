// Hands work to the call's threads.
#pragma once

#include "call.h"

namespace jaxnets {
namespace {

// Less work than this is done before a sleeping thread wakes.
constexpr Index kTaskElements = 1 << 15;
constexpr Index kTaskProducts = 1 << 20;  // multiply-adds

template <class F>
void parallel_for(const Call& call, Index count, const F& f) {
  call.parallel_for(count, {[](const void* f, Index i) { (*static_cast<const F*>(f))(i); }, &f});
}

// Calls f(task, piece) for each piece. A task runs one piece at a time, so it can own scratch
// space.
template <class F>
void share_out(const Call& call, Index tasks, Index pieces, const F& f) {
  Index next = 0;
  const auto work = [&](Index task) {
    for (Index piece; (piece = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < pieces;) {
      f(task, piece);
    }
  };
  tasks > 1 ? parallel_for(call, tasks, work) : work(0);
}

}  // namespace
}  // namespace jaxnets
