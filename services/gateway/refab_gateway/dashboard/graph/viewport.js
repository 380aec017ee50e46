// A window on a graph that scrolls and zooms. Of a large graph, only the part near the window is in the page.

import { h, svg, update } from "../dom.js";
import { shortener } from "../labels.js";
import { button } from "../widgets.js";
import { HEIGHT, layOut, WIDTH } from "./layout.js";
import { boxShape, distantShapes, edgeShape, LABEL_LENGTH } from "./shapes.js";

/** A graph of up to this many boxes is drawn whole, so that the Tab key reaches all of them. */
const DRAWN_WHOLE_UP_TO = 200;
const MOST_EDGES = 2000;
const MOST_HEIGHT = 560;
const ZOOM_STEP = 1.5;
const MOST_SCALE = 2.25;
const READABLE_SCALE = 0.8;
/** Below this scale, boxes are drawn without their text. */
const DETAILED_SCALE = 0.3;

/** The scrolling window that shows a graph's boxes. It owns their layout, the scale and the position. */
export class Viewport {
  #picture = svg("svg", { class: "graph" });
  #window = h("div", { class: "viewport", tabindex: 0, role: "group", "aria-label": "Nodes and edges" }, this.#picture);
  #remark = h("p", { class: "note" });
  #layout = layOut([]);
  #shorten;
  #isMarked = () => false;
  #onOpen;
  #scale = 1;
  /**
   * How the window follows a graph that changes. It is `automatic` at first: it shows as much as can be read, around
   * the node in focus. It is `fitted` after Fit, and `manual` once the user has zoomed or scrolled.
   */
  #mode = "automatic";
  #focus;
  #frame;

  /** `onOpen` is called with the box of a fold that the user clicks. */
  constructor(onOpen) {
    this.#onOpen = onOpen;
    this.buttons = [
      button("−", () => this.#zoom(1 / ZOOM_STEP), "Zoom out"),
      button("+", () => this.#zoom(ZOOM_STEP), "Zoom in"),
      button("Fit", () => this.#setMode("fitted")),
    ];
    this.elements = [this.#window, this.#remark];
    this.#listen();
  }

  /** `focus` is the node to keep in view, if any, and `isMarked` says which boxes stand out. */
  show(boxes, { focus, isMarked }) {
    this.#layout = layOut(boxes);
    this.#shorten = shortener(
      boxes.map((box) => box.title),
      LABEL_LENGTH,
    );
    this.#focus = this.#layout.places.find(({ box }) => box.nodes.includes(focus));
    this.#isMarked = isMarked;
    this.#arrange();
  }

  /** Makes the next `show` go to the node in focus, wherever the user has gone meanwhile. */
  followFocus() {
    this.#mode = "automatic";
  }

  #setMode(mode) {
    this.#mode = mode;
    this.#arrange();
  }

  #fittingScale() {
    const { width, height } = this.#layout;
    return Math.min(1, this.#window.offsetWidth / width, this.#mostHeight() / height);
  }

  #mostHeight() {
    return Math.min(MOST_HEIGHT, Math.floor(innerHeight * 0.7));
  }

  #arrange() {
    const { width, height } = this.#layout;
    if (this.#mode === "fitted") this.#scale = this.#fittingScale();
    if (this.#mode === "automatic") this.#scale = Math.max(this.#fittingScale(), READABLE_SCALE);
    // The window's height does not depend on the scale, so that the page does not move while the user zooms.
    this.#window.style.height = `${Math.min(Math.max(height + 20, 160), this.#mostHeight())}px`;
    this.#picture.setAttribute("viewBox", `0 0 ${width} ${height}`);
    this.#picture.setAttribute("width", width * this.#scale);
    this.#picture.setAttribute("height", height * this.#scale);
    if (this.#mode === "automatic") {
      const { x, y } = this.#focus ?? { x: 0, y: 0 };
      this.#scrollTo({ x: x + WIDTH / 2, y }, this.#middle());
    }
    this.#draw();
  }

  #middle() {
    const { left, top, width, height } = this.#window.getBoundingClientRect();
    return { clientX: left + width / 2, clientY: top + height / 2 };
  }

  /** The point of the graph that is at this point of the screen. */
  #pointAt({ clientX, clientY }) {
    const { left, top } = this.#picture.getBoundingClientRect();
    return { x: (clientX - left) / this.#scale, y: (clientY - top) / this.#scale };
  }

  #scrollTo(point, onScreen) {
    const present = this.#pointAt(onScreen);
    this.#window.scrollBy((point.x - present.x) * this.#scale, (point.y - present.y) * this.#scale);
  }

