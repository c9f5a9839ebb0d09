// Loads ONNX Runtime Web and the model.

import { SIZE } from "./pixels.js";

const failing = (message) => (cause) => {
  throw new Error(`${message} (${cause.message ?? cause})`, { cause });
};

async function download(url) {
  // Another model may since have been written under the same name.
  const response = await fetch(url, { cache: "no-cache" });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}

function softmax(logits) {
  const largest = Math.max(...logits);
  const weights = Array.from(logits, (logit) => Math.exp(logit - largest));
  const total = weights.reduce((a, b) => a + b);
  return weights.map((weight) => weight / total);
}

/** Resolves to an async function from 784 bytes to ten probabilities. */
export async function loadModel(runtimeUrl, modelUrl) {
  const noRuntime = failing(
    `ONNX Runtime Web could not be loaded from ${new URL(".", runtimeUrl)}. ` +
      "Check the connection and reload, or write the page again with --runtime for offline use.",
  );
  const noModel = failing(`The model could not be loaded from ${modelUrl}. Write the page again.`);

  const [ort, bytes] = await Promise.all([
    import(runtimeUrl).catch(noRuntime),
    download(modelUrl).catch(noModel),
  ]);
  ort.env.wasm.numThreads = 1; // threads need headers that a plain file server does not send
  // This one call both fetches the runtime's WebAssembly and parses the model.
  const session = await ort.InferenceSession.create(bytes).catch((error) =>
    /no available backend/.test(error) ? noRuntime(error) : noModel(error),
  );

  return (pixels) => {
    const values = Float32Array.from(pixels, (value) => value / 255);
    return session
      .run({ x: new ort.Tensor("float32", values, [1, SIZE, SIZE, 1]) })
      .then(({ y }) => softmax(y.data))
      .catch(failing("The model could not be run. Write the page again."));
  };
}
