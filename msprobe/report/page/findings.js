// One card for each finding: what is wrong, the evidence, where the call was made, and what to try.

const LISTED_FINDINGS = 5;

/** `showRows(finding)` is offered for findings whose table the page holds. */
function findingCards(run, showRows) {
  const isFirstOfItsRanks = (finding) =>
    finding === run.findings.find((other) => ["step", "call", "kind"].every((key) => other[key] === finding[key]));
  const distinct = run.findings.filter(isFirstOfItsRanks);
  const cards = distinct.map((finding) => findingCard(run, finding, finding.number - 1, showRows));
  const rest = cards.splice(LISTED_FINDINGS);
  const more = element("button.more", { onclick: () => more.replaceWith(...rest) }, `Show ${grouped(rest.length)} more`);
  return [cards, rest.length > 0 && more];
}

function findingCard(run, finding, index, showRows) {
  const card = element(
    "details.finding.card",
    { open: index === 0 },
    element(
      "summary",
      element("span.number", `${index + 1}`),
      element("span.call", finding.call),
      element("span.kind", finding.kind),
      run.tables.length > 1 && element("span.quiet", finding.place),
    ),
  );
  const addBody = () => {
    if (!card.open || card.children.length > 1) return;
    const canShow = run.tables[finding.table]?.packed;
    card.append(
      element(
        "div.body",
        element("div.story", element("p.message", finding.message), findingFields(finding, canShow && showRows)),
        element("div.evidence", errorBudget(finding), finding.map && errorMapFigure(finding)),
      ),
    );
  };
  card.ontoggle = addBody;
  addBody();
  return card;
}

function findingFields(finding, showRows) {
  const inherited = finding.inheritedRows ? `${counted(finding.inheritedRows, "later row")} inherited it. ` : "No later row inherited it. ";
  return fields([
    ["At", finding.source && [sourceLine(finding.source), stackList(finding.stack)]],
    ["In", finding.modules.length > 0 && moduleChain(finding.modules)],
    ["Values", finding.sides && sidesTable(finding.sides)],
    ["Reach", [inherited, showRows && element("button.link", { onclick: () => showRows(finding) }, "Show the rows")]],
    ["Replay", finding.replay && [sentence(finding.replay), "."]],
    ["Try", element("strong", sentence(finding.advice), ".")],
    ["Repro", finding.repro && element("code", finding.repro)],
  ]);
}

/** A list of labelled values, without those that are absent. */
function fields(entries) {
  const present = entries.filter(([, value]) => value);
  return element("dl", present.map(([label, value]) => [element("dt", label), element("dd", value)]));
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
  return element("div.sides", element("table", head, line("td", ["target", ...sides[0]]), line("td", ["bench", ...sides[1]])));
}

function errorBudget({ errorIn, allowed, errorOut, isNonfinite }) {
  if (errorOut === null || isNonfinite) return null;
  const lines = [
    ["Handed in", errorIn, "pass"],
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