  #zoom(factor, around = this.#middle()) {
    const point = this.#pointAt(around);
    this.#scale = Math.min(Math.max(this.#scale * factor, this.#fittingScale()), MOST_SCALE);
    this.#setMode("manual");
    this.#scrollTo(point, around);
    this.#draw();
  }

  #listen() {
    const on = (type, listener, options) => this.#window.addEventListener(type, listener, options);
    // A scroll event does not say whether the user caused it, so the events that lead to one are watched instead.
    for (const type of ["wheel", "pointerdown", "keydown"]) on(type, () => (this.#mode = "manual"), { passive: true });
    on("scroll", () => {
      cancelAnimationFrame(this.#frame);
      this.#frame = requestAnimationFrame(() => this.#draw());
    });
    const zoomWithControl = (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.#zoom(ZOOM_STEP ** (-event.deltaY / 100), event);
    };
    on("wheel", zoomWithControl, { passive: false });
    let isDragging = false;
    on("mousedown", ({ target, offsetX, offsetY }) => {
      const isOnScrollbar = target === this.#window && (offsetX > target.clientWidth || offsetY > target.clientHeight);
      isDragging = !isOnScrollbar;
    });
    on("mousemove", ({ buttons, movementX, movementY }) => {
      isDragging &&= buttons === 1;
      if (isDragging) this.#window.scrollBy(-movementX, -movementY);
    });
    on("keydown", (event) => {
      if (!event.target.matches("[role=button]") || !["Enter", " "].includes(event.key)) return;
      event.preventDefault();
      event.target.onclick();
    });
    new ResizeObserver(() => requestAnimationFrame(() => this.#arrange())).observe(this.#window, { box: "border-box" });
  }

  #draw() {
    const { places, edges } = this.#layout;
    const { left, top, right, bottom } = this.#window.getBoundingClientRect();
    const first = this.#pointAt({ clientX: left, clientY: top });
    const last = this.#pointAt({ clientX: right, clientY: bottom });
    const isWhole = places.length <= DRAWN_WHOLE_UP_TO;
    const overlaps = (from, to) =>
      isWhole ||
      (to.x > first.x - 2 * WIDTH &&
        from.x < last.x + WIDTH &&
        Math.max(from.y, to.y) > first.y - 2 * HEIGHT &&
        Math.min(from.y, to.y) < last.y + 2 * HEIGHT);
    const isNear = (place) => overlaps(place, place);
    const near = places.filter(isNear);
    const crossing = edges.filter(({ from, to }) => overlaps(from, to));
    let drawn = crossing;
    if (drawn.length > MOST_EDGES) drawn = drawn.filter(({ from, to }) => isNear(from) && isNear(to));
    if (drawn.length > MOST_EDGES) drawn = [];
    const shape = (place) =>
      boxShape(place, {
        label: this.#shorten(place.box.title),
        isMarked: this.#isMarked(place.box),
        onOpen: this.#onOpen,
      });
    update(
      this.#picture,
      svg("g", { "data-key": "edges" }, drawn.map(edgeShape)),
      this.#scale < DETAILED_SCALE ? distantShapes(near, this.#isMarked) : near.map(shape),
    );
    update(this.#remark, drawn.length < crossing.length && "There are too many edges here to draw them all.");
  }
}
