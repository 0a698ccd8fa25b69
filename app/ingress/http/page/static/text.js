// Everything that the server says reaches the document through here, as text and never as markup.

import { authorization } from "./key.js";

export const byId = (id) => document.getElementById(id);

export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// Leaving equal text alone keeps the reader's selection.
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function say(texts) {
  for (const [id, text] of Object.entries(texts)) write(byId(id), text);
}

// Built without the address's user and password, which fetch refuses.
export const address = (path) => new URL(path, location.origin + location.pathname).href;

export async function ask(path, seconds = 5) {
  const signal = AbortSignal.timeout(seconds * 1e3);
  const reply = await fetch(address(path), { cache: "no-store", headers: authorization(), signal });
  if (!reply.ok) throw Object.assign(new Error(`status ${reply.status}`), { status: reply.status });
  return reply.json();
}

export const whole = (value) => Math.round(value).toLocaleString("en");
export const number = (value) => (value >= 100 ? whole(value) : String(+value.toPrecision(value < 1 ? 2 : 3)));
export const percent = (share) => `${Math.round(share * 100)}%`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

export const size = (bytes) => (bytes < 2 ** 30 ? `${number(bytes / 2 ** 20)} MiB` : `${number(bytes / 2 ** 30)} GiB`);

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return `${number(+(seconds * 1e3).toFixed(2))} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  if (seconds < 7200) return `${whole(seconds / 60)} min`;
  return seconds < 172800 ? `${whole(seconds / 3600)} h` : `${whole(seconds / 86400)} days`;
}
