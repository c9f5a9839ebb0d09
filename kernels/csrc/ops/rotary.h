// Rotary positions. Each step's sines and cosines are computed once, for all its heads, and the
// array is read and written once.
#pragma once

#include "../threads.h"

namespace jaxnets {
namespace {

struct SinCos {
  Vec sin, cos;
};

// Accurate to about 1e-7 for angles up to 1e9, because whole turns are removed in float64.
JN_INLINE SinCos sin_cos(Vec angle) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  constexpr double kPi = 3.14159265358979323846, kRound = 0x1.8p52;  // adding it rounds to a whole
  const Doubles turns = __builtin_convertvector(angle, Doubles) * (0.5 / kPi);
  const Doubles quarters = 4 * (turns - ((turns + kRound) - kRound));
  const Doubles whole = (quarters + kRound) - kRound;
  const Vec r = __builtin_convertvector((quarters - whole) * (kPi / 2), Vec), r2 = r * r;
  // Taylor's series, on [-pi / 4, pi / 4].
  const Vec sin =
      r + r * r2 * (((r2 * (1.0f / 362880) - 1.0f / 5040) * r2 + 1.0f / 120) * r2 - 1.0f / 6);
  const Vec cos = 1.0f + r2 * (((r2 * (1.0f / 40320) - 1.0f / 720) * r2 + 1.0f / 24) * r2 - 0.5f);
  const Bits quadrant = (Bits) __builtin_convertvector(whole, Ints);
  const Ints is_odd = (quadrant & 1) != 0;
  return {(Vec)((Bits)(is_odd ? cos : sin) ^ (quadrant & 2) << 30),
          (Vec)((Bits)(is_odd ? sin : cos) ^ ((quadrant + 1) & 2) << 30)};
}

// `rates` has the radians per step of each pair of features, and may be empty. With the attribute
// "interleaved" it has each rate twice, negated and as it is. `positions` is int32 or float32,
// (rows or 1, time, 1).
class Rotation {
 public:
  Rotation(const Call& call, const Array& positions, const Array& rates)
      : positions_(positions),
        rates_(floats(rates)),
        count_(rates.elements),
        size_(call.number("size")),
        interleaved_(call.number("interleaved")) {}

  Index table_floats() const { return 2 * padded(count_); }

  // The position of a step, which is numbered through all the rows.
  float position(Index step) const {
    const Index i = step % positions_.elements;
    if (positions_.dtype == DType::kFloat32) return floats(positions_)[i];
    return static_cast<const int32_t*>(positions_.data)[i];
  }

  void tabulate(float position, float* table) const {
    for_vectors(count_, [&](auto at) JN_LAMBDA {
      const SinCos both = sin_cos(position * at(rates_));
      store(table + at.offset, both.sin), store(table + padded(count_) + at.offset, both.cos);
    });
  }

  // Rotates the heads in `width` features.
  void apply(const float* table, const float* from, float* to, Index width) const {
    const float *sines = table, *cosines = table + padded(count_);
    const Index count = count_, rotated = interleaved_ ? count : 2 * count;
    for (const float* end = from + width; from < end; from += size_, to += size_) {
      if (interleaved_) {
        for_vectors(count, [=](auto at) JN_LAMBDA {
          at.set(to, at(from) * at(cosines) + swap_lanes<1>(at(from)) * at(sines));
        });
      } else {
        for_vectors(count, [=](auto at) JN_LAMBDA {
          const Vec a = at(from), b = at(from + count), sin = at(sines), cos = at(cosines);
          at.set(to, a * cos - b * sin), at.set(to + count, b * cos + a * sin);
        });
      }
      copy(from + rotated, to + rotated, size_ - rotated);
    }
  }

 private:
  const Array& positions_;
  const float* const rates_;
  const Index count_, size_;
  const bool interleaved_;
};

// Calls f(step, table) for each of `steps` steps of `width` features, with room for a table.
template <class F>
void for_steps(const Call& call, const Rotation& rotation, Index steps, Index width, const F& f) {
  const Index pieces = clamp(steps * width / kTaskElements, 1, steps);
  const Index workers = lesser<Index>(pieces, call.threads());
  float* const tables = call.scratch(workers * rotation.table_floats());
  run_pieces(call, workers, pieces, [&](Index worker, Index piece) {
    const Range part = Range{0, steps}.part(piece, pieces);
    for (Index i = part.begin; i < part.end; ++i) f(i, tables + worker * rotation.table_floats());
  });
}

// (x (rows, time, heads * size), positions, rates) -> y
void rotate(const Call& call) {
  const Array& x = call.operands[0];
  const Rotation rotation(call, call.operands[1], call.operands[2]);
  const Index width = x.dims[2];
  for_steps(call, rotation, x.elements / width, width, [&](Index step, float* table) {
    rotation.tabulate(rotation.position(step), table);
    rotation.apply(table, floats(x) + step * width, floats(call.results[0]) + step * width, width);
  });
}

}  // namespace
}  // namespace jaxnets
