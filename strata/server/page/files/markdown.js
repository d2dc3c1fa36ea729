// Shows Markdown, which the server parses into a tree. Only the tags below are ever made of a reply.
import { keyGiven, request } from "./api.js";
import { element, setChildren, setText } from "./dom.js";

const TAGS = new Set(
  "p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr br em strong s code a span table thead tbody tr th td".split(" "),
);
const LEAST_PAUSE_MILLISECONDS = 60;
const TIMEOUT_MILLISECONDS = 25_000;

let queue = Promise.resolve(); // a long conversation asks for one message at a time

function build(node) {
  if (typeof node === "string") return new Text(node);
  const [tag, detail, ...rest] = node;
  const children = new DocumentFragment();
  for (const child of rest) children.append(build(child));
  if (tag === "figure") {
    const caption = element("figcaption", "", element("span", "", detail), element("button", "copy small", "Copy"));
    return element("figure", "", caption, element("pre", "", element("code", "", children)));
  }
  const made = element(TAGS.has(tag) ? tag : "span", ["span", "th", "td"].includes(tag) ? detail : "", children);
  if (tag === "ol" && detail) made.start = detail;
  if (tag === "a" && /^(https?:\/\/|mailto:)/i.test(detail)) {
    Object.assign(made, { href: detail, title: detail, target: "_blank", rel: "noopener noreferrer" });
  }
  return tag === "table" ? element("div", "scrolls", made) : made;
}

function parse(text) {
  const ask = async () => {
    const response = await request("markdown", AbortSignal.timeout(TIMEOUT_MILLISECONDS), { texts: [text] });
    return (await response.json())[0];
  };
  return (queue = queue.then(ask).catch((error) => ({ error })));
}

// Keeps an element in step with a growing text. `around` wraps each change to it.
export class Markdown {
  #text = "";
  #isWhole = true;
  #busy = null;
  #lines = 0; // of the text, whose blocks can no longer change
  #blocks = 0; // those blocks

  constructor(node, around) {
    Object.assign(this, { node, around });
  }

  // Resolves once it is shown. A whole text is parsed from its start, since its end may define a link.
  show(text, isWhole) {
    [this.#text, this.#isWhole] = [text.replace(/\r\n?/g, "\n"), isWhole];
    return (this.#busy ??= this.#catchUp().finally(() => (this.#busy = null)));
  }

  async #catchUp() {
    for (let shown = []; shown[0] !== this.#text || shown[1] !== this.#isWhole; ) {
      const [[text, isWhole], began] = [(shown = [this.#text, this.#isWhole]), performance.now()];
      if (isWhole) this.#lines = this.#blocks = 0;
      const lines = text.split("\n").slice(this.#lines);
      const { blocks, starts, error } = text ? await parse(lines.join("\n")) : { blocks: [], starts: 0 };
      const nodes = blocks?.map(build) ?? [element("p", "plain", lines.join("\n"))];
      // A server that has gone does not undo what it had parsed of this same text.
      if (!error || this.parsed !== text) this.around(() => setChildren(this.node, nodes, this.#blocks));
      if (error?.status === 401) keyGiven().then(() => this.show(this.#text, this.#isWhole));
      if (!error) this.parsed = text;
      // A line that is still being written may yet join the block before it.
      if (blocks?.length > 1 && starts < lines.length - 1) {
        this.#lines += starts;
        this.#blocks += blocks.length - 1;
      }
      const pause = Math.max(LEAST_PAUSE_MILLISECONDS, 3 * (performance.now() - began));
      if (!this.#isWhole) await new Promise((resolve) => setTimeout(resolve, Math.min(pause, 500)));
    }
  }
}

// Not through navigator.clipboard, which is missing on a page that came over plain HTTP from another machine.
export function copy(text, pressed) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  setText(pressed, isCopied ? "Copied" : "Not copied");
  setTimeout(() => setText(pressed, "Copy"), 1500);
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("figure .copy")) copy(target.closest("figure").querySelector("code").textContent, target);
});
