// One prompt, and up to four answers side by side.

import { byId, call, element, events, key, latest, search } from "./api.js";

const MAX_COLUMNS = 4;
const columns = () => [...byId("columns").children];
const nameOf = (column) => column.querySelector(".model");
let running = null;

const suggest = latest(async (signal, text) => {
  const found = await search(text.replace(/@\d*$/, ""), 20, signal).catch(() => null);
  if (!found) return;
  const names = found.data.filter((adapter) => !adapter.error).flatMap(({ name, versions = [] }) => [
    name,
    ...versions.map((number) => `${name}@${number}`),
  ]);
  const bases = found.models.filter((model) => model.is_allowed).map((model) => model.name);
  byId("names").replaceChildren(...[...bases, ...names].map((value) => element("option", { value })));
});

// A version, a mix or an alias has the task of the adapter that it starts with.
async function taskOf(name, signal, depth = 0) {
  const plain = name.replace(/:.*/, "").replace(/@\d+$/, "").trim();
  const { data, models } = await search(plain, plain ? 20 : 0, signal);
  const adapter = data.find((each) => each.name === plain);
  const [target] = Object.keys(adapter?.targets ?? {});
  if (target && depth < 4) return taskOf(models.length > 1 ? `${adapter.model}/${target}` : target, signal, depth + 1);
  const base = models.find((model) => model.name === (adapter?.model ?? plain)) ?? models[0];
  return adapter?.task ?? (base.tasks?.includes("generate") === false ? base.tasks[0] : "generate");
}

async function requestOf(column, signal) {
  const [name, input] = [nameOf(column).value.trim(), byId("prompt").value];
  const body = name ? { model: name } : {};
  const task = await taskOf(name, signal);
  if (task !== "generate") {
    return { route: task === "embed" ? "v1/embeddings" : "classify", body: { ...body, input } };
  }
  for (const field of ["temperature", "top_p", "max_tokens", "seed"]) {
    if (byId(field).value !== "") body[field] = Number(byId(field).value);
  }
  if (byId("stop-text").value) body.stop = byId("stop-text").value;
  if (byId("raw").checked) return { route: "v1/completions", body: { ...body, prompt: input } };
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const messages = [...system, { role: "user", content: input }];
  return { route: "v1/chat/completions", body: { ...body, messages, separate_reasoning: true } };
}

function scores({ labels, probs, logits, tokens }, input) {
  const line = (label, share, text) => element("div", { className: "score" },
    element("span", {}, label),
    element("meter", { value: share, ariaLabel: label }),
    element("span", {}, text));
  const percent = (share) => `${(100 * share).toFixed(1)}%`;
  if (tokens) {
    const letters = [...input]; // offsets count code points
    return tokens.filter(({ start, end }) => end > start).map(({ start, end, label, probs }) =>
      line(`${letters.slice(start, end).join("")}: ${label}`, Math.max(...probs), percent(Math.max(...probs))));
  }
  if (labels.length === 1) return [`Score: ${logits[0].toFixed(4)}`];
  const order = labels.map((_, index) => index).sort((a, b) => probs[b] - probs[a]);
  return order.slice(0, 50).map((index) => line(labels[index], probs[index], percent(probs[index])));
}

async function answer(column, signal) {
  const [output, thinking, error, speed] = [".answer", ".thinking", ".error", ".speed"].map((name) => column.querySelector(name));
  for (const part of [output, thinking.lastChild, error, speed]) part.replaceChildren();
  thinking.hidden = true;
  column.ariaBusy = "true";
  const facts = [];
  try {
    const { route, body } = await requestOf(column, signal);
    const start = performance.now();
    if ("input" in body) {
      const { data: [found], adapter_version } = await (await call(route, { body, signal })).json();
      const firstNumbers = found.embedding?.slice(0, 8).map((number) => number.toFixed(4)).join(", ");
      output.append(...(firstNumbers ? [`${found.embedding.length} numbers: ${firstNumbers}, …`] : scores(found, body.input)));
      facts.push(adapter_version, `${Math.round(performance.now() - start)} ms`);
      return;
    }
    const streamed = { ...body, stream: true, stream_options: { continuous_usage_stats: true } };
    let first, reason;
    for await (const { choices: [choice], usage, adapter_version } of events(await call(route, { body: streamed, signal }))) {
      const [now, count] = [performance.now(), usage.completion_tokens];
      first ??= { now, count };
      output.append(choice?.text ?? choice?.delta.content ?? "");
      thinking.lastChild.append(choice?.delta?.reasoning ?? "");
      thinking.hidden &&= !choice?.delta?.reasoning;
      reason ??= choice?.finish_reason;
      facts.splice(0, Infinity, adapter_version, `${count} tokens`,
        count > first.count && now > first.now && `${(1000 * (count - first.count) / (now - first.now)).toFixed(1)} tokens/s`,
        `first after ${Math.round(first.now - start)} ms`, reason === "length" && "cut at max tokens");
    }
  } catch (failure) {
    if (signal.aborted) facts.push("stopped");
    else error.textContent = failure.message;
  } finally {
    speed.textContent = facts.filter(Boolean).join(" · ");
    column.ariaBusy = "false";
  }
}

