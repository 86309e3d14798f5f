// The card with the two sides' calls as trees, side by side, and with the chosen call's rows and path below them.

const VISIBLE_NODES = 18;
const MAX_INDENT = 12; // levels

// What "Next" and "Previous" step through, beside a search.
const NODE_FILTERS = {
  All: () => true,
  Origins: (node) => node.origin || node.nonfinite,
  Errors: (node) => node.call?.rows.some((row) => row.verdict === "error"),
  Warnings: (node) => node.call?.rows.some((row) => row.verdict === "warning"),
  "No partner": (node) => node.isAlone,
};

class CallTrees {
  /** `view` says what there is to show: `hasBench`, `comparesValues`, `isJudged`, `tracesNonfinite`, `hasEdges` and `nonfinite`. */
  constructor(table, view) {
    Object.assign(this, { view, chosen: null, filter: "All", matches: null, onPath: new Set(), aroundPath: new Set() });
    this.root = buildCallNodes(table, view.hasBench);
    measureChains(table.calls);
    this.all = listNodes(this.root, () => true);
    this.markNonfinite();

    this.list = new LineList("nodes", VISIBLE_NODES, (node) => this.line(node), "There are no calls.");
    Object.assign(this.list.node, { role: "tree", ariaLabel: "Calls", onkeydown: (event) => this.press(event) });
    this.detail = element("div.call-detail");
    this.path = element("div.input-path");
    this.found = element("span.hint.found", { ariaLive: "polite" });
    const sides = view.hasBench && element("div.node.sides-titles", ["Target", view.comparesValues && "Error", "Bench"].map((title) => element("span", title)));
    this.node = element(
      `section.card.call-trees.${view.hasBench ? "" : "single"}`,
      element("div.heading", element("h2", view.hasBench ? "Call trees" : "Call tree"), this.legend()),
      this.tools(),
      sides,
      this.list.node,
      element("p.hint", "The arrow keys move, open and close. In the search box, Enter goes to the next match."),
      element("div.below", this.detail, this.path),
    );
    this.refresh();
  }

  markNonfinite() {
    const [targets, benches] = [0, 1].map((side) => new Map(Object.entries(this.view.nonfinite[side] ?? {})));
    for (const node of targets.size || benches.size ? this.all : []) {
      const kinds = [targets.get(node.target), benches.get(node.bench)];
      if (kinds.some(Boolean)) node.nonfinite = kinds;
    }
  }

  legend() {
    const { hasBench, isJudged, tracesNonfinite } = this.view;
    return legendOf([
      isJudged && ["tint.error.strong", tracesNonfinite ? "NaN or inf begins here or inside" : "an error begins here or inside"],
      isJudged && ["tint.error", tracesNonfinite ? "holds NaN or inf" : "inherited"],
      isJudged && ["tint.warning", "warning"],
      hasBench && ["absent", "no partner"],
      this.all.some((node) => node.call?.rows.length) && ["on-path", "on the path to the inputs"],
    ]);
  }

  tools() {
    this.search = element("input", { type: "search", placeholder: "Search calls, modules, shapes, source", ariaLabel: "Search the calls" });
    this.search.oninput = () => this.find();
    this.search.onkeydown = (event) => {
      if (event.key === "Enter") this.goToMatch(event.shiftKey ? -1 : 1);
    };
    const offered = Object.keys(NODE_FILTERS).filter((filter) => this.all.some(NODE_FILTERS[filter]));
    this.filters = offered.map((filter) => element("button", { ariaPressed: String(filter === this.filter), onclick: () => this.find(filter) }, filter));
    const button = (text, onclick) => element("button", { onclick }, text);
    return element(
      "div.tools",
      this.search,
      offered.length > 1 && element("div.choices", this.filters),
      element("div.choices", button("Previous", () => this.goToMatch(-1)), button("Next", () => this.goToMatch(1))),
      element("div.choices", button("Open all", () => this.openAll(true)), button("Close all", () => this.openAll(false))),
      this.found,
    );
  }

