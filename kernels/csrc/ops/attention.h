// Multi-head attention in float32, one head of one sequence at a time.
//
// Heads are read where they lie, so nothing is transposed in memory. The weights of a block of
// queries exist only in cache: the backward kernel computes them again, dropout included.
#pragma once

#include "../matrix.h"
#include "../threads.h"

namespace jaxnets {
namespace {

// The twin of `_random.mix`.
JN_INLINE Bits mix(Bits bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return bits ^ bits >> 16;
}

// The operands begin (query, key, value, visible, seeds): (rows, time, features), twice
// (rows, length, features), booleans (rows, time or 1, length), and uint32 (rows, 1, 2).
class Attention {
 public:
  static constexpr Index kBlock = 96;  // queries

  explicit Attention(const Call& call)
      : time(call.operands[0].dims[1]),
        length(call.operands[1].dims[1]),
        heads(call.number("heads")),
        size(call.operands[0].dims[2] / heads),
        block(lesser(kBlock, time)),
        call_(call),
        scale_(call.number("scale")),
        gain_(call.number("gain")),
        threshold_(call.number("threshold")),
        quiet_(call.number("quiet")) {}

  // A worker's scratch space, handed out in pieces. With no memory it only counts them.
  struct Room {
    float* data;
    Index used = 0;

    float* take(Index floats) { return used += floats, data ? data + used - floats : nullptr; }
    Matrix matrix(Index depth, Index width) {
      return {depth, width, take(Matrix::floats(depth, width))};
    }
    RowsOf<float> rows(Index count, Index width) {
      return {take(count * padded(width)), padded(width)};
    }
  };

  // Calls f(buffers, row, head) for every head, with a `Buffers` made from a worker's room.
  template <class Buffers, class F>
  void for_heads(const F& f) const {
    const Index pieces = call_.operands[0].dims[0] * heads;
    const Index workers = count_workers(call_, pieces, 2 * call_.operands[0].elements * length);
    Room counter{nullptr};
    Buffers{*this, counter};
    float* const scratch = call_.scratch(workers * counter.used);
    share_out(call_, workers, pieces, [&](Index worker, Index piece) {
      Room room{scratch + worker * counter.used};
      f(Buffers{*this, room}, piece / heads, piece % heads);
    });
  }

  RowsOf<float> head_of(const Array& array, Index row, Index head) const {
    return {floats(array) + row * array.dims[1] * array.dims[2] + head * size, array.dims[2]};
  }

  // Turns one query's products with the keys into its weights, in place.
  void weigh(float* line, Index row, Index query) const {
    const Array& mask = call_.operands[3];
    const bool* visible =
        static_cast<const bool*>(mask.data) + (row * mask.dims[1] + query % mask.dims[1]) * length;
    const auto where = [=](auto at, Vec v, float otherwise)
                           JN_LAMBDA { return at(visible) ? v : splat(otherwise); };
    const float scale = scale_;
    Vec peak = splat(quiet_ ? 0.0f : -kInf), sum{};
    for_vectors(length, [&](auto at)
                            JN_LAMBDA { peak = larger(where(at, at(line) * scale, -kInf), peak); });
    const float top = combine_lanes<QuickMax>(peak);
    for_vectors(length, [&](auto at) JN_LAMBDA {
      const Vec e = where(at, exp_bounded(load(line + at.offset) * scale - top), 0.0f);
      store(line + at.offset, e);
      sum += e;
    });
    const float total = combine_lanes<Sum>(sum) + (quiet_ ? exp_bounded(splat(-top))[0] : 0.0f);
    const float share = total == 0.0f ? 0.0f : 1.0f / total;
    for (Index i = 0; i < length; i += kLanes) store(line + i, load(line + i) * share);
  }

  // Calls f(offset, factor) along one query's line, with dropout's factors for a vector of it.
  template <class F>
  JN_INLINE void with_dropout(Index row, Index head, Index query, const F& f) const {
    const auto* seeds = static_cast<const uint32_t*>(call_.operands[4].data) + 2 * row;
    const uint32_t start = seeds[0] + uint32_t((head * time + query) * length), second = seeds[1];
    const uint32_t threshold = threshold_;
    const Vec gain = splat(gain_);
    for (Index i = 0; i < length; i += kLanes) {
      const Bits positions = (Bits)lane_numbers() + (start + uint32_t(i));
      f(i, threshold ? (mix(mix(positions) ^ second) >= threshold ? gain : Vec{}) : gain);
    }
  }

