// One head of one sequence. `ruled_head.h` and `explicit_head.h` add the two ways of saying which
// keys its queries see, and `attention.h` has the arithmetic. The operands of its kernels begin:
//
//   query               (rows, time, features)
//   key, value          (rows, length, features / group): neighbouring heads share them
//
// If the products round, these three, the output and its gradient may all be bfloat16.
#pragma once

#include "../gemm_bfloat16.h"

namespace jaxnets {
namespace {

struct Span {
  Index first, count;
};

class Head {
 public:
  static constexpr Index kBlock = 48;  // queries
  static constexpr Index kTile = 256;  // keys

  Head(const Call& call, const Array* operands, Index most_keys, bool rounds)
      : operands(operands),
        rows(operands[0].dims[0]),
        time(operands[0].dims[1]),
        length(operands[1].dims[1]),
        heads(call.number("heads")),
        size(operands[0].dims[2] / heads),
        group(operands[0].dims[2] / operands[1].dims[2]),
        block(lesser(kBlock, time)),
        tile(lesser(most_keys, length)),
        scale(call.number("scale")),
        rounds(rounds) {}

  void select(Index number) { row_ = number / heads, head_ = number % heads; }

  bool packs_keys() const { return time >= 4; }
  bool begins_group() const { return head_ % group == 0; }

  // This head's columns of an operand like the query or the key, and of such a result.
  AnyRows read(const Array& array) const { return {Floats(array) + start(array), array.dims[2]}; }
  RowsOf<float> of(const Array& array) const {
    return {floats(array) + start(array), array.dims[2]};
  }
  // This head's line of an array (rows, heads, time).
  float* line_of(const Array& array) const { return floats(array) + (row_ * heads + head_) * time; }

  void clear(const Array& array) const {
    const RowsOf<float> own = of(array);
    for (Index r = 0; r < array.dims[1]; ++r) fill(own[r], size, 0);
  }

  // Calls f(vector) for all of these rows of an operand.
  template <class F>
  JN_INLINE void for_values(const Array& array, Span span, const F& f) const {
    const AnyRows own = read(array);
    own[span.first].visit([&](const auto* row) JN_LAMBDA {
      for (Index r = 0; r < span.count; ++r, row += own.stride) {
        for_vectors(size, [&](auto at) JN_LAMBDA { f(at(row)); });
      }
    });
  }

  // A value that may round to infinity does not count as finite.
  bool is_finite(const Array& array, Span span) const {
    const float gain = rounds ? 1 + 0x1p-8f : 1;
    Ints found{};
    for_values(array, span, [&](Vec v) JN_LAMBDA { found |= (Ints)(v * gain * 0.0f); });
    return combine_lanes<Sum>((Vec)found) == 0;
  }

  // Returns a vector as a product reads it.
  JN_INLINE Vec operand_of(Vec v) const { return rounds ? round_to_bfloat16(v) : v; }

  RoundingMatrix pack(const Array& array, Span span, float* memory) const {
    const RoundingMatrix matrix(span.count, size, memory, rounds);
    matrix.pack(read(array).from(span.first));
    return matrix;
  }

  RoundingMatrix pack_transposed(const Array& array, Span keys, float* memory) const {
    const RoundingMatrix matrix(size, keys.count, memory, rounds);
    matrix.pack_transposed(read(array).from(keys.first));
    return matrix;
  }

  // out[k] = query . key[k], with no packing. `out` has room for whole vectors. Both kernels must
  // round a logit alike, since the last bit of a large one changes its exponential entirely.
  __attribute__((noinline)) void dot_keys(Index query, Span keys, float* out) const {
    const AnyRows own = read(operands[1]).from(keys.first);
    read(operands[0])[query].visit([&](const auto* left) JN_LAMBDA {
      const auto* const first = static_cast<decltype(left)>(own.data.data);
      for (Index k = 0; k < keys.count; k += 4) {
        Vec sums[4] = {};
        for_vectors(size, [&](auto at) JN_LAMBDA {
          const Vec factor = operand_of(at(left));
          repeat<4>([&](int i) JN_LAMBDA {
            sums[i] += factor * operand_of(at(first + lesser(k + i, keys.count - 1) * own.stride));
          });
        });
        const Vec four = combine_lanes_of_four<Sum>(sums);
        std::memcpy(out + k, &four, 4 * sizeof(float));
      }
    });
  }

  const Array* const operands;
  const Index rows, time, length, heads, size, group, block, tile;
  const float scale;
  const bool rounds;  // whether the products round their operands to bfloat16

 protected:
  // Calls pack(keys) for each tile of keys that some query sees, and then visit(queries, keys) for
  // each block of queries that sees some of it. reach(queries, keys) gives the number of the tile's
  // keys up to the last one that the block sees, and the visit ends there.
  template <class Reach, class Pack, class Visit>
  void for_blocks(Span all_queries, Span keys, const Reach& reach, const Pack& pack,
                  const Visit& visit) const {
    bool packed = false;
    for (Index q = 0; q < all_queries.count; q += block) {
      const Span queries{all_queries.first + q, lesser(block, all_queries.count - q)};
      const Index seen = reach(queries, keys);
      if (!seen) continue;
      if (!packed) pack(keys), packed = true;
      visit(queries, Span{keys.first, seen});
    }
  }

  Index start(const Array& array) const {
    const Index width = array.dims[2], own = width == heads * size ? head_ : head_ / group;
    return row_ * array.dims[1] * width + own * size;
  }

  // This head's line of an array (rows or 1, heads or 1, any), or null if the array is empty.
  template <class T>
  T* of_head(const Array& array) const {
    if (!array.elements) return nullptr;
    const Index row = array.dims[0] > 1 ? row_ : 0, head = array.dims[1] > 1 ? head_ : 0;
    return static_cast<T*>(array.data) + (row * array.dims[1] + head) * array.dims[2];
  }

  // The same for a line of (time or 1) * length entries, as a row for each query.
  template <class T>
  RowsOf<T> of_pairs(const Array& array) const {
    return {of_head<T>(array), array.elements && array.dims[2] > length ? length : 0};
  }

  Index row_ = 0, head_ = 0;
};

}  // namespace
}  // namespace jaxnets
