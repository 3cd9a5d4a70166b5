// Small pieces of page. Strings become text nodes: no script here may parse markup, since dumps are untrusted.

/** `el("td.number", {title: "..."}, "text", child)`. The properties are optional; empty children are skipped. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.style, style);
  }
  for (const child of children.flat(2)) if (child) element.append(child);
  return element;
}

const section = (id) => document.getElementById(id);
const button = (label, onclick, classes = "") => el(`button${classes}`, { type: "button", onclick }, label);
const opLink = (node, room = 80) => button(clipped(node.name, room), () => events.call("choose", null, node), ".op-link");
const colour = (name) => `var(--${name}, var(--other))`;
const swatch = (name) => el("span.swatch", { style: { background: colour(name) } });

/** A colour of the present theme, in a form that a canvas takes. */
function paint(name) {
  const probe = document.body.appendChild(el("span", { style: { color: colour(name) } }));
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

/** `parts` are [colour, amount]; together they fill `fraction` of the width. */
function stackedBar(parts, fraction = 1) {
  const total = d3.sum(parts, ([, amount]) => amount) || 1;
  const pieces = parts.map(([name, amount]) => (
    el("span", { style: { background: colour(name), width: `${(100 * amount) / total}%` } })
  ));
  return el("div.stack", { style: { width: `${100 * fraction}%` } }, pieces);
}

/** `items` are [colour, label, optional figure]. */
function legend(items) {
  return el("div.legend", items.map(([name, label, figure]) => (
    el("span", swatch(name), label, figure && el("span.muted", ` ${figure}`))
  )));
}

/** Shows lines of text beside the pointer, or with none, hides them. */
function tooltip(event, lines) {
  const box = section("tooltip");
  box.hidden = !lines;
  if (!lines) return;
  box.replaceChildren(...lines.filter(Boolean).map((line) => el("div", line)));
  box.style.left = "0";
  box.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - box.offsetWidth - 20))}px`;
  const below = event.clientY + 16;
  box.style.top = `${below + box.offsetHeight < innerHeight ? below : event.clientY - box.offsetHeight - 10}px`;
}

/** The plain wheel scrolls the page, so that no chart traps it. A pinch arrives with ctrlKey set. */
function zoomBehaviour() {
  return d3.zoom()
    .filter((event) => (event.type === "wheel" ? event.ctrlKey || event.metaKey : !event.button))
    .wheelDelta((event) => -Math.sign(event.deltaY) * Math.min(Math.abs(event.deltaY) * (event.deltaMode ? 0.3 : 0.02), 0.8));
}
