// The way from a call back to the run's inputs, along the tensors that each call read.

/**
 * Returns the steps from `node` back. Each has a `node`, and the row of it that the path leaves by, as `input`.
 * `isOuter` marks a module that the path went on from, because no recorded call made the input before it.
 */
function inputPath(node) {
  const steps = [];
  for (let seen = new Set(), isOuter = false; node?.target && node.call && !seen.has(node); ) {
    seen.add(node);
    const input = inputToFollow(node.call);
    steps.push({ node, input, isOuter });
    const maker = input && likeliestOf(input.makers);
    isOuter = Boolean(input) && !maker;
    if (maker) node = maker.call.callNode;
    else if (node.call.phase === "parameters_grad") node = node.parent;
    else node = input && nodesAround(node).find((outer) => outer.target && outer.call);
  }
  return steps;
}

/** Weights lead nowhere, so a path ends at one only if it fails. */
function inputToFollow(call) {
  const inputs = call.rows.filter((row) => isRead(row) && row.isTensor);
  return likeliestOf(inputs.filter((row) => row.makers.length || row.verdict === "error" || !row.isWeight));
}

const isRead = (row) => !row.isOutput || row.call.phase === "parameters_grad";

/** The row that fails by most. If none fails, it is the one with the longest chain of calls behind it. */
function likeliestOf(rows) {
  const weights = (row) => [
    row.verdict === "error" ? 1 + Math.min(row.error || 0, Number.MAX_VALUE) : 0,
    isRead(row) ? chainBehind(row) : row.call.chain,
  ];
  const isAhead = (a, b) => weights(a).map((weight, index) => weight - weights(b)[index]).find(Boolean) > 0;
  return rows.reduce((best, row) => (!best || isAhead(row, best) ? row : best), null);
}

const FROM_OUTSIDE = 1e9; // calls; a chain that begins at the model's input comes ahead of any that builds a mask

function chainBehind(row) {
  const own = isRead(row) && row.isTensor && !row.isWeight && !row.makers.length ? FROM_OUTSIDE : 0;
  return row.makers.reduce((longest, maker) => Math.max(longest, maker.call.chain ?? 0), own);
}

/** Gives each call the length of the longest `chain` of calls that ends in it. */
function measureChains(calls) {
  for (const call of calls) call.chain = 1 + call.rows.reduce((longest, row) => Math.max(longest, chainBehind(row)), 0);
}

const LISTED_STEPS = 8;

/** Lists the steps of a path. `choose(node)` gets the one that the reader picked. */
function pathPanel(steps, view, choose) {
  const { node: last, input } = steps.at(-1);
  const item = ({ node, input, isOuter }) =>
    element(
      `div.path-step.${isOuter ? "outer" : ""}`,
      isOuter && element("div.hint", "No recorded call made that. It was made or passed on in"),
      element("button.link", { onclick: () => choose(node), title: printable(node.target) }, shortName(node.target)),
      input &&
        element(
          "div.reads",
          view.isJudged && verdictMark(input.verdict),
          element("span", slotOf(input)),
          element("span.quiet", input.target),
          element("span.figure", scientific(input.error)),
        ),
    );
  const end = !input ? "reads no tensor, or only weights" : input.isWeight ? "reads a weight that differs" : "reads a tensor that no recorded call made";
  const isRecorded = view.hasEdges && steps.every((step) => step.node.call.phase === "forward");
  return [
    element("h3", "Path to the inputs"),
    element(
      "p.hint",
      isRecorded ? "It follows the recorded edges" : "It follows edges that were inferred from statistics and shapes",
      view.isJudged ? ": the input that fails most, or else the longest way." : ", by the longest way.",
    ),
    element("div.path-steps", foldedList(steps, LISTED_STEPS, item)),
    element("p.hint.path-end", `It ends after ${counted(steps.length, "call")} at `, element("code", last.target), `, which ${end}.`),
  ];
}

/** A row's name without that of its call. */
const slotOf = (row) => (row.name.startsWith(`${row.call.name}.`) ? row.name.slice(row.call.name.length + 1) : row.name);
