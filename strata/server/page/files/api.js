// Requests to the server, with the API key once it has asked for one.
import { byId, setText } from "./dom.js";

const form = byId("key-form");
let key = "";

// What the server has refused, or failed at. `code` is OpenAI's.
export class Refusal extends Error {
  constructor(status, { message, code } = {}) {
    super(message ?? `The server answered with status ${status}.`);
    Object.assign(this, { status, code });
  }
}

export const keyGiven = () =>
  new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));

form.addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  form.reset();
  form.hidden = true;
  byId("prompt").focus();
});

function askForKey() {
  setText(byId("key-label"), key ? "That key was refused. Try another." : "This server needs its API key.");
  // Someone who is writing keeps the focus, or the rest of their sentence would be taken for the key.
  const isWriting = document.activeElement.matches("textarea, input") && document.activeElement.value;
  const wasShown = !form.hidden;
  form.hidden = false;
  if (!wasShown && !isWriting) byId("key").focus();
}

export async function request(path, signal, body) {
  const sentKey = key;
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  // Half of a character, as a cut paste can leave, is not valid in the server's JSON.
  const whole = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
  const post = body && { method: "POST", body: JSON.stringify(body, whole) };
  if (post) headers["content-type"] = "application/json";
  const response = await fetch(path, { signal, headers, ...post });
  if (response.ok) return response;
  if (response.status === 401 && sentKey !== key) return request(path, signal, body);
  if (response.status === 401) askForKey();
  throw new Refusal(response.status, (await response.json().catch(() => null))?.error);
}

// The JSON of each server-sent event, until [DONE].
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(503, chunk.error);
      yield chunk;
    }
  }
  throw new TypeError("the connection closed"); // as fetch's own failures are
}
