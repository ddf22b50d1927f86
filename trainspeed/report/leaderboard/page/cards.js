// The ranking, a card's own page, and cards side by side.
const MOST_PANELS = 8;
const COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#7766CC", "#AA4477", "#999933", "#44AA99"];
const places = new Map(data.places.map((place) => [place.device, place]));
const devices = [...places.keys(), ...distinct(Object.keys(data.cards)).filter((device) => !places.has(device))];
const colourOf = (device) => COLOURS[devices.indexOf(device) % COLOURS.length];

function indexText(place) {
  const span = place.index_low < place.index_high ? ` (95%: ${ratio(place.index_low)} to ${ratio(place.index_high)})` : "";
  return `${ratio(place.index)} the ${shortName(data.baseline)}${span}${place.split && `; ${place.split}`}`;
}

function drawRanking() {
  const longest = Math.max(...data.places.map((place) => Math.min(place.index_high ?? place.index, 1.5 * place.index)));
  const items = data.places.map((place) => {
    const evidence = [plural(place.cases, "case"), place.basis, place.split].filter(Boolean).join(" · ");
    const name = element("span", {}, link({ page: place.device }, shortName(place.device)), small(evidence));
    const bar = track(place.index, place.index_low, place.index_high, longest, { className: place.basis });
    return element("li", { className: "bar" }, element("div", {}, name, element("b", {}, ratio(place.index))), bar);
  });
  byId("ranking").replaceChildren(...items);
  byId("unit").textContent = items.length
    ? `Speed over like cases; ${shortName(data.baseline)} = 1.`
    : "No two cards share a like case yet. Results has every run.";
  const looks = { measured: "Dark", outside: "Light", thin: "Striped" };
  const legend = Object.entries(data.bases).map(([basis, meaning]) => `${looks[basis]} (${basis}): ${meaning}.`);
  const others = devices.filter((device) => !places.has(device)).flatMap((device) => [" · ", link({ page: device }, shortName(device))]);
  const method = "A line is the 95% interval of the average; one model can differ by far more. Like cases have the same model, batch, recipe and method, on one device, and are not host-bound. The index is the mean of the 16-bit cases and the stock ones, where a card has both.";
  byId("ranking-notes").replaceChildren(
    ...(items.length ? [element("p", {}, `${legend.join(" ")} ${method}`)] : []),
    ...(others.length ? [element("p", {}, "Not ranked, for lack of like cases", ...others)] : []),
  );
}

function cardFacts(device) {
  const place = places.get(device);
  const ranked = place
    ? [["Index", indexText(place)], ["Evidence", `${plural(place.cases, "like case")} (${place.basis}): ${place.methods}`]]
    : [["Index", "none: it has no device-bound case that is like a ranked card's"]];
  return facts([...ranked, ...(Object.hasOwn(data.cards, device) ? data.cards[device].sheet : [])]);
}

function drawPage() {
  const device = state.get("page");
  const at = data.places.findIndex((place) => place.device === device);
  const near = (at < 0 ? data.places.slice(0, 2) : data.places.slice(Math.max(0, at - 2), at + 3)).filter((place) => place.device !== device);
  const pairs = near.flatMap((place) => [link([["card", device], ["card", place.device]], shortName(place.device)), " · "]);
  const choices = element("p", {}, "Compare with ", ...pairs, link({ card: device }, "another card"));
  byId("page").replaceChildren(element("h2", {}, device), cardFacts(device), choices);
}

function drawBar(result, longest, slowest) {
  const name = element("span", {}, shortName(result.device), small(result.how), small(warnings(result.flags), "flag"));
  const figure = element("b", {}, `${number(result.speed)} ${result.unit} · ${ratio(result.speed / slowest)}`);
  const bar = track(result.speed, result.low, result.high, longest, { colour: colourOf(result.device) });
  return element("div", { className: "bar" }, element("div", {}, name, figure), bar);
}

function drawPanel(members, picked) {
  const [first] = members;
  const longest = Math.max(...members.map((result) => Math.min(result.high, 1.2 * result.speed)));
  const missing = picked.filter((device) => !members.some((result) => result.device === device));
  return element(
    "div",
    {},
    element("h3", {}, `${first.model}, batch ${first.batch}, ${first.settings}`),
    ...members.map((result) => drawBar(result, longest, members.at(-1).speed)),
    ...missing.map((device) => element("p", { className: "missing" }, `${shortName(device)} has no such result.`)),
  );
}

function drawComparison(matching) {
  const picked = state.getAll("card");
  for (const box of byId("cards").elements) box.checked = picked.includes(box.value);
  byId("picker").firstChild.textContent = `Pick two or three of ${plural(byId("cards").elements.length, "card")}`;
  if (picked.length < 2 || matchMedia("(min-width: 50rem)").matches) byId("picker").open = true;
  const sheet = (device) => element("div", {}, element("h3", {}, link({ page: device }, shortName(device))), cardFacts(device));
  byId("sheets").replaceChildren(...picked.map(sheet));

  const cases = new Map();
  for (const result of picked.length ? matching : []) {
    if (result.case !== null) cases.set(result.case, [...(cases.get(result.case) ?? []), result]);
  }
  const cardCount = (members) => new Set(members.map((result) => result.device)).size;
  const shared = [...cases.values()].filter((members) => cardCount(members) >= Math.min(2, picked.length));
  shared.sort((a, b) => cardCount(b) - cardCount(a));
  let note = "Each ratio is to the slowest bar of its panel, at the same batch size.";
  if (!picked.length) note = "";
  else if (!shared.length) note = "Here the picked cards have no model, settings and batch size in common. Their indexes compare them through other cards.";
  else if (shared.length > MOST_PANELS) note += ` ${shared.length - MOST_PANELS} more cases are left out; search or filter to see them.`;
  const panels = shared.slice(0, MOST_PANELS).map((members) => drawPanel(members, picked));
  byId("chart").replaceChildren(...panels, ...(note ? [element("p", {}, note)] : []));
}
