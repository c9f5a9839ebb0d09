// Joins the pad, the model and the display.

import { hideProblem, offerRetry, showPixels, showReading } from "./display.js";
import { Failure, loadModel } from "./model.js";
import { Pad } from "./pad.js";
import { toPixels } from "./pixels.js";

let wake = () => {};
let changed;
const pad = new Pad(document.getElementById("pad"), () => {
  changed = true;
  wake();
});
document.getElementById("clear").addEventListener("click", () => pad.clear());
addEventListener("keydown", (event) => event.key === "Escape" && pad.clear());

/** Runs one prediction at a time, so a slow device skips moves and shows no stale answer. */
async function keepReading(predict) {
  for (;;) {
    changed = false;
    const [pixels, blank, drawing] = [toPixels(pad.strokes), !pad.strokes.length, pad.drawing];
    const probabilities = blank ? null : await predict(pixels);
    showPixels(pixels);
    showReading(probabilities, "Draw to begin.", drawing);
    await new Promise(requestAnimationFrame);
    if (!changed) await new Promise((resolve) => (wake = resolve));
  }
}

/** Loads the model and offers a retry on failure. The drawing is kept between attempts. */
async function run() {
  const showProgress = (bytes) =>
    showReading(null, `Loading the model… ${Math.round(bytes / 1000)} kB`, true);
  for (let isRetry = false; ; isRetry = true) {
    showReading(null, "Loading the model…");
    try {
      const predict = await loadModel(isRetry, showProgress);
      hideProblem();
      await keepReading(predict);
    } catch (error) {
      console.error(error);
      showReading(null, "The model is not running.");
      const unforeseen = new Failure("The model could not read your drawing.");
      await offerRetry(error instanceof Failure ? error : unforeseen);
    }
  }
}

run();
