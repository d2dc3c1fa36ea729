// Saves a conversation as a file.
import { element } from "./dom.js";

export function titleOf({ messages }) {
  const words = messages[0]?.content.trim().replace(/\s+/g, " ");
  return words ? [...words.slice(0, 200)].slice(0, 60).join("") : messages.length ? "An image" : "New chat";
}

function asMarkdown({ system, messages }) {
  const turns = messages.map(({ role, content, images = [] }) =>
    [`## ${role === "user" ? "You" : "Model"}`, ...images.map((url) => `![image](${url})`), content].join("\n\n"),
  );
  return `${[...(system ? [`## System prompt\n\n${system}`] : []), ...turns].join("\n\n")}\n`;
}

export function download(conversation, suffix) {
  const text = suffix === "md" ? asMarkdown(conversation) : JSON.stringify(conversation, null, 2);
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  const name = titleOf(conversation).replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "") || "chat";
  Object.assign(element("a"), { href, download: `${name}.${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
