// One run, in a dialog. On a large leaderboard its details come from a file beside the page.
const MOST_OTHER_RUNS = 20;
const loadedRuns = new Map();

function addRuns(runs) {
  for (const run of runs) loadedRuns.set(run.columns.id, run);
}

// The result that holds this run, and the run's place among all runs.
function locate(id) {
  let place = 0;
  for (const result of results) {
    if (result.ids.includes(id)) return { result, place: place + result.ids.indexOf(id) };
    place += result.ids.length;
  }
  return {};
}

// A script, since a page that is opened from disk may not fetch.
function loadRuns(place) {
  const src = `${data.runsFolder}/${Math.floor(place / data.runsPerFile)}.js`;
  return new Promise((resolve) => document.head.append(element("script", { src, onload: resolve, onerror: resolve })));
}

function runFacts(run, result) {
  const { columns } = run;
  const meanings = run.flags.map((flag) => element("div", { className: "flag" }, `${warnings([flag])}: ${data.meanings[flag] ?? "see the manual"}.`));
  return facts([
    ["Status", columns.status !== "ok" && element("b", { className: "flag" }, `${columns.status}: ${columns.error ?? "no cause was recorded"}`)],
    ["Speed", run.speed && element("b", {}, run.speed)],
    ["Case", `batch ${result.batch ?? "unknown"}, ${result.settings}`],
    ["Peak memory", run.memory],
    ["Warnings", meanings.length ? element("div", {}, ...meanings) : columns.status === "ok" && "none"],
    ["Measured by", [run.who, columns.created_at?.slice(0, 10)].filter(Boolean).join(", ")],
    ["Method", run.method],
    ["Label", columns.label],
  ]);
}

function runBody(run, result) {
  const parts = [runFacts(run, result)];
  if (run.command) {
    const copy = element("button", { type: "button", ...copyButton("Copy the command", () => run.command) });
    parts.push(element("h3", {}, "To measure the same case"), element("pre", {}, run.command), copy);
  }
  const others = result.ids.filter((id) => id !== run.columns.id);
  if (others.length) {
    const open = (id) => element("button", { type: "button", onclick: () => change({ run: id }) }, id.slice(0, 8));
    const title = others.length > MOST_OTHER_RUNS ? `The latest of ${others.length} other runs` : "Other runs of this result";
    parts.push(element("h3", {}, title), element("div", { className: "actions" }, ...others.slice(-MOST_OTHER_RUNS).reverse().map(open)));
  }
  const show = (value) => (typeof value === "number" && !Number.isInteger(value) ? String(Number(value.toPrecision(6))) : [value].flat().join(", "));
  const columns = facts(Object.entries(run.columns).map(([name, value]) => [name, show(value)]));
  return [...parts, element("details", {}, element("summary", {}, "Every recorded column"), columns)];
}

async function drawRun() {
  const [dialog, id] = [byId("run"), state.get("run")];
  if (!id) return dialog.close();
  const { result, place } = locate(id);
  if (result && !loadedRuns.has(id)) await loadRuns(place);
  if (id !== state.get("run")) return;
  const lack = result ? `Its details are in the folder ${data.runsFolder}, which must lie beside this page.` : "This leaderboard has no run with that id.";
  byId("run-title").textContent = result ? `${result.model} on ${result.device}` : id;
  byId("run-body").replaceChildren(...(loadedRuns.has(id) ? runBody(loadedRuns.get(id), result) : [element("p", {}, lack)]));
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}
