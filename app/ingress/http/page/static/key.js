// The API key, which lasts as long as the tab.

const NAME = "ortserve-key";

export const hasKey = () => sessionStorage.getItem(NAME) !== null;
export const keepKey = (key) => sessionStorage.setItem(NAME, key.trim());

export function authorization() {
  if (!hasKey()) return {};
  // A header holds bytes, and the server compares those of UTF-8.
  const bytes = new TextEncoder().encode(sessionStorage.getItem(NAME));
  return { Authorization: `Bearer ${String.fromCharCode(...bytes)}` };
}
