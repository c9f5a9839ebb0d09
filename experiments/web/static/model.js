// Downloads and starts the runtime and the model.

import { SIZE } from "./pixels.js";

const STALL_SECONDS = 10;
const RUNTIME = "runtime.js";
const MODEL = "model.onnx";

/** An error in words for a visitor. Its `cause` names a file, for whoever hosts the page. */
export class Failure extends Error {}

function notLoaded(file, reason) {
  const message = "The model did not load. Check your connection and try again.";
  return new Failure(message, { cause: `${file}: ${reason}` });
}

/** Resolves to the file's chunks. It gives up once the server has been silent for too long. */
async function download(file, cache, signal, onBytes) {
  const stall = new AbortController();
  signal.addEventListener("abort", () => stall.abort());
  let timer;
  const watch = () => {
    clearTimeout(timer);
    timer = setTimeout(() => stall.abort(), 1000 * STALL_SECONDS);
  };
  try {
    watch();
    const response = await fetch(file, { cache, signal: stall.signal });
    if (!response.ok) throw notLoaded(file, `HTTP ${response.status}`);
    const [reader, chunks] = [response.body.getReader(), []];
    for (;;) {
      watch();
      const { done, value } = await reader.read();
      if (done) return chunks;
      chunks.push(value);
      onBytes(value.length);
    }
  } catch (error) {
    if (error instanceof Failure) throw error;
    const silence = `nothing arrived for ${STALL_SECONDS} seconds`;
    throw notLoaded(file, stall.signal.aborted ? silence : "the connection broke");
  } finally {
    clearTimeout(timer);
  }
}

/** Runs `step`, and if it fails, throws `failure` and leaves the details to the console. */
async function explained(failure, step) {
  try {
    return await step();
  } catch (error) {
    console.error(error);
    throw failure;
  }
}

function softmax(logits) {
  const largest = Math.max(...logits);
  const weights = Array.from(logits, (logit) => Math.exp(logit - largest));
  const total = weights.reduce((a, b) => a + b);
  return weights.map((weight) => weight / total);
}

/** Resolves to an async function from 784 bytes to ten probabilities. */
export async function loadModel(isRetry, onProgress) {
  if (location.protocol === "file:") {
    throw new Failure(
      "Browsers do not load a model from a file. In this page's folder, run " +
        "“python -m http.server 8000 --bind 127.0.0.1”, then open http://127.0.0.1:8000/",
    );
  }
  // A cached copy is revalidated, since a new model may have been saved under the same name. A
  // retry does not use it at all, since it may be the cause.
  const [cache, others] = [isRetry ? "reload" : "no-cache", new AbortController()];
  let bytes = 0;
  const get = (file) => download(file, cache, others.signal, (more) => onProgress((bytes += more)));
  const both = Promise.all([RUNTIME, MODEL].map(get));
  const [script, model] = await both.finally(() => others.abort());

  const damaged = (file) => notLoaded(file, "the file is damaged or incomplete");
  const address = URL.createObjectURL(new Blob(script, { type: "text/javascript" }));
  const runtime = await explained(damaged(RUNTIME), async () => {
    const module = await import(address).finally(() => URL.revokeObjectURL(address));
    if (!module.compile) throw new Error("it lacks its exports, which come last");
    return module;
  });
  await explained(new Failure("This browser cannot run the model."), runtime.start);
  return explained(damaged(MODEL), async () => {
    const onnx = new Uint8Array(await new Blob(model).arrayBuffer());
    const run = runtime.compile(onnx, [1, SIZE, SIZE, 1]);
    const predict = (pixels) => run(Float32Array.from(pixels, (ink) => ink / 255)).then(softmax);
    await predict(new Uint8Array(SIZE * SIZE)); // compiles it, so that the first stroke need not
    return predict;
  });
}
