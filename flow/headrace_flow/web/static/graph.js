// A run's steps in columns, each to the right of all that it needs.

import { h } from "./dom.js";
import { tone, took } from "./states.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y, MARGIN] = [200, 48, 56, 12, 4];

function layOut(steps) {
  const [depths, columns] = [new Map(), []];
  // JSON puts keys that are numbers first, so the steps' order says nothing.
  let left = Object.keys(steps);
  while (left.length) {
    left = left.filter((name) => {
      const before = steps[name].after.map((each) => depths.get(each));
      if (before.includes(undefined)) return true;
      depths.set(name, before.reduce((deepest, each) => Math.max(deepest, each + 1), 0));
      (columns[depths.get(name)] ??= []).push(name);
      return false;
    });
  }
  const rows = Math.max(...columns.map((column) => column.length));
  const places = new Map(columns.flatMap((column, x) => column.map((name, y) => {
    const indent = (Math.min(rows, 7) - Math.min(column.length, 7)) / 2;
    return [name, { x: MARGIN + x * (WIDTH + GAP_X), y: MARGIN + (y + indent) * (HEIGHT + GAP_Y) }];
  })));
  const [width, height] = [columns.length * (WIDTH + GAP_X) - GAP_X, rows * (HEIGHT + GAP_Y) - GAP_Y];
  return { places, width: width + 2 * MARGIN, height: height + 2 * MARGIN };
}

function edge(from, to, isChosen) {
  const [x0, y0, x1, y1] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
  const d = `M${x0} ${y0}C${x0 + GAP_X / 2} ${y0} ${x1 - GAP_X / 2} ${y1} ${x1} ${y1}`;
  return h(`path.${isChosen ? "chosen" : ""}`, { d });
}

export function graph(steps, selected, linkTo) {
  const { places, width, height } = layOut(steps);
  const edges = [...places].map(([name, place]) => {
    const chosen = Object.values(steps[name].chosen);
    return steps[name].after.map((source) => edge(places.get(source), place, chosen.includes(source)));
  });
  const boxes = [...places].map(([name, { x, y }]) => {
    const step = steps[name];
    const style = { left: `${x}px`, top: `${y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` };
    const attributes = { href: linkTo(name), title: name, style, "aria-current": name === selected && "step" };
    return h(`a.${tone(step.status)}`, attributes, h("b", name), h("small", [step.status, took(step)].filter(Boolean).join(" · ")));
  });
  const lines = h("svg", { width, height, "aria-hidden": "true" }, edges);
  return h("div.graph", h("div.canvas", { style: { width: `${width}px`, height: `${height}px` } }, lines, boxes));
}
