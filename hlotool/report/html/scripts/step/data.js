// Unpacks what data.py wrote into objects that point at each other.

const { summary, texts } = data;
const shareText = (seconds) => percentText(seconds / (summary.seconds || 1));

const lines = data.lines.map(([file, number, within, ownSeconds, seconds, phases, bytes]) => (
  { file: texts[file], number, within, ownSeconds, seconds, phases, bytes, place: `${texts[file]}:${number}` }
));
const files = new Map(Object.entries(data.files));
/** Each is the calls that led to something, from the inside out. */
const stacks = data.stacks.map((stack) => [...new Set(stack)].map((index) => lines[index]));

const nodes = data.nodes.map(([name, opcode, shape, , stack]) => (
  { name, opcode: texts[opcode], shape: texts[shape], stack: stacks[stack], users: [], op: null }
));
data.nodes.forEach(([, , , operands], index) => {
  nodes[index].operands = operands.map((operand) => nodes[operand]);
  for (const operand of operands) nodes[operand].users.push(nodes[index]);
});
for (const [index, kernel] of data.kernels) nodes[index].kernel = kernel;
const nodesByName = new Map(nodes.map((node) => [node.name, node]));
const nodesAt = (indices) => indices.map((index) => nodes[index]);

const ops = data.ops.flatMap((alike) => {
  const repeats = [];
  for (const [index, runs, stack, isAdded, resource, phase, kind, scope, opName, contents, seconds, stepSeconds, exposedSeconds,
    mxuSeconds, vpuSeconds, hbmSeconds, matmulFlops, vectorFlops, hbmBytes, tiles, transfer] of alike) {
    const node = nodes[index];
    node.stack = stacks[stack];
    node.op = {
      node, repeats, runs, isAdded, seconds, stepSeconds, exposedSeconds, mxuSeconds, vpuSeconds, hbmSeconds, matmulFlops, vectorFlops,
      hbmBytes, tiles, transfer, resource: texts[resource], phase: data.phaseTitles[texts[phase]], kind: texts[kind],
      scope: texts[scope], opName: texts[opName], contents: texts[contents],
    };
    repeats.push(node.op);
  }
  return repeats;
});

const sheets = data.sheets;
for (const sheet of sheets) {
  sheet.bars = sheet.bars.map(([index, lane, row, resource, start, seconds]) => (
    { node: nodes[index], lane, row, resource, start, seconds }
  ));
  for (const nest of sheet.nests) Object.assign(nest, { node: nodes[nest.node], body: sheets[nest.body] });
}
const step = sheets.at(-1);

const RESOURCE_NAMES = {
  mxu: "matmul-bound", vpu: "vector-bound", hbm: "HBM-bound", wait: "exposed wait",
  ici: "ICI", dcn: "DCN", sparsecore: "SparseCore", dma: "prefetch", pcie: "PCIe",
};
