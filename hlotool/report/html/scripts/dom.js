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
  for (const child of children.flat(4)) if (child) element.append(child);
  return element;
}

const button = (label, onclick, classes = "") => el(`button${classes}`, { type: "button", onclick }, label);
const card = (title, hint, ...children) => el("section", el("h2", title), hint && el("p.hint", hint), children);
const keyHint = (keys, action) => [el("span.whole", keys.map((key) => el("kbd", key)), ` ${action}\u2003`), " "];
const colour = (name) => `var(--${name}, var(--other))`;
const swatch = (name) => el("span.swatch", { style: { background: colour(name) } });

function figureCard(title, figure, note, tone = "") {
  return el("div.card", el("div.muted", title), el(`div.figure${tone}`, figure), el("div.muted", note));
}

function noteList(title, notes, open = false) {
  return notes.length > 0 && el("details", { open }, el("summary", title), el("ul", notes.map((note) => el("li", note))));
}

function factList(facts) {
  return el("dl", facts.filter(([, value]) => value).map(([term, value]) => [el("dt", term), el("dd", value)]));
}

/** The first few of `items`, and a button that shows the rest. */
function firstFew(items, most, render, label = (count) => `and ${countText(count)} more`) {
  const more = button(label(items.length - most), () => {
    const rest = items.slice(most).map(render);
    more.replaceWith(...rest);
    Object.assign(rest[0], { tabIndex: rest[0].tabIndex }).focus({ preventScroll: true });
  }, ".link.more");
  return [items.slice(0, most).map(render), items.length > most && more];
}

/** Flags or a command. No word is broken across lines, and one click selects it all. */
function code(text, hasButton = false) {
  const words = el("code", text.split(" ").map((word, index) => [index > 0 && " ", el("span", word)]));
  const copy = () => {
    getSelection().selectAllChildren(words);
    navigator.clipboard.writeText(text).catch(() => {});  // where that is refused, it is at least selected
  };
  return [words, hasButton && button("Copy", copy, ".copy")];
}

const FLAG = String.raw`--(?:(?:passes|axes) \S*\w|\w[\w-]*(?:=\S*\w)?)`;
const FLAGS = new RegExp(String.raw`((?:hlotool \w+ |(?<![\w-]))${FLAG}(?: ${FLAG})*)`);

/** Sentences, in which each run of flags, with any command before it, is one piece of code. */
function prose(text) {
  return text.split(FLAGS).map((piece, index) => (index % 2 ? code(piece, piece.startsWith("--xla")) : piece));
}

const painters = new Map();

/** Calls `draw` now, and whenever `element` is shown at a new width or in a new theme. */
function keepDrawn(element, draw) {
  let width = 0;
  const painter = (isForced) => {
    const isStale = isForced || element.clientWidth !== width;
    width = element.clientWidth;
    if (width && isStale) draw(width);
  };
  painters.set(element, painter);
  new ResizeObserver(() => painter(false)).observe(element);
  painter(true);
}

const repaint = () => painters.forEach((painter) => painter(true));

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
  const box = document.getElementById("tooltip");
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
