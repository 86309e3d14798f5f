// One card for each finding: what is wrong, the evidence, where the call was made, and what to try.

const LISTED_FINDINGS = 5;
const LISTED_REPEATS = 3;

/** Returns `findingOf(call, kind)`. A repeat has no finding of its own, nor has a call's second kind of fault. */
function findingFinder(findings) {
  const byCall = new Map();
  const add = (call, finding) => byCall.set(call, [...(byCall.get(call) ?? []), finding]);
  for (const finding of findings) add(finding.call, finding);
  for (const finding of findings) for (const call of finding.repeats) add(call, finding);
  return (call, kind) => byCall.get(call)?.find((finding) => finding.kind === kind) ?? byCall.get(call)?.[0];
}

/** The number of the finding that begins in this row, if one does. */
function findingNumber(row) {
  return startsError(row) && row.finding && element("span.number", { title: `finding ${row.finding.number}` }, `${row.finding.number}`);
}

/** Builds the card of one finding. It links to `showRows(finding)` and `showPath(finding)` if the page holds the finding's table. */
function findingCard(run, finding, showRows, showPath) {
  const card = element(
    "details.finding.card",
    { open: finding.number === 1 },
    element(
      "summary",
      element("span.number", `${finding.number}`),
      element("span.call", finding.call),
      element("span.kind", finding.kind),
      finding.repeats.length > 0 && element("span.quiet", `and ${counted(finding.repeats.length, "later call")}`),
      (run.tables.length > 1 || run.course) && element("span.quiet", finding.places),
    ),
  );
  const addBody = () => {
    if (!card.open || card.children.length > 1) return;
    card.append(
      element(
        "div.body",
        element("div.explanation", element("p.message", finding.message), findingFields(run, finding, showRows, showPath)),
        element("div.evidence", errorBudget(finding), finding.map && errorMapFigure(finding)),
      ),
    );
  };
  card.ontoggle = addBody;
  addBody();
  return card;
}

function findingFields(run, finding, showRows, showPath) {
  const table = run.tables[finding.table];
  const show = run.tables.length > 1 ? `Show the rows of ${table.label}` : "Show the rows";
  const inherited = finding.inheritedRows ? `${counted(finding.inheritedRows, "later row")} inherited it. ` : "No later row inherited it. ";
  return fields([
    ["Shown", finding.isRepeated && `for ${table.label}, the first that has this fault`],
    ["At", finding.source && [sourceLine(finding.source), stackList(run.stacks[finding.stack])]],
    ["In", finding.modules.length > 0 && moduleChain(finding.modules)],
    ["Repeats", finding.repeats.length > 0 && repeatList(finding.repeats)],
    ["Evidence", run.comparesValues && element("span.basis", capitalized(finding.evidence), ".")],
    ["Values", finding.sides && sidesTable(finding.sides.slice(0, run.hasBench ? 2 : 1))],
    ["Reach", run.comparesValues && [inherited, table.packed && element("button.link", { onclick: () => showRows(finding) }, show)]],
    ["Inputs", table.packed && element("button.link", { onclick: () => showPath(finding) }, "Follow them in the call tree")],
    ["Replay", finding.replay && [capitalized(finding.replay), "."]],
    ["Try", element("strong", capitalized(run.advice[finding.kind]), ".")],
    ["Repro", finding.repro && commandLine(finding.repro)],
  ]);
}

/** A list of labelled values, without those that are absent. */
function fields(entries) {
  const present = entries.filter(([, value]) => value);
  return element("dl", present.map(([label, value]) => [element("dt", label), element("dd", value)]));
}

function repeatList(calls) {
  const list = foldedList(calls, LISTED_REPEATS, (call) => element("div", element("code", call)));
  return [`The same line is wrong in the same way in ${counted(calls.length, "later call")}:`, element("div.repeats", list)];
}

function commandLine(command) {
  const code = element("code", command);
  return element("div.command", code, copyButton(code));
}

function sourceLine(source) {
  const [, where, code] = source.match(/^(.*?:\d+): (.*)$/s) ?? [null, source, ""];
  return [element("div.path", where), code && element("code.source", code)];
}

function stackList(stack) {
  const frames = stack.map((frame) => element("li", frame));
  return stack.length > 1 && element("details.stack", element("summary", `All ${stack.length} frames`), element("ol", frames));
}

function moduleChain(modules) {
  const steps = modules.map((name, index) => {
    const { path, type } = moduleLabel(moduleOf(name), index ? moduleOf(modules[index - 1]) : "");
    return element("span.step", { title: printable(name) }, path, " ", element("span.quiet", type));
  });
  return element("div.chain", steps);
}

function sidesTable(sides) {
  const hasStatistics = sides.some((side) => side.slice(1).some(Boolean));
  const line = (tag, texts) => element("tr", texts.slice(0, hasStatistics ? 6 : 2).map((text) => element(tag, text)));
  const head = hasStatistics && line("th", ["", "", "max", "min", "mean", "norm"]);
  return element("div.sides", element("table", head, line("td", ["target", ...sides[0]]), sides[1] && line("td", ["bench", ...sides[1]])));
}

function errorBudget({ errorIn, allowed, errorOut, isNonfinite }) {
  if (errorOut === null || isNonfinite) return null;
  const lines = [
    ["In the inputs", errorIn, "pass"],
    ["Rounding explains", allowed, "limit"],
    ["Found", errorOut, "error"],
  ].filter(([, value]) => value !== null);
  return element(
    "div.budget",
    element("h3", "Relative L2 error"),
    lines.map(([label, value, tone]) => [
      element("span", label),
      errorBar(Number(value), tone),
      element("span.figure", scientific(Number(value))),
    ]),
  );
}
