// The chat: which conversation is open, and what its buttons do.
import { stream } from "./answering.js";
import { button, byId, element, number, onClick } from "./dom.js";
import { download, titleOf } from "./exporting.js";
import { watchImages } from "./images.js";
import { clearNotice, notify } from "./notice.js";
import { view } from "./server.js";
import { hasInvalidSetting, showSettings, watchSettings } from "./settings.js";
import * as store from "./store.js";
import { Answer, picture, question, toEnd } from "./turns.js";

const SAVE_MILLISECONDS = 1000; // between saves of an answer that is being written
const turns = byId("turns");
const prompt = byId("prompt");

const conversations = new Map();
let current = store.create();
let running = null; // the answer under way: its conversation, its view and what stops it

function save(conversation = current) {
  conversation.updated = Date.now();
  conversations.set(conversation.id, conversation);
  if (conversation === current) store.remember("open", current.id);
  store.save(conversation);
}

function setDraft(text) {
  if (prompt.value !== text) prompt.value = text;
  if (!conversations.has(current.id)) save();
  store.remember(`draft.${current.id}`, text);
}

function open(conversation) {
  current = conversation;
  if (conversations.has(current.id)) store.remember("open", current.id);
  prompt.value = store.recall(`draft.${current.id}`);
  showSettings(current);
  showTurns();
  showImages();
  showList();
}

function answerFor(conversation, message) {
  return new Answer(message, () => replaceFrom(conversation.messages.indexOf(message), []));
}

function showTurns() {
  const nodes = current.messages.map((message, index) => {
    if (message.role === "user") return question(message, (content) => replaceFrom(index, [{ ...message, content }]));
    if (running?.answer.message === message) return running.answer.node;
    const answer = answerFor(current, message);
    answer.end();
    return answer.node;
  });
  if (current.start) nodes.splice(current.start, 0, element("p", "divider quiet", "The model no longer sees what is above"));
  turns.replaceChildren(...nodes);
  toEnd();
}

function showImages() {
  const items = current.images.map((address, index) => {
    const remove = button("×", () => (current.images.splice(index, 1), save(), showImages()), "small");
    remove.ariaLabel = "Remove the image";
    return element("li", "", picture(address), remove);
  });
  byId("attached").replaceChildren(...items);
}

function showList() {
  const hasContent = (each) => each.messages.length || each.images.length || store.recall(`draft.${each.id}`);
  const listed = [...conversations.values()].filter(hasContent).sort((a, b) => b.updated - a.updated);
  const items = listed.map((each) => {
    const name = button(titleOf(each), () => (clearNotice(), showPanel(null), open(each), prompt.focus()), "title");
    name.ariaCurrent = String(each === current);
    const exports = [["Markdown", "md"], ["JSON", "json"]].map(([label, suffix]) =>
      Object.assign(button(label, () => download(each, suffix), "small"), { title: `Export as ${label}` }),
    );
    return element("li", "", name, ...exports, button("Delete", () => remove(each), "small"));
  });
  byId("list").replaceChildren(...items);
}

function showPanel(name) {
  for (const id of ["list", "settings"]) {
    byId(id).hidden = id !== name;
    byId(`show-${id}`).ariaExpanded = String(id === name);
  }
  if (name === "list") showList();
}

function newChat() {
  clearNotice();
  showPanel(null);
  if (current.messages.length) open(store.create(current));
  save();
  prompt.focus();
}

function offerUndo(words, before, draft = null) {
  notify(words, { Undo }, "info");

  function Undo() {
    if (running?.conversation.id === before.id) abandon();
    if (draft !== null) store.remember(`draft.${before.id}`, draft);
    save(before);
    open(before);
  }
}

function remove(conversation) {
  const draft = store.recall(`draft.${conversation.id}`);
  if (running?.conversation === conversation) abandon();
  conversations.delete(conversation.id);
  store.remove(conversation.id);
  store.remember(`draft.${conversation.id}`, "");
  if (conversation === current) open(store.create(current));
  showList();
  offerUndo(`Deleted “${titleOf(conversation)}”.`, conversation, draft);
}

// Ends the answer under way, whose conversation is no longer wanted.
function abandon() {
  running.isAbandoned = true;
  running.stopper.abort();
}

// Replaces the messages from `index` on, and asks for an answer.
function replaceFrom(index, messages) {
  if (running || hasInvalidSetting()) return;
  const before = structuredClone(current);
  current.messages.splice(index, Infinity, ...messages);
  current.start = Math.min(current.start, current.messages.length - 1);
  showTurns();
  offerUndo(messages.length ? "The conversation goes on from your edit." : "The answer is replaced.", before);
  answer(current, (conversation) => {
    Object.assign(conversation, before);
    returnToBox(conversation, messages[0]?.content);
  });
}

