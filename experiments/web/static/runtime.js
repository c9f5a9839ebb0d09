// The ONNX runtime. It is bundled apart from the page's script, so that the pad does not wait for it.

import { defaultDevice, init, jit, numpy } from "@jax-js/jax";
import { ONNXModel } from "@jax-js/onnx";

export async function start() {
  await init("wasm");
  defaultDevice("wasm");
}

/** Returns an async function from the values of the input `x` to those of the output `y`. */
export function compile(bytes, shape) {
  const run = jit(new ONNXModel(bytes).run);
  return (values) => run({ x: numpy.array(values, { shape }) }).y.data();
}
