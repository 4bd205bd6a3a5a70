// Figures, as people read them. What is unknown is a dash.

const known = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const digits = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export const count = known((value) => Math.round(value).toLocaleString("en"));
export const figure = known((value) => String(Number(value.toPrecision(6))));
export const percent = known((share) => `${Math.round(100 * share)}%`);
export const moment = known((ms) => new Date(ms).toLocaleString("sv"));

export const size = known((bytes) => {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2((bytes * 1.024) || 1) / 10)));
  return `${digits(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const duration = known((ms) => {
  const units = [["d", 86_400_000], ["h", 3_600_000], ["min", 60_000], ["s", 1000]];
  const [unit, scale] = units.find(([, each]) => ms >= each) ?? ["ms", 1];
  return `${digits(ms / scale)} ${unit}`;
});
