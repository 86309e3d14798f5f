// Error against execution order: a point for each call, over the band of what rounding explains.

const MARGIN = { left: 46, right: 10, top: 10, bottom: 24 };
const LANE = 22; // the height of the lanes for zero and for infinity, which a log scale has no place for
const FAR_OFF = 0.25; // a relative error
const MAX_DECADES = 18;
const MIN_ZOOM = 8; // calls
const MAX_DRAWN_NUMBER = 99; // of a finding; a longer one does not fit its mark

class Chart {
  /** `pickRow(row)` gets the row of the point that was clicked. */
  constructor(table, mode, pickRow) {
    this.calls = table.calls;
    this.points = table.calls.map(plottedRow).filter(Boolean);
    this.scope = null; // a test for the calls to stress
    this.selected = null;
    this.fitDecades();

    this.canvas = element("canvas", { role: "img", ariaLabel: "Relative error of each call, in execution order" });
    this.tip = element("div.tip", { hidden: true });
    this.brush = element("div.brush", { hidden: true });
    this.reset = element("button.link", { onclick: () => this.zoom(0, this.calls.length) }, "Zoom out");
    this.repaint = keepPainted(this.canvas, (...given) => this.paint(...given));
    this.followPointer(pickRow);
    this.zoom(0, this.calls.length);

    const has = (test) => this.points.some(test);
    const key = legendOf([
      has((row) => row.allowed > 0) && ["band", "rounding explains"],
      has((row) => row.verdict === "pass") && ["dot.pass", "pass"],
      has(isFarOffAndPasses) && ["dot.ring", "far off, and passes: point at it to see why"],
      has((row) => row.verdict === "warning") && ["dot.warning", "warning"],
      has((row) => row.verdict === "error" && !row.isIntroduced) && ["dot.inherited", "inherited"],
      has(startsError) && ["dot.error", "error begins"],
    ]);
    const what = mode === "tensor" ? "Relative L2 error of each call" : "Each call's relative error, estimated from statistics";
    const isExact = this.points.length > 0 && !has((row) => row.error > 0 || row.verdict !== "pass");
    const notice = this.points.length ? isExact && "No difference in any call" : "No call has an error that can be measured";
    this.node = element(
      "section.card.chart",
      element("div.heading", element("h2", "Error in execution order"), key),
      element("div.plot", this.canvas, notice && element("p.notice", notice), this.brush, this.tip),
      element("p.hint", `${what}. Click a point for its row, or drag to zoom. `, this.reset),
    );
  }

  fitDecades() {
    let [low, high] = [Infinity, 0];
    for (const row of this.points) {
      if (!(row.error > 0 && plottedError(row) < Infinity)) continue;
      low = Math.min(low, row.error, row.allowed > 0 ? row.allowed : Infinity); // or the band would seem to reach the lowest line
      high = Math.max(high, row.error, row.allowed < 1 ? row.allowed : 0);
    }
    this.highest = high ? Math.ceil(Math.log10(high) + 0.1) : 0;
    const lowest = high ? Math.floor(Math.log10(low)) : -8;
    this.lowest = clamp(lowest, this.highest - MAX_DECADES, this.highest - 2);
    this.hasInfinity = this.points.some((row) => plottedError(row) === Infinity);
  }

  zoom(first, end) {
    Object.assign(this, { first, end });
    this.shown = this.points.filter((row) => row.call.index >= first && row.call.index < end);
    this.reset.hidden = end - first === this.calls.length;
    this.repaint();
  }

  update(changes) {
    Object.assign(this, changes);
    this.repaint();
  }

  x(index) {
    return MARGIN.left + ((index - this.first) / (this.end - this.first)) * (this.right - MARGIN.left);
  }

  y(error) {
    if (error === 0) return this.bottom - LANE / 2;
    if (error === Infinity && this.hasInfinity) return MARGIN.top + LANE / 4;
    const [top, floor] = [MARGIN.top + this.hasInfinity * LANE, this.bottom - LANE];
    return top + clamp((this.highest - Math.log10(error)) / (this.highest - this.lowest), 0, 1) * (floor - top);
  }

  place(row) {
    return [this.x(row.call.index + 0.5), this.y(plottedError(row))];
  }

  paint(context, width, height) {
    Object.assign(this, { right: width - MARGIN.right, bottom: height - MARGIN.bottom });
    this.paintBand(context);
    this.paintAxes(context);
    this.paintPhases(context);
    this.paintPoints(context);
    this.paintMarks(context);
  }

