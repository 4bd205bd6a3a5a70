// Figures, as people read them. What is unknown is a dash.

const known = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const digits = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export const count = known((value) => Math.round(value).toLocaleString("en"));
export const amount = (figure, unit) => `${count(figure)} ${unit}${figure === 1 ? "" : "s"}`;
export const percent = known((share) => `${Math.round(100 * share)}%`);

/** The browser's time zone at some moment, such as `UTC` or `UTC+02:00`. */
export function zone(ms) {
  const minutes = -Math.round(new Date(ms).getTimezoneOffset());
  const [hours, rest] = [Math.abs(minutes) / 60, Math.abs(minutes) % 60].map((each) => String(Math.floor(each)).padStart(2, "0"));
  return minutes ? `UTC${minutes < 0 ? "-" : "+"}${hours}:${rest}` : "UTC";
}

export const moment = known((ms) => (Number.isNaN(new Date(ms).getTime()) ? `${ms} ms` : `${new Date(ms).toLocaleString("sv")} ${zone(ms)}`));

export const size = known((bytes) => {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2((bytes * 1.024) || 1) / 10)));
  return `${digits(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const duration = known((ms) => {
  const units = [["d", 86_400_000], ["h", 3_600_000], ["min", 60_000], ["s", 1000]];
  const [unit, scale] = units.find(([, each]) => ms >= each) ?? ["ms", 1];
  return `${digits(ms / scale)} ${unit}`;
});