async function run() {
  if (running) return;
  running = new AbortController();
  byId("stop").disabled = false;
  await Promise.all(columns().map((column) => answer(column, running.signal)));
  if (document.activeElement === byId("stop")) byId("run").focus();
  byId("stop").disabled = true;
  running = null;
}

// Neither holds the key itself.
const SPELLINGS = {
  curl(url, body) {
    const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
    const header = key.get() ? ['-H "Authorization: Bearer $LORAPLEX_API_KEY"'] : [];
    return [`curl ${quote(url)}`, "-H 'Content-Type: application/json'", ...header, `--data-raw ${quote(JSON.stringify(body))}`].join(" \\\n  ");
  },
  python(url, body) {
    const literal = (value) => {
      if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
      if (typeof value === "boolean") return value ? "True" : "False";
      if (typeof value !== "object") return JSON.stringify(value);
      return `{${Object.entries(value).map((pair) => pair.map(literal).join(": ")).join(", ")}}`;
    };
    const header = key.get() ? ['    headers={"Authorization": "Bearer " + os.environ["LORAPLEX_API_KEY"]},'] : [];
    return [...(key.get() ? ["import os", ""] : []), "import httpx", "", "reply = httpx.post(", `    ${literal(url)},`,
      ...header, `    json=${literal(body)},`, "    timeout=None,", ")", "print(reply.json())"].join("\n");
  },
};

async function copy(column, language) {
  const code = column.querySelector(".code");
  try {
    const { route, body } = await requestOf(column);
    code.value = SPELLINGS[language](new URL(route, location).href, body);
  } catch (error) {
    column.querySelector(".error").textContent = error.message;
    return;
  }
  code.hidden = false;
  code.select();
  // A page on plain HTTP has no clipboard, except on localhost.
  const isCopied = await navigator.clipboard?.writeText(code.value).then(() => true, () => false) || document.execCommand("copy");
  column.querySelector(".speed").textContent = isCopied ? "Copied" : "Copy the text below";
}

function showRoom() {
  byId("add").disabled = columns().length >= MAX_COLUMNS;
  for (const column of columns()) column.querySelector(".remove").disabled = columns().length === 1;
}

function addColumn(name = "") {
  const column = byId("column").content.firstElementChild.cloneNode(true);
  nameOf(column).value = name;
  nameOf(column).oninput = nameOf(column).onfocus = ({ target }) => suggest(target.value);
  column.querySelector(".remove").onclick = () => {
    column.remove();
    showRoom();
    byId("add").focus();
  };
  for (const language of Object.keys(SPELLINGS)) {
    column.querySelector(`.${language}`).onclick = () => copy(column, language);
  }
  byId("columns").append(column);
  showRoom();
  return column;
}

// Puts a name in a new column or, if there is no room, in the last.
export function compare(name) {
  const column = columns().length < MAX_COLUMNS ? addColumn() : columns().at(-1);
  nameOf(column).value = name;
}

// Starts over with what a key may see. With no names, there is one empty column.
export function resetColumns(names, canChat) {
  running?.abort();
  byId("columns").replaceChildren();
  byId("names").replaceChildren();
  for (const name of names.length ? names : [""]) addColumn(name);
  byId("raw").checked = !canChat;
}

export function setUpCompare() {
  byId("ask").onsubmit = (event) => {
    event.preventDefault();
    run();
  };
  byId("stop").onclick = () => running?.abort();
  byId("add").onclick = () => nameOf(addColumn()).focus();
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !byId("compare-view").hidden) byId("ask").requestSubmit();
  });
}
