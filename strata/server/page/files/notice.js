// The line above the message box, which stays in view however long the conversation or the draft is.
import { button, byId, element } from "./dom.js";

const notice = byId("notice");

export const clearNotice = () => notice.replaceChildren();

// `actions` has a function for each button's label.
export function notify(text, actions = {}, kind = "error") {
  const buttons = Object.entries({ ...actions, Dismiss: () => {} }).map(([label, action]) =>
    button(label, () => (clearNotice(), byId("prompt").focus(), action()), "small"),
  );
  notice.className = kind;
  notice.replaceChildren(element("span", "", text), ...buttons);
}
