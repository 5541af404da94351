"""What the library relies on in private Keras and TensorFlow. An upgrade should fail here first."""

import gc
import inspect
from collections import OrderedDict

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference.tools import assert_close, normal, randomise
from reference.user_cells import LeakyCell

import keras_rnnbook as rb
from keras_rnnbook import _compat


def two_outputs():
    x = keras.Input((None, 2), name="x")
    h = keras.layers.Dense(3, name="first")(x)
    return rb.Model(x, [h, keras.layers.Dense(2, "softmax", name="second")(h)])


def test_a_mask_that_we_set_is_one_that_keras_reads():
    x = _compat.set_mask(tf.constant([[[1.0], [5.0]]]), tf.constant([[True, False]]))
    assert keras.layers.GlobalAveragePooling1D()(x).numpy().tolist() == [[1.0]]
    assert _compat.get_mask(keras.layers.Masking(5.0)(x + 0)).numpy().tolist() == [[True, False]]


def test_logits_follow_a_prediction():
    y = _compat.map_prediction(tf.identity, keras.activations.softmax(tf.constant([[0.0, 50.0]])))
    loss = keras.losses.sparse_categorical_crossentropy(tf.constant([0]), y)
    assert float(loss[0]) == pytest.approx(50)


def test_the_graph_is_listed_in_order():
    names = [node.operation.name for node in _compat.nodes(_compat.graph_of(two_outputs()))]
    assert names == ["first", "second"]
    assert _compat.graph_of(keras.layers.Dense(1)) is None


def test_an_unnamed_input_goes_by_the_name_of_its_layer():
    layer = keras.layers.InputLayer((2,))
    assert _compat.input_name(layer.output) == layer.name


def test_the_ends_of_a_graph_keep_their_structure():
    x = {"b": keras.Input((1,), name="b"), "a": keras.Input((2,), name="a")}
    graph = _compat.graph_of(keras.Model(x, [y := keras.layers.Dense(1)(x["a"]) + x["b"]]))
    assert isinstance(graph, _compat.Functional)
    assert _compat.input_structure(graph)["b"] is x["b"]
    assert _compat.output_structure(graph) is y


def test_we_know_whether_a_graph_keeps_a_layers_mode():
    x = keras.Input((100,))
    model = keras.Model(x, keras.layers.Dropout(0.5)(x, training=False))
    assert np.all(model(np.ones((1, 100)), training=True)) == _compat.GRAPHS_KEEP_TRAINING_ARGUMENT


def test_layers_are_found_within_layers_with_their_built_shapes():
    outer = keras.layers.TimeDistributed(inner := keras.layers.RNN(cell := LeakyCell()))
    assert _compat.children(outer) == [inner]
    assert _compat.sublayers(outer, include_self=True) == [outer, inner, cell]
    cell.build((None, 5))
    assert _compat.built_shapes(cell) == [(None, 5)]


def test_a_clone_needs_no_registered_classes():
    layer = randomise(rb.layers.RNN(LeakyCell()), 3)
    assert _compat.custom_objects(layer) == {"LeakyCell": LeakyCell}
    copy = _compat.clone_layer(layer, name="other")
    assert (copy.name, type(copy.cell)) == ("other", LeakyCell)
    assert not set(map(id, copy.weights)) & set(map(id, layer.weights))


def test_shallow_copies_share_weights_and_nothing_that_is_changed():
    model, copies, x = two_outputs(), _compat.ShallowCopier(), tf.ones((1, 2, 2))
    before, first = model(x), model.get_layer("first")
    copies(first).activation = tf.negative
    assert copies(first).kernel is first.kernel
    assert_close(copies(model)(x)[0], -before[0])
    assert_close(model(x), before, 0)


def test_what_a_holder_holds_is_not_saved_with_its_layer():
    layer, other = keras.layers.Identity(), randomise(keras.layers.Dense(1), 1)
    layer.untracked, layer.cache = _compat.Untracked([other]), _compat.Cache()
    assert layer.cache.get(0, lambda: other) is layer.cache.get(0, lambda: None) is other
    assert layer.weights == []


def test_variables_are_read_in_the_compute_dtype():
    layer = randomise(keras.layers.Dense(1, dtype="mixed_float16"), 1)
    with _compat.autocast(layer):
        assert (layer.kernel + 0).dtype == "float16"


STOCK = "Adadelta Adafactor Adagrad Adam AdamW Adamax Ftrl Lamb Lion Muon Nadam RMSprop SGD"


