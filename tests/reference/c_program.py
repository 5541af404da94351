"""Builds C programs as a strict user would, and runs them under the sanitisers."""

import re
import shutil
import subprocess
from typing import NamedTuple

import numpy as np
import pytest

STRICT = ("-Wall", "-Wextra", "-pedantic", "-Werror")
SANITISERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def run(*command, stdin=b""):
    """Return what a command prints. It must succeed, and have no complaint."""
    # The leak check cannot run under a tracer, and the code has no heap.
    environment = {"ASAN_OPTIONS": "detect_leaks=0"} if len(command) == 1 else None
    result = subprocess.run(command, input=stdin, capture_output=True, env=environment)
    assert (result.returncode, result.stderr.decode(errors="replace")) == (0, "")
    return result.stdout


def build(folder, main, *sources):
    """Return the path of a program, given the text of its main file."""
    (folder / "main.c").write_text(main)
    program = folder / "program"
    run("gcc", "-std=c99", *STRICT, *SANITISERS, folder / "main.c", *sources, "-o", program, "-lm")
    return program


_CLIENT = """\
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "{name}.h"

/* Each argument has a block of its exact size, so that the sanitiser sees any access past it. */
int main(void) {{
  {prefix}_state *state = malloc(sizeof *state);
  int32_t size, status = sizeof *state;
  char *stored;
  {declarations}
  memset(state, 0xff, sizeof *state);
  fwrite(&status, sizeof status, 1, stdout);
  if (!fread(&size, sizeof size, 1, stdin)) return 1;
  if (size != {no_reset}) {prefix}_reset(state);
  stored = malloc(size > 0 ? size : 1);
  if (size > 0 && !fread(stored, size, 1, stdin)) return 1;
  status = size >= 0 ? {prefix}_restore(state, stored, size) : 0;
  for (;;) {{
    fwrite(&status, sizeof status, 1, stdout);
    fwrite(state, {macro}_STORED_SIZE, 1, stdout);
    {writes}
    if ({reads}) return 0;
    status = {prefix}_step(state, {arguments});
  }}
}}
"""
_RESET, _NO_RESET = -1, -2


class Run(NamedTuple):
    """Each list has an entry for the start, and then one for each step."""

    statuses: list[int]
    states: list[bytes]
    outputs: list[list[np.ndarray]]

    def joined(self, index=0):
        """One output of all the steps, along its time axis."""
        return np.hstack([outputs[index] for outputs in self.outputs[1:]])


class Device:
    """A program around what `to_c` has written. It knows the header, and the report's shapes."""

    def __init__(self, report):
        self.header = report.path.with_suffix(".h").read_text()
        name = report.path.stem
        prefix = name.replace("-", "_")
        macro = prefix.upper()
        self.macros = {
            k: int(n) for k, n in re.findall(rf"{macro}_(\w+) (?:= )?(\d+)", self.header)
        }
        prototype = re.search(rf"^int {prefix}_step\((.*?)\);", self.header, re.M | re.S)[1]
        types = {x: c_type for c_type, x in re.findall(r"(\w+) \*(\w+)", prototype)[1:]}
        sizes = {x: f"sizeof *{x} * {macro}_{x.upper()}_SIZE" for x in types}
        inputs, outputs = list(types)[: len(report.inputs)], list(types)[len(report.inputs) :]
        main = _CLIENT.format(
            name=name,
            prefix=prefix,
            macro=macro,
            no_reset=_NO_RESET,
            declarations="\n".join(f"{types[x]} *{x} = calloc(1, {sizes[x]});" for x in types),
            reads=" || ".join(f"!fread({x}, {sizes[x]}, 1, stdin)" for x in inputs),
            writes="\n".join(f"fwrite({x}, {sizes[x]}, 1, stdout);" for x in outputs),
            arguments=", ".join(types),
        )
        self.report = report
        self._program = build(report.path.parent, main, report.path)
        self._inputs = list(map(_read_spec, report.inputs.values()))
        fields = [("int32", ()), ("uint8", self.macros["STORED_SIZE"])]
        fields += map(_read_spec, report.outputs.values())
        self._record = np.dtype([("", *field) for field in fields])

    def __call__(self, *sequences, stored=None, reset=True):
        """Take a step for each hop or whole sequence. Each gets any input without a time axis."""
        length = self.macros.get("HOP") or self.macros["SEQUENCE_LENGTH"]
        steps = range(sequences[0].shape[1] // length)
        size = len(stored) if stored is not None else _RESET if reset else _NO_RESET
        stdin = np.int32(size).tobytes() + (stored or b"")
        for step in steps:
            for x, (dtype, shape) in zip(sequences, self._inputs, strict=True):
                hop = x if x.shape == shape else x[:, step * shape[1] : (step + 1) * shape[1]]
                stdin += hop.astype(dtype).reshape(shape).tobytes()
        stdout = run(self._program, stdin=stdin)
        assert np.frombuffer(stdout, "int32", 1) == self.report.footprint.state
        records = np.frombuffer(stdout, self._record, offset=4)
        assert len(records) == 1 + len(steps)
        statuses, states, *outputs = (records[field] for field in self._record.names)
        return Run(statuses.tolist(), list(map(bytes, states)), list(zip(*outputs, strict=True)))


def _read_spec(text):
    return text.split()[0], tuple(map(int, re.findall(r"\d+", text.partition("(")[2])))
