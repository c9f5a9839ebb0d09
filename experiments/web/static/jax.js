// jax-js as its ONNX loader is given it. In WebAssembly its convolution is scalar, and its matrix
// product has SIMD, so gathering the windows and multiplying them is twenty times as fast.

import { lax as original, numpy } from "jax-js";

export * from "jax-js";

/** `x` is (batch, channels, height, width), and `weight` is (outputs, channels, down, across). */
function convGeneralDilated(x, weight, strides, padding, options = {}) {
  const isPlain = options.featureGroupCount === 1 && !options.rhsDilation?.some((gap) => gap > 1);
  const edges = padding === "VALID" ? strides.map(() => [0, 0]) : padding;
  if (x.ndim !== 4 || x.shape[0] !== 1 || !isPlain || !Array.isArray(edges)) {
    return original.convGeneralDilated(x, weight, strides, padding, options);
  }
  const padded = numpy.pad(x, [[0, 0], [0, 0], ...edges]);
  const [[, channels, height, width], [outputs, , down, across]] = [padded.shape, weight.shape];
  const fitting = (room, axis) => Math.floor(room / strides[axis]) + 1;
  const [rows, columns] = [height - down, width - across].map(fitting);
  const shape = [rows * columns, channels * down * across];
  const places = Int32Array.from({ length: shape[0] * shape[1] }, (_, i) => {
    const [pixel, tap] = [Math.floor(i / shape[1]), i % shape[1]];
    const top = Math.floor(pixel / columns) * strides[0] + (Math.floor(tap / across) % down);
    const left = (pixel % columns) * strides[1] + (tap % across);
    return (Math.floor(tap / (down * across)) * height + top) * width + left;
  });
  const windows = numpy.take(padded.reshape([-1]), numpy.array(places, { shape }), 0);
  const y = numpy.matmul(windows, weight.reshape([outputs, -1]).transpose());
  return y.transpose().reshape([1, outputs, rows, columns]);
}

export const lax = { ...original, convGeneralDilated };
