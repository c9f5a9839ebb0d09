// Hands work to the call's threads.
#pragma once

#include "call.h"
#include "spans.h"

namespace jaxnets {
namespace {

// The least work that is worth a thread: less is finished before a sleeping thread wakes.
constexpr Index kTaskElements = 1 << 15;
constexpr Index kTaskProducts = 1 << 18;  // multiply-adds

constexpr Index clamp(Index value, Index low, Index high) {
  return greater(low, lesser(value, high));
}

// The numbers from `begin` up to `end`.
struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  // One of `count` parts of nearly equal size.
  Range part(Index i, Index count) const {
    return {begin + size() * i / count, begin + size() * (i + 1) / count};
  }
};

inline Index* scratch_indices(const Call& call, Index count) {
  return reinterpret_cast<Index*>(call.scratch(2 * count));
}

// How many threads are worth waking for this many multiply-adds, in at most this many pieces.
inline Index count_workers(const Call& call, Index pieces, Index products) {
  return greater<Index>(1, lesser(lesser<Index>(call.threads(), pieces), products / kTaskProducts));
}

// A reference to a function with its type erased, so that code which takes one is compiled once.
template <class... Arguments>
class FunctionRef {
 public:
  template <class F>
  FunctionRef(const F& f)
      : closure_(&f), call_([](const void* f, Arguments... arguments) {
          (*static_cast<const F*>(f))(arguments...);
        }) {}

  void operator()(Arguments... arguments) const { call_(closure_, arguments...); }

 private:
  const void* closure_;
  void (*call_)(const void*, Arguments...);
};

// Calls f(worker, piece) for each piece. A worker runs one at a time, so it can own a buffer.
__attribute__((noinline)) void run_pieces(const Call& call, Index workers, Index pieces,
                                          FunctionRef<Index, Index> f) {
  const auto run = [](const void* f, Index piece, Index worker) {
    (*static_cast<const FunctionRef<Index, Index>*>(f))(worker, piece);
  };
  if (workers > 1) return call.parallel_for(pieces, workers, {run, &f});
  for (Index piece = 0; piece < pieces; ++piece) f(0, piece);
}

template <class F>
void parallel_for(const Call& call, Index count, const F& f) {
  run_pieces(call, lesser<Index>(call.threads(), count), count, [&](Index, Index i) { f(i); });
}

// Lets threads share a long sum with a small result. The terms are cut into `count` runs, each with
// its own copy of the result, and `add_up` sums the copies. `count` must depend only on the shapes,
// so that the rounding does not depend on the number of threads.
class PartialSums {
 public:
  static constexpr Index kPieces = 8;  // enough pieces of work to keep the threads busy

  PartialSums(const Call& call, float* result, Index size, Index count)
      : count(count),
        call_(call),
        result_(result),
        others_(call.scratch((count - 1) * size)),
        size_(size) {}

  float* sums(Index run) const { return run ? others_ + (run - 1) * size_ : result_; }

  void add_up() const {
    const Index tasks = ceil_div(size_ * (count - 1), 2 * kTaskElements);
    parallel_for(call_, tasks, [&](Index task) {
      const Range part = Range{0, size_}.part(task, tasks);
      for (Index run = 1; run < count; ++run)
        add(sums(run) + part.begin, result_ + part.begin, part.size());
    });
  }

  const Index count;

 private:
  const Call& call_;
  float *const result_, *const others_;
  const Index size_;
};

}  // namespace
}  // namespace jaxnets
