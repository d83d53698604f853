// Chooses the view, and takes the key.

import { setUpAdapters } from "./adapters.js";
import { byId, key, search } from "./api.js";
import { compare, resetColumns, setUpCompare } from "./compare.js";

const refreshAdapters = setUpAdapters((name) => {
  compare(name);
  location.hash = "#compare";
  showView();
  byId("prompt").focus();
});

function showView() {
  const view = location.hash === "#adapters" ? "adapters" : "compare";
  for (const name of ["compare", "adapters"]) {
    byId(`${name}-view`).hidden = name !== view;
    document.querySelector(`nav a[href="#${name}"]`).ariaCurrent = name === view ? "page" : null;
  }
  if (view === "adapters") refreshAdapters();
}

async function useKey() {
  const used = key.get();
  byId("rows").replaceChildren();
  showView();
  const found = await search("", 20).catch((error) => ({ error, data: [], models: [] }));
  if (used !== key.get()) return;
  const bases = found.models.filter((model) => model.is_allowed).slice(0, 1);
  const usable = found.data.filter((adapter) => !adapter.error);
  resetColumns([...bases, ...usable].slice(0, 2).map(({ name }) => name), found.models[0]?.has_chat_template ?? true);
  byId("notice").textContent = found.error?.message ?? "";
}

byId("key").value = key.get();
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  key.set(byId("key").value);
  useKey();
};
addEventListener("hashchange", showView);
setUpCompare();
useKey();
