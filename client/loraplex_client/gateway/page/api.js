// Calls to the gateway. Routes are relative, so the page also works behind a proxy's prefix.

export const byId = (id) => document.getElementById(id);

// Text only ever enters the page as text nodes.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The key lasts as long as the tab.
export const key = {
  get: () => sessionStorage.getItem("key") ?? "",
  set: (value) => sessionStorage.setItem("key", value.trim()),
};

export async function call(route, { body, signal } = {}) {
  if (/[^!-~]/.test(key.get())) throw new Error("A key has only printable ASCII characters.");
  const headers = key.get() ? { authorization: `Bearer ${key.get()}` } : {};
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const reply = await fetch(route, { headers, signal, ...post });
  if (reply.ok) return reply;
  if (reply.status === 401) throw new Error("Enter a valid API key.");
  const answer = await reply.json().catch(() => null);
  throw new Error(answer?.error?.message ?? `The server answered ${reply.status}.`);
}

export async function search(text, limit, signal) {
  const query = new URLSearchParams({ search: text.slice(0, 512), limit });
  return (await call(`v1/adapters?${query}`, { signal })).json();
}

export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

// Runs only the last of a burst of calls, and aborts the one before it.
export function latest(work) {
  let timer, controller;
  return (...values) => {
    clearTimeout(timer);
    controller?.abort();
    const { signal } = (controller = new AbortController());
    timer = setTimeout(() => work(signal, ...values), 150);
  };
}
