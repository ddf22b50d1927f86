// Which view the URL asks for, and the controls that change it. Each change is a step of the browser's history.
const form = byId("filters");
// What is drawn behind the dialog, and whether the latest step was a keystroke in the search box.
let drawn = null;
let isTyping = false;

function view() {
  if (state.has("page")) return "page";
  if (state.has("card") || state.get("view") === "compare") return "compare";
  return ["view", "q", "sort", "unranked", ...FILTERS].some((name) => state.has(name)) ? "results" : "ranking";
}

function drawView() {
  const current = view();
  for (const part of document.querySelectorAll("[data-in]")) part.hidden = !part.dataset.in.split(" ").includes(current);
  for (const tab of document.querySelectorAll("nav a")) tab.setAttribute("aria-current", tab.dataset.view === current ? "page" : "false");
  for (const name of ["q", ...FILTERS]) form.elements[name].value = state.get(name) ?? "";
  form.elements.unranked.checked = state.has("unranked");
  if (FILTERS.some((name) => state.has(name))) byId("more-filters").open = true;
  Object.assign(byId("share"), copyButton("Copy link", () => location.href));
  document.title = `${current === "page" ? `${shortName(state.get("page"))}: ` : ""}trainspeed leaderboard`;
  if (current === "ranking") return drawRanking();
  const matching = matchingResults();
  drawTable(matching);
  if (current === "page") drawPage();
  if (current === "compare") drawComparison(matching);
}

function draw() {
  state = new URLSearchParams(location.hash.slice(1));
  const behind = String(new URLSearchParams([...state].filter(([name]) => name !== "run")));
  if (behind !== drawn) {
    [drawn, shownRows] = [behind, PAGE_ROWS];
    drawView();
  }
  drawRun();
}

function go(fragment, typing = false) {
  if (fragment !== (location.hash || "#")) history[typing && isTyping ? "replaceState" : "pushState"](null, "", fragment);
  isTyping = typing;
  draw();
}

function change(values) {
  const next = new URLSearchParams(state);
  for (const [name, value] of Object.entries(values)) {
    next.delete(name);
    for (const each of [value].flat().filter(Boolean)) next.append(name, each);
  }
  go(`#${next}`, "q" in values);
}

function build() {
  addRuns(data.runs);
  for (const name of FILTERS) {
    const values = distinct(results.flatMap((result) => valuesOf(result, name)));
    form.elements[name].append(new Option("All", ""), ...values.map((value) => new Option(value, value)));
  }
  for (const device of devices.filter((name) => name !== "unknown")) {
    const box = element("input", { type: "checkbox", value: device, ariaLabel: device });
    byId("cards").append(element("label", {}, box, shortName(device)));
  }
  const heads = COLUMNS.map((column) => {
    const onclick = () => {
      const descending = column.key === state.get("sort") ? !state.has("descending") : column.descending;
      change({ sort: column.key, descending: descending && "1" });
    };
    return element("th", { scope: "col", className: column.numeric ? "number" : "" }, element("button", { type: "button", onclick }, column.title));
  });
  byId("results").tHead.rows[0].append(...heads, element("th", { scope: "col", ariaLabel: "Runs" }));
  byId("more-filters").open = matchMedia("(min-width: 50rem)").matches;
  if (data.credits.length) byId("credits").append(`Published figures: ${data.credits.join("; ")}.`);
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target }) => {
  const stay = target.name !== "q" && view() === "results" ? { view: "results" } : {};
  change({ ...stay, [target.name]: target.type === "checkbox" ? target.checked && "1" : target.value });
});
byId("cards").addEventListener("change", ({ target }) => {
  const others = state.getAll("card").filter((card) => card !== target.value);
  change({ view: "compare", card: target.checked ? [...others, target.value] : others });
});
byId("more").addEventListener("click", () => {
  shownRows += PAGE_ROWS;
  drawView();
  byId("results").tBodies[0].rows[shownRows - PAGE_ROWS].querySelector("button").focus();
});
byId("reset").addEventListener("click", () => go(`#view=${view()}`));
byId("run").addEventListener("close", ({ target }) => !target.open && state.has("run") && change({ run: null }));
document.addEventListener("click", (event) => {
  const anchor = event.target.closest("a");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(anchor.getAttribute("href"));
  scrollTo(0, 0);
});
window.addEventListener("hashchange", () => {
  isTyping = false;
  draw();
});
build();
draw();
