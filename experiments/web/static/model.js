// Loads ONNX Runtime Web and the model.

import { SIZE } from "./pixels.js";

/** Makes a handler that rethrows with `message` for visitors and a cause for the page's host. */
const failing = (message, url) => (error) => {
  throw new Error(message, { cause: `${url}: ${error.message ?? error}` });
};

async function download(url) {
  // Revalidate the cached copy, since a new model may have been saved under the same name.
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
export async function loadModel(runtimeUrl, modelUrl, attempt) {
  if (location.protocol === "file:") {
    throw new Error(
      "Browsers do not load a model from a file. In this page's folder, run " +
        "“python -m http.server 8000 --bind 127.0.0.1”, then open http://127.0.0.1:8000/",
    );
  }
  const advice = "Check your connection and try again.";
  const noRuntime = failing(`ONNX Runtime Web did not load. ${advice}`, new URL(".", runtimeUrl));
  const noModel = failing(`The model did not load. ${advice}`, modelUrl);

  const [ort, bytes] = await Promise.all([
    // A browser may cache a failed import, and the runtime caches a failed WebAssembly load.
    // Importing from a new URL on each retry avoids both.
    import(attempt ? `${runtimeUrl}?attempt=${attempt}` : runtimeUrl).catch(noRuntime),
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
      .catch(failing("The model could not read your drawing.", modelUrl));
  };
}
