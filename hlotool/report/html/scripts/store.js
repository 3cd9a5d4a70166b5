// The one store: what is shown and what is chosen. It lives in the address, so a link or Back gives the same view.

const data = JSON.parse(document.getElementById("data").textContent);

/** Values are strings, and an empty one is left out. */
const store = {
  state: {},
  watchers: [],

  /** A step that Back undoes. */
  go(changes) {
    this.write("replaceState");
    if (this.take({ ...this.state, ...changes })) this.write("pushState");
  },

  /** For zooming and typing. Browsers limit how often the address may change, so it follows a moment later. */
  amend(changes) {
    if (this.take({ ...this.state, ...changes })) this.timer ??= setTimeout(() => this.write("replaceState"), 120);
  },

  /** Calls `watcher(state)` now, and whenever one of `keys` changes. */
  watch(keys, watcher) {
    this.watchers.push({ keys, watcher });
    watcher(this.state);
  },

  take(wanted) {
    const old = this.state;
    this.state = Object.fromEntries(Object.entries(wanted).filter(([, value]) => value || value === 0).map(([key, value]) => [key, String(value)]));
    const changed = Object.keys({ ...old, ...this.state }).filter((key) => old[key] !== this.state[key]);
    for (const { keys, watcher } of [...this.watchers]) if (keys.some((key) => changed.includes(key))) watcher(this.state);
    return changed.length > 0;
  },

  read() {
    this.timer = clearTimeout(this.timer);
    this.take(Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
  },

  write(method) {
    this.timer = clearTimeout(this.timer);
    history[method](null, "", `#${new URLSearchParams(this.state)}`);
  },
};
addEventListener("popstate", () => store.read());

/** A search box that is kept in the store under `key`. */
function searchBox(key, placeholder) {
  const box = el("input", { type: "search", placeholder, ariaLabel: placeholder, oninput: () => store.amend({ [key]: box.value }) });
  store.watch([key], (state) => { box.value = state[key] ?? ""; });
  return box;
}

/** Those of `items` whose `words(item)` hold every word of `query`. */
function searched(items, query, words) {
  const wanted = (query ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  return items.filter((item) => wanted.every((word) => (item.searchText ??= words(item).join(" ").toLowerCase()).includes(word)));
}
