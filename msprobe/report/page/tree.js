// The model's modules, each with the worst of the calls inside it. A dump without modules is listed by operator.

const MAX_DEPTH = 64; // a damaged construct.json can nest without end

/** `Module.h.0.Block` for `Module.h.0.Block.forward.3`: a module's calls all belong to one node. */
const moduleOf = (callName) => callName.replace(/\.(forward|backward|parameters_grad)(\.\d+)?$/, "");

/** A module's attribute path from its parent, and its class. */
function moduleLabel(name, parentName) {
  const [own, outer] = [name, parentName].map((text) => text.replace(/^(Module|Cell)\./, "").split("."));
  const type = own.pop();
  outer.pop();
  const isInside = outer.every((part, index) => part === own[index]);
  return { path: own.slice(isInside ? outer.length : 0).join("."), type };
}

/** Returns the root, and gives each call the `node` that it belongs to. */
function buildTree(calls) {
  const newNode = (name, parent) => ({ name, parent, children: [], verdict: "pass", largest: null, farOff: 0, starts: 0, startsHere: 0, origin: null });
  const root = newNode("", null);
  root.hasModules = calls.some((call) => call.isModule || call.parent);
  const parents = new Map();
  for (const call of calls) {
    const name = call.isModule && call.parent && moduleOf(call.name);
    if (name && !parents.has(name)) parents.set(name, moduleOf(call.parent));
  }

  const nodes = new Map([["", root]]);
  const nodeOf = (name, depth = 0) => {
    if (nodes.has(name)) return nodes.get(name);
    const parent = depth < MAX_DEPTH ? nodeOf(parents.get(name) ?? "", depth + 1) : root;
    if (!nodes.has(name)) parent.children.push(nodes.set(name, newNode(name, parent)).get(name));
    return nodes.get(name);
  };
  for (const call of calls) {
    call.node = nodeOf(root.hasModules ? moduleOf(call.isModule ? call.name : (call.parent ?? "")) : call.operator);
    for (const row of call.rows) {
      call.node.startsHere += startsError(row);
      if (startsError(row) && !(call.node.origin?.finding?.number <= row.finding?.number)) call.node.origin = row;
      for (let node = call.node; node; node = node.parent) {
        node.starts += startsError(row);
        addRowToModule(node, row);
      }
    }
  }
  return root;
}

/** Updates a module's verdict, and the largest error among the rows that gave it that verdict. */
function addRowToModule(node, row) {
  if (SEVERITY[row.verdict] > SEVERITY[node.verdict]) Object.assign(node, { verdict: row.verdict, largest: null });
  if (row.verdict === "pass" && !row.isOutput) return;
  if (isFarOffAndPasses(row)) node.farOff++;
  else if (row.verdict === node.verdict && row.error >= 0 && !(row.error <= node.largest?.error)) node.largest = row;
}

function moduleError({ largest, verdict, farOff }) {
  const leftOut = verdict === "pass" && farOff > 0 && `without ${counted(farOff, "row")} far off, whose Reason says why they pass`;
  const title = printable([largest?.name, leftOut].filter(Boolean).join("; "));
  return element("span.figure", { title }, largest && scientific(largest.error), leftOut && "*");
}

function isInside(call, outer) {
  let node = call.node;
  while (node && node !== outer) node = node.parent;
  return node === outer;
}

class Tree {
  /** `choose(node)` gets null when the choice is taken back. */
  constructor(calls, choose) {
    const root = buildTree(calls);
    Object.assign(this, { choose, hasModules: root.hasModules, chosen: null });
    this.list = element("div.branches", this.branches(root));
    this.node = element(
      "section.card.tree",
      element("div.heading", element("h2", root.hasModules ? "Modules" : "Operators"), element("span.hint", "largest error behind the verdict")),
      this.list,
      root.farOff > 0 && element("p.hint", "* leaves out rows that pass although far off. Sort the rows by error to see why."),
    );
  }

  /** Builds the lines of the children of `parent`. Deeper ones are built when opened, or at once where an error begins. */
  branches(parent) {
    return parent.children.map((node) => {
      const inner = element("div.inner", { hidden: true });
      const toggle = element("button.toggle", { disabled: !node.children.length, ariaLabel: "Inner modules", ariaExpanded: "false" });
      toggle.onclick = () => {
        if (!inner.children.length) fill(inner, this.branches(node));
        toggle.ariaExpanded = String(inner.hidden);
        inner.hidden = !inner.hidden;
      };
      if (node.children.length && (node.starts > node.startsHere || (!parent.parent && parent.children.length <= 3))) toggle.onclick();
      return element("div", element("div.branch", toggle, this.label(node)), inner);
    });
  }

  label(node) {
    const { path, type } = this.hasModules ? moduleLabel(node.name, node.parent.name) : { path: node.name };
    const tone = node.verdict === "error" && !node.starts ? "inherited" : node.verdict;
    const name = shortName(path);
    if (type) name.append(element("span.type.quiet", " ", type));
    const label = element(
      `button.label.${node.startsHere ? "origin" : ""}`,
      { title: printable(node.name) + (node.startsHere ? ": an error begins here" : ""), ariaPressed: "false" },
      (node.origin && findingNumber(node.origin)) || verdictMark(node.verdict),
      name,
      errorBar(node.largest?.error, tone),
      moduleError(node),
    );
    label.onclick = () => {
      const wasChosen = this.chosen === label;
      this.press(wasChosen ? null : label);
      this.choose(wasChosen ? null : node);
    };
    return label;
  }

  press(label) {
    if (this.chosen) this.chosen.ariaPressed = "false";
    if (label) label.ariaPressed = "true";
    this.chosen = label;
  }

  scrollToOrigin() {
    const origin = this.list.querySelector(".origin");
    if (origin) this.list.scrollTop = origin.offsetTop - this.list.clientHeight / 2;
  }
}
