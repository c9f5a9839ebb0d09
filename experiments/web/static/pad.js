// The drawing surface. It keeps strokes, not pixels, so they survive a resize or a change of theme.

import { SMALLEST, boxOf } from "./pixels.js";

const INK_WIDTH = 0.045; // as a fraction of the pad's width

/** Whether a pointer draws. Beside another it must move, and a hand beside a pen never draws. */
function inks({ points, type, beside }) {
  if (type !== "pen" && beside.has("pen")) return false;
  return !beside.size || boxOf(points).side >= SMALLEST;
}

export class Pad {
  #canvas;
  #onChange;
  #finished = [];
  #pointers = new Map(); // for each that is down: its points, its type, and the types beside it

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

  /** Each stroke is a list of [x, y] points, with coordinates from 0 to 1. */
  get strokes() {
    const unfinished = [...this.#pointers.values()].filter(inks);
    return [...this.#finished, ...unfinished.map(({ points }) => points)];
  }

  get drawing() {
    return this.strokes.length > this.#finished.length;
  }

  clear() {
    this.#finished = [];
    this.#pointers.clear();
    this.#changed();
  }

  #begin(event) {
    if (event.button !== 0) return;
    event.preventDefault(); // otherwise, dragging off the pad would select text
    this.#end(event); // in case the page missed this pointer's pointerup event
    const pointer = { points: [this.#point(event)], type: event.pointerType, beside: new Set() };
    for (const other of this.#pointers.values()) {
      other.beside.add(pointer.type);
      pointer.beside.add(other.type);
    }
    this.#pointers.set(event.pointerId, pointer);
    this.#changed();
  }

  #extend(event) {
    const pointer = this.#pointers.get(event.pointerId);
    if (!pointer) return;
    if (!event.buttons) return this.#end(event); // the page missed the pointerup event
    const moves = event.getCoalescedEvents?.() ?? [];
    pointer.points.push(...(moves.length ? moves : [event]).map((move) => this.#point(move)));
    this.#changed();
  }

  #end(event) {
    const pointer = this.#pointers.get(event.pointerId);
    if (!this.#pointers.delete(event.pointerId)) return;
    if (inks(pointer)) this.#finished.push(pointer.points);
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