@pytest.mark.parametrize("name", STOCK.split())
def test_a_stateless_optimiser_gives_what_the_real_one_does(name):
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    optimizer = getattr(keras.optimizers, name)(rate, weight_decay=0.1, clipnorm=1, use_ema=True)
    weights = randomise(keras.layers.Dense(3, bias_constraint="non_neg"), 2).weights
    optimizer.build(weights)
    apply = tf.function(_compat.stateless_apply(optimizer, weights, weights), autograph=False)
    state = [[tf.identity(v) for v in part] for part in (weights, optimizer.variables)]
    for seed in range(3):
        gradients = [tf.constant(normal(*w.shape, seed=seed, dtype=w.dtype)) for w in weights]
        state = apply(*state, gradients)
        assert optimizer.iterations == seed
        optimizer.apply(gradients, weights)
        assert_close(state, [weights, optimizer.variables], 1e-6)


def test_functions_of_one_body_are_not_taken_for_one_that_retraces(caplog):
    def body(x):
        return -x

    assert [int(_compat.function(body)(tf.constant(i))) for i in range(7)] == [*range(0, -7, -1)]
    assert "retracing" not in caplog.text


def test_a_flat_function_takes_and_gives_flat_tensors_and_reads_variables_afresh():
    offset, spec = tf.Variable(1.0), tf.TensorSpec(())
    run = _compat.trace_flat(lambda pair: {"y": pair[0] - pair[1] + offset}, [[spec, spec]], True)
    offset.assign(10.0)
    assert float(run(tf.constant(5.0), tf.constant(2.0))[0]) == 13


def test_values_that_were_read_together_outlast_a_write_under_xla():
    weight, count = tf.Variable([1.0, 2.0]), tf.Variable(3, dtype=tf.int64)
    with tf.distribute.MirroredStrategy(["/cpu:0"]).scope():
        mirrored = tf.Variable(4.0)
    read = _compat.variable_reader([weight, count, mirrored])
    before = read()
    _compat.trace_flat(lambda: [weight.assign_add([1, 1]), count.assign_add(1)], [], True)()
    assert [x.numpy().tolist() for x in before] == [[1, 2], 3, 4]
    assert [x.numpy().tolist() for x in read()] == [[2, 3], 4, 4]


@pytest.mark.parametrize("looping", [False, True])
def test_a_serial_flat_function_takes_arrays_outlives_its_trace_and_reports_errors(looping):
    def body(x, flag):
        tf.raw_ops.Assert(condition=flag, data=["refused"])
        return tf.while_loop(lambda y: y[0] < 10, lambda y: [2 * y], [x]) if looping else 16 * x

    run = _compat.trace_flat(body, [tf.TensorSpec([2]), tf.TensorSpec([], tf.bool)], serial=True)
    gc.collect()
    strided = np.arange(1, 5, dtype="float32")[::2]
    assert run(strided, np.array(True))[0].numpy().tolist() == [16, 48]
    with pytest.raises(tf.errors.InvalidArgumentError, match="refused"):
        run(strided, np.array(False))


def test_a_cached_trace_is_the_one_for_these_names_shapes_and_types():
    def body(data):
        traces.append(None)
        x, y = data
        return {"y": tf.cast(x["b"] - 2 * x.get("a", 0), tf.float64) + (0 if y is None else y)}

    traces, step = [], _compat.cache_traces(_compat.function(body))
    one, five, ten = tf.constant([1.0]), tf.constant([5.0]), tf.constant([10.0], tf.float64)
    cases = [
        (({"b": five, "a": one}, None), [3]),
        (({"a": five, "b": one}, None), [-9]),
        ((OrderedDict(b=five, a=one), ten), [13]),
        (({"b": five, "c": one}, None), [5]),
        (({"b": tf.constant([5, 6])}, None), [5, 6]),
        (({"b": tf.constant([7.0, 8.0])}, None), [7, 8]),
    ]
    for data, expected in cases * 2:
        assert step(data)["y"].numpy().tolist() == expected
    assert len(traces) == 5


@pytest.mark.skipif(tf.__version__ < "2.22", reason="2.20 drops the hint, which does no harm.")
def test_a_loop_reaches_xla_as_one_kernel():
    def loop(x):
        return tf.while_loop(lambda y: y[0] < 10, lambda y: [2 * y], [x])[0]

    run = _compat.function(lambda x: _compat.as_one_kernel(lambda: loop(x)), jit_compile=True)
    x = tf.ones(1000)
    lines = run.experimental_get_compiler_ir(x)("optimized_hlo").splitlines()
    assert any(" call(" in line and "xla_cpu_small_call" in line for line in lines)
    assert set(run(x).numpy()) == {16}


