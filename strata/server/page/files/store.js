// Keeps conversations in the browser. docs/page.md has their form.
import { notify } from "./notice.js";

export const VERSION = 1;

const STORE = "conversations";
const otherTabs = new BroadcastChannel("strata");

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

const database = (async () => {
  const opening = indexedDB.open("strata", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE, { keyPath: "id" });
  return done(opening);
})();

function complain() {
  notify("This browser could not save the conversation. Export it, or delete others to make room.");
}

async function change(id, action) {
  try {
    const transaction = (await database).transaction(STORE, "readwrite");
    action(transaction.objectStore(STORE));
    transaction.commit();
    await done(transaction);
    otherTabs.postMessage(id);
  } catch {
    complain();
  }
}

async function read(action) {
  try {
    return await done(action((await database).transaction(STORE).objectStore(STORE)));
  } catch {
    complain();
  }
}

// One that a later version has written is left alone.
const isOurs = (conversation) => conversation?.version === VERSION;

export const save = (conversation) => change(conversation.id, (store) => store.put(conversation));
export const remove = (id) => change(id, (store) => store.delete(id));
export const all = async () => ((await read((store) => store.getAll())) ?? []).filter(isOurs);

// `changed` gets an id, and the conversation unless another tab has deleted it.
export function watchOtherTabs(changed) {
  otherTabs.onmessage = async ({ data: id }) => {
    const conversation = await read((store) => store.get(id));
    changed(id, isOurs(conversation) ? conversation : null);
  };
}

export function create({ model = "", system = "", sampling = {} } = {}) {
  const id = crypto.getRandomValues(new Uint32Array(3)).join("-");
  return { version: VERSION, id, updated: Date.now(), model, system, sampling: { ...sampling }, start: 0, messages: [], images: [] };
}

// What must be written at once, as a draft must before a reload, goes into Web Storage.
export function remember(name, value) {
  try {
    if (value) localStorage.setItem(`strata.${VERSION}.${name}`, value);
    else localStorage.removeItem(`strata.${VERSION}.${name}`);
  } catch {
    complain();
  }
}

export function recall(name) {
  try {
    return localStorage.getItem(`strata.${VERSION}.${name}`) ?? "";
  } catch {
    return "";
  }
}
