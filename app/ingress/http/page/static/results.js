// What a model answered: labels as bars, entities in their text, boxes on their picture.

import { drawBars } from "./charts.js";
import { make, percent } from "./text.js";

const MOST_NUMBERS = 12;
const MOST_CHARACTERS = 200000;
const PICTURE_WIDTH = 640;

const isRecord = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const holdsResults = (value) => (Array.isArray(value) ? value.some((each) => isRecord(each) || holdsResults(each)) : isRecord(value) && Object.values(value).some(holdsResults));

// Each result on a line of its own. Only a tensor's values are cut short.
function compact(value, indent = "") {
  if (!holdsResults(value)) {
    return JSON.stringify(value, (_, each) => (
      Array.isArray(each) && each.length > MOST_NUMBERS && each.flat(32).every((x) => typeof x === "number") ? [...each.slice(0, MOST_NUMBERS), `and ${each.length - MOST_NUMBERS} more`] : each
    ));
  }
  const [inner, listed] = [`${indent}  `, Array.isArray(value)];
  const lines = Object.entries(value).map(([key, each]) => `${inner}${listed ? "" : `${JSON.stringify(key)}: `}${compact(each, inner)}`);
  return `${listed ? "[" : "{"}\n${lines.join(",\n")}\n${indent}${listed ? "]" : "}"}`;
}

// SigLIP and rerankers may give every label less than a thousandth.
const figure = (score) => (score && Math.abs(score) < 1e-3 ? score.toExponential(1) : score.toFixed(3));

function bars(results) {
  const chart = make("div", "bars");
  drawBars(chart, results.map(({ label, score }) => ({ label, share: Math.max(0, Math.min(1, score)), text: figure(score) })));
  return chart;
}

function marked(results, text) {
  // The server counts characters, and JavaScript would count halves of some.
  const [characters, line] = [[...text], make("p", "entities")];
  let done = 0;
  for (const { start, end, entity, entity_group: group } of results.filter((each) => each.start !== null)) {
    const from = Math.max(start, done);
    line.append(characters.slice(done, from).join(""), make("mark", "", characters.slice(from, end).join(""), make("small", "", group ?? entity)));
    done = Math.max(end, done);
  }
  line.append(characters.slice(done).join(""));
  return line;
}

async function boxed(results, file) {
  const picture = await createImageBitmap(file);
  const scale = PICTURE_WIDTH / picture.width;
  const canvas = Object.assign(make("canvas"), { width: PICTURE_WIDTH, height: Math.ceil(picture.height * scale) });
  const pen = Object.assign(canvas.getContext("2d"), { font: "600 14px system-ui", textBaseline: "top", lineWidth: 2, strokeStyle: "#2457d6" });
  pen.drawImage(picture, 0, 0, canvas.width, canvas.height);
  for (const { label, score, box } of results) {
    const [left, top, caption] = [Math.max(0, box.xmin * scale), Math.max(0, box.ymin * scale), `${label} ${percent(score)}`];
    pen.strokeRect(left, top, box.xmax * scale - left, box.ymax * scale - top);
    pen.fillStyle = "#2457d6";
    pen.fillRect(left, top, pen.measureText(caption).width + 8, 20);
    pen.fillStyle = "#fff";
    pen.fillText(caption, left + 4, top + 3);
  }
  return canvas;
}

async function drawn(reply, { inputs, context, documents }) {
  if (reply.answer && context) return [marked([{ ...reply, entity: figure(reply.score) }], context)];
  if (reply.results && documents) return [bars(reply.results.map(({ index, relevance_score: score }) => ({ label: documents[index], score })))];
  const results = Array.isArray(reply) && reply.length === 1 && Array.isArray(reply[0]) ? reply[0] : reply;
  if (!Array.isArray(results) || !isRecord(results[0])) return [];
  // A browser cannot draw every format that the server reads.
  if ("box" in results[0]) return boxed(results, inputs).then((canvas) => [canvas], () => []);
  if ("word" in results[0]) return [marked(results, inputs)];
  if ("token_str" in results[0]) return [bars(results.map(({ token_str: label, score }) => ({ label, score })))];
  return "label" in results[0] ? [bars(results)] : [];
}

function remarks(reply) {
  if (reply.choices?.[0]?.finish_reason === "length") return ["The answer is cut short: it reached max_tokens, or the end of the model's context."];
  return reply.text === "" ? ["The recording held no speech."] : [];
}

// `sent` has the request's texts and files, by the name of their field.
export async function shown(body, sent) {
  const plain = (text, kind = "data") => make("pre", kind, text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS)}\n... and ${text.length - MOST_CHARACTERS} more characters` : text);
  let reply;
  try {
    // A browser would round a long integer, and cannot read NaN or a stream of events.
    reply = /[:,[]-?\d{16}/.test(body) ? null : JSON.parse(body);
  } catch {
    reply = null;
  }
  if (reply === null) return [plain(body)];
  const [choice] = reply.choices ?? [];
  const said = reply.error?.message ?? reply.error ?? reply.text ?? choice?.text ?? choice?.message?.content;
  const notes = remarks(reply).map((words) => make("p", "warn toned", words));
  return [...notes, ...(await drawn(reply, sent)), typeof said === "string" ? plain(said, "") : plain(compact(reply))];
}
