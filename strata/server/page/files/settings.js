// The controls for a conversation's model, system prompt and sampling.
import { byId, element, setChildren } from "./dom.js";
import { view, watch } from "./server.js";

const form = byId("settings");
const choice = byId("model-choice");
const numbers = [...form.querySelectorAll("input")];
let shown = null; // the conversation

export function showSettings(conversation) {
  shown = conversation;
  byId("system").value = conversation.system;
  for (const field of [...numbers, byId("effort")]) field.value = conversation.sampling[field.name] ?? "";
  showServer(view);
}

function showServer({ model, models, sampling }) {
  if (!model || !shown) return;
  byId("effort-label").hidden = !model.thinks && models.length < 2;
  for (const field of numbers) field.placeholder = String(+sampling[field.name]?.toPrecision(3) || (sampling[field.name] ?? "none"));
  choice.hidden = models.length < 2;
  setChildren(choice, models.toSorted().map((name) => Object.assign(element("option", "", name), { value: name })));
  choice.value = models.includes(shown.model) ? shown.model : model.name;
}

// Says whether a value is out of its range, and if so shows that.
export function hasInvalidSetting() {
  if (form.checkValidity()) return false;
  if (form.hidden) byId("show-settings").click();
  return !form.reportValidity();
}

export function watchSettings(changed) {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    const given = numbers.filter((field) => field.value && field.validity.valid);
    shown.system = byId("system").value;
    shown.sampling = Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber]));
    if (byId("effort").value) shown.sampling.reasoning_effort = byId("effort").value;
    changed();
  });
  choice.addEventListener("change", () => {
    shown.model = choice.value;
    changed();
  });
}

watch(showServer);