  float scale() const { return scale_; }

  const Index time, length, heads, size, block;

 private:
  const Call& call_;
  const float scale_, gain_;
  const uint32_t threshold_;
  const bool quiet_;
};

// -> the output, like the query
void attention(const Call& call) {
  struct Buffers {
    Buffers(const Attention& a, Attention::Room& room)
        : keys(room.matrix(a.size, a.length)),
          values(room.matrix(a.length, a.size)),
          weights(room.rows(a.block, a.length)),
          spare(room.rows(a.block, a.size)) {}
    Matrix keys, values;
    RowsOf<float> weights, spare;
  };
  const Attention a(call);
  a.for_heads<Buffers>([&](const Buffers& b, Index row, Index head) {
    const auto own = [&](const Array& array) { return a.head_of(array, row, head); };
    b.keys.pack_transposed(own(call.operands[1]));
    b.values.pack(own(call.operands[2]), nullptr);
    for (Index first = 0; first < a.time; first += a.block) {
      const Index count = lesser(a.block, a.time - first);
      const RowsOf<const float> queries = own(call.operands[0]).from(first), weights = b.weights;
      b.keys.multiply(queries, count, b.weights, 0, b.keys.vectors());
      for (Index q = 0; q < count; ++q) {
        float* line = b.weights[q];
        a.weigh(line, row, first + q);
        a.with_dropout(row, head, first + q, [=](Index i, Vec factor) JN_LAMBDA {
          store(line + i, load(line + i) * factor);
        });
      }
      b.values.multiply_into(own(call.results[0]).from(first), false, weights, count, b.spare);
    }
  });
}

// and the gradient at the output -> those at the query, the key and the value
void attention_backward(const Call& call) {
  struct Buffers {
    Buffers(const Attention& a, Attention::Room& room)
        : keys_across(room.matrix(a.size, a.length)),
          values_across(room.matrix(a.size, a.length)),
          keys(room.matrix(a.length, a.size)),
          block(room.take(Matrix::floats(a.block, a.size))),
          weights(room.rows(a.block, a.length)),
          slopes(room.rows(a.block, a.length)),
          dropped(room.rows(a.block, a.length)),
          spare(room.rows(greater(a.block, a.length), a.size)) {}
    Matrix keys_across, values_across, keys;
    float* block;
    RowsOf<float> weights, slopes, dropped, spare;
  };
  const Attention a(call);
  a.for_heads<Buffers>([&](const Buffers& b, Index row, Index head) {
    const auto own = [&](const Array& array) { return a.head_of(array, row, head); };
    b.keys_across.pack_transposed(own(call.operands[1]));
    b.values_across.pack_transposed(own(call.operands[2]));
    b.keys.pack(own(call.operands[1]), nullptr);
    for (Index first = 0; first < a.time; first += a.block) {
      const Index count = lesser(a.block, a.time - first), vectors = b.keys_across.vectors();
      const RowsOf<const float> queries = own(call.operands[0]).from(first);
      const RowsOf<const float> g = own(call.operands[5]).from(first), slopes = b.slopes;
      b.keys_across.multiply(queries, count, b.weights, 0, vectors);
      b.values_across.multiply(g, count, b.slopes, 0, vectors);
      for (Index q = 0; q < count; ++q) {
        float *weight = b.weights[q], *slope = b.slopes[q], *dropped = b.dropped[q];
        a.weigh(weight, row, first + q);
        Vec sum{};
        a.with_dropout(row, head, first + q, [&](Index i, Vec factor) JN_LAMBDA {
          const Vec kept = load(weight + i) * factor, product = kept * load(slope + i);
          store(dropped + i, kept);
          store(slope + i, product);
          sum += product;
        });
        const float dot = combine_lanes<Sum>(sum), scale = a.scale();
        for (Index i = 0; i < a.length; i += kLanes) {
          store(slope + i, (load(slope + i) - load(weight + i) * dot) * scale);
        }
      }
      b.keys.multiply_into(own(call.results[0]).from(first), false, slopes, count, b.spare);
      const auto add_transposed = [&](const Array& result, RowsOf<float> left, auto right) {
        const Matrix block(count, a.size, b.block);
        block.pack(right, nullptr);
        block.multiply_into(own(result), first, ColumnsOf{left.data, left.stride}, a.length,
                            b.spare);
      };
      add_transposed(call.results[1], b.slopes, queries);
      add_transposed(call.results[2], b.dropped, g);
    }
  });
}

}  // namespace
}  // namespace jaxnets
