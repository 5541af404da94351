// Runs the model.wasm beside it in Node, with the files and the exit codes of ../c/run.c.
//
//   node run.mjs STATE INPUTS [TARGETS] OUTPUTS

import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { StatusError, Stream } from "./stream.mjs";

const FAILED = 64;

/** Splits a file of raw values into arrays that are like the given one. */
function readHops(path, like) {
  const { buffer } = new Uint8Array(readFileSync(path));
  const length = buffer.byteLength / like.byteLength;
  if (!Number.isInteger(length)) throw new Error(`${path}: expected a whole number of hops`);
  const hop = (_, i) => new like.constructor(buffer, i * like.byteLength, like.length);
  return Array.from({ length }, hop);
}

function report(error, subject) {
  const isStatus = error instanceof StatusError;
  console.error(isStatus ? `${subject}: ${error.message}` : error.message);
  process.exitCode = isStatus ? error.status : FAILED;
}

function main(stream, paths) {
  const learns = stream.newTarget().length > 0;
  if (paths.length !== (learns ? 4 : 3))
    throw new Error(`usage: node run.mjs STATE INPUTS ${learns ? "TARGETS " : ""}OUTPUTS`);
  const [state] = paths;
  if (existsSync(state)) stream.restore(readFileSync(state));

  const inputs = readHops(paths[1], stream.newInput());
  const targets = learns ? readHops(paths[2], stream.newTarget()) : [];
  if (learns && targets.length !== inputs.length)
    throw new Error(`${paths[2]}: expected as many hops as the inputs have`);
  const outputs = [];
  try {
    inputs.forEach((input, i) => outputs.push(stream.step(input, targets[i])));
  } catch (error) {
    if (!(error instanceof StatusError)) throw error;
    report(error, `hop ${outputs.length}`);
  }
  writeFileSync(paths.at(-1), Buffer.concat(outputs.map((y) => new Uint8Array(y.buffer))));
  writeFileSync(`${state}.part`, stream.store(), { flush: true });
  renameSync(`${state}.part`, state);
}

const paths = process.argv.slice(2);
try {
  main(await Stream.create(readFileSync(new URL("model.wasm", import.meta.url))), paths);
} catch (error) {
  report(error, paths[0]);
}
