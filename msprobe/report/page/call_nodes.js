// The calls of both sides as one tree. A call and its partner share a node, so the two trees open in step.

const MIN_FOLDED = 4; // calls in a row outside any module

/** Returns the root. Each of the table's calls gets its `callNode`. */
function buildCallNodes(table, hasBench) {
  const root = callNode({ isOpen: true });
  const [targets, benches] = [new Map(), new Map()];
  const nodes = table.calls.map((call) => {
    const node = callNode({ call, target: call.name, bench: hasBench ? call.benchName : null, start: call.index });
    targets.set(node.target, node);
    if (node.bench) benches.set(node.bench, node);
    return (call.callNode = node);
  });
  table.benchOnlyCalls.forEach((call, index, all) => {
    const start = (benches.get(call.before)?.start ?? -1) + (index + 1) / (all.length + 1);
    nodes.push(benches.set(call.name, callNode({ call, bench: call.name, start })).get(call.name));
  });

  // Filters can leave a module out, and keep the calls inside it.
  const unrecorded = (name) => {
    const node = callNode({ target: name, bench: hasBench ? name : null });
    nodes.push(node);
    targets.set(name, node);
    if (!benches.has(name)) benches.set(name, node);
    return node;
  };
  const latestBackward = new Map();
  for (const node of nodes.slice(0, table.calls.length)) {
    const { call } = node;
    if (call.phase === "backward") latestBackward.set(call.operator, node);
    const own = call.phase === "parameters_grad" && latestBackward.get(call.operator);
    node.parent = own || (call.around && (targets.get(call.around) ?? unrecorded(call.around)));
  }
  for (const node of nodes.slice(table.calls.length, table.calls.length + table.benchOnlyCalls.length)) {
    const { call } = node;
    node.parent = benches.get(call.phase === "parameters_grad" ? `${call.operator}.backward.${call.number}` : call.around);
  }
  for (const node of nodes) moveIntoBenchOnlyModule(node, benches);
  // An error can show in the row of a later call than the one to blame.
  for (const row of table.rows.filter(startsError)) {
    for (const node of [targets.get(row.blamed), row.call.callNode]) if (node) node.origin ??= row;
  }

  for (const node of nodes) if (!node.parent || !hasOutermost(node)) node.parent = root;
  for (const node of nodes) node.parent.children.push(node);
  sumUp(root, hasBench);
  if (root.children.some((node) => node.children.length || node.call?.isModule)) foldLooseCalls(root);
  return root;
}

function callNode(fields) {
  // `call` is null for a module without a record, and for a group, which has a `title` in place of names.
  const absent = { call: null, target: null, bench: null, title: null, parent: null, children: [], isOpen: false };
  return { ...absent, start: Infinity, verdict: null, error: NaN, origin: null, starts: 0, alone: 0, ...fields };
}

/** A module that only the bench has can enclose calls that have partners, as a wrapper does. */
function moveIntoBenchOnlyModule(node, benches) {
  const wrapper = node.target && benches.get(node.call?.benchParent);
  let outer = wrapper;
  for (let depth = 0; outer && !outer.target && depth < MAX_DEPTH; depth++) outer = outer.parent;
  if (wrapper && !wrapper.target && (outer || null) === (node.parent || null)) node.parent = wrapper;
}

/** False where a damaged construct.json makes modules enclose each other. */
function hasOutermost(node) {
  for (let depth = 0; node && depth < MAX_DEPTH; depth++) node = node.parent;
  return !node;
}

/** Gives each node the worst verdict inside it, and sorts its children as they ran. */
function sumUp(node, hasBench) {
  node.isAlone = hasBench && Boolean(node.call) && !(node.target && node.bench);
  node.starts = Number(Boolean(node.origin));
  for (const row of node.call?.rows ?? []) {
    addVerdict(node, row.verdict);
    if (row.isOutput && row.error >= 0 && !isFarOffAndPasses(row) && !(row.error <= node.error)) node.error = row.error;
  }
  for (const child of node.children) addChild(node, sumUp(child, hasBench));
  node.children.sort((a, b) => a.start - b.start);
  return node;
}

function addVerdict(node, verdict) {
  if (verdict && !(SEVERITY[node.verdict] >= SEVERITY[verdict])) node.verdict = verdict;
}

function addChild(node, child) {
  addVerdict(node, child.verdict);
  node.starts += child.starts;
  node.alone += child.alone + child.isAlone;
  // A module's backward record can come ahead of the calls inside it, or behind them.
  node.start = Math.min(node.start, child.start);
}

/** Puts each run of calls outside any module into a group, so that an optimizer's calls do not bury the model. */
function foldLooseCalls(root) {
  const runs = [];
  const isLoose = (node) => !node.children.length && !(node.call.isModule && node.call.phase !== "parameters_grad");
  for (const node of root.children) {
    if (runs.length && isLoose(node) && isLoose(runs.at(-1)[0])) runs.at(-1).push(node);
    else runs.push([node]);
  }
  root.children = runs.flatMap((children) => {
    if (children.length < MIN_FOLDED) return children;
    const group = callNode({ title: "Calls outside modules", parent: root, children, isAlone: false });
    for (const child of children) addChild((child.parent = group), child);
    return [group];
  });
}

/** Lists the nodes below `root` from top to bottom, going into those that `enters` accepts. */
function listNodes(root, enters, listed = []) {
  for (const node of root.children) {
    listed.push(node);
    if (enters(node)) listNodes(node, enters, listed);
  }
  return listed;
}

/** The nodes around this one, innermost first, without the root. */
function nodesAround(node) {
  return node.parent?.parent ? [node.parent, ...nodesAround(node.parent)] : [];
}
