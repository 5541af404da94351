"""Loops, conditions and tensor lists, run in ONNX Runtime against TensorFlow."""

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

from keras_rnnbook.export.onnx import converter
from keras_rnnbook.export.onnx.native import NativeNodes
from keras_rnnbook.export.report import ExportError
from keras_rnnbook.ops import scan

X = np.random.default_rng(0).normal(size=(5, 3))


def convert(function, num_steps=None, opset=17):
    """Convert a function of a float64 sequence `x` and an int32 scalar `n`."""
    inputs = {"x": tf.TensorSpec((num_steps, 3), tf.float64), "n": tf.TensorSpec((), tf.int32)}
    num_outputs = len(
        tf.function(function, autograph=False).get_concrete_function(*inputs.values()).outputs
    )
    traced = converter.trace(function, inputs, [f"y{i}" for i in range(num_outputs)])
    return converter.convert(traced, opset, NativeNodes())


def assert_agrees(model, function, counts=(0, 2, 5)):
    onnx.checker.check_model(model)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    reference = tf.function(function, autograph=False)
    for n in counts:
        actual = session.run(None, {"x": X, "n": np.array(n, np.int32)})
        for y, expected in zip(actual, reference(tf.constant(X), tf.constant(n)), strict=True):
            assert (y.shape, y.dtype) == (expected.shape, expected.dtype.as_numpy_dtype)
            np.testing.assert_allclose(y, expected.numpy(), rtol=1e-12)


