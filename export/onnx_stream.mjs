// Runs a streaming ONNX export in a browser or in Node, with only onnxruntime-web.
//
// echo 0.1 0.2 0.3 0.4 | node onnx_stream.mjs model.onnx [steps in a chunk]
//
// Calls take effect in the order made, awaited or not. One that fails leaves the state as it was.
// A page with no bundler needs an import map from "onnxruntime-web" to
// "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs".

import { InferenceSession, Tensor } from "onnxruntime-web";

// One for all streams, as the runtime cannot overlap runs, even of different sessions.
let queue = Promise.resolve();

/** One stream for each row of the batch. Several streams may share a session. */
export class OnnxStream {
  constructor(session, batch = 1) {
    // onnxruntime-web cannot read the file's `keras_rnnbook` entry, so the names tell.
    const pieces = session.inputMetadata.filter(
      ({ name, shape }) =>
        name.startsWith("state_") && shape.length === 2 && session.outputNames.includes(`next_${name}`),
    );
    if (!pieces.length) throw new Error("Expected a file with state. Export it with `streaming=True`.");
    this.session = session;
    const rows = ({ shape }) => (typeof shape[0] === "number" ? shape[0] : batch);
    this.state = Object.fromEntries(pieces.map((p) => [p.name, zeros(p.type, rows(p), p.shape[1])]));
    this.inputs = session.inputNames.filter((name) => !(name in this.state));
    this.outputs = session.outputNames.filter((name) => !pieces.some((p) => name === `next_${p.name}`));
  }

  /** From tensors `(batch, time, ...)` to tensors, both by name. Calls take effect in order. */
  async run(chunk) {
    const inputs = copies(chunk); // The caller may refill its buffers while this waits.
    const turn = queue.then(async () => {
      // With `env.wasm.proxy`, a run takes its buffers away, even if it fails.
      const results = await this.session.run({ ...inputs, ...copies(this.state) });
      this.state = byName(Object.keys(this.state), (name) => results[`next_${name}`]);
      return byName(this.outputs, (name) => results[name]);
    });
    queue = turn.catch(() => {});
    return turn;
  }
}

function byName(names, value) {
  return Object.fromEntries(names.map((name) => [name, value(name)]));
}

function copies(tensors) {
  const copy = ({ type, data, dims }) => new Tensor(type, data.slice(), dims);
  return byName(Object.keys(tensors), (name) => copy(tensors[name]));
}

function zeros(type, rows, size) {
  const data = type === "float16" ? new Uint16Array(rows * size) : Array(rows * size).fill(0);
  return new Tensor(type, data, [rows, size]);
}

/** Reads one sequence as numbers, and prints a line for each chunk. */
async function main(model, steps = 1) {
  if (!model || !(steps >= 1)) throw new Error("Expected: model.onnx [steps in a chunk] < numbers");
  const stream = new OnnxStream(await InferenceSession.create(model));
  const { name, type, shape } = stream.session.inputMetadata[0];
  const size = shape.slice(2).reduce((a, b) => a * b, 1);
  const numbers = (await new Response(process.stdin).text()).match(/\S+/g)?.map(Number) ?? [];
  for (let start = 0; start < numbers.length; start += steps * size) {
    const data = numbers.slice(start, start + steps * size);
    const x = new Tensor(type, data, [1, data.length / size, ...shape.slice(2)]);
    console.log((await stream.run({ [name]: x }))[stream.outputs[0]].data.join(" "));
  }
}

if (import.meta.filename && import.meta.filename === process.argv[1]) {
  main(...process.argv.slice(2)).catch((error) => {
    console.error(error.message);
    process.exitCode = 1;
  });
}
