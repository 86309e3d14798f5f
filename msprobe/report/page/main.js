// Puts the page together, and links the chart, the trees and the rows of the table that the reader chose.

const run = JSON.parse(byId("run").textContent);
run.tables.forEach((table, number) => (table.packed = byId(`packed-${number}`)));
const [suspect] = run.findings;
const findingOf = findingFinder(run.findings);

const isJudged = run.comparesValues || (!run.hasBench && run.verdict !== null);
const explorer = byId("explorer");
let chosen = null; // only this table is unpacked

/** Shows a table. Resolves to its `trees` and, if values were compared, its `rows`; or to null where there are none. */
async function chooseTable(number) {
  const facts = run.tables[number];
  chosen = facts;
  for (const other of run.tables) other.tile.ariaPressed = String(other === facts);
  fill(byId("footer"), sourcesFooter(run, facts));
  const heading = run.tables.length > 1 && element("p.place", element("strong", facts.label), run.comparesValues && ` ${facts.coverage}`);
  const show = (...children) => {
    fill(explorer, heading, ...children).ariaBusy = "false";
    return null;
  };
  const remedy = facts.file ? `They are in ${facts.file}.` : "Give graph_visualize this step's or this rank's folder alone.";
  if (!facts.callCount) return show(element("p.card.notice", "There are no rows to show."));
  if (!facts.packed) return show(element("p.card.notice", `These rows were left out of this page. ${remedy}`));
  if (!window.DecompressionStream) return show(element("p.card.notice", "This browser is too old to unpack the rows. ", facts.file && remedy));

  explorer.ariaBusy = "true";
  const table = await unpackTable(facts.packed.textContent, findingOf);
  if (chosen !== facts) return null;
  const { hasBench, comparesValues } = run;
  const tracesNonfinite = !comparesValues && !run.course;
  const trees = new CallTrees(table, { hasBench, comparesValues, isJudged, tracesNonfinite, hasEdges: facts.hasEdges, nonfinite: facts.nonfinite });
  const { chart, tree, rows } = comparesValues && facts.rowCount ? linkedViews(table, facts.mode) : {};
  show(chart?.node, trees.node, tree?.node, rows?.node);
  tree?.scrollToOrigin();
  if (suspect?.table === number) trees.revealFinding(suspect);
  if (!trees.chosen) trees.revealStart();
  return { trees, rows };
}

function linkedViews(table, mode) {
  const chart = new Chart(table, mode, (row) => {
    rows.reveal(row);
    rows.bringIntoView();
  });
  const tree = new Tree(table.calls, (node) =>
    rows.setScope(node && { label: node.name, isModule: true, test: (row) => isInside(row.call, node) }),
  );
  const rows = new RowTable(
    table.rows,
    (selected) => chart.update({ selected }),
    (scope) => {
      if (!scope?.isModule) tree.press(null);
      chart.update({ scope: scope && ((call) => call.rows.some(scope.test)) });
    },
  );
  return { chart, tree, rows };
}

function revealFinding(rows, finding) {
  const origin = rows.rows.find((row) => row.isIntroduced && row.cause === finding.cause);
  if (origin) rows.reveal(origin);
}

async function showRowsOf(finding) {
  const rows = (await chooseTable(finding.table))?.rows;
  if (!rows) return;
  rows.showOnly({ label: `from ${finding.call}`, test: (row) => row.finding === finding });
  revealFinding(rows, finding);
  rows.bringIntoView();
}

async function showPathOf(finding) {
  const trees = (await chooseTable(finding.table))?.trees;
  if (!trees) return;
  trees.revealFinding(finding);
  trees.node.scrollIntoView();
  trees.list.node.focus({ preventScroll: true });
}

byId("plain").remove();
fill(byId("verdict"), verdictBanner(run));
fill(byId("findings"), foldedList(run.findings, LISTED_FINDINGS, (finding) => findingCard(run, finding, showRowsOf, showPathOf)));
if (run.course) byId("findings").after(new CourseView(run.course).node);
fill(byId("remarks"), remarkList(run));
fill(byId("places"), placeGrid(run, isJudged, chooseTable));

const likeliest = run.tables.findIndex((table) => table.packed && table.rowCount && table.verdict === run.verdict);
const first = run.tables.length ? await chooseTable(suspect?.table ?? Math.max(likeliest, 0)) : null;
if (suspect && first?.rows) revealFinding(first.rows, suspect);
