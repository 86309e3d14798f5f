// A list of any length, of which only the lines in view exist as elements.

const LINE_HEIGHT = 26; // as in page.css
const MAX_SCROLL = 8e6; // pixels; browsers cut off taller elements

class LineList {
  /** Shows `visible` lines at a time. `build(item)` makes one line, and `emptyText` stands in where there is none. */
  constructor(linesClass, visible, build, emptyText) {
    Object.assign(this, { visible, build, emptyText, items: [], range: 0 });
    this.lines = element(`div.${linesClass}`);
    this.spacer = element("div", this.lines);
    this.node = element("div.scroller", { tabIndex: 0, onscroll: () => this.draw() }, this.spacer);
  }

  /** Lists other items from the same line on. The list stays as tall as `mostItems` would make it. */
  setItems(items, mostItems) {
    const first = this.firstLine();
    this.items = items;
    this.range = Math.min(this.hiddenLines() * LINE_HEIGHT, MAX_SCROLL);
    const height = clamp(mostItems, 2, this.visible) * LINE_HEIGHT;
    this.node.style.height = this.lines.style.height = `${height}px`;
    this.spacer.style.height = `${height + this.range}px`;
    this.scrollToLine(first);
    this.draw();
  }

  hiddenLines() {
    return Math.max(this.items.length - this.visible, 0);
  }

  firstLine() {
    return this.range && Math.round(clamp(this.node.scrollTop / this.range, 0, 1) * this.hiddenLines());
  }

  scrollToLine(line) {
    this.node.scrollTop = this.range && (line / this.hiddenLines()) * this.range;
  }

  /** Scrolls no further than it takes to see this line. */
  keepInView(line) {
    this.scrollToLine(clamp(this.firstLine(), line - this.visible + 1, line));
  }

  draw() {
    const first = this.firstLine();
    const lines = this.items.slice(first, first + this.visible).map(this.build);
    fill(this.lines, lines.length ? lines : element("p.hint", this.emptyText));
  }
}
