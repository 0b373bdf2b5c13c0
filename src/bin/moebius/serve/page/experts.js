// Draws the experts as a grid with a row for each layer, one pixel a cell, which the style sheet scales up.
const [figure, canvas, caption] = ["experts", "map", "facts"].map((id) => document.getElementById(id));

export function drawExperts({ resident, routed, hit_rate }) {
  figure.hidden = resident.length === 0;
  if (figure.hidden) return;
  [canvas.width, canvas.height] = [resident[0].length, resident.length];
  const pen = canvas.getContext("2d");
  const paint = (key, rows) => {
    pen.fillStyle = getComputedStyle(figure.querySelector(key)).color;
    rows.forEach((experts, layer) => experts.forEach((expert) => pen.fillRect(expert, layer, 1, 1)));
  };
  const held = resident.map((digits) => [...digits.matchAll("1")].map(({ index }) => index));
  paint(".resident", held);
  paint(".routed", routed);
  const share = Math.round((100 * held.flat().length) / (canvas.width * canvas.height));
  const hits = hit_rate === null ? "" : `, ${(100 * hit_rate).toFixed(1)} % hits`;
  caption.textContent = `${canvas.height} layers × ${canvas.width} experts, ${share} % resident${hits}`;
}
