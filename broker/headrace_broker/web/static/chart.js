// Lines over the last seconds, with the newest on the right.

import { card, h } from "./dom.js";
import { key } from "./parts.js";

export const SECONDS = 120;
const HEIGHT = 100;

/** Return a round number that is not below this one. Bytes are round in powers of two. */
function ceiling(value, isBytes) {
  if (isBytes) return 2 ** Math.ceil(Math.log2(Math.max(value, 1024)));
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return power * [1, 2, 5, 10].find((each) => each * power >= value);
}

function paths(values, tone, top) {
  const runs = [[]];
  values.forEach((value, at) => {
    if (value === null) runs.push([]);
    else runs.at(-1).push([SECONDS - values.length + at + 1, (HEIGHT * (1 - value / top)).toFixed(1)]);
  });
  const drawn = runs.filter((run) => run.length);
  const line = (run) => `M${run[0]}L${run.join("L")}`;
  const area = (run) => `${line(run)}V${HEIGHT}H${run[0][0]}Z`;
  return [h(`path.area.${tone}`, { d: drawn.map(area).join("") }), h(`path.${tone}`, { d: drawn.map(line).join("") })];
}

/** A series is `[name, tone, values]`, and a null leaves a gap. */
export function chart(title, series, format, { isBytes = true } = {}) {
  const top = ceiling(Math.max(0, ...series.flatMap(([, , values]) => values)), isBytes);
  const legend = series.map(([name, tone, values]) => key(tone, `${name} `, h("b", format(values.at(-1)))));
  const rules = [0, HEIGHT / 2, HEIGHT].map((y) => h("line", { x1: 0, x2: SECONDS, y1: y, y2: y }));
  const frame = { viewBox: `0 0 ${SECONDS} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": title };
  const labels = [1, 0.5].map((share) => h("small", { style: { top: `${100 - 100 * share}%` } }, format(top * share)));
  return card(
    title,
    h("div.row", legend),
    h("div.chart", h("svg", frame, rules, series.map(([, tone, values]) => paths(values, tone, top))), labels),
    h("div.axis", h("span", `${SECONDS / 60} min ago`), h("span", "now")),
  );
}
