"""The C generator on small ONNX graphs, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from reference import c_program
from reference.onnx_graphs import FAILED, Graph, compiled, generate

from keras_rnnbook.export.c import generator

pytestmark = c_program.needs_gcc


def assert_agrees(graph, outputs, folder, state=(), feeds=({},)):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(graph.model(outputs).SerializeToString(), options)
    operators = {name: node.op_type for node in graph.nodes for name in node.output}
    run = compiled(graph, outputs, folder, state)
    for feed in feeds:
        status, arrays = run(feed)
        assert status == 0
        truth = session.run(None, graph.inputs | feed)
        for i, (actual, expected) in enumerate(zip(arrays, truth, strict=True)):
            label = f"output {i}, {operators[outputs[i]]}"
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, 1e-5, 1e-5, err_msg=label)
            else:
                np.testing.assert_array_equal(actual, expected, label)
    return run


def floats(g):
    x, row, unit = g.normal(2, 3, 5), g.normal(5), g.input([-0.9, -0.2, 0, 0.4, 0.8], "float32")
    edges = g.input([-np.inf, -100, -2.5, -0.0, 0.5, 1.5, 20, np.inf, np.nan], "float32")
    positive = g.Add(g.Abs(x), 1.0)
    anywhere = "Abs Neg Ceil Floor Round Exp Tanh Sigmoid Erf Atan Relu Softplus Elu Selu IsNaN"
    return [
        *(getattr(g, name)(y) for name in anywhere.split() for y in (x, edges)),
        *(f(x) for f in (g.Sin, g.Cos, g.Sinh, g.Cosh, g.Asinh, g.Softsign, g.Sign, g.HardSwish)),
        *(f(unit) for f in (g.Asin, g.Acos, g.Atanh, g.Tan, g.Sign)),
        *(f(positive) for f in (g.Log, g.Sqrt, g.Acosh, g.Reciprocal)),
        *(f(x, row) for f in (g.Add, g.Sub, g.Mul, g.Div, g.Max, g.Min, g.PRelu, g.Less)),
        *(g.Pow(positive, power) for power in (2.0, 3.0, -1.0, 0.5, row)),
        g.IsInf(edges),
        g.IsInf(edges, detect_negative=0),
        g.Max(edges, 0.0, 1.0),
        g.Sum(x, row, 2.0),
        g.Mod(x, row, fmod=1),
        g.Clip(x, -0.5, 0.3),
        g.Clip(x, "", 0.3),
        g.LeakyRelu(x, alpha=0.3),
        g.HardSigmoid(x, alpha=0.4, beta=0.1),
        g.Where(g.Greater(x, 0.0), row, np.nan),
        g.BatchNormalization(x, *g.weights(3, 3), abs(g.weights(3)), epsilon=0.1),
        g.Tanh(g.Exp(g.Cast(x, to=TensorProto.DOUBLE))),
    ]


def integers(g):
    a = g.input([-7, -1, 0, 5, 7, 2**31 - 1, -(2**31) + 1], "int32")
    b = g.input([2, -3, 4, -5, -2, 2, 3], "int32")
    wide, byte = g.input([2**62, -(2**63), 3], "int64"), g.input([0, 200, 255], "uint8")
    p, q = g.Less(a, b), g.Greater(b, np.int32(0))
    comparisons = g.Equal, g.LessOrEqual, g.GreaterOrEqual
    dtypes = TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT64, TensorProto.INT8
    return [
        *(f(a, b) for f in (g.Add, g.Sub, g.Mul, g.Div, g.Mod, g.Max, g.Min, *comparisons)),
        *(f(x) for f in (g.Abs, g.Neg, g.Sign) for x in (a, wide)),
        *(f(p, q) for f in (g.And, g.Or, g.Xor, g.Equal)),
        *(g.Cast(a, to=dtype) for dtype in dtypes),
        g.Not(p),
        g.Mod(a, b, fmod=1),
        g.Mul(wide, wide),
        g.Pow(b, np.int32(3)),
        g.Add(byte, byte),
        g.Cast(g.input([-2.7, -0.5, 3.9], "float32"), to=TensorProto.INT32),
        # Each of these has the same result for every value of its dtype.
        g.Less(byte, np.uint8(0)),
        g.LessOrEqual(byte, np.uint8(255)),
        g.Max(byte, np.uint8(0)),
        g.Sign(byte),
        g.Equal(a, a),
        g.Min(a, a),
    ]


def reductions(g):
    x, long = g.normal(2, 3, 4), g.normal(3, 75)
    ties = g.input([[1, 3, 3, 0, 1], [2, 2, 2, 2, 2]], "float32")
    kinds = g.ReduceMax, g.ReduceMin, g.ReduceMean, g.ReduceProd, g.ReduceL2, g.ReduceSumSquare
    kinds += g.ReduceL1, g.ReduceLogSumExp
    return [
        *(f(x, axes=axes, keepdims=len(axes) - 1) for f in kinds for axes in ([-1], [0, 1])),
        *(f(long, axes=[1]) for f in (g.ReduceMax, g.ReduceMean)),
        *(f(y, axis=axis) for f in (g.ArgMax, g.ArgMin) for y in (x, ties) for axis in (0, -1)),
        *(f(g.Mul(x, 60.0), axis=axis) for f in (g.Softmax, g.LogSoftmax) for axis in (1, -1)),
        *(g.CumSum(x, 1, exclusive=e, reverse=r) for e in (0, 1) for r in (0, 1)),
        g.CumSum(long, -1),
        g.ReduceSum(x),
        g.ReduceSum(x, [0, 2], keepdims=0),
        g.GlobalAveragePool(x),
        g.GlobalMaxPool(x),
        *g.TopK(x, [2], axis=1, results=2),
        *g.TopK(ties, [5], results=2),
        *g.TopK(ties, [3], largest=0, results=2),
        *g.TopK(g.Cast(ties, to=TensorProto.INT32), [2], results=2),
    ]


def layouts(g):
    x, y = g.normal(2, 3, 4), g.normal(2, 1, 4)
    joined = g.Concat(x, g.Tanh(y), g.weights(2, 2, 4), axis=1)
    return [
        joined,
        g.Exp(g.Transpose(joined, perm=[2, 0, 1])),
        g.Slice(joined, [4, -1], [0, -9], [1, 2], [-2, -1]),
        *g.Split(x, [1, 3], axis=2, results=2),
        *(g.Pad(x, [0, 1, 2, 0, 0, 1], mode=mode) for mode in ("constant", "edge", "reflect")),
        g.Pad(x, [0, -1, 1, 0, 1, -2], 3.0),
        g.Reshape(g.Transpose(x), [0, -1]),
        g.Expand(y, [3, 1, 2, 1]),
        g.Tile(y, [1, 2, 3]),
        g.Unsqueeze(g.Squeeze(y, [1]), [0, -1]),
        g.Flatten(x, axis=2),
        g.Gather(x, [[3, 0], [-1, 1]], axis=2),
        g.ReverseSequence(x, [2, 3], batch_axis=0, time_axis=1),
        g.ScatterND(x, [[1, 2], [0, 0]], g.normal(2, 4)),
        g.Add(g.ConstantOfShape(g.Shape(x)), y),
        g.Concat(g.Slice(x, [0], [0], [1]), y, axis=1),
        g.Trilu(x, upper=0),
        g.Trilu(x, 1),
    ]


def run_time_indices(g):
    x, ids = g.normal(3, 4, 5), g.input([[2, -1], [0, -3]])
    along = g.input(g.random.integers(-4, 4, (3, 2, 5)))
    rows, lengths = g.input([[2, 1], [0, -1]]), g.input([4, 1, 3])
    return [
        *(g.Gather(table, ids, axis=axis) for table in (x, g.weights(3, 4)) for axis in (0, -1)),
        g.Gather(g.Transpose(x), g.input(2, "int32"), axis=1),
        g.Gather(x, g.ArgMax(g.normal(2, 4), axis=1), axis=1),
        g.GatherElements(x, along, axis=1),
        g.GatherElements(x, g.input([[[4, 0]], [[1, -2]]]), axis=-1),
        g.GatherND(x, rows),
        g.GatherND(x, g.input([[3], [0], [1]]), batch_dims=1),
        g.ScatterND(x, rows, g.normal(2, 5)),
        g.ScatterND(x, g.input([[1], [2], [1]]), g.normal(3, 4, 5), reduction="add"),
        g.ScatterND(x, [[1], [2], [1]], g.normal(3, 4, 5), reduction="add"),
        g.ReverseSequence(x, lengths, batch_axis=0, time_axis=1),
        g.ReverseSequence(g.Transpose(x, perm=[1, 0, 2]), lengths),
    ]


def products(g):
    # The sizes lie on both sides of a tile's.
    sizes = (1, 3, 2), (1, 40, 70), (5, 7, 33), (9, 9, 16), (2, 1, 20)
    left, image = g.normal(2, 3, 4), g.normal(1, 4, 6, 5)
    return [
        *(g.MatMul(g.normal(m, k), f(k, n)) for m, k, n in sizes for f in (g.normal, g.weights)),
        g.MatMul(g.weights(5, 3), g.normal(2, 3, 17)),
        g.MatMul(g.normal(2, 1, 3, 4), g.normal(3, 4, 18)),
        g.MatMul(left, g.normal(4)),
        g.MatMul(g.normal(3), left),
        g.Gemm(g.normal(3, 2), g.normal(20, 3), g.normal(20), transA=1, transB=1, alpha=0.5),
        g.Gemm(g.normal(2, 3), g.weights(3, 2), g.weights(1, 2), beta=2.0),
        g.Einsum(left, g.normal(2, 4, 3), equation="bij,bjk->kbi"),
        g.Einsum(left, g.weights(4, 2, 3), equation="...c,cde->...de"),
        g.Einsum(left, equation="abc->ca"),
        g.Conv(left, g.weights(5, 3, 2), g.weights(5), pads=[1, 0], dilations=[2]),
        g.Conv(image, g.weights(6, 2, 3, 2), group=2, strides=[2, 1], auto_pad="SAME_UPPER"),
        g.Conv(image, g.normal(17, 4, 2, 2), auto_pad="SAME_LOWER"),
        g.ConvTranspose(left, g.weights(3, 2, 3), g.weights(2), strides=[2], pads=[0, 1]),
        g.ConvTranspose(image, g.weights(4, 2, 3, 2), strides=[2, 3], output_shape=[12, 14]),
        g.ConvTranspose(left, g.weights(3, 2, 2), dilations=[2], strides=[3], output_padding=[1]),
        g.MaxPool(image, kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 1, 1]),
        *(g.AveragePool(left, kernel_shape=[3], pads=[1, 1], count_include_pad=i) for i in (0, 1)),
    ]


def quantised(g):
    def levels(*shape):
        return g.random.integers(0, 256, shape, "uint8")

    x, zero = g.normal(3, 40), np.uint8(128)
    rounded = g.QuantizeLinear(x, 0.01, zero)
    return [
        rounded,
        g.QuantizeLinear(x, np.float32([0.1, 0.02, 1]), np.int8([0, -5, 9]), axis=0),
        g.DequantizeLinear(rounded, 0.01, zero),
        g.MatMulInteger(rounded, levels(40, 19), zero, zero),
        g.MatMulInteger(rounded, levels(40, 3)),
        g.MatMulInteger(rounded, g.input(levels(40, 2)), np.uint8(3), np.uint8(250)),
    ]


def loops(g):
    x, matrix = g.normal(4, 3), g.weights(3, 3)

    def recur(i, go, h):
        h = g.Tanh(g.Add(g.MatMul(h, matrix), g.Gather(x, i)))
        return go, h, g.Neg(h)

    def nested(i, go, h):
        return go, g.loop(3, lambda j, go, y: (go, g.Add(g.Sin(y), h)), g.Cos(h))

    def alternate(i, go, h):
        is_even = g.Equal(g.Mod(i, 2), 0)
        return go, g.branch(is_even, lambda: [g.MatMul(h, matrix)], lambda: [h])

    return [
        *g.loop(4, recur, g.normal(3), results=2),
        *g.loop(3, lambda i, go, a, b: (go, b, g.Add(a, b)), x, g.Exp(x), results=2),
        *g.loop(3, lambda i, go, a, b: (go, b, a), x, g.Exp(x), results=2),
        g.loop(99, lambda i, go, h: (g.Less(i, 2), g.Add(h, x)), x),
        g.loop(0, lambda i, go, h: (go, g.Exp(h)), x),
        g.loop(3, lambda i, go, h: (go, g.Add(g.Transpose(h), matrix)), g.normal(3, 3)),
        g.loop(2, nested, x),
        g.loop(3, alternate, x),
    ]


GROUPS = floats, integers, reductions, layouts, run_time_indices, products, quantised, loops


@pytest.mark.parametrize("outputs_of", GROUPS)
def test_operators_agree_with_onnx_runtime(outputs_of, tmp_path):
    graph = Graph()
    assert_agrees(graph, outputs_of(graph), tmp_path)


@pytest.mark.parametrize("size", [3, 40])
def test_branches_and_a_state_that_is_replaced_in_place(size, tmp_path):
    g = Graph()
    flag, x = g.input(True), g.normal(size, size)
    state = a, b, c, d, e = [g.normal(size, size) for _ in range(5)]
    first, second = g.branch(flag, lambda: [g.MatMul(x, c), d], lambda: [c, g.Exp(x)], results=2)
    cheap = g.branch(flag, lambda: [g.Add(a, x)], lambda: [g.Neg(b)])
    shifted = g.Concat(g.Slice(x, [0], [1]), g.Slice(e, [0], [-1]), axis=0)
    outputs = [cheap, g.Identity(c), g.Identity(b), g.Transpose(a), first, second]
    outputs.append(g.Where(flag, shifted, e))
    assert_agrees(g, outputs, tmp_path, state, [{}, {flag: np.array(False)}])


def test_an_index_outside_its_table_fails_and_writes_nothing(tmp_path):
    g = Graph()
    flag, index, inner, row = g.input(False), g.input(1), g.input(99), g.input([[0]])
    length, state = g.input([2]), g.normal(4)
    guarded = g.branch(flag, lambda: [g.Gather(state, inner)], lambda: [g.Gather(state, 0)])
    backwards = g.ReverseSequence(g.Unsqueeze(state, [1]), length)
    changed = g.ScatterND(g.Add(state, g.Gather(state, index)), row, np.float32([5]))
    run = assert_agrees(g, [guarded, backwards, changed], tmp_path, [state])
    faults = [(index, 4), (index, -5), (index, 2**32), (index, -(2**63)), (flag, True)]
    for name, value in [*faults, (row, [[4]]), (length, [5]), (length, [-1])]:
        status, (*outputs, after) = run({name: np.array(value)})
        assert status == FAILED
        assert not any(y.any() for y in outputs)
        np.testing.assert_array_equal(after, g.inputs[state])


def test_float16_is_rounded_as_such_and_held_in_float32(tmp_path):
    g = Graph()
    edges = [0, 2**-25, 1 + 2**-11, 1 + 3 * 2**-11, 2 - 1e-7, 65519, -65520, np.inf, np.nan]
    x = np.float32([*edges, *g.weights(500) * np.logspace(-9, 6, 500)])
    output = g.Cast(g.input(x), to=TensorProto.FLOAT16)
    _, (actual,) = compiled(g, [output], tmp_path)({})
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(actual, x.astype("float16").astype("float32"), strict=True)


def test_what_c_leaves_undefined_does_not_happen(tmp_path):
    g = Graph()
    x, least = g.input([np.nan, np.inf, -3e30, 2], "float32"), g.input([-(2**63)] * 2)
    outputs = [
        g.Cast(x, to=TensorProto.INT32),
        g.Div(least, g.input([-1, 0])),
        g.ArgMax(x),
        g.TopK(x, [4], results=2)[1],
    ]
    status, arrays = compiled(g, outputs, tmp_path)({})
    expected = [[-(2**31)] * 3 + [2], [-(2**63), 0], [0], [0, 1, 3, 2]]
    assert (status, [y.tolist() for y in arrays]) == (0, expected)


@pytest.mark.parametrize(
    ("output_of", "message"),
    [
        (lambda g, x: g.Det(x), "the operator Det"),
        (lambda g, x: g.NonZero(x), "the operator NonZero"),
        (lambda g, x: g.RandomUniform(shape=[2]), "the operator RandomUniform"),
        (lambda g, x: g.Slice(x, [0], g.input([1])), "Slice"),
        (lambda g, x: g.Einsum(x, equation="ii->i"), "Einsum with the equation ii->i"),
        (lambda g, x: g.Cast(x, to=TensorProto.STRING), "text"),
        (lambda g, x: g.TopK(g.normal(5000), [1], results=2)[0], "TopK on more than"),
        (lambda g, x: g.loop(g.input(3), lambda i, go, h: (go, h), x), "a loop's iterations"),
        (
            lambda g, x: g.loop(2, lambda i, go, h: (go, g.Concat(h, h, axis=0)), x),
            "change their shape",
        ),
        (
            lambda g, x: g.branch(g.input(True), lambda: [x], lambda: [g.Flatten(x, axis=0)]),
            "different shapes",
        ),
    ],
)
def test_what_has_no_code_is_refused_by_name(output_of, message):
    g = Graph()
    output = output_of(g, g.normal(2, 2))
    with pytest.raises(generator.UnsupportedError, match=message):
        generate(g, [output])
