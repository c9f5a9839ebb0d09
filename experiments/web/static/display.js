// Displays the probability chart, the predicted digit, the model's input and any error.

import { SIZE } from "./pixels.js";

const element = (id) => document.getElementById(id);

const columns = Array.from({ length: 10 }, (_, digit) => {
  const column = element("column").content.firstElementChild.cloneNode(true);
  column.setAttribute("aria-label", `Digit ${digit}`);
  column.querySelector(".label").textContent = digit;
  return element("chart").appendChild(column);
});

/** Shows the ten probabilities, or the message `otherwise` if they are null. */
export function showReading(probabilities, otherwise, busy = false) {
  const best = probabilities?.indexOf(Math.max(...probabilities));
  const percent = (digit) => Math.round(100 * (probabilities?.[digit] ?? 0));
  columns.forEach((column, digit) => {
    column.style.setProperty("--probability", probabilities?.[digit] ?? 0);
    column.setAttribute("aria-valuenow", percent(digit));
    column.classList.toggle("best", digit === best);
    column.querySelector(".percent").textContent = percent(digit) ? `${percent(digit)}%` : "";
  });
  element("digit").textContent = best ?? "";
  // Screen readers stay silent while aria-busy is set, so they speak once per stroke or download.
  element("status").setAttribute("aria-busy", busy);
  element("status").textContent = probabilities
    ? `Reads as ${best}, with ${percent(best)}% probability`
    : otherwise;
}

/** Shows the error in the chart's place, and resolves when the visitor asks to try again. */
export async function offerRetry({ message, cause }) {
  element("problem").hidden = false;
  element("advice").textContent = message;
  element("cause").textContent = cause ?? "";
  element("retry").hidden = location.protocol === "file:"; // a retry cannot help a file: URL
  element("retry").removeAttribute("aria-disabled");
  await new Promise((resolve) => (element("retry").onclick = resolve));
  // The button stays, and is not truly disabled, since either would take the focus from it.
  element("retry").setAttribute("aria-disabled", true);
  element("advice").textContent = element("cause").textContent = "";
}

export function hideProblem() {
  if (document.activeElement === element("retry")) element("clear").focus();
  element("problem").hidden = true;
}

export function showPixels(pixels) {
  const image = new ImageData(SIZE, SIZE);
  pixels.forEach((value, i) => image.data.set([value, value, value, 255], 4 * i));
  element("seen").getContext("2d").putImageData(image, 0, 0);
}
