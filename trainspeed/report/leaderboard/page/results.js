// Searching, filtering and sorting the table of results.
const PAGE_ROWS = 100;
const FILTERS = ["model", "device", "size", "batch", "mode", "recipe", "source"];
let shownRows = PAGE_ROWS;

const valuesOf = (result, name) => (name === "source" ? result.sources : result[name] === null ? [] : [String(result[name])]);
const perDevice = (result) => result.speed && result.speed / result.devices;

const COLUMNS = [
  { key: "rank", title: "Rank", numeric: true, cell: (r) => [String(r.rank ?? "")] },
  { key: "model", title: "Model", cell: (r) => [element("b", {}, r.model), small(r.settings)] },
  {
    key: "device", title: "Device",
    cell: (r) => [link({ page: r.device }, r.device), small(r.how), small(r.unranked ? `unranked: ${r.unranked}` : warnings(r.flags), "flag")],
  },
  { key: "batch", title: "Batch", numeric: true, cell: (r) => [String(r.batch ?? "")] },
  {
    key: "speed", title: "Speed", numeric: true, descending: true, value: perDevice,
    cell: (r) => [
      element("b", {}, number(r.speed)),
      small(r.speed && r.unit),
      small(r.speed && r.devices > 1 && `${number(perDevice(r))} on each of ${r.devices}`),
      small(r.low < r.high && r.ids.length > 1 && `${number(r.low)} to ${number(r.high)}`),
    ],
  },
  { key: "step", title: "Step ms", numeric: true, cell: (r) => [number(r.step && r.step * 1000)] },
];

// Without case, spaces and punctuation, so that "1080ti" finds "GTX 1080 Ti", and "resnet-50" finds "ResNet50".
const squashed = (text) => text.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");
const squashedTexts = new Map();

function searchable(text) {
  if (!squashedTexts.has(text)) squashedTexts.set(text, squashed(text.replace(/^(Tesla|Quadro) /, "NVIDIA $& NVIDIA ")));
  return squashedTexts.get(text);
}

function hasTerm(result, term) {
  if (/^r[0-9a-f]{4,}$/.test(term) && result.ids.some((id) => id.startsWith(term))) return true;
  return [result.model, result.device, result.settings, result.how, result.labels, ...result.flags].some((text) => searchable(text).includes(term));
}

function matchingResults() {
  const terms = (state.get("q") ?? "").split(/\s+/).map(squashed).filter(Boolean);
  const cards = state.has("page") ? [state.get("page")] : state.getAll("card");
  return results.filter(
    (result) =>
      (result.case !== null || state.has("unranked") || state.has("page")) &&
      (!cards.length || cards.includes(result.device)) &&
      FILTERS.every((name) => !state.get(name) || valuesOf(result, name).includes(state.get(name))) &&
      terms.every((term) => hasTerm(result, term)),
  );
}

// Unranked runs come last in any order. Speeds go by one device's share, and tokens are not set against images.
function sorted(matching) {
  const column = COLUMNS.find(({ key }) => key === state.get("sort"));
  if (!column) return matching;
  const sign = state.has("descending") ? -1 : 1;
  const value = column.value ?? ((result) => result[column.key]);
  return [...matching].sort((a, b) => {
    const [x, y] = [value(a) ?? null, value(b) ?? null];
    if (Boolean(a.unranked) !== Boolean(b.unranked)) return a.unranked ? 1 : -1;
    if (x === null || y === null) return (x === null) - (y === null);
    if (column.key === "speed" && a.unit !== b.unit) return collator.compare(a.unit, b.unit);
    return sign * (column.numeric ? x - y : collator.compare(x, y));
  });
}

function countText(shown, matching) {
  if (matching.length) return `Showing ${shown.toLocaleString("en")} of ${plural(matching.length, "result")}.`;
  return state.has("unranked") ? "No result matches. Reset the filters." : "No result matches. Reset the filters, or show unranked runs.";
}

function drawTable(matching) {
  const rows = sorted(matching).slice(0, shownRows).map((result, index, all) => {
    const cells = COLUMNS.map((column) => {
      const cell = element("td", { className: column.numeric ? "number" : "" }, ...column.cell(result));
      cell.dataset.title = column.title;
      return cell;
    });
    const runs = plural(result.ids.length, "run");
    const open = element("button", { type: "button", onclick: () => change({ run: result.ids.at(-1) }) }, runs);
    open.setAttribute("aria-label", `Open ${runs} of ${result.model} on ${result.device}`);
    const startsCase = !state.has("sort") && index > 0 && all[index - 1].case !== result.case;
    return element("tr", { className: startsCase ? "first" : "" }, ...cells, element("td", {}, open));
  });
  byId("results").tBodies[0].replaceChildren(...rows);
  byId("more").hidden = matching.length <= shownRows;
  byId("count").textContent = countText(rows.length, matching);
  COLUMNS.forEach((column, index) => {
    const order = state.has("descending") ? "descending" : "ascending";
    byId("results").tHead.rows[0].cells[index].setAttribute("aria-sort", column.key === state.get("sort") ? order : "none");
  });
}
