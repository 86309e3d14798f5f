// The run as a whole: its verdict, what could not be checked, and a tile for each step and rank.

const LISTED_REMARKS = 4;
const LISTED_LAYOUTS = 8;
const LISTED_RANK_GROUPS = 12;

function verdictBanner(run) {
  return [
    element(`span.badge.${run.verdict ?? "unjudged"}`, run.verdict ?? "tree"),
    element("h1", capitalized(run.headline)),
    run.effects.map((text) => element("p.effect", capitalized(text))),
    run.coverage && element("p.quiet", `Rows: ${run.coverage}`),
    definitionCard([
      ["Settings", "warning", run.settings],
      ["NaN or inf", "", run.nonfinite],
    ]),
    run.layouts.length > 0 && layoutCard(run.layouts),
  ];
}

function layoutCard(layouts) {
  const sentences = foldedList(layouts, LISTED_LAYOUTS, (text) => element("p", capitalized(text)));
  return element("section.card.layouts", element("h2", "How each side was put together"), element("div.remarks", sentences));
}

function remarkList(run) {
  const left = run.tables.filter((table) => !table.packed);
  const leftOut =
    `this page leaves out the rows of ${withCommas(left.length)} of ${counted(run.tables.length, "table")}, ` +
    `as it holds at most ${counted(run.maxTables, "table")} and ${counted(run.maxRows, "row")}. ` +
    `The verdict and the findings cover them all${left[0]?.file ? ", and each has its own result file" : ""}.`;
  return definitionCard([
    ["Incomplete", "error", run.incomplete],
    ["Unchecked", "warning", run.unchecked],
    ["Repeat", "", run.repeatability],
    ["Next", "", run.nextSteps],
    ["Left out", "", left.length ? [leftOut] : []],
    ["Note", "", run.notes],
  ]);
}

function definitionCard(sections) {
  const entries = sections.filter(([, , texts]) => texts.length).map(([label, tone, texts]) => {
    const lines = foldedList(texts, LISTED_REMARKS, (text) => element("p", text));
    return [element(`dt.${tone}`, label), element("dd.remarks", lines)];
  });
  return entries.length > 0 && element("dl.card", entries);
}

/** Builds the grid of steps and ranks. Each table gets its `tile`, which calls `choose(number)`. */
function placeGrid(run, isJudged, choose) {
  const steps = new Map();
  run.tables.forEach((table, number) => {
    const { isOrigin } = table;
    const outcome = `: ${table.verdict}${isOrigin ? ", an error begins here" : ""}. ${run.comparesValues ? table.coverage : ""}`;
    const hasVerdict = isJudged || table.verdict !== "pass";
    const title = printable(table.label + (hasVerdict ? outcome : ""));
    const classes = [hasVerdict && table.verdict, isOrigin && "origin", !table.packed && "left-out"].filter(Boolean).join(".");
    const extras = table.label.split("/").filter((part) => !/^(step|rank)\d*$/.test(part));
    const text = [table.rank, ...extras].join(" ").trim();
    table.tile = element(`button.tile.${classes}`, { title, ariaLabel: title, onclick: () => choose(number) }, text);
    if (!steps.has(table.step)) steps.set(table.step, []);
    steps.get(table.step).push(table.tile);
  });
  if (run.tables.length < 2) return null;
  const key = legendOf([
    ["tile.error.origin", "an error begins"],
    ["tile.error", "error"],
    ["tile.warning", "warning"],
    ["tile.pass", "pass"],
    run.tables.some((table) => !table.packed) && ["tile.left-out", "rows left out"],
  ]);
  const groups = foldedList(run.ranks, LISTED_RANK_GROUPS, ({ text, verdict, isOdd }) =>
    element("p.rank-group", element(`span.swatch.tile.${verdict}`), " ", isOdd ? element("strong", text) : text),
  );
  const lines = [...steps].map(([step, tiles]) => [element("dt", `step ${step}`), element("dd.tiles", tiles)]);
  return element("div.card", element("div.heading", element("h2", "Ranks"), isJudged && key), groups, element("dl.steps", lines));
}

function legendOf(entries) {
  const items = entries.filter(Boolean).map(([classes, text]) => element("span", element(`span.swatch.${classes}`), text));
  return element("div.legend", items);
}

function sourcesFooter(run, table) {
  return fields([
    [run.hasBench || run.course ? "Target" : "Dump", table.target],
    ["Bench", table.bench],
    ["Table", table.file],
    ["msprobe", run.version],
  ]);
}
