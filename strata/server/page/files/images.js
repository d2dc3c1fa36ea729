// Takes images that are pasted, dropped or picked.
import { byId } from "./dom.js";
import { notify } from "./notice.js";
import { view } from "./server.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_MEBIBYTES = 32;

const asAddress = (file) =>
  new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });

function objection(file) {
  const chosen = byId("model-choice").value;
  if (view.model && !view.model.vision && chosen === view.model.name) return `${chosen} reads only text.`;
  if (!TYPES.includes(file.type)) return `${file.name} is not a PNG, JPEG, WebP or GIF image.`;
  if (file.size > MOST_MEBIBYTES * 2 ** 20) return `${file.name} is over ${MOST_MEBIBYTES} MiB. Make it smaller.`;
}

// `add` gets each image as a data: address.
export function watchImages(add) {
  async function take(files) {
    for (const file of [...files]) {
      const address = !objection(file) && (await asAddress(file));
      if (address) add(address);
      else notify(objection(file) ?? `${file.name} cannot be read.`);
    }
  }

  const [chat, picker] = [byId("chat"), byId("picker")];
  byId("prompt").addEventListener("paste", (event) => {
    // Text from an office program comes with a picture of itself.
    if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/plain")) return;
    event.preventDefault();
    take(event.clipboardData.files);
  });
  chat.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  chat.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    take(event.dataTransfer.files);
  });
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => take(picker.files).then(() => (picker.value = "")));
}
