// The three passes that row-wise and column-wise ops are written in: `reduce` along each line of a
// tile, `each` on the resulting numbers, and `map` to write elements.
//
// A line is cut into leaves of fixed size, which are combined pairwise in a tree that depends only
// on the length. Threads take whole subtrees, so sharing a long line among them changes no bit of
// the result.
#pragma once

#include <cstdlib>

#include "cursor.h"
#include "threads.h"

namespace jaxnets {
namespace {

// One pass with its types erased, so that the tree walk is compiled once.
struct Pass {
  FunctionRef<Index, Stat&> leaf;
  void (*merge)(Stat& into, const Stat& other, int width);
  int width;

  template <class Monoid>
  static void merge_with(Stat& into, const Stat& other, int width) {
    for (int c = 0; kHasResult<Monoid> && c < width; c += kLanes) {
      store(into.line + c, Monoid::combine(load(into.line + c), load(other.line + c)));
    }
  }

  void run(Index begin, Index end, Stat& out) const {
    if (end - begin == 1) return leaf(begin, out);
    const Index middle = begin + (Index{1} << (63 - __builtin_clzll(end - begin - 1)));
    run(begin, middle, out);
    Stat right;
    run(middle, end, right);
    merge(out, right, width);
  }

  void run_shared(const Call& call, Index leaves, Stat& out) const {
    Index span = 1;
    while (leaves / span >= 64 * call.threads()) span *= 2;
    const Index count = ceil_div(leaves, span);
    auto* parts = static_cast<Stat*>(std::aligned_alloc(alignof(Stat), count * sizeof(Stat)));
    if (!parts) return run(0, leaves, out);
    parallel_for(call, count,
                 [&](Index i) { run(i * span, lesser(leaves, (i + 1) * span), parts[i]); });
    for (Index gap = 1; gap < count; gap *= 2) {
      for (Index i = 0; i + gap < count; i += 2 * gap) merge(parts[i], parts[i + gap], width);
    }
    out = parts[0];
    std::free(parts);
  }
};

template <class Tile>
struct Block : Tile {
  const Call* shared;  // not null if all threads work together on this tile's passes

  // Combines f(cursor, stats...) along each line, over the elements that the mask keeps.
  template <class Monoid, class F, class... Stats>
  Stat reduce(Monoid, const F& f, const Stats&... stats) const {
    return run<Monoid>(
        [&](Index leaf, Stat& out) { this->template sweep<Monoid>(leaf, out, f, stats...); });
  }

  template <class F, class... Stats>
  void map(const F& f, const Stats&... stats) const {
    reduce(Nothing{}, f, stats...);
  }

  template <class F, class... Stats>
  Stat each(const F& f, const Stats&... stats) const {
    Stat out;
    for (int c = 0; c < this->width(); c += kLanes) store(out.line + c, f(load(stats.line + c)...));
    return out;
  }

  // `gather` and `scatter` copy between a Stat and an array that has one element per line.
  template <class T>
  Stat gather(const T* array) const {
    Stat out;
    int c = 0;
    for (array += this->first_line; c + kLanes <= this->lines; c += kLanes) {
      store(out.line + c, load(array + c));
    }
    if (c < this->lines) store(out.line + c, load(array + c, this->lines - c));
    return out;
  }

  template <class T>
  void scatter(T* array, const Stat& stat) const {
    int c = 0;
    for (array += this->first_line; c + kLanes <= this->lines; c += kLanes) {
      store(array + c, load(stat.line + c));
    }
    if (c < this->lines) store(array + c, load(stat.line + c), this->lines - c);
  }

 private:
  template <class Monoid>
  __attribute__((noinline)) Stat run(FunctionRef<Index, Stat&> leaf) const {
    const Pass pass{leaf, Pass::merge_with<Monoid>, this->width()};
    Stat out;
    if (shared) {
      pass.run_shared(*shared, this->leaves(), out);
    } else {
      pass.run(0, this->leaves(), out);
    }
    if constexpr (kHasResult<Monoid>) this->template finish<Monoid>(out);
    return out;
  }
};

// Runs f(i, shared) for `count` pieces, each of `blocks` blocks of about `block_elements`. Threads
// take whole pieces if there are enough; otherwise they work together on each block's passes.
void distribute(const Call& call, Index count, Index blocks, Index block_elements,
                FunctionRef<Index, const Call*> f) {
  const Index elements = blocks * block_elements;
  const Index threads = count * elements < 4 * kTaskElements ? 1 : call.threads();
  if (threads == 1 ||
      (count < 4 * threads && count % threads && block_elements >= 4 * kTaskElements)) {
    for (Index i = 0; i < count; ++i) f(i, threads > 1 ? &call : nullptr);
    return;
  }
  const Index span = ceil_div(kTaskElements / 2, elements);
  parallel_for(call, ceil_div(count, span), [&](Index task) {
    for (Index i = task * span; i < lesser(count, (task + 1) * span); ++i) f(i, nullptr);
  });
}

}  // namespace
}  // namespace jaxnets
