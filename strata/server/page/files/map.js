// Where the experts are: a row for each layer, and a column for each expert.
import { byId } from "./dom.js";

// By their letters. Each tier's name is also that of its colour and of its count in the traffic.
export const TIERS = {
  v: { name: "vram", label: "On the card", onCpu: "In RAM" },
  r: { name: "ram", label: "In the RAM mirror", onCpu: "In RAM, second tier" },
  d: { name: "disk", label: "On disk only", onCpu: "On disk only" },
};

const canvas = byId("map");
let rows = [];
let labels = {}; // by letter

export function showMap(places, tierLabels) {
  labels = tierLabels;
  if (places.join() === rows.join()) return;
  rows = places;
  draw();
}

function draw() {
  if (!rows.length || !canvas.clientWidth) return;
  // Cells are whole pixels. The browser then scales the picture down to its place.
  const width = Math.ceil((canvas.clientWidth * devicePixelRatio) / rows[0].length);
  const height = Math.round(Math.min(Math.max(200 / rows.length, 4), 20) * devicePixelRatio);
  const gap = (size) => (size >= 6 * devicePixelRatio ? Math.round(devicePixelRatio) : 0);
  const filled = [width - gap(width), height - gap(height)];
  canvas.width = width * rows[0].length;
  canvas.height = height * rows.length;
  canvas.style.height = `${canvas.height / devicePixelRatio}px`;
  canvas.style.imageRendering = gap(width) ? "auto" : "pixelated"; // a blend would be no tier's colour
  const context = canvas.getContext("2d");
  for (const [letter, { name }] of Object.entries(TIERS)) {
    context.fillStyle = getComputedStyle(canvas).getPropertyValue(`--${name}`);
    rows.forEach((row, layer) => {
      for (let at = row.indexOf(letter); at >= 0; at = row.indexOf(letter, at + 1)) {
        context.fillRect(at * width, layer * height, ...filled);
      }
    });
  }
}

canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
  const layer = Math.floor((offsetY / canvas.clientHeight) * rows.length);
  const expert = Math.floor((offsetX / canvas.clientWidth) * rows[layer]?.length);
  const label = labels[rows[layer]?.[expert]];
  canvas.title = label ? `${label}: layer ${layer}, expert ${expert}` : "";
});
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
