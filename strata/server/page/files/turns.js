// Draws the messages of a conversation.
import { button, byId, element, number, setText } from "./dom.js";
import { Markdown, copy } from "./markdown.js";

const turns = byId("turns");
const ENDINGS = {
  stopped: "Stopped",
  length: "Cut off at the length limit",
  broken: "This answer was interrupted. It stays in the conversation as far as it got.",
};

export const toEnd = () => (turns.scrollTop = turns.scrollHeight);

// A notice or a growing draft takes its room from the top of the conversation, not from its end.
let height = 0;
new ResizeObserver(() => {
  turns.scrollTop += Math.max(height - turns.clientHeight, 0);
  height = turns.clientHeight;
}).observe(turns);

// Keeps the end in view, unless the reader has scrolled away from it or is selecting.
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 48;
  change();
  const selection = getSelection();
  if (atEnd && (selection.isCollapsed || !turns.contains(selection.anchorNode))) toEnd();
}

export function picture(address) {
  return Object.assign(element("img"), { src: address, alt: "An image of yours" });
}

export function question(message, resend) {
  const bubble = element("div", "bubble", ...(message.images ?? []).map(picture), element("p", "", message.content));
  const node = element("article", "question", bubble);
  const actions = element("div", "actions", button("Edit", edit, "small idle"));
  node.append(actions);
  return node;

  function edit() {
    const box = Object.assign(element("textarea"), { value: message.content, ariaLabel: "Edited message" });
    const cancel = button("Cancel", () => node.replaceChildren(bubble, actions), "small");
    const send = button("Send again", () => (box.value.trim() || message.images?.length) && resend(box.value), "small primary idle");
    node.replaceChildren(box, element("div", "actions", send, cancel));
    box.focus();
  }
}

export class Answer {
  #thoughts = element("p");
  #fold = element("details", "", element("summary", "", "Thinking"), this.#thoughts);
  #markdown = new Markdown(element("div", "content"), following);
  #status = element("span", "quiet status");
  #progress = Object.assign(element("progress"), { hidden: true, ariaLabel: "Reading the conversation" });
  #actions = element("div", "actions", this.#progress, this.#status);
  #frame = 0;
  node = element("article", "answer", this.#fold, this.#markdown.node, this.#actions);

  constructor(message, again) {
    Object.assign(this, { message, again });
    this.#fold.hidden = true;
    this.node.ariaBusy = "true";
  }

  // Says what the answer waits for. `share` is how much of the prompt has been read.
  wait(words, share = null) {
    following(() => {
      setText(this.#status, words);
      this.#progress.hidden = share === null;
      this.#progress.value = share ?? 0;
    });
  }

  grow() {
    this.#frame ||= requestAnimationFrame(() => this.#draw(false));
  }

  async end() {
    cancelAnimationFrame(this.#frame);
    const { ending, usage, content } = this.message;
    const counts = usage && `${number(usage.prompt_tokens)} tokens in, ${number(usage.completion_tokens)} out`;
    await this.#draw(true);
    this.wait([ENDINGS[ending], counts].filter(Boolean).join(" · "));
    this.#status.classList.toggle("bad", ending === "broken");
    const copying = button("Copy", () => copy(content, copying), "small");
    const again = button(ending === "broken" ? "Retry" : "Regenerate", this.again, "small idle");
    following(() => this.#actions.append(...(content ? [copying] : []), again));
    this.node.ariaBusy = "false";
  }

  #draw(isWhole) {
    this.#frame = 0;
    const thoughts = this.message.reasoning.trim();
    following(() => {
      this.#fold.hidden = !thoughts;
      setText(this.#thoughts, thoughts);
    });
    return this.#markdown.show(this.message.content, isWhole);
  }
}
