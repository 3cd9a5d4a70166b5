// The ways from one view to another. All go through the store.
//
//   op, at   the chosen instruction, and a time within the chosen run of it
//   t        the stretch of the step that is in view, as "start_end"
//   only, q  the selection and the search that narrow the ops
//   line     the chosen source line

const chosenNode = () => nodesByName.get(store.state.op);
const lineText = (line) => (line ? fileAndLine(line.place) : "");

/** Named lists of instructions, by the key that stands for each in the address. */
const selections = new Map();

function addSelection(key, label, list) {
  selections.set(key, { label, list });
  return key;
}

function selectionLink(key, text = countText(selections.get(key).list().length)) {
  return button(text, () => store.go({ view: "ops", only: key, q: "" }), ".link");
}

/** With `keepsRun`, it stays in the same trip of any loop. */
function opLink(node, keepsRun = false) {
  return button(node.name, () => {
    store.go(keepsRun ? { op: node.name } : { op: node.name, at: "" });
    focusPanel();
  }, ".link.code.op-link");
}

function lineLink(line) {
  return line && Object.assign(button(lineText(line), () => store.go({ view: "source", line: line.place }), ".link.code.line-link"), { title: line.place });
}
