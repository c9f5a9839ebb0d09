// Packs whole weights. A piece of work is a band of columns, which is read once and written once.
#pragma once

#include "../packing.h"

namespace jaxnets {
namespace {

template <class Format, class Element = typename Format::Element>
void pack_as(const Call& call) {
  constexpr Index kBand = 8 * kStrip;
  const Strided<Element> first = strided_operand<Element>(call);
  const Index depth = first.depth, width = first.width;
  const Index groups = call.results[0].dims[0], bands = ceil_div(width, kBand);
  const Index workers = count_workers(call, groups * bands, 4 * groups * depth * width);
  run_pieces(call, workers, groups * bands, [&](Index, Index piece) {
    const Index group = piece / bands, column = piece % bands * kBand;
    Strided<Element> band = first.columns(column, lesser(kBand, width - column));
    band.data += group * depth * width * sizeof(Element);
    float* const out = floats(call.results[0]) + group * Format::words(depth, width);
    pack_strips<Format>(band, out + Format::words(depth, column));
  });
}

// weight -> (groups, strips, words). Each group's weight is a `Strided` matrix, which is packed in
// "format": its own, or bfloat16 for float32.
void pack(const Call& call) {
  const int number = call.number("format");
  if (number == format::kInt8) return pack_as<format::Int8>(call);
  if (number == format::kBfloat16 && call.operands[0].dtype == DType::kFloat32) {
    return pack_as<format::Bfloat16, uint32_t>(call);
  }
  format::with_floats(number, [&](auto as) { pack_as<decltype(as)>(call); });
}

}  // namespace
}  // namespace jaxnets
