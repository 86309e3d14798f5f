// One node of the call trees in full: its names, its source line, and a line for each value on each side.

const LISTED_VALUES = 24;
const STATISTICS = ["max", "min", "mean", "norm"];

/** `follow(node)` gets the call that a link leads to. */
function callDetail(node, view, follow) {
  const { call } = node;
  if (node.title) return element("p.hint", `${counted(node.children.length, "call")} that no recorded module encloses.`);
  const name = (text) => (text ? element("code", text) : "no partner");
  const values = call && [...call.rows, ...call.benchOnly];
  const finding = node.origin?.finding;
  return [
    fields([
      [view.hasBench ? "Target" : "Call", name(node.target)],
      ["Bench", view.hasBench && name(node.bench)],
      ["Finding", finding && [findingNumber(node.origin), " ", finding.kind]],
      ["Forward", call?.forward && element("button.link", { onclick: () => follow(call.forward.callNode) }, call.forward.name)],
      ["At", call?.source && sourceLine(call.source)],
    ]),
    values?.length
      ? element("div.values", foldedList(values, LISTED_VALUES, (value) => valueLines(value, view, follow)))
      : element("p.hint", call ? "No values were recorded." : "This module has no record. Calls inside it name it."),
  ];
}

/** `value` is a row, or a value that only the bench has. */
function valueLines(value, view, follow) {
  const side = (label, content, statistics, remark) =>
    element(
      "div.value-side",
      view.hasBench && element("span.quiet", label),
      element(
        "div",
        element("code", content ?? "no partner"),
        statistics?.split(",").map((text, index) => text && element("code.statistic", element("span.quiet", STATISTICS[index]), " ", text)),
        remark && element("div.remark", remark),
      ),
    );
  const makers = (value.makers ?? []).map(({ call }) =>
    element("button.link", { onclick: () => follow(call.callNode) }, call.name),
  );
  const origin = makers.length ? foldedList(makers, LISTED_REPEATS, (button) => button) : value.weightName;
  return element(
    "div.value",
    element(
      "div.value-name",
      view.isJudged && value.verdict && verdictMark(value.verdict),
      element("code", value.call ? slotOf(value) : value.slot),
      origin && element("span.made-by", element("span.quiet", makers.length > 1 ? "the sum of" : "from"), origin),
      element("span.figure", value.error >= 0 && scientific(value.error)),
    ),
    side("target", value.target, value.targetStatistics, value.targetRemark),
    view.hasBench && side("bench", value.bench, value.benchStatistics, value.benchRemark),
    value.reason && element("div.value-reason", value.reason),
  );
}
