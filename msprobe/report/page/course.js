// Monitored runs over their steps: the loss, a curve for each quantity, and a map of the layers, on one step axis.

const STEP_MARGIN = { left: 150, narrowLeft: 64, right: 10, top: 8, bottom: 8 };
const NARROW = 560; // pixels
const SERIES_TONES = ["point", "second", "third", "fourth", "fifth", "quiet"];
const LOSS_RANGE = 100; // a loss whose largest value is this many times its least gets a log axis
const DISTANCE_DECADES = 6; // of the map, below the largest distance
const NORM_DECADES = 2; // of the map, on either side of a layer's median
const LABEL_HEIGHT = 13;

class CourseView {
  /** Each panel has a `title`, a `key`, a `height`, `paint(context, axis, height)` and `readout(column, fraction)`. */
  constructor({ steps, losses, curves, layers, measure, marks }) {
    Object.assign(this, { steps, marks });
    const isDistance = measure === "distance";
    const [lossSeries, curveSeries, layerSeries] = [losses, curves, layers].map(seriesOf);
    const panels = [
      lossSeries.length > 0 && new LinePanel("Loss", lossSeries, lossScale(lossSeries), (value) => `${Number(value.toPrecision(6))}`),
      curveSeries.length > 0 && new LinePanel(isDistance ? "Relative L2 distance" : "L2 norm", curveSeries, logScale(curveSeries), scientific),
      layerSeries.length > 0 && new LayerPanel(layerSeries, isDistance),
    ].filter(Boolean);

    this.tip = element("div.tip", { hidden: true });
    this.cursor = element("div.cursor", { hidden: true });
    const ruler = element("canvas.step-ruler", { role: "img", ariaLabel: "Steps, and the step of each finding" });
    keepPainted(ruler, (context, width) => this.paintRuler(context, new StepAxis(steps, width)));
    this.plots = element("div.plots", panels.map((panel) => this.figure(panel)), ruler, this.cursor, this.tip);
    const widest = Math.max(...steps.slice(1).map((end, column) => end - steps[column]));
    const merged = widest > 1 && ` A column covers up to ${withCommas(widest)} steps, and shows their mean loss and their largest ${measure}.`;
    this.node = element(
      "section.card.course",
      element("div.heading", element("h2", "Over the steps")),
      this.plots,
      element("p.hint", "Point at a step to read its values. A gap stands for no value or NaN.", merged),
    );
  }

  figure(panel) {
    const canvas = element("canvas", { role: "img", ariaLabel: `${panel.title} over the steps` });
    canvas.style.height = `${panel.height}px`;
    keepPainted(canvas, (context, width, height) => {
      const axis = new StepAxis(this.steps, width);
      panel.paint(context, axis, height);
      context.fillStyle = colour("error");
      for (const { step } of this.marks) {
        for (let y = 0; y < height; y += 7) context.fillRect(Math.round(axis.x(step + 0.5)), y, 1, 4);
      }
    });
    canvas.onpointermove = canvas.onpointerdown = (event) => this.showReadout(panel, canvas, event);
    canvas.onpointerleave = () => (this.tip.hidden = this.cursor.hidden = true);
    return element("figure", element("figcaption.heading", element("h3", panel.title), panel.key), canvas);
  }

  paintRuler(context, axis) {
    Object.assign(context, { fillStyle: colour("quiet"), textAlign: "right", textBaseline: "middle" });
    context.fillText("step", axis.left - 14, 11);
    context.textAlign = "center";
    const stride = roundStride(Math.max((axis.end - axis.first) / ((axis.right - axis.left) / 90), 1));
    for (let step = Math.ceil(axis.first / stride) * stride; step < axis.end; step += stride) {
      if (axis.x(step + 0.5) < axis.right - 14) context.fillText(withCommas(step), axis.x(step + 0.5), 11);
    }
    context.font = `bold 10px ${colour("sans")}`;
    for (const { number, step } of [...this.marks].reverse()) {
      context.fillStyle = colour("error");
      circle(context, axis.x(step + 0.5), 28, number <= MAX_DRAWN_NUMBER ? 8 : 4).fill();
      context.fillStyle = colour("card");
      if (number <= MAX_DRAWN_NUMBER) context.fillText(number, axis.x(step + 0.5), 28.5);
    }
  }

