// Where in a suspect's tensor the error lies.

const MAP_DECADES = 4; // below the largest error; a smaller error looks like none

function errorMapFigure(finding) {
  const { shape, rowStep, columnStep } = finding.map;
  const cells = finding.map.cells.map((line) => line.split(" ").map(Number));
  const peak = Math.max(...cells.flat());
  const across = Math.max(shape.findLastIndex((size) => size > 1), 0);
  const width = shape[across] ?? 1;
  const height = shape.slice(0, across).reduce((product, size) => product * size, 1);

  const canvas = element("canvas", { role: "img", ariaLabel: "Map of the error in the tensor" });
  canvas.style.height = `${clamp(cells.length * 14, 36, 168)}px`;
  keepPainted(canvas, (context, pixelsAcross, pixelsDown) => {
    const x = (column) => Math.round((column * pixelsAcross) / cells[0].length);
    const y = (line) => Math.round((line * pixelsDown) / cells.length);
    context.fillStyle = colour("error");
    cells.forEach((line, i) =>
      line.forEach((cell, j) => {
        context.globalAlpha = cell ? clamp(1 + Math.log10(cell / peak) / MAP_DECADES, 0, 1) ** 2 : 0;
        context.fillRect(x(j), y(i), x(j + 1) - x(j), y(i + 1) - y(i));
      }),
    );
  });

  const unit = finding.isBenchZero ? "" : " × the bench's RMS";
  const spell = (cell) => {
    if (finding.isNonfinite) return cell ? "NaN or infinities disagree" : "no such element";
    return finding.isBenchZero ? `${scientific(cell)} of the largest error` : scientific(cell) + unit;
  };
  const legend = () =>
    finding.isNonfinite
      ? [element("span.swatch.error"), "NaN or infinities disagree"]
      : [scientific(peak / 10 ** MAP_DECADES), element("span.ramp"), spell(peak)];
  const readout = element("div.readout", legend());
  canvas.onpointerleave = () => fill(readout, legend());
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const i = clamp(Math.floor((offsetY / canvas.clientHeight) * cells.length), 0, cells.length - 1);
    const j = clamp(Math.floor((offsetX / canvas.clientWidth) * cells[0].length), 0, cells[0].length - 1);
    const first = tensorIndex(shape, across, i * rowStep, j * columnStep);
    const last = tensorIndex(shape, across, Math.min((i + 1) * rowStep, height) - 1, Math.min((j + 1) * columnStep, width) - 1);
    fill(readout, `${first === last ? first : `${first} to ${last}`}: ${spell(cells[i][j])}`);
  };

  const down = across > 1 ? `axes 0–${across - 1}` : "axis 0";
  return element(
    "figure.map",
    element("figcaption", element("h3", "Where the error lies"), `[${shape.join(", ")}]`),
    element("div.ruler.down", height > 1 && [element("span", "0"), element("span.axis", down), element("span", `${height - 1}`)]),
    canvas,
    element("div.ruler.across", width > 1 && [element("span", "0"), element("span", `axis ${across}`), element("span", `${width - 1}`)]),
    readout,
  );
}

/** The element at a line and column of the map, whose lines run over all axes before `across`. */
function tensorIndex(shape, across, line, column) {
  const index = shape.map((_, axis) => (axis === across ? column : 0));
  for (let axis = across - 1; axis >= 0; axis--) {
    index[axis] = line % shape[axis];
    line = Math.floor(line / shape[axis]);
  }
  return `[${index.join(", ")}]`;
}
