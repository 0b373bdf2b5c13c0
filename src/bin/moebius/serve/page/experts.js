// Draws the experts as a grid with a row for each layer, one pixel a cell, which the style sheet scales up.
const [figure, canvas, caption] = ["experts", "map", "facts"].map((id) => document.getElementById(id));
// Routed experts fade over a few frames, so that those in steady use stand out.
const FADE = 0.55;
let heat = [];

export function drawExperts({ resident, routed, hit_rate }) {
  figure.hidden = resident.length === 0;
  if (figure.hidden) return;
  [canvas.width, canvas.height] = [resident[0].length, resident.length];
  if (heat.length !== resident.length) heat = resident.map((layer) => Array.from(layer, () => 0));
  const pen = canvas.getContext("2d");
  const [held, chosen] = [".resident", ".routed"].map((key) => getComputedStyle(figure.querySelector(key)).color);
  const paint = (color, alpha, x, y) => Object.assign(pen, { fillStyle: color, globalAlpha: alpha }).fillRect(x, y, 1, 1);
  let count = 0;
  resident.forEach((layer, y) => {
    heat[y] = heat[y].map((value) => value * FADE);
    for (const expert of routed[y] ?? []) heat[y][expert] = 1;
    [...layer].forEach((cell, x) => {
      count += Number(cell);
      if (cell === "1") paint(held, 1, x, y);
      if (heat[y][x] > 0.05) paint(chosen, heat[y][x], x, y);
    });
  });
  const share = Math.round((100 * count) / (canvas.width * canvas.height));
  const hits = hit_rate === null ? "" : `, ${(100 * hit_rate).toFixed(1)} % hits`;
  caption.textContent = `${canvas.height} layers × ${canvas.width} experts, ${share} % resident${hits}`;
}
