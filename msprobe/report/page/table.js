// Every row, with search, filters and sorting.

const VISIBLE_LINES = 16;
const LINES_ABOVE = 4; // a row that was scrolled to

const ROW_FILTERS = {
  All: () => true,
  "Not passed": (row) => row.verdict !== "pass",
  Error: (row) => row.verdict === "error",
  Warning: (row) => row.verdict === "warning",
  Pass: (row) => row.verdict === "pass",
  Origins: (row) => row.isIntroduced,
};

class RowTable {
  /** `onSelect(row)` and `onScope(scope)` report what the reader chose. */
  constructor(rows, onSelect, onScope) {
    Object.assign(this, { rows, onSelect, onScope, filter: "All", scope: null, isSorted: false, selected: null });
    this.search = element("input", { type: "search", placeholder: "Search names, modules, shapes, reasons, source", ariaLabel: "Search" });
    this.testFor = rowSearch(rows);
    // An emptied search keeps its row, to show it among its neighbours.
    this.search.oninput = () => this.change(this.search.value ? { selected: null } : {});
    this.filters = Object.keys(ROW_FILTERS).map((filter) => element("button", { onclick: () => this.change({ filter }) }, filter));
    this.chip = element("button.chip", { title: "Show all rows again", onclick: () => this.setScope(null) });
    this.count = element("span.hint.count", { ariaLive: "polite" });
    this.sorter = element("button.link", { title: "Sort by error", onclick: () => this.change({ isSorted: !this.isSorted, selected: null }) });
    this.list = new LineList("lines", VISIBLE_LINES, (row) => this.line(row), "No row matches.");
    this.list.node.onkeydown = (event) => this.step(event);
    this.detail = element("div.detail");

    const titles = ["", "Name", "Target", this.sorter, "Rounding", "Reason"];
    this.node = element(
      "section.card.rows",
      element("div.heading", element("h2", "Rows"), this.chip, this.count),
      element("div.tools", this.search, element("div.filters", this.filters)),
      element("div.line.titles", titles.map((title) => element("span", title))),
      this.list.node,
      this.detail,
    );
    this.refresh();
  }

  /** `scope` is null, or has a `label` and a `test` for rows. */
  setScope(scope) {
    this.change({ scope });
    this.onScope(scope);
  }

  /** Lists other rows. The selection and its details move to the first of them, unless the selected row is among them. */
  change(changes) {
    Object.assign(this, changes);
    this.refresh();
    const line = Math.max(this.shown.indexOf(this.selected), 0);
    this.list.scrollToLine(line - LINES_ABOVE);
    this.select(this.shown[line] ?? null);
  }

  refresh() {
    const passes = ROW_FILTERS[this.filter];
    const matches = this.testFor(this.search.value);
    this.shown = this.rows.filter((row) => passes(row) && (!this.scope || this.scope.test(row)) && matches(row));
    const size = (row) => (row.error >= 0 ? Math.min(row.error, Number.MAX_VALUE) : -1);
    if (this.isSorted) this.shown.sort((a, b) => size(b) - size(a));

    for (const button of this.filters) button.ariaPressed = String(button.textContent === this.filter);
    fill(this.chip, this.scope && shortName(this.scope.label)).hidden = !this.scope;
    fill(this.sorter, this.isSorted ? "Error ↓" : "Error");
    const total = counted(this.rows.length, "row");
    fill(this.count, this.shown.length === this.rows.length ? total : `${withCommas(this.shown.length)} of ${total}`);
    this.list.setItems(this.shown, this.rows.length);
  }

  line(row) {
    return element(
      `div.line.${row === this.selected ? "selected" : ""}.${startsError(row) ? "origin" : ""}`,
      { onclick: () => this.select(row) },
      verdictMark(row.verdict),
      Object.assign(shortName(row.name), { title: printable(row.name) }),
      element("span.quiet", row.target),
      element("span.figure", scientific(row.error)),
      element("span.figure.quiet", scientific(row.allowed)),
      element("span.reason", { title: printable(row.reason) }, row.reason),
    );
  }

  select(row) {
    this.selected = row;
    this.list.draw();
    fill(this.detail, row && rowDetail(row));
    this.onSelect(row);
  }

  /** Selects a row and scrolls to it. Filters that hide it are lifted. */
  reveal(row) {
    if (!this.shown.includes(row)) this.showOnly(null);
    this.list.scrollToLine(this.shown.indexOf(row) - LINES_ABOVE);
    this.select(row);
  }

  /** Scrolls the page to the card, and to the selected row where the card is taller than the window. */
  bringIntoView() {
    for (const node of [this.node, this.list.lines.querySelector(".selected")]) node?.scrollIntoView({ block: "nearest" });
  }

  showOnly(scope) {
    this.search.value = "";
    this.filter = "All";
    this.setScope(scope);
  }

  step(event) {
    const stride = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!stride || !this.shown.length) return;
    event.preventDefault();
    const line = clamp(this.shown.indexOf(this.selected) + stride, 0, this.shown.length - 1);
    this.list.keepInView(line);
    this.select(this.shown[line]);
  }
}

function rowDetail(row) {
  const limit = row.allowed >= 0 && `, where rounding explains ${scientific(row.allowed)}`;
  return fields([
    ["Target", [element("code", row.name), " ", element("span.quiet", row.target), row.targetRemark && element("div.remark", row.targetRemark)]],
    ["Bench", row.bench === null ? "no partner" : [element("code", row.benchName ?? row.name), " ", element("span.quiet", row.bench), row.benchRemark && element("div.remark", row.benchRemark)]],
    ["Error", row.error >= 0 && [scientific(row.error), limit]],
    ["Verdict", [row.verdict, row.reason && `: ${row.reason}`]],
    ["Finding", row.finding && [element("span.number", `${row.finding.number}`), " ", element("code", row.finding.call)]],
    ["At", row.call.source && sourceLine(row.call.source)],
    ["In", row.call.parent && element("code", row.call.parent)],
  ]);
}