  /** Shades what rounding explains. A limit holds until the next one. Of calls that share a pixel, the highest counts. */
  paintBand(context) {
    const limits = new Map();
    for (const row of this.shown) {
      const left = Math.round(this.x(row.call.index));
      if (row.allowed > 0) limits.set(left, Math.max(limits.get(left) ?? 0, row.allowed));
    }
    const edges = [...limits.keys(), Math.round(this.x((this.shown.findLast((row) => row.allowed > 0)?.call.index ?? 0) + 1))];
    context.fillStyle = colour("band");
    [...limits].forEach(([left, limit], index) => {
      const top = this.y(Math.min(limit, Number.MAX_VALUE));
      context.fillRect(left, top, Math.max(edges[index + 1] - left, 1), this.bottom - top);
    });
  }

  paintAxes(context) {
    Object.assign(context, { textAlign: "right", textBaseline: "middle" });
    const line = (error, label) => {
      const y = Math.round(this.y(error));
      context.fillStyle = colour("grid");
      context.fillRect(MARGIN.left, y, this.right - MARGIN.left, 1);
      context.fillStyle = colour("quiet");
      context.fillText(label, MARGIN.left - 7, y);
    };
    const stride = Math.ceil((this.highest - this.lowest) / 8);
    for (let decade = this.highest; decade >= this.lowest; decade -= stride) line(10 ** decade, decadeLabel(decade));
    line(0, "0");
    if (this.hasInfinity) line(Infinity, "differs");

    const step = roundStride(Math.max((this.end - this.first) / ((this.right - MARGIN.left) / 90), 1));
    context.textAlign = "center";
    for (let index = Math.ceil(this.first / step) * step; index < this.end; index += step) {
      if (this.x(index) < this.right - 12) context.fillText(withCommas(index), this.x(index + 0.5), this.bottom + 15);
    }
  }

  /** A strip along the axis marks the backward passes. */
  paintPhases(context) {
    const isBackward = (index) => ["backward", "parameters_grad"].includes(this.calls[index].phase);
    for (let start = this.first, end = start; start < this.end; start = end) {
      while (end < this.end && isBackward(end) === isBackward(start)) end++;
      const [left, width] = [this.x(start), this.x(end) - this.x(start)];
      context.fillStyle = colour(isBackward(start) ? "quiet" : "line");
      context.fillRect(left, this.bottom, width, 3);
      if (width > 110 && end - start < this.calls.length) {
        Object.assign(context, { fillStyle: colour("quiet"), textAlign: "right" });
        context.fillText(isBackward(start) ? "backward" : "forward", left + width - 4, this.bottom - LANE);
      }
    }
  }

  paintPoints(context) {
    const radius = clamp(Math.sqrt((this.right - MARGIN.left) / this.shown.length) * 1.6, 1.1, 3.2);
    for (const [verdict, tone] of [["pass", "point"], ["warning", "warning"], ["error", "inherited"]]) {
      Object.assign(context, { fillStyle: colour(tone), strokeStyle: colour(tone), lineWidth: 1.5 });
      const painted = new Set(); // with many calls, most would only cover each other
      for (const row of this.shown) {
        if (row.verdict !== verdict) continue;
        const [x, y] = this.place(row);
        const isFaint = Boolean(this.scope) && !this.scope(row.call);
        const pixel = (Math.round(x) * 4096 + Math.round(y)) * 2 + isFaint;
        if (painted.has(pixel)) continue;
        painted.add(pixel);
        context.globalAlpha = isFaint ? 0.12 : 1;
        if (isFarOffAndPasses(row)) circle(context, x, y, radius + 1.5).stroke();
        else circle(context, x, y, radius).fill();
      }
    }
    context.globalAlpha = 1;
  }

  paintMarks(context) {
    Object.assign(context, { textAlign: "center", font: `bold 10px ${colour("sans")}` });
    for (const row of this.shown.filter(startsError).reverse()) {
      const [number, [x, y]] = [row.finding?.number, this.place(row)];
      context.fillStyle = colour("error");
      circle(context, x, y, number <= MAX_DRAWN_NUMBER ? 8 : 4).fill();
      context.fillStyle = colour("card");
      if (number <= MAX_DRAWN_NUMBER) context.fillText(number, x, y + 0.5);
    }
    const chosen = this.selected && this.shown.find((row) => row.call === this.selected.call);
    if (chosen) {
      Object.assign(context, { strokeStyle: colour("text"), lineWidth: 1.5 });
      circle(context, ...this.place(chosen), startsError(chosen) ? 10 : 6).stroke();
    }
  }