  showReadout(panel, canvas, { offsetX, offsetY }) {
    const axis = new StepAxis(this.steps, canvas.clientWidth);
    const column = axis.columnAt(offsetX);
    const [first, end] = this.steps.slice(column, column + 2);
    const found = this.marks.filter(({ step }) => step >= first && step < end).slice(0, LISTED_FINDINGS);
    fill(
      this.tip,
      element("strong", end - first > 1 ? `steps ${withCommas(first)} to ${withCommas(end - 1)}` : `step ${withCommas(first)}`),
      panel.readout(column, offsetY / canvas.clientHeight),
      found.map(({ number, step }) => element("div", element("span.number", `${number}`), `begins at step ${withCommas(step)}`)),
    );
    this.tip.hidden = this.cursor.hidden = false;
    const x = axis.centre(column);
    this.cursor.style.left = `${x}px`;
    this.tip.style.left = "0"; // so that it takes the width that it wants
    this.tip.style.left = `${Math.max(x > axis.right / 2 ? x - 12 - this.tip.offsetWidth : x + 12, 0)}px`;
    this.tip.style.top = `${canvas.offsetTop + offsetY - this.tip.offsetHeight / 2}px`;
  }
}

/** Where the steps lie across a canvas of this width. A step `n` covers the stretch from `n` to `n + 1`. */
class StepAxis {
  constructor(steps, width) {
    Object.assign(this, { steps, first: steps[0], end: steps.at(-1), right: width - STEP_MARGIN.right });
    this.left = width < NARROW ? STEP_MARGIN.narrowLeft : STEP_MARGIN.left;
  }

  x(step) {
    return this.left + ((step - this.first) / (this.end - this.first)) * (this.right - this.left);
  }

  centre(column) {
    return this.x((this.steps[column] + this.steps[column + 1]) / 2);
  }

  columnAt(x) {
    return clamp(this.steps.findLastIndex((step) => this.x(step) <= x), 0, this.steps.length - 2);
  }
}

class LinePanel {
  height = 170;

  /** `scale` has the `ticks`, each a value and its label, and `depth(value)`, which runs from 0 at the top to 1. */
  constructor(title, series, scale, spell) {
    Object.assign(this, { title, series, scale, spell });
    this.key = element("div.legend", series.map((line) => element("span", swatchOf(line), line.name)));
  }

  paint(context, axis, height) {
    const y = (value) => STEP_MARGIN.top + this.scale.depth(value) * (height - STEP_MARGIN.top - STEP_MARGIN.bottom);
    Object.assign(context, { textAlign: "right", textBaseline: "middle", lineJoin: "round" });
    for (const [value, label] of this.scale.ticks) {
      context.fillStyle = colour("grid");
      context.fillRect(axis.left, Math.round(y(value)), axis.right - axis.left, 1);
      context.fillStyle = colour("quiet");
      context.fillText(label, axis.left - 7, y(value));
    }
    // The first of two lines is the wider, so that both show where they are equal.
    this.series.forEach(({ values, tone }, index) => {
      const lineWidth = this.series.length === 2 && index === 0 ? 3 : 1.5;
      Object.assign(context, { strokeStyle: colour(tone), fillStyle: colour(tone), lineWidth });
      const has = (column) => column in values && !Number.isNaN(values[column]);
      const line = new Path2D();
      values.forEach((value, column) => {
        if (!has(column)) return;
        line[has(column - 1) ? "lineTo" : "moveTo"](axis.centre(column), y(value));
        if (!has(column - 1) && !has(column + 1)) circle(context, axis.centre(column), y(value), lineWidth + 0.5).fill();
      });
      context.stroke(line);
    });
  }

  readout(column) {
    return this.series.map((line) => element("div", swatchOf(line), line.name, " ", spelled(line.values[column], this.spell)));
  }
}

class LayerPanel {
  /** Distances share one scale. Norms differ from layer to layer, so each is shown against its layer's median. */
  constructor(layers, isDistance) {
    Object.assign(this, { layers, isDistance });
    this.title = isDistance ? "Distance of each layer's gradients" : "Norm of each layer's gradients";
    this.height = layers.length * clamp(Math.floor(320 / layers.length), 4, 18);
    [this.lowest, this.highest] = decadesOf(layers, DISTANCE_DECADES);
    for (const layer of layers) layer.median = median(layer.values.filter(isOnLogAxis));
    const ramp = isDistance
      ? [decadeLabel(this.lowest), element("span.ramp"), decadeLabel(this.highest)]
      : [`÷${10 ** NORM_DECADES}`, element("span.ramp.two-sided"), `×${10 ** NORM_DECADES} of the layer's median`];
    this.key = element("div.legend", element("span", ramp), element("span", element("span.swatch.no-value"), "no value"));
  }

  /** From -1 (far below the median) through 0 to 1 (far above it, or the largest distance). */
  strength(layer, value) {
    if (this.isDistance) return clamp((Math.log10(value) - this.lowest) / (this.highest - this.lowest), 0, 1) ** 2;
    return clamp(Math.log10(value / (layer.median ?? 1)) / NORM_DECADES, -1, 1);
  }

