// Joins the pad, the model and the display.

import { showPixels, showReading } from "./display.js";
import { loadModel } from "./model.js";
import { Pad } from "./pad.js";
import { toPixels } from "./pixels.js";

/** Never returns; throws what the user should be told. */
export async function run() {
  let changed = true;
  let wake = () => {};
  const pad = new Pad(document.getElementById("pad"), () => {
    changed = true;
    wake();
  });
  document.getElementById("clear").addEventListener("click", () => pad.clear());
  addEventListener("keydown", (event) => event.key === "Escape" && pad.clear());

  showReading(null, "Loading the model…");
  const runtime = new URL(document.querySelector("meta[name=runtime]").content, location.href);
  const predict = await loadModel(runtime.href, "model.onnx");

  // One loop does all the reading, so a slow device skips moves and never shows a stale answer.
  for (;;) {
    if (!changed) await new Promise((resolve) => (wake = resolve));
    changed = false;
    const [pixels, blank, drawing] = [toPixels(pad.strokes), !pad.strokes.length, pad.drawing];
    const probabilities = blank ? null : await predict(pixels);
    showPixels(pixels);
    showReading(probabilities, "Draw to begin.", drawing);
    await new Promise(requestAnimationFrame);
  }
}
