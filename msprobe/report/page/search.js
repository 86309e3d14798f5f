// Which rows a search finds: each word must be in the row's own text, or in the name of a module around its call.

/** Returns a function that turns a query into a test for rows. The rows' calls must have their `node` in the tree. */
function rowSearch(rows) {
  const moduleCalls = new Map();
  for (const { call } of rows) if (call.isModule) moduleCalls.set(call.name, call);
  return (query) => {
    const terms = query.toLowerCase().split(/\s+/).filter(Boolean);
    const tests = terms.map((term) => {
      const hasTerm = (name) => name.toLowerCase().includes(term);
      // The tree names a module without the number of its call, so a name such as `….forward.1` needs the calls.
      const inModule = enclosureTest((node) => hasTerm(node.name), (node) => node.parent);
      const inCall = enclosureTest(hasTerm, (name) => moduleCalls.get(name)?.parent);
      return (row) => ownText(row).includes(term) || inModule(row.call.node) || inCall(row.call.parent);
    });
    return (row) => tests.every((test) => test(row));
  };
}

/** Returns a test of whether a thing, or any around it, matches. It remembers its answers: rows share few modules. */
function enclosureTest(matches, outerOf) {
  const answers = new Map();
  return (inner) => {
    if (!answers.has(inner)) {
      let found = inner;
      for (let depth = 0; found && !matches(found); depth++) found = depth < MAX_DEPTH && outerOf(found);
      answers.set(inner, Boolean(found));
    }
    return answers.get(inner);
  };
}

function ownText(row) {
  return (row.text ??= [row.name, row.benchName, row.target, row.reason, row.call.source].join("\n").toLowerCase());
}