function returnToBox({ id }, text) {
  store.remember(`draft.${id}`, [text, store.recall(`draft.${id}`)].filter(Boolean).join("\n\n"));
}

function send() {
  if (running || !(prompt.value.trim() || current.images.length) || hasInvalidSetting()) return;
  const message = { role: "user", content: prompt.value, images: current.images.splice(0) };
  const index = current.messages.push(message) - 1;
  clearNotice();
  showPanel(null);
  setDraft("");
  showImages();
  turns.append(question(message, (content) => replaceFrom(index, [{ ...message, content }])));
  answer(current, (conversation) => {
    conversation.messages.length = index;
    conversation.images.unshift(...message.images);
    returnToBox(conversation, message.content);
  });
}

// `takeBack` undoes the question, if the server refuses it.
async function answer(conversation, takeBack) {
  // It counts as broken until it has ended, which is what a reload in the meantime finds.
  const message = { role: "assistant", content: "", reasoning: "", ending: "broken" };
  const own = { conversation, answer: answerFor(conversation, message), stopper: new AbortController() };
  const earlier = conversation.messages.push(message) - 2 - conversation.start;
  turns.append(own.answer.node);
  toEnd();
  setRunning(own);
  save(conversation);
  let failure = null;
  try {
    const grew = () => Date.now() - conversation.updated > SAVE_MILLISECONDS && save(conversation);
    await stream(conversation, own.answer, own.stopper.signal, grew);
  } catch (error) {
    if (own.stopper.signal.aborted) message.ending = "stopped";
    else failure = error;
  }
  setRunning(null);
  if (own.isAbandoned) return;
  const isRefused = [400, 413].includes(failure?.status);
  if (isRefused) takeBack(conversation);
  else own.answer.end();
  save(conversation);
  if (conversation !== current) return;
  if (isRefused) open(conversation);
  if (failure) explain(failure, earlier > 0);
  else if (isFull(message)) sayFull("The answer was cut off, because the conversation is full.");
}

function isFull({ ending, usage }) {
  return ending === "length" && usage?.prompt_tokens + usage?.completion_tokens >= view.memory?.max_context;
}

function sayFull(words) {
  const forget = () => {
    const questions = current.messages.flatMap(({ role }, index) => (role === "user" && index > current.start ? [index] : []));
    current.start = questions[Math.floor(questions.length / 2)] ?? current.messages.length;
    save();
    showTurns();
    send();
  };
  const moveOn = () => {
    const [text, images] = [prompt.value, current.images.splice(0)];
    setDraft("");
    save();
    newChat();
    current.images = images;
    setDraft(text);
    send();
  };
  notify(words, { "Leave out older messages": forget, "Go on in a new chat": moveOn });
}

function explain({ status, code, message }, hasEarlier) {
  const limit = view.memory ? ` The model takes ${number(view.memory.max_context)} tokens.` : "";
  if (code === "context_length_exceeded" && hasEarlier) sayFull(`This conversation is full.${limit}`);
  else if (code === "context_length_exceeded") notify(`This message is too long.${limit} Shorten it.`);
  else if (!status) notify("The connection to the server was lost. Retry once it is back.");
  else if (status === 429) notify("The server is busy with other requests. Retry in a moment.");
  else if (message.startsWith("cannot load")) notify(`The server ${message}`);
  else if (status >= 500) notify("The server could not finish the answer. Retry; if it happens again, see its log.");
  else notify(`The server refused the message: ${message}`);
}

function setRunning(own) {
  running = own;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) prompt.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  turns.classList.toggle("running", Boolean(running));
}

onClick(byId("send"), send);
onClick(byId("stop"), () => running?.stopper.abort());
onClick(byId("new"), newChat);
for (const id of ["list", "settings"]) {
  byId(`show-${id}`).addEventListener("click", () => showPanel(byId(id).hidden ? id : null));
}
prompt.addEventListener("input", () => setDraft(prompt.value));
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.stopper.abort();
});
watchSettings(save);
watchImages((address) => (current.images.push(address), save(), showImages()));
store.watchOtherTabs((id, conversation) => {
  if (running?.conversation.id === id) return;
  if (conversation) conversations.set(id, conversation);
  else conversations.delete(id);
  if (id === current.id) open(conversation ?? store.create(current));
  showList();
});

for (const each of await store.all()) conversations.set(each.id, each);
open(conversations.get(store.recall("open")) ?? current);
prompt.disabled = false;
if (byId("key-form").hidden) prompt.focus({ preventScroll: true });
else byId("key").focus();
