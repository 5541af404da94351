// Runs model.wasm, a stream or a learner, in a browser or in Node. It has no dependencies.
//
// A learner's `step` takes its target too. `store` gives the state as bytes for `restore`.

const ARRAYS = {
  float: Float32Array,
  double: Float64Array,
  int32_t: Int32Array,
  uint8_t: Uint8Array,
};

/** The code has refused an input or a state, and has changed nothing. */
export class StatusError extends Error {
  name = "StatusError";

  constructor(status, text) {
    super(`status ${status}, ${text}`);
    this.status = status; // as in the generated header
  }
}

export class Stream {
  #code;
  #input;
  #target;
  #output;
  #state;
  #toRestore;

  /** Starts a stream with a state of its own, from model.wasm's bytes or its compiled module. */
  static async create(wasm) {
    const module = wasm instanceof WebAssembly.Module ? wasm : await WebAssembly.compile(wasm);
    return new Stream(await WebAssembly.instantiate(module));
  }

  constructor(instance) {
    this.#code = instance.exports;
    this.#code._initialize();
    const arrays = [0, 1, 2, 3, 4].map((index) => this.#array(index));
    [this.#input, this.#target, this.#output, this.#state, this.#toRestore] = arrays;
    this.reset();
  }

  /** Returns a typed array of zeros with the type and the length of one hop's input. */
  newInput() {
    return new this.#input.constructor(this.#input.length);
  }

  /** The same for the target. It is empty unless the code learns. */
  newTarget() {
    return new this.#target.constructor(this.#target.length);
  }

  /** Advances by one hop, and returns its output. A learner then learns from `target`. */
  step(input, target = []) {
    fill(this.#input, input, "input");
    fill(this.#target, target, "target");
    this.#check(this.#code.step());
    return this.#output.slice();
  }

  reset() {
    this.#code.reset();
  }

  /** Returns the state as a Uint8Array, for `restore` or for Python's `rb.export.load_state`. */
  store() {
    return this.#state.slice();
  }

  /** Goes on from a stored state, as a Uint8Array or an ArrayBuffer. */
  restore(stored) {
    const bytes = new Uint8Array(stored).subarray(0, this.#toRestore.length);
    this.#toRestore.set(bytes);
    this.#check(this.#code.restore(bytes.length));
  }

  #check(status) {
    if (status) throw new StatusError(status, this.#text(this.#code.statusText(status)));
  }

  // The module's memory never grows, so a view of it stays valid.
  #array(index) {
    const { buffer } = this.#code.memory;
    const [typeAt, valuesAt, length] = new Uint32Array(buffer, this.#code.array(index), 3);
    const type = this.#text(typeAt);
    if (!ARRAYS[type]) throw new TypeError(`Expected one of ${Object.keys(ARRAYS)}, not ${type}.`);
    return new ARRAYS[type](buffer, valuesAt, length);
  }

  #text(address) {
    const bytes = new Uint8Array(this.#code.memory.buffer, address);
    return new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
  }
}

function fill(array, values, name) {
  if (values?.length !== array.length)
    throw new RangeError(`Expected ${array.length} ${name} value(s). Received: ${values?.length}`);
  array.set(values);
  // An array of integers would silently take NaN as the id 0, and 2.5 as 2.
  if (array instanceof Int32Array && array.some((id, i) => id !== values[i]))
    throw new RangeError(`Expected the ${name} to hold 32-bit integers. Received: ${values}`);
}
