// Unpacks what data.py wrote into objects that point at each other.

const data = JSON.parse(document.getElementById("data").textContent);
const { summary, texts } = data;

const nodes = data.nodes.map(([name, opcode, shape]) => (
  { name, opcode: texts[opcode], shape: texts[shape], users: [], op: null }
));
data.nodes.forEach(([, , , operands], index) => {
  nodes[index].operands = operands.map((operand) => nodes[operand]);
  for (const operand of operands) nodes[operand].users.push(nodes[index]);
});
for (const [index, kernel] of data.kernels) nodes[index].kernel = kernel;

const ops = data.ops.map((row) => {
  const [index, runs, resource, phase, source, opName, contents, seconds, stepSeconds, exposedSeconds,
    mxuSeconds, vpuSeconds, hbmSeconds, matmulFlops, vectorFlops, hbmBytes, tiles, transfer] = row;
  const node = nodes[index];
  node.op = {
    node, runs, resource, phase, seconds, stepSeconds, exposedSeconds, mxuSeconds, vpuSeconds, hbmSeconds,
    matmulFlops, vectorFlops, hbmBytes, tiles, transfer,
    source: texts[source], opName: texts[opName], contents: texts[contents],
  };
  return node.op;
});

const sheets = data.sheets;
for (const sheet of sheets) {
  sheet.bars = sheet.bars.map(([index, lane, row, resource, start, seconds]) => (
    { node: nodes[index], lane, row, resource, start, seconds }
  ));
  for (const nest of sheet.nests) Object.assign(nest, { node: nodes[nest.node], body: sheets[nest.body] });
}
const step = sheets.at(-1);

// How the sections talk: "choose" an instruction, "filter" the op table, "locate" an op in time, "redraw".
const events = d3.dispatch("choose", "filter", "locate", "redraw");
