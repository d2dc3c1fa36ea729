// The monitor's panels, and the state and the alarm above them.
import { byId, element, number, setChildren, setText } from "./dom.js";
import { TIERS, showMap } from "./map.js";
import { stateInWords, watch } from "./server.js";

const HISTORY_SECONDS = 120;
const MEAN_SECONDS = 3;
const DEVICE_PARTS = { dense: "Dense weights", kv: "KV cache", scratch: "Buffers", slot: "Expert slots" };
const HOST_PARTS = { mirror: "Mirror", host_buffer: "Host buffers", conversation: "Conversations" };

let samples = [];
let [newestIncident, seenIncident] = [0, 0]; // their times

const percent = (part, whole) => (whole ? `${number((100 * part) / whole)}%` : "–");
const sum = (values) => values.reduce((total, value) => total + value, 0);
const show = (id, text) => setText(byId(id), text);

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  const amount = bytes / 1024 ** power;
  return `${number(amount, power && amount < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function legendEntry(colour, label, figure) {
  return element("li", "", element("i", colour), label, element("b", "", figure));
}

function bar(parts, whole) {
  const spans = parts.map(([colour, amount]) => {
    const span = element("span", colour);
    span.style.width = `${(100 * amount) / whole}%`;
    return span;
  });
  return element("div", "bar", ...spans);
}

// The server gives totals. A speed is their growth since a sample of a few seconds ago.
function showSpeed(clock, activity) {
  const [read, readSeconds] = [activity.prompt_tokens - activity.cached_tokens, activity.prompt_seconds];
  const now = { clock, written: activity.completion_tokens, read, readSeconds };
  if (samples.some((old) => Object.keys(now).some((total) => now[total] < old[total]))) samples = []; // a new engine
  // A prompt is counted a chunk at a time, so its speed goes by the time that those chunks took.
  const last = samples.at(-1) ?? { read: 0, readSeconds: 0 };
  if (read > last.read) show("reading", number((read - last.read) / (readSeconds - last.readSeconds)));
  else if (!read) show("reading", "–");
  samples = samples.filter((sample) => sample.clock >= clock - HISTORY_SECONDS);
  const before = samples.find((sample) => sample.clock >= clock - MEAN_SECONDS) ?? samples.at(-1);
  const speed = (total) => (before?.clock < clock ? Math.max(now[total] - before[total], 0) / (clock - before.clock) : 0);
  samples.push({ ...now, speed: speed("written") });
  show("writing", number(speed("written"), 1));
  show("cached", percent(activity.cached_tokens, activity.prompt_tokens));
  show("drafts", percent(activity.drafts_accepted, activity.drafts_proposed));

  const peak = Math.max(...samples.map((sample) => sample.speed));
  const x = (sample) => 1 - (clock - sample.clock) / HISTORY_SECONDS;
  const line = samples.map((sample) => `${x(sample)},${1 - sample.speed / (peak || 1)}`).join(" ");
  const [area, stroke] = byId("history").children;
  area.setAttribute("points", `${x(samples[0])},1 ${line} 1,1`);
  stroke.setAttribute("points", line);
  show("peak", `peak ${number(peak, 1)}`);
}

function showExperts({ expert_places: places, traffic }, plan) {
  byId("experts").hidden = !places.length;
  if (!places.length) return;
  const onCpu = plan.host_free_bytes === null;
  const labels = Object.fromEntries(Object.entries(TIERS).map(([letter, tier]) => [letter, onCpu ? tier.onCpu : tier.label]));
  showMap(places, labels);
  const letters = places.join("");
  const uses = sum(Object.values(TIERS).map(({ name }) => traffic[name]));
  const tiers = Object.entries(TIERS).filter(([letter]) => letter !== "r" || plan.mirror_slots);
  const legend = tiers.map(([letter, { name }]) => {
    const entry = legendEntry(name, labels[letter], number(letters.split(letter).length - 1));
    if (uses) entry.append(element("span", "quiet", `${percent(traffic[name], uses)} of uses`));
    return entry;
  });
  show("map-shape", `${places.length} layers down, ${places[0].length} experts across`);
  setChildren(byId("map-legend"), legend);
  const link = onCpu ? "" : `${size(traffic.link_bytes)} over the link · `;
  show("traffic", `${link}${size(traffic.disk_bytes)} from disk · ${number(traffic.stalled_seconds, 1)} s spent waiting`);
}

function showRequests({ running, waiting, parked, context_share: share }, recent) {
  show("load", `${running.length} running · ${waiting} waiting · ${parked} parked · KV cache ${percent(share, 1)}`);
  const slots = running.map(({ slot, prompt_tokens: prompt, read_tokens: read, completion_tokens: written }) => {
    const doing = written
      ? `${number(written)} written after ${number(prompt)}`
      : `${number(read)} of ${number(prompt)} read`;
    const progress = bar([["ram", read], ["vram", written]], prompt + written);
    return element("li", "", element("b", "", `Slot ${slot}`), progress, element("span", "", doing));
  });
  setChildren(byId("running"), slots);
  const rows = recent.toReversed().map((ended) => {
    const cells = [
      ended.ending,
      ...[ended.prompt_tokens, ended.cached_tokens, ended.output_tokens].map((count) => number(count)),
      ended.first_token_seconds === null ? "–" : `${number(ended.first_token_seconds, 2)} s`,
      number(ended.tokens_per_second, 1),
    ];
    return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
  });
  byId("recent").hidden = !rows.length;
  setChildren(byId("recent-rows"), rows);
}

function pool(title, plan, labels, free) {
  const bytes = (part) => plan[`${part}_bytes`];
  const parts = Object.keys(labels).filter(bytes);
  const used = sum(parts.map(bytes));
  return element(
    "div",
    "pool",
    element("h3", "", title, element("span", "quiet", `${size(used)} planned, of ${size(free)}`)),
    bar(parts.map((part) => [part, bytes(part)]), Math.max(free, used)),
    element("ul", "legend", ...parts.map((part) => legendEntry(part, labels[part], size(bytes(part))))),
  );
}

function showMemory(plan, { resident_bytes: held }) {
  const caveat = element("span", "quiet", " The plan below fills as it is used, and leaves out their own needs.");
  setChildren(byId("held"), [new Text("Strata's processes hold "), element("b", "", size(held)), new Text(" of RAM now."), caveat]);
  show("plan", `for a context of ${number(plan.max_context)} in ${plan.kv}`);
  const pools = (plan.stages.length ? plan.stages : [plan]).flatMap((stage) => {
    const layers = stage.layers ? `, layers ${stage.layers[0]} to ${stage.layers[1] - 1}` : "";
    if (stage.host_free_bytes === null) {
      return [pool(`RAM${layers}`, stage, { ...DEVICE_PARTS, ...HOST_PARTS, mirror: "More experts", host_buffer: "Other buffers" }, stage.device_free_bytes)];
    }
    return [
      pool(`VRAM${layers}`, stage, DEVICE_PARTS, stage.device_free_bytes),
      pool(`RAM${layers}`, stage, HOST_PARTS, stage.host_free_bytes),
    ];
  });
  setChildren(byId("memory"), pools);
}

function showIncidents(incidents, restarts) {
  show("restarts", incidents.length ? `${restarts} ${restarts === 1 ? "restart" : "restarts"}` : "none");
  const items = incidents.toReversed().map(({ time, error, message }) => {
    const when = element("span", "quiet", new Date(1000 * time).toLocaleString());
    return element("li", "", element("h3", "", error, when), message);
  });
  setChildren(byId("incidents"), items);
}

function showAlarm(incidents, state) {
  newestIncident = incidents.at(-1)?.time ?? 0;
  byId("alarm").hidden = newestIncident <= seenIncident;
  const outcome = { restarting: "The model is being loaded again, and answers wait for it.", failed: "It has not recovered." };
  const when = new Date(1000 * newestIncident).toLocaleTimeString();
  show("alarm-text", `The model's process had a fault at ${when}. ${outcome[state] ?? "It has recovered."}`);
}

watch(({ state, clock, model, activity, recent, memory, restarts }) => {
  byId("state").dataset.state = state;
  show("state", stateInWords());
  byId("figures").classList.toggle("stale", !model);
  if (!model) return;
  byId("figures").hidden = false;
  byId("no-figures").hidden = true;
  show("model", `${model.name} on ${model.device}`);
  showSpeed(clock, activity);
  showExperts(activity, memory);
  showRequests(activity, recent);
  showMemory(memory, activity);
  showIncidents(activity.incidents, restarts);
  showAlarm(activity.incidents, state);
});

byId("alarm-seen").addEventListener("click", () => {
  seenIncident = newestIncident;
  byId("alarm").hidden = true;
});
