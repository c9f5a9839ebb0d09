// The drawing surface. It keeps strokes, not pixels, so they survive a resize or a change of theme.

const INK_WIDTH = 0.045; // as a fraction of the pad's width

export class Pad {
  /** Each stroke is a list of [x, y] points, with coordinates from 0 to 1. */
  strokes = [];
  #canvas;
  #onChange;
  #pointer = null; // the ID of the drawing pointer; a palm or a second finger is ignored

  constructor(canvas, onChange) {
    this.#canvas = canvas;
    this.#onChange = onChange;
    canvas.addEventListener("pointerdown", (event) => this.#begin(event));
    // Without this, Chromium treats a quick stroke as a fling, and the next tap only stops it.
    canvas.addEventListener("touchmove", (event) => event.preventDefault(), { passive: false });
    // These listen on the window, because a stroke may end outside the pad.
    addEventListener("pointermove", (event) => this.#extend(event));
    addEventListener("pointerup", (event) => this.#end(event));
    addEventListener("pointercancel", (event) => this.#end(event));
    new ResizeObserver(() => this.#paint()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#paint());
  }

  get drawing() {
    return this.#pointer !== null;
  }

  clear() {
    this.strokes = [];
    this.#pointer = null;
    this.#changed();
  }

  #begin(event) {
    if (this.drawing || event.button !== 0) return;
    this.#pointer = event.pointerId;
    event.preventDefault(); // otherwise, dragging off the pad would select text
    this.strokes.push([this.#point(event)]);
    this.#changed();
  }

  #extend(event) {
    if (event.pointerId !== this.#pointer) return;
    if (!event.buttons) return this.#end(event); // the page missed the pointerup event
    const moves = event.getCoalescedEvents?.() ?? [];
    this.strokes.at(-1).push(...(moves.length ? moves : [event]).map((move) => this.#point(move)));
    this.#changed();
  }

  #end(event) {
    if (event.pointerId !== this.#pointer) return;
    this.#pointer = null;
    this.#changed();
  }

  /** Clamps the pointer's position to the pad, so the model reads only what is shown. */
  #point({ clientX, clientY }) {
    const { left, top, width, height } = this.#canvas.getBoundingClientRect();
    const place = [(clientX - left) / width, (clientY - top) / height];
    return place.map((value) => Math.min(1, Math.max(0, value)));
  }

  #changed() {
    this.#canvas.classList.toggle("inked", this.strokes.length > 0);
    this.#paint();
    this.#onChange();
  }

  #paint() {
    const size = Math.round(this.#canvas.clientWidth * devicePixelRatio);
    this.#canvas.width = this.#canvas.height = size; // also erases it
    const context = this.#canvas.getContext("2d");
    context.lineWidth = INK_WIDTH * size;
    context.lineCap = context.lineJoin = "round";
    context.strokeStyle = getComputedStyle(this.#canvas).color;
    for (const stroke of this.strokes) {
      context.beginPath();
      context.moveTo(stroke[0][0] * size + 0.01, stroke[0][1] * size); // so that a tap shows
      for (const [x, y] of stroke) context.lineTo(x * size, y * size);
      context.stroke();
    }
  }
}
