// Gets one answer from the server, and says meanwhile what it waits for.
import { chunks, keyGiven, request } from "./api.js";
import { number } from "./dom.js";
import { isLoading, refresh, stateInWords, view } from "./server.js";

const LOOK_MILLISECONDS = 700;

function asSent({ role, content, images, reasoning }) {
  if (role === "assistant") return { role, content, reasoning_content: reasoning || undefined };
  if (!images?.length) return { role, content };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }] };
}

// The conversation ends with the answer that is to be written.
function fieldsOf({ model, system, sampling, start, messages }) {
  const earlier = messages.slice(start, -1).filter((message) => message.role === "user" || message.content);
  const instructions = system.trim() ? [{ role: "system", content: system }] : [];
  return { model: model || undefined, messages: [...instructions, ...earlier.map(asSent)], ...sampling };
}

// A question that is asked too early waits for the model, or for the key.
async function accepted(fields, signal) {
  const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
  for (;;) {
    try {
      return await request("v1/chat/completions", signal, { ...fields, stream: true, stream_options: { include_usage: true } });
    } catch (error) {
      const isEarly = error.status === 503 && error.message.startsWith("the model is loading");
      if (!isEarly && error.status !== 401) throw error;
      const pause = isEarly ? new Promise((resolve) => setTimeout(resolve, LOOK_MILLISECONDS)) : keyGiven();
      await Promise.race([pause, stopped]);
    }
  }
}

// The monitor tells requests apart only by their lengths, so a slow one has its own counted.
function showWaiting(answer, promptTokens) {
  const own = view.activity?.running.find((each) => each.prompt_tokens === promptTokens && !each.completion_tokens);
  if (isLoading() || ["restarting", "locked"].includes(view.state)) answer.wait(stateInWords());
  else if (own) {
    const words = `Reading the conversation: ${number(own.read_tokens)} of ${number(promptTokens)} tokens`;
    answer.wait(words, own.read_tokens / promptTokens);
  } else answer.wait(view.activity?.waiting ? "Waiting for other requests" : "");
}

// Fills in the answer's message. `grew` is called after each piece.
export async function stream(conversation, answer, signal, grew) {
  const [fields, message] = [fieldsOf(conversation), answer.message];
  let [isAccepted, counting, promptTokens] = [false, null, null];
  const timer = setInterval(() => {
    if (message.content || message.reasoning) return answer.wait(view.state === "restarting" ? stateInWords() : "");
    if (isAccepted) {
      counting ??= request("apply-template", signal, fields)
        .then(async (response) => (promptTokens = (await response.json()).n_tokens))
        .catch(() => {});
    }
    showWaiting(answer, promptTokens);
  }, LOOK_MILLISECONDS);
  try {
    const response = await accepted(fields, signal);
    isAccepted = true;
    if (view.state !== "ready") refresh();
    let ending = "";
    for await (const { choices: [choice], usage } of chunks(response)) {
      if (!message.content && !message.reasoning) answer.wait("");
      message.content += choice?.delta.content ?? "";
      message.reasoning += choice?.delta.reasoning_content ?? "";
      if (choice?.finish_reason === "length") ending = "length";
      if (usage) message.usage = { prompt_tokens: usage.prompt_tokens, completion_tokens: usage.completion_tokens };
      answer.grow();
      grew();
    }
    message.ending = ending;
  } finally {
    clearInterval(timer);
  }
}
