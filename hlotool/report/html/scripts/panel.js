// The panel beside every view, which holds the details of what is chosen.

const panel = document.getElementById("details");
let panelOpener = null;

function focusPanel() {
  if (main.contains(document.activeElement)) panelOpener = document.activeElement;
  panel.querySelector("h2").focus();
}

/** The store's `keys` say what is chosen. `describe()` gives its { title, action, parts }, or nothing. */
function keepPanel(keys, describe) {
  const close = () => store.go(Object.fromEntries(keys.map((key) => [key, ""])));
  addEventListener("keydown", (event) => event.key === "Escape" && close());
  store.watch(keys, () => {
    const chosen = describe();
    const hadFocus = panel.contains(document.activeElement);
    panel.hidden = !chosen;
    if (!chosen) {
      if (hadFocus) (panelOpener?.checkVisibility() ? panelOpener : shownView().element).focus();
      return;
    }
    const closer = Object.assign(button("\u00d7", close), { ariaLabel: "Close", title: "Key: Esc" });
    const header = el("header", el("h2", { tabIndex: -1 }, chosen.title), chosen.action, closer);
    panel.replaceChildren(el("div.panel", header, chosen.parts.filter(Boolean).map((part) => el("div", part))));
    panel.scrollTop = 0;
    if (hadFocus) focusPanel();
  });
}
