// Polls the server's state and figures, for the chat and the monitor alike.
import { keyGiven, request } from "./api.js";

const POLL_MILLISECONDS = 1000;
const TIMEOUT_MILLISECONDS = 10_000;
const STAGES = { download: "Downloading the model", convert: "Converting the model", kernels: "Preparing the device" };
const STATES = {
  connecting: "Connecting",
  ready: "Ready",
  unloaded: "Resting: a message loads the model",
  restarting: "Recovering from a fault",
  failed: "The device is not working",
  stopping: "Shutting down",
  closed: "Stopped",
  unreachable: "The server cannot be reached",
  locked: "Waiting for the API key",
};

const watchers = [];
export let view = { state: "connecting" }; // as /monitor gives it

export const watch = (watcher) => watchers.push(watcher);

export const isLoading = () => view.state === "loading" || (view.state === "unloaded" && /^loading/.test(view.reason));

export function stateInWords() {
  if (!isLoading()) return STATES[view.state] ?? view.state;
  const [, stage, share] = view.reason.match(/(\w+) (\d+%)$/) ?? [];
  return `${STAGES[stage] ?? "Loading the model"}${share ? `, ${share}` : ""}`;
}

export async function refresh() {
  try {
    view = await (await request("monitor", AbortSignal.timeout(TIMEOUT_MILLISECONDS))).json();
  } catch (error) {
    view = { state: error.status === 401 ? "locked" : "unreachable" };
  }
  for (const watcher of watchers) watcher(view);
}

async function poll() {
  if (!document.hidden) await refresh();
  if (view.state === "locked") keyGiven().then(poll);
  else setTimeout(poll, POLL_MILLISECONDS);
}

poll();
