// Cuts an op's first operand into blocks of lines and hands them to the threads.
#pragma once

#include "block.h"
#include "columns.h"
#include "rows.h"

namespace jaxnets {
namespace {

// The first operand as (outer, length, inner), where the attributes "begin" and "end" delimit the
// axes that make up `length`.
struct Shape {
  __attribute__((noinline)) explicit Shape(const Call& call)
      : x(call.operands[0]),
        begin(call.number("begin")),
        end(call.number("end")),
        outer(x.size(0, begin)),
        length(x.size(begin, end)),
        inner(x.size(end, x.rank)) {}

  const Array& x;
  int begin, end;
  Index outer, length, inner;
};

// A mask of the operand's rank. It may broadcast over any of the outer axes. It broadcasts over all
// or none of the axes of `length`, and over all or none of those of `inner`.
class Mask {
 public:
  __attribute__((noinline)) Mask(const Array& mask, const Shape& shape)
      : data_(static_cast<const bool*>(mask.data)) {
    if (!data_) return;
    length = mask.size(shape.begin, shape.end);
    inner = mask.size(shape.end, mask.rank);
    Index period = 1, stride = length * inner;
    for (int d = shape.begin - 1; d >= 0; period *= shape.x.dims[d--]) {
      const Index size = mask.dims[d];
      if (size == 1) continue;
      if (count_ && spans_[count_ - 1].period * spans_[count_ - 1].size == period) {
        spans_[count_ - 1].size *= size;
      } else {
        spans_[count_++] = {period, size, stride};
      }
      stride *= size;
    }
  }

  const bool* at(Index outer) const {
    Index offset = 0;
    for (int i = 0; i < count_; ++i) {
      offset += outer / spans_[i].period % spans_[i].size * spans_[i].stride;
    }
    return data_ + offset;
  }

  Index length = 1, inner = 1;

 private:
  struct Span {  // neighbouring outer axes that the mask has in full
    Index period, size, stride;
  };
  const bool* data_;
  Span spans_[32];  // each span and each gap at least doubles a 64-bit size
  int count_ = 0;
};

// An output this large bypasses the cache. A smaller one may still be in the last-level cache when
// the next op reads it.
constexpr Index kBypassElements = 3 << 20;

// Whether to write these rows with non-temporal stores, which need every vector to be aligned.
inline bool bypasses_cache(const Array& out, Index length) {
  return out.elements >= kBypassElements && out.dtype == DType::kFloat32 && length % kLanes == 0 &&
         uintptr_t(out.data) % sizeof(Vec) == 0;
}

template <bool kMasked = false>
Block<Rows<kMasked>> row_block(const Call& call, RowTiling tiling, Index first, Index lines,
                               Index length, const Call* shared) {
  Block<Rows<kMasked>> block;
  block.first_line = first;
  block.lines = lines;
  block.length = length;
  block.in_quarters = length >= tiling.long_row;
  block.hints.next_tile = lines * length <= (1 << 20) ? lines * length : 0;
  block.hints.next_small_tile = lines * length <= (1 << 14) ? lines * length : 0;
  block.hints.bypass_cache = bypasses_cache(call.results[0], length);
  block.shared = shared;
  return block;
}

template <bool kMasked>
void for_rows(const Call& call, const Shape& shape, RowTiling tiling, const Mask* mask,
              FunctionRef<const Block<Rows<kMasked>>&> f) {
  const Index lines = tiling.lines(shape.length);
  distribute(call, ceil_div(shape.outer, lines), 1, lines * shape.length,
             [&](Index i, const Call* shared) {
               const Index first = i * lines, count = lesser(lines, shape.outer - first);
               auto block = row_block<kMasked>(call, tiling, first, count, shape.length, shared);
               if constexpr (kMasked) {
                 for (int r = 0; r < block.lines; ++r) block.masks[r] = mask->at(first + r);
                 block.mask_varies = mask->length > 1;
               }
               f(block);
             });
}

template <bool kMasked>
void for_columns(const Call& call, const Shape& shape, const Mask& mask,
                 FunctionRef<const Block<Columns<kMasked>>&> f) {
  const Index inner = shape.inner, tiles = ceil_div<Index>(inner, kMaxLines);
  const Index lines = lesser(inner, ceil_div<Index>(inner, 16 * tiles) * 16);
  int fold = 1;
  if (!kMasked || mask.length * mask.inner == shape.length * inner) {
    while (2 * fold * inner <= kMaxLines && 8 * fold <= shape.length) fold *= 2;
  }
  const Index per_outer = ceil_div(inner, lines);
  distribute(call, shape.outer * per_outer, 1, lines * shape.length,
             [&](Index i, const Call* shared) {
               const Index outer = i / per_outer, column = i % per_outer * lines;
               Block<Columns<kMasked>> block{};
               block.first_line = outer * inner + column;
               block.lines = lesser(lines, inner - column);
               block.length = shape.length;
               block.offset = outer * shape.length * inner + column;
               block.stride = inner;
               block.fold = fold;
               block.shared = shared;
               if constexpr (kMasked) {
                 block.mask_varies = mask.inner > 1;
                 block.mask = mask.at(outer) + (block.mask_varies ? column : 0);
                 block.mask_stride = mask.length > 1 ? mask.inner : 0;
               }
               f(block);
             });
}

// Calls f(block, x) for every block of the first operand, x. The mask may be absent.
template <class F>
void for_lines(const Call& call, const Array& mask_array, const F& f,
               RowTiling tiling = kSeveralPasses) {
  const Shape shape(call);
  const Mask mask(mask_array, shape);
  Floats(shape.x).visit([&](const auto* x) {
    const auto on_block = [&](const auto& block) { f(block, x); };
    if (shape.inner == 1) {
      mask_array.data ? for_rows<true>(call, shape, tiling, &mask, on_block)
                      : for_rows<false>(call, shape, tiling, &mask, on_block);
    } else {
      mask_array.data ? for_columns<true>(call, shape, mask, on_block)
                      : for_columns<false>(call, shape, mask, on_block);
    }
  });
}

// Acts as `for_lines`, for an op that works along the last axis and has no mask.
template <class F>
void for_last_axis(const Call& call, const F& f) {
  const Shape shape(call);
  Floats(shape.x).visit([&](const auto* x) {
    for_rows<false>(call, shape, kSeveralPasses, nullptr, [&](const auto& block) { f(block, x); });
  });
}

// Returns the pass function that just loads the elements of x.
template <class T>
auto elements(const T* x) {
  return [x](auto at) JN_LAMBDA { return at(x); };
}

}  // namespace
}  // namespace jaxnets