def test_hidden_variables_cause_no_second_trace():
    def body():
        with _compat.hidden_from_trace():
            made.append(tf.Variable(3.0))
        return made[0].assign_add(1)

    made = []
    count = _compat.function(body)
    assert [float(count()), float(count()), len(made)] == [4, 5, 1]


def test_a_layer_knows_the_model_that_calls_it():
    seen = []
    inner = keras.layers.Lambda(lambda x: seen.append(_compat.outermost_layer()) or x)
    model = keras.Sequential([keras.Input((2,)), keras.Sequential([inner])])
    model(np.ones((1, 2)))
    assert seen[-1] is model
    assert _compat.outermost_layer() is None


@pytest.mark.parametrize("xla", [False, True])
def test_a_trace_knows_where_it_is(xla):
    seen = []

    def body(x):
        seen.extend([_compat.inside_xla(), _compat.call_eagerly(tf.executing_eagerly)])
        with tf.GradientTape():
            seen.append(_compat.tape_is_recording())
        seen.append(_compat.tape_is_recording())
        return _compat.optimization_barrier(x) if xla else x

    assert float(_compat.function(body, jit_compile=xla)(tf.constant(2.0))) == 2
    assert seen == [xla, True, True, False]


def test_a_saved_model_shows_what_needs_xla(tmp_path):
    module, inner = tf.Module(), tf.function(lambda x: tf.sin(x), jit_compile=True)
    module.f = tf.function(lambda x: tf.cos(inner(x)), [tf.TensorSpec(())])
    tf.saved_model.save(module, tmp_path)
    found = {(kind, xla) for _, kind, xla in _compat.saved_operations(tmp_path)}
    assert {("PartitionedCall", True), ("Cos", False)} <= found


