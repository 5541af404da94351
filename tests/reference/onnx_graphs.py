"""Builds small ONNX graphs, and runs the C that the generator writes for them."""

import math
from contextlib import contextmanager
from itertools import count

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from keras_rnnbook.export.c import generator
from keras_rnnbook.export.c.generator import Argument, c_type
from reference import c_program

FAILED = 7
MAIN = """\
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
{definitions}
static struct {{ int unused; {members} }} memory, *state = &memory;
{arrays}
static int step(void) {{
  (void)state;
  {body}
  return 0;
}}
int main(void) {{
  int32_t status;
  if ({reads}) return 1;
  status = step();
  fwrite(&status, sizeof status, 1, stdout);
  {writes}
  return 0;
}}
"""


class Graph:
    """`graph.Add(a, b)` adds a node. An operand is a name, or else the values of a constant."""

    def __init__(self):
        self.inputs, self.nodes, self.constants = {}, [], []
        self.random = np.random.default_rng(0)
        self.names = (f"n{i}" for i in count())

    def input(self, values, dtype=None):
        self.inputs[name := next(self.names)] = np.asarray(values, dtype)
        return name

    def weights(self, *shape):
        return self.random.normal(size=shape).astype("float32")

    def normal(self, *shape):
        return self.input(self.weights(*shape))

    def name_of(self, operand):
        if isinstance(operand, str):
            return operand
        values = np.float32(operand) if isinstance(operand, float) else operand
        self.constants.append(numpy_helper.from_array(np.asarray(values), next(self.names)))
        return self.constants[-1].name

    def __getattr__(self, operator):
        def add(*operands, results=1, **attributes):
            inputs = list(map(self.name_of, operands))
            outputs = [next(self.names) for _ in range(results)]
            self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
            return outputs[0] if results == 1 else outputs

        return add

    @contextmanager
    def own_nodes(self):
        outer, self.nodes = self.nodes, []
        yield
        self.nodes = outer

    def subgraph(self, function, *dtypes):
        """The graph of a branch or of a loop's body. A loop's first two variables are scalars."""
        inputs = [
            helper.make_tensor_value_info(next(self.names), dtype, [] if i < 2 else None)
            for i, dtype in enumerate(dtypes)
        ]
        with self.own_nodes():
            outputs = [self.Identity(y) for y in function(*(x.name for x in inputs))]
            outputs = list(map(helper.make_empty_tensor_value_info, outputs))
            return helper.make_graph(self.nodes, next(self.names), inputs, outputs)

    def branch(self, condition, if_true, if_false, results=1):
        branches = {"then_branch": self.subgraph(if_true), "else_branch": self.subgraph(if_false)}
        return self.If(condition, results=results, **branches)

    def loop(self, limit, body, *initial, results=1):
        dtypes = TensorProto.INT64, TensorProto.BOOL, *[TensorProto.FLOAT] * len(initial)
        return self.Loop(limit, True, *initial, body=self.subgraph(body, *dtypes), results=results)

    def model(self, outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.inputs.items()
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self.nodes, "test", inputs, outputs, self.constants)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def generate(graph, outputs, state=()):
    """`state` names the last inputs, which the last outputs replace."""
    arguments = [Argument(name, x.dtype, x.shape) for name, x in graph.inputs.items()]
    cut = len(arguments) - len(state)
    locations = [f"y{i}" for i in range(len(outputs) - len(state))]
    return generator.generate_function(
        graph.model(outputs), arguments[:cut], locations, arguments[cut:], lambda _: str(FAILED)
    )


def compiled(graph, outputs, folder, state=()):
    """Return a function from some changed inputs to the status, and the outputs and the state."""
    function = generate(graph, outputs, state)
    inputs = {name: Argument(name, x.dtype, x.shape) for name, x in graph.inputs.items()}
    results = [*function.outputs, *map(inputs.get, state)]
    main = MAIN.format(
        definitions="\n".join(function.definitions),
        members="".join(f"{c_type(d)} {x}[{n}];" for x, (d, n) in function.workspace.items()),
        arrays="\n".join(
            f"static {c_type(x.dtype)} {x.location}[{math.prod(x.shape)}];"
            for x in [*inputs.values(), *function.outputs]
        ),
        body="\n".join(function.body),
        reads=" || ".join(f"!fread({x}, sizeof {x}, 1, stdin)" for x in inputs),
        writes="\n".join(f"fwrite({x}, sizeof {x}, 1, stdout);" for x, *_ in results),
    )
    program = c_program.build(folder, main)
    record = np.dtype([("", "int32"), *(("", x.dtype, x.shape) for x in results)])

    def run(changed):
        stdin = b"".join(x.tobytes() for x in (graph.inputs | changed).values())
        status, *arrays = np.frombuffer(c_program.run(program, stdin=stdin), record)[0]
        return status, arrays

    return run
