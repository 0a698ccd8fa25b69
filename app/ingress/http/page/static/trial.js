// A form that calls a model. Its fields are the texts and files of the model's example.

import { authorization } from "./key.js";
import { shown } from "./results.js";
import { address, duration, make } from "./text.js";

const MOST_FIELDS = 8;
const FIXED = ["model", "role"];

class Mistyped extends Error {}

// A number, true, false or null. Parsing would round a long integer.
function exactly(label, text) {
  try {
    return (JSON.rawJSON ?? JSON.parse)(text.trim());
  } catch {
    throw new Mistyped(`${label}: "${text}" is not a value of JSON. A number is written as 1000 or 0.5.`);
  }
}

function field(label, tag, properties) {
  const input = Object.assign(make(tag), properties);
  return [make("label", "", label, input), input];
}

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

// Labels or documents, of which the user may want more or fewer. Equal ones are a made-up tensor or files.
const areLines = (value) => Array.isArray(value) && value.length > 1 && value.every((each) => typeof each === "string") && value[0] !== value[1];

// Each value that can be changed: what holds it, under which key, and its name.
function leaves(holder, fixed, name) {
  return Object.entries(holder).flatMap(([key, value]) => {
    const label = Array.isArray(holder) ? name : key;
    if (value !== null && typeof value === "object" && !areLines(value)) return leaves(value, fixed, label);
    return fixed.includes(key) ? [] : [{ holder, key, label, value }];
  });
}

// Each of these three gives the form's labels, and a function that makes the request's body.
// `values` also notes in `sent` what each field held, on which the answer is then drawn.

function recording({ form }) {
  const [label, input] = field("recording", "input", { type: "file", accept: "audio/*,video/*", required: true });
  return [[label], () => {
    const body = new FormData();
    for (const [name, value] of Object.entries({ ...form, file: input.files[0] })) body.append(name, value);
    return body;
  }];
}

function values(body, found, placeholder) {
  const fields = found.map(({ label, value }) => {
    if (value === placeholder) return field(label === "inputs" ? "image" : label, "input", { type: "file", required: true });
    if (typeof value === "string") return field(label, "textarea", { value });
    if (areLines(value)) return field(`${label}, one on each line`, "textarea", { value: value.join("\n"), required: true });
    return field(label, "input", { value: JSON.stringify(value), required: true });
  });
  return [fields.map(([label]) => label), async (sent) => {
    for (const [index, { holder, key, label, value }] of found.entries()) {
      const input = fields[index][1];
      if (input.files) holder[key] = await base64(input.files[0]);
      else if (areLines(value)) holder[key] = input.value.split("\n").filter((line) => line.trim());
      else holder[key] = typeof value === "string" ? input.value : exactly(label, input.value);
      sent[label] = input.files?.[0] ?? holder[key];
    }
    return JSON.stringify(body);
  }];
}

function json({ body, repeat, placeholder }) {
  const [label, input] = field(repeat ? "JSON, where a lone value fills its shape" : "JSON", "textarea", { value: body, spellcheck: false });
  const [fileLabel, file] = field(`file, for ${placeholder}`, "input", { type: "file", required: true });
  const needsFile = placeholder && body.includes(placeholder);
  return [needsFile ? [label, fileLabel] : [label], async () => {
    if (needsFile) return input.value.replaceAll(placeholder, await base64(file.files[0]));
    return repeat ? filledOut(input.value) : input.value;
  }];
}

function filledOut(text) {
  try {
    const request = JSON.parse(text);
    for (const tensor of request.inputs.filter(({ data }) => data.length === 1)) {
      tensor.data = Array(tensor.shape.reduce((count, size) => count * size, 1)).fill(tensor.data[0]);
    }
    return JSON.stringify(request);
  } catch {
    return text; // The server's answer names what is wrong with it.
  }
}

function fieldsOf(example) {
  if (example.form) return recording(example);
  const body = JSON.parse(example.body);
  // In a row, those words are the names of a pipeline's own parameters.
  const found = leaves(body, body.instances ? [] : FIXED);
  const plain = !example.repeat && found.length <= MOST_FIELDS && found.some(({ value }) => typeof value === "string" || areLines(value));
  return plain ? values(body, found, example.placeholder ?? undefined) : json(example);
}

function player(sound) {
  return Object.assign(make("audio"), { controls: true, src: URL.createObjectURL(sound) });
}

export function trial(example) {
  const [labels, makeBody] = fieldsOf(example);
  const [button, output] = [make("button", "", "Send"), make("output")];
  const form = make("form", "trial", make("h3", "", "Try it"), ...labels, button, output);
  const show = (tone, outcome, parts) => output.replaceChildren(make("span", `${tone} toned`, outcome), ...parts);
  form.onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    URL.revokeObjectURL(output.querySelector("audio")?.src);
    output.replaceChildren("Waiting for the answer");
    try {
      const sent = {};
      const body = await makeBody(sent);
      const headers = {
        ...authorization(),
        ...(!example.form && { "Content-Type": "application/json" }),
        ...(example.version && { "X-Model-Version": example.version }),
      };
      const started = performance.now();
      const reply = await fetch(address(example.path), { method: "POST", headers, body });
      const [answer, version] = [await reply.blob(), example.version && reply.headers.get("X-Model-Version")];
      const outcome = `${reply.status} in ${duration((performance.now() - started) / 1e3)}${version ? `, from version ${version}` : ""}`;
      const parts = answer.type.startsWith("audio/") ? [player(answer)] : await shown(await answer.text(), sent);
      show(reply.ok ? "good" : "bad", outcome, parts);
    } catch (error) {
      show("bad", error instanceof Mistyped ? "Not sent" : "No answer", [make("pre", "", error.message)]);
    } finally {
      button.disabled = false;
    }
  };
  return form;
}