  followPointer(pickRow) {
    let anchor = null;
    const isDrag = (x) => anchor !== null && Math.abs(x - anchor) > 5;
    this.canvas.onpointerdown = (event) => {
      anchor = event.offsetX;
      this.canvas.setPointerCapture(event.pointerId);
    };
    this.canvas.onpointermove = ({ offsetX: x, offsetY: y }) => {
      this.brush.hidden = !isDrag(x);
      Object.assign(this.brush.style, { left: `${Math.min(x, anchor)}px`, width: `${Math.abs(x - anchor)}px` });
      this.showTip(isDrag(x) ? null : this.nearest(x, y));
    };
    this.canvas.onpointerup = ({ offsetX: x, offsetY: y }) => {
      const row = this.nearest(x, y);
      if (isDrag(x)) this.zoomToPixels(Math.min(x, anchor), Math.max(x, anchor));
      else if (row) pickRow(row);
      this.canvas.onpointercancel();
    };
    this.canvas.onpointercancel = this.canvas.onpointerleave = () => {
      anchor = null;
      this.brush.hidden = this.tip.hidden = true;
    };
  }

  zoomToPixels(left, right) {
    const index = (x) => this.first + clamp((x - MARGIN.left) / (this.right - MARGIN.left), 0, 1) * (this.end - this.first);
    const end = Math.min(Math.max(Math.ceil(index(right)), Math.floor(index(left)) + MIN_ZOOM), this.calls.length);
    this.zoom(clamp(Math.floor(index(left)), 0, end - MIN_ZOOM), end);
  }

  nearest(x, y) {
    let [best, reach] = [null, 24];
    for (const row of this.shown) {
      const [pointX, pointY] = this.place(row);
      const distance = Math.hypot(pointX - x, pointY - y) - 8 * startsError(row); // its mark covers its neighbours
      if (distance < reach) [best, reach] = [row, distance];
    }
    return best;
  }

  showTip(row) {
    this.tip.hidden = !row;
    if (!row) return;
    const [x, y] = this.place(row);
    const limit = row.allowed > 0 && `, rounding explains ${scientific(row.allowed)}`;
    fill(this.tip, findingNumber(row), element("code", row.name), row.error >= 0 && element("div", `error ${scientific(row.error)}`, limit));
    if (row.reason) this.tip.append(element("div.quiet", row.reason));
    this.tip.style.left = "0"; // so that it takes the width that it wants
    this.tip.style.left = `${clamp(x - this.tip.offsetWidth / 2, 0, this.right - this.tip.offsetWidth)}px`;
    this.tip.style.top = `${y > this.bottom / 2 ? y - 14 - this.tip.offsetHeight : y + 14}px`;
  }
}

const decadeLabel = (decade) => (decade ? `1e${decade}` : "1");

/** The least distance between ticks that is at least `rough`, and 1, 2 or 5 times a power of ten. */
const roundStride = (rough) => [1, 2, 5, 10, 20].map((lead) => lead * 10 ** Math.floor(Math.log10(rough))).find((size) => size >= rough);

const startsError = (row) => row.isIntroduced && row.verdict === "error";

/** Whether a row passes despite a large error, such as a gradient whose terms cancel, or a row that a policy accepts. */
const isFarOffAndPasses = (row) => row.verdict === "pass" && row.error >= FAR_OFF;

/** The error to plot. Infinity puts a row in the top lane: failures without a size, and passes that would stretch the axis. */
const plottedError = (row) => ((row.verdict === "error" && !(row.error > 0)) || isFarOffAndPasses(row) ? Infinity : row.error);

/** The row that stands for a call: where an error begins, or else its worst output. */
function plottedRow(call) {
  const weight = (row) => 3 * startsError(row) + SEVERITY[row.verdict];
  const candidates = call.rows.filter((row) => (row.isOutput || startsError(row)) && plottedError(row) >= 0);
  return candidates.sort((a, b) => weight(b) - weight(a) || plottedError(b) - plottedError(a) || 0)[0];
}

function circle(context, x, y, radius) {
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  return context;
}