  refresh() {
    this.list.setItems(listNodes(this.root, (node) => node.isOpen), this.all.length);
  }

  line(node) {
    const { hasBench, isJudged } = this.view;
    const depth = nodesAround(node).length;
    const tint = node.starts ? "tint.error.strong" : isJudged && SEVERITY[node.verdict] ? `tint.${node.verdict}` : "";
    const path = this.onPath.has(node) || (!node.isOpen && this.aroundPath.has(node)) ? "on-path" : "";
    const line = element(
      `div.node.${tint}.${path}`,
      { role: "treeitem", ariaLevel: depth + 1, ariaSelected: String(node === this.chosen) },
      this.cell(node, "target", depth),
      element(
        "span.judged",
        isJudged && ((node.origin && findingNumber(node.origin)) || (node.verdict && verdictMark(node.verdict))),
        element("span.figure", scientific(node.error)),
      ),
      hasBench && this.cell(node, "bench", depth),
    );
    if (node.children.length) line.ariaExpanded = String(node.isOpen);
    if (node === this.chosen) this.list.node.setAttribute("aria-activedescendant", (line.id = "chosen-call"));
    // The first click draws the line anew, so the browser sends no `dblclick` to it.
    line.onclick = (event) => {
      if (event.target.matches(".twist") || event.detail === 2) this.toggle(node);
      if (!event.target.matches(".twist")) this.choose(node);
    };
    return line;
  }

  cell(node, side, depth) {
    const name = node[side];
    const begins = node.nonfinite?.[side === "target" ? 0 : 1];
    const cell = element(
      `span.cell.${side}.${name || node.title ? "" : "absent"}`,
      { title: name ? printable(name) : "" },
      element("span.twist"),
      node.title ? element("span.quiet", node.title) : name ? nodeLabel(node, side) : element("span.quiet", "no partner"),
      begins && element("span.tag", `${begins} begins`),
      side === "target" && !node.isOpen && node.alone > 0 && element("span.tag.quiet", `${withCommas(node.alone)} without partner`),
    );
    cell.style.setProperty("--depth", Math.min(depth, MAX_INDENT));
    return cell;
  }

  toggle(node) {
    node.isOpen = !node.isOpen;
    this.refresh();
  }

  openAll(isOpen) {
    for (const node of this.all) node.isOpen = isOpen;
    this.refresh();
    if (this.chosen) this.reveal(isOpen ? this.chosen : (nodesAround(this.chosen).at(-1) ?? this.chosen));
  }

  /** Shows a node's rows. The path stays while the reader walks along it, and otherwise starts from this node. */
  choose(node, keepsPath = false) {
    this.chosen = node;
    fill(this.detail, callDetail(node, this.view, (maker) => this.follow(maker)));
    if (!keepsPath) {
      const steps = node.call?.rows.length ? inputPath(node) : [];
      this.onPath = new Set(steps.map((step) => step.node));
      this.aroundPath = new Set(steps.flatMap((step) => nodesAround(step.node)));
      fill(this.path, steps.length > 0 && pathPanel(steps, this.view, (step) => this.reveal(step, true)));
    }
    this.list.draw();
  }

  follow(maker) {
    this.reveal(maker);
    this.list.node.focus({ preventScroll: true }); // the button that had the focus is gone
  }

  /** Opens the modules around a node, scrolls to it, and chooses it. */
  reveal(node, keepsPath = false) {
    for (const outer of nodesAround(node)) outer.isOpen = true;
    this.refresh();
    const line = this.list.items.indexOf(node) - this.list.firstLine();
    if (line < 0 || line >= VISIBLE_NODES) this.list.scrollToLine(this.list.items.indexOf(node) - VISIBLE_NODES / 2);
    this.choose(node, keepsPath);
  }

