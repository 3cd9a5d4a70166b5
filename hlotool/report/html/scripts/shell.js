// The frame of every page: a tab for each view, the theme, and the keys.

const views = [];
const main = document.querySelector("main");

/** `build(view)` runs when the view is first shown. It fills `view.element`, and may set `view.keys`. */
function addView(id, title, build) {
  const go = (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    store.go({ view: id });
  };
  const tab = el("a", { href: `#view=${id}`, title: `Key: ${views.length + 1}`, onclick: go }, title);
  views.push({ id, tab, build, keys: {}, scrolled: 0, element: el("div.view", { id, tabIndex: -1, hidden: true }) });
}

const shownView = () => views.find((view) => view.id === store.state.view) ?? views[0];

function showView() {
  const shown = shownView();
  const hadFocus = main.contains(document.activeElement);
  for (const view of views) if (!view.element.hidden) view.scrolled = main.scrollTop;
  for (const view of views) {
    view.element.hidden = view !== shown;
    view.tab.ariaCurrent = view === shown ? "page" : null;
  }
  main.scrollTop = shown.scrolled;
  if (!shown.element.hasChildNodes()) shown.build(shown);
  if (hadFocus || document.activeElement === document.body) shown.element.focus({ preventScroll: true });
  tooltip(null, null);
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input[type=search], select")) return;
  const numbered = views[Number(event.key) - 1];
  const action = numbered ? () => store.go({ view: numbered.id }) : shownView().keys[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  action();
}

function startPage() {
  const theme = document.getElementById("theme");
  theme.before(...views.map((view) => view.tab));
  main.append(...views.map((view) => view.element));
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  prefersDark.onchange = repaint;
  theme.onclick = () => {
    const { dataset } = document.documentElement;
    dataset.theme = (dataset.theme ? dataset.theme === "dark" : prefersDark.matches) ? "light" : "dark";
    repaint();
  };
  addEventListener("keydown", onKey);
  store.read();
  store.watch(["view"], showView);
}
