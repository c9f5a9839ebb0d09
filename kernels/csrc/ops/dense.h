// One dense layer, activation(x @ weight + bias) + residual, or the gradient of its input. The
// tiling is that of `gemm`, and the activation and the residual are applied to each piece of the
// result while it is in cache. Masked rows are neither read nor multiplied: they count as zeros.
//
// Every array has a first axis of groups, of which `vmap` makes more than one. An operand with no
// elements is left out.
//
//   x          (groups, rows, inputs)
//   weight     (groups, inputs, outputs), or with the attribute "transposed" the other way round
//   bias       (groups, 1, outputs)
//   scale      (groups, 1, outputs), for int8 weights
//   packed     (groups, 1, size): from `pack`, in place of the weight, the bias and the scale
//   mask       bool (groups, rows, 1)
//   residual   (groups, rows, outputs)
#pragma once

#include "../activations.h"
#include "../gemm_int8.h"

namespace jaxnets {
namespace {

class DenseGroup {
 public:
  DenseGroup(const Call& call, Index group, Index* numbers)
      : call_(call),
        group_(group),
        numbers_(numbers),
        activation_(call.number("activation")),
        slope_(call.number("slope")),
        depth(call.operands[0].dims[2]),
        width(call.results[0].dims[2]),
        kept(list_rows(operand<bool>(5), 0, call.operands[0].dims[1], numbers)) {}

  template <class T>
  T* operand(int index, Index column = 0) const {
    const Array& array = call_.operands[index];
    if (!array.elements) return nullptr;
    return static_cast<T*>(array.data) + group_ * array.size(1, 3) + column;
  }

  ListedRows<const float> x() const { return {operand<float>(0), depth, numbers_}; }

  template <class Packed, class Pack>
  void run(typename Packed::Left left, const Pack& pack) const {
    const Index rows = call_.results[0].dims[1];
    float* const y = floats(call_.results[0]) + group_ * rows * width;
    const auto finish_all = [&](ListedRows<float> out, Index count, Index column, Index columns) {
      for (Index r = 0; r < count; ++r) finish(out[r], out.numbers[r] * width + column, columns);
    };
    gemm<Packed>(call_, left, kept, depth, width, operand<float>(4), {y, width, numbers_}, pack,
                 finish_all);
    const bool* const mask = operand<bool>(5);
    // Without a residual all masked rows give the same result, so the later ones copy the first.
    const float* first = nullptr;
    for (Index row = 0; kept < rows && row < rows; ++row) {
      if (mask[row]) continue;
      float* const out = y + row * width;
      const float* const source = first ? first : operand<float>(2);
      source ? copy(source, out, width) : void(std::memset(out, 0, width * sizeof(float)));
      if (!first) finish(out, row * width, width);
      if (!operand<float>(6)) first = out;
    }
  }

 private:
  // Applies the activation and the residual to `count` elements at this offset in the result.
  __attribute__((noinline)) void finish(float* y, Index offset, Index count) const {
    if (activation_) activate(y, count, activation_, slope_);
    if (const float* residual = operand<float>(6, offset)) add(residual, y, count);
  }

  const Call& call_;
  const Index group_;
  const Index* const numbers_;
  const int activation_;
  const float slope_;

 public:
  const Index depth, width, kept;
};

template <class F>
void for_groups(const Call& call, const F& f) {
  Index* const numbers = reinterpret_cast<Index*>(call.scratch(2 * call.operands[0].dims[1]));
  for (Index group = 0; group < call.operands[0].dims[0]; ++group)
    f(DenseGroup(call, group, numbers));
}

#ifndef JAXNETS_INT8_ONLY
void dense(const Call& call) {
  const bool transposed = call.number("transposed");
  for_groups(call, [&](const DenseGroup& g) {
    g.run<Matrix>(g.x(), [&](const Matrix& band, Index column) {
      transposed ? band.pack_transposed({g.operand<float>(1, column * g.depth), g.depth})
                 : band.pack(RowsOf<float>{g.operand<float>(1, column), g.width},
                             g.operand<float>(2, column));
    });
  });
}

// (weight, bias, scale) -> packed, with the shapes at the top of this file. Python knows nothing of
// the layout but its size. A "transposed" weight is float32, and has no bias.
void pack(const Call& call) {
  const Array &weight = call.operands[0], &bias = call.operands[1], &scale = call.operands[2];
  const bool transposed = call.number("transposed");
  const Index groups = weight.dims[0], depth = weight.dims[1 + transposed];
  const Index width = weight.dims[2 - transposed];
  const Index band = 16 * kStrip, bands = ceil_div(width, band);
  const Index workers = count_workers(call, groups * bands, weight.elements);
  run_pieces(call, workers, groups * bands, [&](Index, Index piece) {
    const Index group = piece / bands, column = piece % bands * band;
    const Index columns = lesser(band, width - column), first = group * depth * width + column;
    const auto part = [=](const Array& row) {
      return row.elements ? floats(row) + group * width + column : nullptr;
    };
    float* const out = floats(call.results[0]) + group * call.results[0].dims[2];
    if (scale.elements) {
      Int8Matrix(depth, columns, out + Int8Matrix::floats(depth, column))
          .pack({static_cast<int8_t*>(weight.data) + first, width}, part(bias), part(scale));
    } else if (transposed) {
      Matrix(depth, columns, out + Matrix::floats(depth, column))
          .pack_transposed({floats(weight) + (group * width + column) * depth, depth});
    } else {
      Matrix(depth, columns, out + Matrix::floats(depth, column))
          .pack(RowsOf<float>{floats(weight) + first, width}, part(bias));
    }
  });
}
#endif

void dense_int8(const Call& call) {
  const Index rows = call.operands[0].dims[1], depth = call.operands[0].dims[2];
  const Index stride = (ceil_div<Index>(depth, 64) | 1) * 64;
  const bool paired = call.number("input_bits") > 8;
  const QuantizedRows left{
      {reinterpret_cast<uint8_t*>(call.scratch((rows << paired) * stride / 4)), stride},
      reinterpret_cast<QuantizedRows::Scaling*>(call.scratch(2 * rows << paired)),
      paired};
  for_groups(call, [&](const DenseGroup& g) {
    const Index step = ceil_div(kTaskElements / 4, depth);
    parallel_for(call, ceil_div(g.kept, step), [&](Index task) {
      for (Index r = task * step; r < lesser(g.kept, (task + 1) * step); ++r) {
        left.set(r, g.x()[r], depth);
      }
    });
    g.run<Int8Matrix>(left, [&](const Int8Matrix& band, Index column) {
      band.pack({g.operand<int8_t>(1, column), g.width}, g.operand<float>(2, column),
                g.operand<float>(3, column));
    });
  });
}

}  // namespace
}  // namespace jaxnets
