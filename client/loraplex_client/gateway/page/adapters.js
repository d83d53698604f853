// The list of adapters. The server searches, so only the first matches are ever sent.

import { byId, element, latest, search } from "./api.js";

const LIMIT = 100;
const STATES = { pool: "in the pool", host: "in memory", disk: "on disk", bucket: "in the bucket", hub: "on the hub", base: "base model" };
const count = (number) => number.toLocaleString("en");

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toPrecision(3)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function row(adapter, compare) {
  const link = (text, name) => element("button", { className: "link", onclick: () => compare(name) }, text);
  const versions = (adapter.versions ?? []).flatMap((number) => [
    link(number === adapter.version ? `${number} (current)` : number, `${adapter.name}@${number}`),
    ", ",
  ]);
  const targets = Object.entries(adapter.targets ?? {}).map(([name, weight]) => `${name || "base model"}: ${weight}`);
  const notes = [adapter.error, adapter.task, adapter.pinned && "pinned", ...targets, ...(adapter.warnings ?? [])];
  const cells = [
    [link(adapter.name, adapter.name)],
    [adapter.rank ?? ""],
    [adapter.size === undefined ? "" : size(adapter.size)],
    [adapter.error ? element("span", { className: "error" }, "refused") : (STATES[adapter.tier] ?? adapter.tier)],
    versions.slice(0, -1),
    [adapter.requests ? `${count(adapter.requests)} requests, ${count(adapter.completion_tokens)} tokens out` : ""],
    [notes.filter(Boolean).join("; ")],
  ];
  const titles = document.querySelectorAll("th");
  return element("tr", {}, ...cells.map((children, index) => {
    const cell = element("td", {}, ...children.filter((child) => child !== ""));
    cell.dataset.title = titles[index].textContent;
    return cell;
  }));
}

// Returns a function that reads the list again.
export function setUpAdapters(compare) {
  const refresh = latest(async (signal) => {
    try {
      const { data, total } = await search(byId("search").value, LIMIT, signal);
      byId("rows").replaceChildren(...data.map((adapter) => row(adapter, compare)));
      const more = total > data.length ? `. The first ${data.length} are shown` : "";
      byId("count").textContent = `${count(total)} ${total === 1 ? "adapter" : "adapters"}${more}`;
    } catch (error) {
      if (signal.aborted) return;
      byId("rows").replaceChildren();
      byId("count").textContent = error.message;
    }
  });
  byId("search").oninput = () => refresh();
  return refresh;
}