  paint(context, axis, height) {
    const rowHeight = height / this.layers.length;
    const edges = axis.steps.map((step) => Math.round(axis.x(step)));
    const [absent, above, below] = ["line", "error", "point"].map(colour);
    this.layers.forEach((layer, row) =>
      layer.values.forEach((value, column) => {
        const strength = Number.isNaN(value) ? 1 : this.strength(layer, value);
        context.fillStyle = Number.isNaN(value) ? absent : strength > 0 ? above : below;
        context.globalAlpha = Math.abs(strength);
        // A column narrower than a pixel still gets one: it may hold the only step that stands out.
        context.fillRect(edges[column], row * rowHeight, Math.max(edges[column + 1] - edges[column], 1), rowHeight);
      }),
    );
    Object.assign(context, { globalAlpha: 1, strokeStyle: absent, fillStyle: colour("quiet"), textAlign: "right", textBaseline: "middle" });
    context.strokeRect(axis.left + 0.5, 0.5, axis.right - axis.left - 1, height - 1);
    const stride = Math.ceil(LABEL_HEIGHT / rowHeight);
    for (let row = Math.floor(stride / 2); row < this.layers.length; row += stride) {
      const y = clamp((row + 0.5) * rowHeight, LABEL_HEIGHT / 2, height - LABEL_HEIGHT / 2);
      context.fillText(endThatFits(context, printable(this.layers[row].name), axis.left - 9), axis.left - 7, y);
    }
  }

  readout(column, fraction) {
    const { name, values } = this.layers[clamp(Math.floor(fraction * this.layers.length), 0, this.layers.length - 1)];
    return element("div", element("code", name), " ", spelled(values[column], scientific));
  }
}

function seriesOf(named) {
  const tone = (index) => SERIES_TONES[index % SERIES_TONES.length];
  return named.map(([name, values], index) => ({ name, values: values.split(" ").map(Number), tone: tone(index) }));
}

function swatchOf({ tone }) {
  const swatch = element("span.swatch");
  swatch.style.background = `var(--${tone})`;
  return swatch;
}

const spelled = (value, spell) => (Number.isNaN(value) ? element("span.quiet", "no value") : spell(value));
const isOnLogAxis = (value) => value > 0 && value < Infinity;
const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];

/** The least and the largest of the values that pass `test`. */
function extentOf(series, test) {
  const values = series.flatMap((line) => line.values).filter(test);
  return [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
}

/** The exponents between which the values lie, at most `most` apart. */
function decadesOf(series, most) {
  const [low, high] = extentOf(series, isOnLogAxis);
  if (low > high) return [-most, 0];
  const highest = Math.ceil(Math.log10(high));
  return [clamp(Math.floor(Math.log10(low)), highest - most, highest - 1), highest];
}

/** A log axis, with a lane below it for zero and one above it for infinity where the series hold them. */
function logScale(series) {
  const [lowest, highest] = decadesOf(series, 4 * MAX_DECADES);
  const [hasZero, hasInfinity] = [0, Infinity].map((edge) => series.some((line) => line.values.includes(edge)));
  const [top, bottom] = [hasInfinity ? 0.12 : 0, hasZero ? 0.88 : 1];
  const ticks = [hasZero && [0, "0"], hasInfinity && [Infinity, "∞"]].filter(Boolean);
  const stride = Math.ceil((highest - lowest) / 6);
  for (let decade = highest; decade >= lowest; decade -= stride) ticks.push([10 ** decade, decadeLabel(decade)]);
  const inside = (value) => top + clamp((highest - Math.log10(value)) / (highest - lowest), 0, 1) * (bottom - top);
  return { ticks, depth: (value) => (isOnLogAxis(value) ? inside(value) : value > 0 ? 0 : 1) };
}

function lossScale(series) {
  let [low, high] = extentOf(series, Number.isFinite);
  if (low > 0 && high > LOSS_RANGE * low) return logScale(series);
  if (low > high) [low, high] = [0, 1];
  const stride = roundStride(Math.max(high - low, 1e-4 * Math.abs(high), 1e-30) / 4);
  const [first, last] = [Math.floor(low / stride), Math.floor(high / stride) + 1];
  const values = Array.from({ length: last - first + 1 }, (_, index) => (first + index) * stride);
  return {
    ticks: values.map((value) => [value, `${Number(value.toPrecision(6))}`]),
    depth: (value) => clamp((last - value / stride) / (last - first), 0, 1),
  };
}

/** Cuts the start of a name until it fits. Its end tells the layers apart. */
function endThatFits(context, text, width) {
  let end = text.slice(-60);
  while (end.length > 1 && context.measureText(end === text ? end : `…${end}`).width > width) end = end.slice(1);
  return end === text ? end : `…${end}`;
}