def operators(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


def running_sum(total, x):
    return total + x, [total + x]


def scans(x, n):
    start = tf.zeros(3, x.dtype)
    options = [
        {"length": n},
        {"reverse": True},
        {"length": n, "reverse": True},
        {"length": n, "leading": [x[0]]},
    ]
    return tf.nest.flatten([scan(running_sum, start, x, [x.dtype], **given) for given in options])


def nested_loops(x, n):
    def outer(carry, row):
        def inner(total, value):
            total += tf.cond(total > 0, lambda: -value, lambda: 2 * value)
            return total, [total, total > 0]

        total, count = carry
        total, (totals, signs) = scan(inner, total, row, [x.dtype, tf.bool], length=count % 4)
        return (total, count + 1), [
            tf.ensure_shape(totals, [3]),
            tf.ensure_shape(signs, [3]),
            count,
        ]

    start = tf.constant(0.5, x.dtype), n
    return tf.nest.flatten(scan(outer, start, x, [x.dtype, tf.bool, tf.int32], length=n))


def other_dtypes(x, n):
    results = []
    for values in x, x > 0, tf.cast(9 * x, tf.int32), tf.cast(9 * x, tf.int64):
        joined = tf.concat([values, values[:n]], 0)
        chosen = tf.gather(joined, tf.range(n) + 1)
        results += [
            chosen,
            tf.where(x[:n] > 0.5, chosen, values[:n]),
            tf.pad(values, [[n, 0], [0, 0]]),
        ]
    reductions = tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.cumsum
    results += [reduce(x, axis=0) for reduce in reductions]
    results += [
        tf.sqrt(abs(x)),
        tf.math.rsqrt(x * x),
        tf.maximum(x, 0.1),
        tf.clip_by_value(x, -1, 1),
    ]
    results += [x**3, tf.exp(x), tf.sign(x), tf.floor(x), tf.math.is_nan(x), tf.equal(x, x[0])]
    return results


def arrays(x, n):
    def overwrite(i, array):
        return i + 1, array.write(0, x[i])

    def append_twice(i, array):
        return i + 1, array.write(2 * i, x[i]).write(2 * i + 1, -x[i])

    def fill(body, **options):
        array = tf.TensorArray(x.dtype, element_shape=[3], **options)
        return tf.while_loop(lambda i, _: i < n, body, (0, array))[1]

    grown = fill(append_twice, size=1, dynamic_size=True)
    return [fill(overwrite, size=1).read(0), grown.stack(), grown.size(), tf.map_fn(tf.square, x)]


def lengths_within_loops(x, n):
    def fill(condition, place):
        def body(i, array):
            return i + 1, array.write(place(i, array), x[i] * tf.cast(array.size(), x.dtype))

        array = tf.TensorArray(x.dtype, 0, dynamic_size=True, element_shape=[3]).write(0, x[4])
        return tf.while_loop(condition, body, (0, array))[1].stack()

    appended = fill(lambda _, array: array.size() <= n, lambda _, array: array.size())
    # Only the first of these writes makes the list longer.
    backwards = fill(lambda i, array: (i < n) & (i < array.size()), lambda i, _: n - i)
    return [appended, backwards]


def ragged_rows(x, n):
    """Rows of unequal lengths, of which one may be empty, are read and made by `tf.map_fn`."""
    rows = tf.RaggedTensor.from_row_splits(x, tf.stack([0, n, 5]), validate=False)
    sums = tf.map_fn(lambda row: tf.reduce_sum(row, 0), rows, fn_output_signature=x.dtype)
    spec = tf.RaggedTensorSpec([None, 3], x.dtype, ragged_rank=0)
    tails = tf.map_fn(lambda row: 2 * row[1:], rows, fn_output_signature=spec)
    heads = tf.map_fn(lambda i: x[: i + n], tf.range(3), fn_output_signature=spec)
    values = [tf.ensure_shape(y, [None, 3]) for y in (sums, tails.values, heads.values)]
    return [*values, *(tf.ensure_shape(y.row_splits, [None]) for y in (tails, heads))]


@pytest.mark.parametrize(
    "function", [scans, nested_loops, other_dtypes, arrays, lengths_within_loops, ragged_rows]
)
@pytest.mark.parametrize("num_steps", [None, len(X)])
def test_a_function_gives_tensorflows_values_for_any_trip_count(function, num_steps):
    assert_agrees(convert(function, num_steps, opset=18 if num_steps else 13), function)


@pytest.mark.parametrize("num_steps", [None, len(X)])
def test_a_list_that_a_loop_fills_in_order_is_the_loops_own_output(num_steps):
    def function(x, n):
        _, (sums,) = scan(running_sum, x[0], x, [x.dtype])
        return [sums, tf.map_fn(tf.square, x)]

    assert "ScatterElements" not in operators(convert(function, num_steps).graph)


def test_the_results_of_loops_and_conditions_that_no_output_needs_are_pruned():
    def function(x, n):
        def body(carry, row):
            kept, feeding, unused = carry
            row, extra = tf.cond(n > 2, lambda: (row, tf.exp(row)), lambda: (-row, row))
            inner, _ = scan(lambda total, value: (total + tf.sin(value), []), unused[0], row)
            return (kept + feeding, feeding + row, unused + inner + extra), [tf.tanh(row)]

        (kept, _, _), _ = scan(body, (x[0], x[1], tf.cos(x[2])), x, [x.dtype])
        return [kept]

    model = convert(function)
    used = list(operators(model.graph))
    assert used.count("Loop") == 1
    assert not {"Exp", "Sin", "Cos", "Tanh"}.intersection(used)
    assert_agrees(model, function)


def test_variables_and_captured_tensors_become_constants():
    table = tf.constant(np.arange(300.0).reshape(100, 3))
    variable = tf.Variable(X)
    calls = tf.Variable(0)

    def function(x, n):
        calls.assign_add(1)
        total, _ = scan(lambda total, i: (total + tf.gather(variable, i), []), x[0], tf.range(n))
        return [total + tf.gather(table, n)]

    for each in function, lambda x, n: [tf.gather(table, n)]:
        model = convert(each)
        assert [value.name for value in model.graph.input] == ["x", "n"]
        assert_agrees(model, each)


def test_an_output_may_be_an_input_a_constant_or_another_output():
    def function(x, n):
        doubled = 2 * x
        return [
            x,
            tf.constant([1, 2]),
            doubled,
            doubled,
            2 * x,
            *tf.cond(n > 0, lambda: (x, x), lambda: (doubled, doubled)),
        ]

    assert_agrees(convert(function), function)


def test_a_loop_variable_may_grow():
    def function(x, n):
        def body(i, rows):
            return i + 1, tf.concat([rows, tf.reshape(x[i], [1, 3])], 0)

        shapes = tf.TensorShape([]), tf.TensorShape([None, 3])
        return [tf.while_loop(lambda i, _: i < n, body, (0, tf.zeros((1, 3), x.dtype)), shapes)[1]]

    assert_agrees(convert(function), function)


def test_a_list_that_is_read_in_the_loop_that_writes_it_is_refused():
    def function(x, n):
        def body(i, array):
            return i + 1, array.write(i + 1, array.read(i) + x[i])

        array = tf.TensorArray(x.dtype, n + 1, clear_after_read=False).write(0, x[0])
        return [tf.while_loop(lambda i, _: i < n, body, (0, array))[1].stack()]

    with pytest.raises(ValueError, match="TensorArray"):
        convert(function)


def test_so_is_one_that_the_loops_condition_reads():
    def function(x, n):
        def goes_on(i, array):
            return (i < n) & (array.read(0)[0] < 9)

        array = tf.TensorArray(x.dtype, n + 1, clear_after_read=False).write(0, x[0])
        return [tf.while_loop(goes_on, lambda i, a: (i + 1, a.write(i, x[i])), (0, array))[0]]

    with pytest.raises(ValueError, match="TensorArray"):
        convert(function)


@pytest.mark.parametrize("factor", [tf.constant, tf.Variable])
def test_a_lookup_table_is_named_as_what_onnx_lacks(factor):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [3, 4]), 0)
    factor = factor(2.0, dtype=tf.float64)
    with pytest.raises(ExportError, match=r"no operator for.*LookupTableFind"):
        convert(lambda x, n: [x * factor, table.lookup(n)])
