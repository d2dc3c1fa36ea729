export const byId = (id) => document.getElementById(id);

export const number = (value, digits = 0) =>
  value?.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }) ?? "–";

// Strings among the children become text nodes, so nothing is ever read as markup.
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// The second click of a double click is ignored, since another button may have taken the first one's place.
export function onClick(node, action) {
  node.addEventListener("click", (event) => {
    event.preventDefault();
    if (event.detail < 2) action();
  });
}

export function button(label, action, className = "") {
  const node = element("button", className, label);
  node.type = "button";
  onClick(node, action);
  return node;
}

// These two leave alone what has not changed, which keeps a selection and spares a screen reader.
export function setText(node, text) {
  setChildren(node, text ? [new Text(text)] : []);
}

export function setChildren(node, children, first = 0) {
  children.forEach((child, index) => {
    const old = node.childNodes[first + index];
    if (!old) node.append(child);
    else if (old instanceof Text && child instanceof Text) rewrite(old, child.data);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) setChildren(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
  while (node.childNodes.length > first + children.length) node.lastChild.remove();
}

function rewrite(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}
