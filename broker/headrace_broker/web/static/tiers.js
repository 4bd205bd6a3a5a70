// A log as a bar, the oldest on the left, with a lane for each tier, since they overlap.

import { h } from "./dom.js";
import { count, size } from "./format.js";
import { key } from "./parts.js";

const share = (part, whole) => `${(100 * Math.min(Math.max(part / (whole || 1), 0), 1)).toFixed(2)}%`;

/** A reader is `[tone, name, offset]`. It is placed by its offset, as if records were of one size. */
export function tierBar(log, readers) {
  const { size_bytes: whole, hot_bytes, disk_bytes, object_bytes, evicted_bytes } = log;
  const lane = (tier, from, bytes) =>
    h("div", bytes > 0 && h(`i.${tier}`, { style: { left: share(from, whole), width: share(bytes, whole) } }));
  const present = (readers ?? []).filter(([, , offset]) => offset !== null);
  const said = present.map(([, name, offset]) => `${name} at ${count(offset)}`);
  const marks = present.map(([tone, , offset], at) => {
    const left = share(offset - log.start_offset, log.end_offset - log.start_offset);
    return h(`span.mark.${tone}`, { style: { left }, title: said[at] });
  });
  const label = [`${size(hot_bytes)} hot`, `${size(disk_bytes)} on disk`, `${size(object_bytes)} in objects`, ...said].join(", ");
  return h(
    `div.lanes.${readers ? "wide" : ""}`,
    { role: "img", "aria-label": label, title: label },
    lane("hot", whole - hot_bytes, hot_bytes),
    lane("disk", evicted_bytes, disk_bytes),
    lane("object", 0, object_bytes),
    marks,
  );
}

export const tierKeys = () => [key("hot", "hot"), key("disk", "disk"), key("object", "objects")];
