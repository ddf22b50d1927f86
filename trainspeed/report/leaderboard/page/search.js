// Which results and cards the words in the search box mean. A name must match whole: "a10" is no A100.
const EVERYDAY = {
  training: "train", trains: "train", inference: "infer", eval: "infer", bs: "batch", qlora: "nf4", tuned: "fast", compile: "compiled",
  finetuning: "lora", finetune: "lora", gpus: "devices", gpu: "devices", cards: "devices", card: "devices", device: "devices",
};
const FILLERS = new Set(["a", "an", "the", "on", "at", "of", "for", "in", "with", "x", "speed", "benchmark", "results", "devices", "model"]);
// These words go with the number after them, and those with the number before.
const BEFORE_NUMBER = new Set(["batch", "size", "lora", "pytorch"]);
const AFTER_NUMBER = new Set(["devices", "nodes", "workers", "threads", "classes", "gb"]);
const LONGEST_NAME = 4;

const wordsOf = (text) => text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
const isNumber = (word) => /^\d+$/.test(word ?? "");

// Each without spaces and punctuation, so that "resnet-50" is "resnet50" and "batch 64" is "batch64".
function termsOf(query) {
  const plain = query.toLowerCase().replace(/batch[ _-]size/g, "batch").replace(/fine[ -]tun/g, "finetun");
  const words = plain.split(/[\s,]+/).map((word) => wordsOf(word).join("")).filter(Boolean);
  const terms = [];
  for (const word of words.map((each) => (Object.hasOwn(EVERYDAY, each) ? EVERYDAY[each] : each))) {
    const goesOn = (BEFORE_NUMBER.has(terms.at(-1)) && isNumber(word)) || (isNumber(terms.at(-1)) && AFTER_NUMBER.has(word) && terms.at(-1).length < 4);
    terms.push(goesOn ? terms.pop() + word : word);
  }
  return terms.filter((term) => !FILLERS.has(term));
}

const namesByText = new Map();

// Its words, and each run of them joined, so that "1080ti" finds "GTX 1080 Ti". "ResNet50" also gives "resnet" and "50".
function namesIn(text) {
  if (!namesByText.has(text)) {
    const names = new Set(/^(Tesla|Quadro) /.test(text) ? ["nvidia"] : []);
    for (const words of text.split(", ").map(wordsOf)) {
      for (const [start, word] of words.entries()) {
        for (let end = start + 1; end <= Math.min(words.length, start + LONGEST_NAME); end++) names.add(words.slice(start, end).join(""));
        for (const part of word.match(/^(\p{L}{3,})(\d+)$/u)?.slice(1) ?? []) names.add(part);
      }
    }
    namesByText.set(text, names);
  }
  return namesByText.get(text);
}

// The start of a longer word of letters counts too, so that results come while it is being typed.
function isNamedIn(text, term) {
  const names = namesIn(text);
  return names.has(term) || (/^\p{L}{4,}$/u.test(term) && [...names].some((name) => name.startsWith(term)));
}

function hasTerm(result, term) {
  if (/^r[0-9a-f]{4,}$/.test(term) && result.ids.some((id) => id.startsWith(term))) return true;
  const counts = `batch ${result.batch}, ${result.devices} devices`;
  return [result.model, result.device, result.card, result.settings, result.how, result.labels, counts, ...result.flags].some((text) => isNamedIn(text, term));
}

// The cards that the query names, whatever else it asks for. A card may have a page and no result.
function matchingCards(query) {
  const terms = termsOf(query).filter((term) => Object.keys(data.cards).some((name) => isNamedIn(name, term)));
  if (!terms.some((term) => /\d/.test(term))) return [];
  return Object.keys(data.cards).filter((name) => terms.every((term) => isNamedIn(name, term)));
}
