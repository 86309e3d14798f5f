// Reads what packed_rows.py wrote: one table's calls in the order in which they ran, each with its rows.

const NOTHING = Object.freeze([]); // one for a million rows

/** Unpacks one table's calls and rows. `findingOf(call, kind)` gives the run's finding for a fault. */
async function unpackTable(base64, findingOf) {
  const deflated = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate"));
  const { batches, glossary } = splitFrames(await new Response(stream).arrayBuffer());
  const table = { calls: [], rows: [], benchOnlyCalls: glossary.benchOnlyCalls.map((call) => benchOnlyCall(call, glossary)) };
  for (const batch of batches) addBatch(table, batch, glossary);
  copySourcesToBackwardCalls(table.calls);
  copyLimitsToRepeatedTensors(table.rows);
  dropLimitsThatDidNotDecide(table.rows);
  const findings = new Map(Object.entries(glossary.faults).map(([cause, fault]) => [Number(cause), findingOf(...fault)]));
  for (const row of table.rows) {
    row.finding = findings.get(row.cause);
    if (row.isIntroduced) row.blamed = glossary.faults[row.cause]?.[0];
  }
  return table;
}

function splitFrames(buffer) {
  const batches = [];
  for (let at = 0; ; ) {
    const length = new DataView(buffer).getUint32(at, true);
    const frame = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, at + 4, length)));
    at += 4 + length;
    if (frame.words) return { batches, glossary: frame };
    frame.numbers = new Float64Array(buffer.slice(at, (at += 16 * frame.rows.name.length)));
    batches.push(frame);
  }
}

function addBatch(table, { calls, rows, introduced, remarks, benchOnly, numbers }, glossary) {
  const { words, sources, contents } = glossary;
  const first = table.rows.length;
  calls.name.forEach((name, c) => {
    const call = {
      index: table.calls.length,
      name,
      benchName: calls.benchName[c] === 0 ? name : calls.benchName[c],
      benchParent: words[calls.benchParent[c]],
      number: calls.number[c],
      operator: words[calls.operator[c]],
      phase: words[calls.phase[c]],
      parent: words[calls.parent[c]],
      around: words[calls.parent[c]], // for a backward call, `parent` becomes a forward call and this does not
      source: sources[calls.source[c]],
      isModule: calls.isModule[c],
      rows: [],
      benchOnly: benchOnly[c]?.map((value) => benchOnlyValue(value, glossary)) ?? NOTHING,
    };
    table.calls.push(call);
    while (call.rows.length < calls.size[c]) {
      const r = table.rows.length - first;
      const makers = rows.makers[r];
      const row = {
        call,
        name: rows.name[r],
        benchName: rows.benchName[r] || null,
        isOutput: words[rows.role[r]] === "output",
        target: contents[rows.target[r]],
        bench: contents[rows.bench[r]],
        isTensor: glossary.areTensors[rows.target[r]],
        isWeight: words[rows.role[r]] === "parameter" || typeof makers === "string",
        weightName: typeof makers === "string" ? makers : null,
        makers: makers && typeof makers !== "string" ? [makers].flat().filter(Boolean).map((back) => table.rows[first + r - back]) : NOTHING,
        targetStatistics: words[rows.targetStatistics?.[r]],
        benchStatistics: words[rows.benchStatistics?.[r]],
        targetRemark: words[remarks[r]?.[0]],
        benchRemark: words[remarks[r]?.[1]],
        verdict: words[rows.verdict[r]],
        reason: words[rows.reason[r]],
        cause: rows.cause[r],
        isIntroduced: false,
        error: numbers[r],
        allowed: numbers[rows.name.length + r],
      };
      call.rows.push(row);
      table.rows.push(row);
    }
  });
  for (const r of introduced) table.rows[first + r].isIntroduced = true;
}

function benchOnlyCall([name, operator, number, phase, isModule, parent, before, values], glossary) {
  const benchOnly = values.map((value) => benchOnlyValue(value, glossary));
  return { name, operator, number, phase, isModule, around: glossary.words[parent], before, rows: NOTHING, benchOnly };
}

function benchOnlyValue([content, slot, statistics, remark], { words, contents }) {
  return { slot: words[slot], bench: contents[content], benchStatistics: words[statistics], benchRemark: words[remark] };
}

/** A backward call has no stack of its own, and in some dumps no parent. */
function copySourcesToBackwardCalls(calls) {
  const forwards = new Map();
  for (const call of calls) {
    const key = `${call.number} ${call.operator}`;
    if (call.phase === "forward") forwards.set(key, call);
    else if (forwards.has(key)) {
      call.forward = forwards.get(key);
      call.source ||= forwards.get(key).source;
      call.parent = forwards.get(key).parent ?? call.parent;
      if (call.phase === "backward") call.around ??= call.parent?.replace(/\.forward(\.\d+)$/, ".backward$1");
    }
  }
}

/**
 * A row that passes above its limit was held against the values that it was computed from, as its reason says.
 * The limit of one that inherited an error has grown with that error, and is no measure of rounding.
 */
function dropLimitsThatDidNotDecide(rows) {
  for (const row of rows) {
    if ((row.verdict === "pass" && row.error > row.allowed) || (row.cause && !row.isIntroduced)) row.allowed = NaN;
  }
}

/** A tensor is judged once, where it first appears. Later rows that hold it have its error to the last bit. */
function copyLimitsToRepeatedTensors(rows) {
  const limits = new Map();
  for (const row of rows) {
    if (!(row.error > 0 && row.error < Infinity)) continue;
    if (Number.isNaN(row.allowed)) row.allowed = limits.get(row.error) ?? NaN;
    else limits.set(row.error, row.allowed);
  }
}