  /** Goes to the call of a finding. One without a record, such as an optimizer's, is shown by the row that it spoiled. */
  revealFinding(finding) {
    const node = this.all.find((node) => node.target === finding.call) ?? this.all.find((node) => node.origin?.finding === finding);
    if (node) this.reveal(node);
  }

  /** Goes to the first call at which something begins, or else opens the first call as far as it branches. */
  revealStart() {
    const origin = this.all.find(NODE_FILTERS.Origins);
    const [first] = this.all;
    if (!origin && first) for (let node = first; node; node = node.children.length <= 3 && node.children[0]) node.isOpen = true;
    if (first) this.reveal(origin ?? first);
  }

  find(filter = this.filter) {
    this.filter = filter;
    for (const button of this.filters) button.ariaPressed = String(button.textContent === filter);
    const terms = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const isMatch = (node) => NODE_FILTERS[filter](node) && terms.every((term) => nodeText(node).includes(term));
    this.matches = terms.length || filter !== "All" ? this.all.filter(isMatch) : null;
    if (this.matches?.length) this.showMatch(0);
    else fill(this.found, this.matches && "No call matches");
  }

  /** Goes to the nearest match below the chosen node, or above it, and round at the end. */
  goToMatch(direction) {
    const matches = this.matches ?? this.all;
    if (!matches.length) return;
    const later = new Set(this.all.slice(this.all.indexOf(this.chosen) + (direction > 0)));
    const next = matches.findIndex((node) => later.has(node));
    this.showMatch(((next < 0 ? 0 : next) + (direction > 0 ? 0 : matches.length - 1)) % matches.length);
  }

  showMatch(index) {
    this.reveal((this.matches ?? this.all)[index]);
    fill(this.found, this.matches && `${withCommas(index + 1)} of ${withCommas(this.matches.length)}`);
  }

  press(event) {
    const { items } = this.list;
    const line = Math.max(items.indexOf(this.chosen), 0);
    const node = items[line];
    if (!node || event.altKey || event.ctrlKey || event.metaKey) return;
    const canOpen = node.children.length > 0;
    const toggles = { ArrowRight: canOpen && !node.isOpen, ArrowLeft: canOpen && node.isOpen, Enter: true, " ": true };
    const lines = {
      ArrowDown: line + 1,
      ArrowUp: line - 1,
      ArrowRight: line + canOpen,
      ArrowLeft: node.parent.parent ? items.indexOf(node.parent) : line,
      PageDown: line + VISIBLE_NODES,
      PageUp: line - VISIBLE_NODES,
      Home: 0,
      End: items.length - 1,
    };
    if (toggles[event.key]) this.toggle(node);
    else if (event.key in lines) {
      const next = clamp(lines[event.key], 0, items.length - 1);
      this.list.keepInView(next);
      this.choose(items[next]);
    } else return;
    event.preventDefault();
  }
}

/** A module by its path from the one around it, and any other call by its whole name. */
function nodeLabel(node, side) {
  const name = node[side];
  if (!/^(Module|Cell)\./.test(name)) return shortName(name);
  const around = nodesAround(node).find((outer) => outer[side]);
  const { path, type } = moduleLabel(moduleOf(name), around ? moduleOf(around[side]) : "");
  const turn = name.slice(moduleOf(name).length + 1);
  const isOwnGradient = around && moduleOf(around[side]) === moduleOf(name);
  const label = isOwnGradient ? shortName(turn) : shortName(path);
  if (!isOwnGradient) label.append(element("span.type.quiet", " ", type), element("span.turn.quiet", " ", turn));
  return Object.assign(label, { className: isOwnGradient ? "name" : "name module" });
}

function nodeText({ call, target, bench }) {
  const texts = [target, bench, call?.source, ...(call?.rows ?? []).flatMap((row) => [row.target, row.reason])];
  return texts.join("\n").toLowerCase();
}
