// A form that calls a model. Its fields are the texts and files of the model's example.

import { authorization } from "./key.js";
import { address, duration, make } from "./text.js";

const MOST_FIELDS = 8;
const MOST_SHOWN = 12;
const MOST_CHARACTERS = 20000;
const FIXED = ["model", "role"];
// Parsing would round a long integer.
const exactly = JSON.rawJSON ?? JSON.parse;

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

// Each value that can be changed: what holds it, under which key, and its name.
function leaves(holder, name) {
  return Object.entries(holder).flatMap(([key, value]) => {
    const label = Array.isArray(holder) ? name : key;
    if (value !== null && typeof value === "object") return leaves(value, label);
    return FIXED.includes(key) ? [] : [{ holder, key, label, value }];
  });
}

// Each of these three gives the form's labels, and a function that makes the request's body.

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
    return field(label, "input", { value: JSON.stringify(value), required: true });
  });
  return [fields.map(([label]) => label), async () => {
    for (const [index, { holder, key, value }] of found.entries()) {
      const input = fields[index][1];
      if (input.files) holder[key] = await base64(input.files[0]);
      else holder[key] = typeof value === "string" ? input.value : exactly(input.value.trim());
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
    if (!repeat) return input.value;
    const request = JSON.parse(input.value);
    for (const tensor of request.inputs.filter(({ data }) => data.length === 1)) {
      tensor.data = Array(tensor.shape.reduce((count, size) => count * size, 1)).fill(tensor.data[0]);
    }
    return JSON.stringify(request);
  }];
}

function fieldsOf(example) {
  if (example.form) return recording(example);
  const body = JSON.parse(example.body);
  const found = leaves(body);
  const plain = !example.repeat && found.length <= MOST_FIELDS && found.some(({ value }) => typeof value === "string");
  return plain ? values(body, found, example.placeholder ?? undefined) : json(example);
}

function readable(text) {
  const shorten = (_, value) => (
    Array.isArray(value) && value.length > MOST_SHOWN ? [...value.slice(0, MOST_SHOWN), `and ${value.length - MOST_SHOWN} more`] : value
  );
  // A browser would round a long integer, and cannot read NaN or a stream of events.
  if (/[:,[]-?\d{16}/.test(text)) return text;
  try {
    const reply = JSON.parse(text);
    const [choice] = reply.choices ?? [];
    const said = reply.error?.message ?? reply.error ?? reply.text ?? choice?.text ?? choice?.message?.content;
    return typeof said === "string" ? said : JSON.stringify(reply, shorten, 2);
  } catch {
    return text;
  }
}

function player(sound) {
  return Object.assign(make("audio"), { controls: true, src: URL.createObjectURL(sound) });
}

export function trial(example) {
  const [labels, makeBody] = fieldsOf(example);
  const [button, output] = [make("button", "", "Send"), make("output")];
  const form = make("form", "trial", make("h3", "", "Try it"), ...labels, button, output);
  const show = (tone, outcome, text) => output.replaceChildren(make("span", `${tone} toned`, outcome), make("pre", "", text.slice(0, MOST_CHARACTERS)));
  form.onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    URL.revokeObjectURL(output.querySelector("audio")?.src);
    output.replaceChildren("Waiting for the answer");
    try {
      const body = await makeBody();
      const headers = { ...authorization(), ...(!example.form && { "Content-Type": "application/json" }) };
      const started = performance.now();
      const reply = await fetch(address(example.path), { method: "POST", headers, body });
      const answer = await reply.blob();
      const outcome = `${reply.status} in ${duration((performance.now() - started) / 1e3)}`;
      if (answer.type.startsWith("audio/")) output.replaceChildren(make("span", "good toned", outcome), player(answer));
      else show(reply.ok ? "good" : "bad", outcome, readable(await answer.text()));
    } catch (error) {
      show("bad", "No answer", error.message);
    } finally {
      button.disabled = false;
    }
  };
  return form;
}