def test_an_override_of_compute_loss_need_not_take_the_mode():
    class Older(keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return y - y_pred

    assert _compat.compute_loss(Older(), None, 5, 2, None, training=True) == 3


@pytest.mark.parametrize("hook", ["_maybe_symbolic_build", "_make_function"])
def test_keras_has_the_hooks_that_we_override(hook):
    assert getattr(rb.Model, hook) is getattr(_compat.TrainerHooks, hook)
    assert inspect.signature(getattr(keras.Model, hook))


def test_compiled_losses_and_metrics_are_paired_with_their_outputs():
    model = two_outputs()
    model.compile(
        loss={"second": "mae", "first": "mse"},
        loss_weights={"second": 3.0, "first": 2.0},
        weighted_metrics={"second": ["mse"]},
    )
    y = model(np.ones((1, 2, 2)))
    assert _compat.has_metrics(model)
    terms = _compat.compiled_losses(model, y, y)
    assert [(t.output, t.weight, t.tracker.name) for t in terms] == [
        (0, 2.0, "first_loss"),
        (1, 3.0, "second_loss"),
    ]
    assert [(i, weighted) for i, _, weighted in _compat.compiled_metrics(model, y, y)] == [
        (1, True)
    ]


def test_training_and_validation_on_many_lengths_warn_of_no_retracing(caplog):
    model = rb.Sequential([keras.Input((None, 1)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    sequences = [np.ones((n, 1)) for n in range(1, 6)]
    data = rb.batches(sequences, sequences, batch_size=2, shuffle=False)
    model.fit(data, validation_data=data, verbose=0)
    assert "retracing" not in caplog.text


def test_inlining_holds_for_one_thread_and_is_undone():
    eager = tf.function(lambda: tf.constant(tf.executing_eagerly()))
    with _compat.inline_functions():
        assert eager() and not _compat.call_eagerly(eager)
        with _compat.inline_functions(False):
            assert not eager()
    assert tf.config.functions_run_eagerly() is False


def test_operations_are_found_inside_called_functions():
    outer = tf.function(lambda: tf.function(lambda: tf.random.uniform(()))())
    assert "RandomUniform" in _compat.operation_types(outer.get_concrete_function())


def test_a_view_takes_any_length_and_the_model_still_does_not():
    model = keras.Model(x := keras.Input((4, 1)), -x)
    assert _compat.any_length_view(model)(np.ones((1, 2, 1))).shape == (1, 2, 1)
    with pytest.raises(ValueError, match="incompatible"):
        model(np.ones((1, 2, 1)))


def test_activity_penalties_are_counted_as_keras_counts_them():
    layer = keras.layers.Identity(activity_regularizer=tf.reduce_sum)
    layer(tf.ones((4, 1)))
    assert _compat.scale_activity_penalty(tf.constant(4.0), 4) == layer.losses[0]


def test_use_is_no_change_to_a_watcher():
    class Own(rb.Sequential):
        pass

    model, x = Own([keras.Input((None, 2)), rb.layers.TDNN(2, 1)]), np.ones((2, 3, 2))
    model.compile("sgd", "mse")
    model.fit(x, x, verbose=0)
    watch = _compat.AttributeWatcher(model, model.optimizer)
    model.fit(x, x, validation_split=0.5, verbose=0), model.predict(x, verbose=0), rb.Stream(model)
    with watch.changes() as changed:
        assert not changed
    model.layers[0].cell.activation = tf.sin
    with watch.changes() as changed:
        assert changed


def test_a_saved_model_lists_its_assets(tmp_path):
    (words := tmp_path / "words.txt").write_text("a")
    holder = tf.Module()
    holder.asset = tf.saved_model.Asset(str(words))
    tf.saved_model.save(holder, str(tmp_path / "m"))
    assert _compat.saved_assets(tmp_path / "m") == ["words.txt"]


def test_a_substitute_takes_the_place_of_an_operation_in_a_trace_alone():
    def body(x):
        with _compat.substitute_operations({"LeakyRelu": lambda x, alpha, **_: alpha * x}):
            return tf.nn.leaky_relu(x, 0.25) + tf.constant(1.0) * 2

    traced = tf.function(body, autograph=False).get_concrete_function(tf.TensorSpec(()))
    assert (float(traced(8.0)), float(body(tf.constant(8.0)))) == (4, 10)
    kinds = [node.op for node in _compat.freeze_graph(traced).node]
    assert "LeakyRelu" not in kinds
    assert kinds.count("Mul") == 1


def test_scopes_of_substitutes_nest():
    @tf.function(autograph=False)
    def body(x):
        with (
            _compat.substitute_operations({"Relu": lambda x, **_: 2 * x}),
            _compat.substitute_operations({"Tanh": lambda x, **_: 3 * x}),
        ):
            return tf.tanh(tf.nn.relu(x))

    assert float(body(tf.constant(1.0))) == 6


def test_leaves_are_listed_with_their_paths():
    found = _compat.flatten_with_tuple_paths({"b": [1, 2], "a": 3})
    assert found == [(("a",), 3), (("b", 0), 1), (("b", 1), 2)]


def test_the_operations_of_a_graph_can_be_read_and_run():
    with _compat.scratch_graph():
        x = tf.compat.v1.placeholder("int32", (2,))
        total = tf.reduce_sum(x, keepdims=True).op
        chosen = tf.cond(x[0] > 0, lambda: -x, lambda: x).op.inputs[0].op
    assert _compat.run_operation(total, [np.array([1, 2]), np.array([0])])[0].tolist() == [3]
    branch = _compat.called_graph(chosen, "then_branch", list(chosen.inputs)[1:])
    assert "Neg" in [operation.type for operation in branch.get_operations()]


def test_the_variables_that_code_reads_are_seen():
    weight = keras.Variable(np.ones(2, "float32"))
    with _compat.watching_variables() as variables, tf.init_scope():
        keras.ops.square(weight)
    assert list(map(id, variables)) == [id(weight.value)]


def test_a_view_as_a_base_class_follows_the_layer():
    layer = keras.layers.SpatialDropout1D(0.5)
    view = _compat.view_as(layer, keras.layers.Dropout)
    layer.rate = 0.25
    assert (type(view), view.rate) == (keras.layers.Dropout, 0.25)


def test_a_stock_recurrent_layer_takes_another_loop():
    layer = keras.layers.SimpleRNN(2, dropout=0.5)
    layer.build((None, None, 2))
    before = [variable.numpy() for variable in layer.variables]
    _compat.replace_inner_loop(layer, lambda sequences, **_: (sequences[:, 0], sequences, []))
    assert layer(tf.ones((1, 3, 2))).numpy().tolist() == [[1, 1]]
    assert all(map(np.array_equal, layer.variables, before))


def test_tensorflow_takes_symbolic_tensors_only_within_the_scope():
    def as_layer(function):
        return lambda x, **options: keras.layers.Lambda(lambda v: function(x=v, **options))(x)

    x = keras.Input((3,))
    with _compat.symbolic_tensorflow(as_layer):
        y = tf.square(x)
    np.testing.assert_array_equal(keras.Model(x, y)(np.float32([[1, 2, 3]])), [[1, 4, 9]])
    with pytest.raises(ValueError, match="KerasTensor"):
        tf.square(x)
