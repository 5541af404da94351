"""A user's layer with a memory, against its own `call` and NumPy."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from reference.tools import MASK, assert_close, normal, streamed
from training.support import chain, gradient, randomised

import keras_rnnbook as rb

X, Y = normal(*MASK.shape, 2), normal(*MASK.shape, 1)


@keras.saving.register_keras_serializable("tests")
class Integrator(rb.Streamable, keras.layers.Layer):
    def build(self, input_shape):
        self.gain = self.add_weight(shape=input_shape[-1:])

    def call(self, x, scale=1.0):
        return scale * tf.cumsum(x * self.gain, axis=1)

    def stream_state(self, input_shape, scale=1.0):
        return {"sum": input_shape[-1]}

    def stream_call(self, x, state, context, scale=1.0):
        if context.mask is not None:
            x = tf.where(context.mask[..., None], x, tf.zeros_like(x))
        sums = tf.cast(state[0], x.dtype)[:, None] + tf.cumsum(x * self.gain, axis=1)
        return scale * sums, [sums[:, -1]]


def network():
    srn = rb.layers.SRN(2, return_sequences=True)
    return chain(srn, Integrator(name="integrator"), keras.layers.Dense(1))


@pytest.mark.usefixtures("float64")
def test_chunks_with_masked_steps_equal_the_sum_over_the_others():
    x = keras.Input((None, 2))
    model = randomised(rb.Model(x, Integrator(name="total")(x, scale=3.0)))
    stream, (gain,) = rb.Stream(model), model.get_weights()
    expected = np.cumsum(X * MASK[..., None] * gain, axis=1)
    assert_close(streamed(stream, X, [1, 4], MASK), 3 * expected, 1e-12)
    assert_close(stream.state["total_sum"], expected[:, -1], 1e-12)


@pytest.mark.usefixtures("float64")
def test_rtrl_through_the_layer_equals_the_tape_through_its_call():
    model = network()
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(X) - Y) ** 2)
    expected = tape.gradient(loss, model.trainable_weights)
    assert_close(gradient(model, rb.RTRL(block=2), X, Y)[0], expected, 1e-9)


class Looping(Integrator):
    def stream_call(self, x, state, context):
        if context.mask is not None:
            x = tf.where(context.mask[..., None], x, tf.zeros_like(x))
        sums = tf.scan(tf.add, tf.transpose(x * self.gain, [1, 0, 2]), state[0])
        return tf.transpose(sums, [1, 0, 2]), [sums[-1]]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("batch_size", "block"), [(1, 1), (2, 2)])
def test_rtrl_names_a_loop_as_what_it_cannot_differentiate(batch_size, block):
    model = chain(Looping(), keras.layers.Dense(1))
    with pytest.raises(ValueError, match=r"tf\.scan.*rb\.cells\.Cell"):
        gradient(model, rb.RTRL(block=block), X[:batch_size], Y[:batch_size])


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_a_saved_learner_goes_on_as_fit_does(tmp_path):
    fitted, model = network(), network()
    for each in fitted, model:
        each.compile(keras.optimizers.Adam(0.05), "mse", gradient=rb.BPTT(2))
    fitted.train_on_batch(X[:, :6], Y[:, :6])
    learner = rb.OnlineLearner(model)
    learner.learn(X[:, :3], Y[:, :3])
    learner.save(tmp_path / "learner.npz")
    learner = rb.OnlineLearner.load(tmp_path / "learner.npz")
    learner.learn(X[:, 3:6], Y[:, 3:6])
    assert_close(learner.model.get_weights(), fitted.get_weights(), 1e-9)


def test_a_streaming_export_carries_the_layers_state(tmp_path):
    model, x = network(), X.astype("float32")
    path = rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True).path
    session, outputs = onnxruntime.InferenceSession(path), []
    names, state = [port.name for port in session.get_inputs()], [np.zeros((5, 2), "float32")] * 2
    for chunk in np.split(x, [3], axis=1):
        y, *state = session.run(None, dict(zip(names, [chunk, *state], strict=True)))
        outputs.append(y)
    assert "integrator_sum" in names[2]
    assert_close(np.hstack(outputs), model(x))


def test_in_mixed_precision_inputs_and_weights_are_cast_as_for_call():
    model = chain(Integrator(dtype="mixed_float16"))
    y = streamed(rb.Stream(model), X, [3])
    assert y.dtype == "float16"
    assert_close(y, np.cumsum(X * model.get_weights()[0], axis=1), 1e-2)


class Forgets(Integrator):
    def stream_call(self, x, state, context):
        return super().stream_call(x, [0 * state[0]], context)


class IgnoresTheMask(Integrator):
    def stream_call(self, x, state, context):
        return super().stream_call(x, state, type(context)())


class LooksAhead(Integrator):
    def call(self, x):
        return tf.cumsum(x * self.gain, axis=1, reverse=True)


@pytest.mark.parametrize("layer", [Forgets, IgnoresTheMask, LooksAhead])
def test_a_stream_call_that_differs_from_call_is_refused(layer):
    with pytest.raises(ValueError, match=f"`stream_call` of.*{layer.__name__}"):
        rb.Stream(chain(layer()))


def test_a_weight_that_starts_at_zero_hides_no_fault_and_is_left_alone():
    model = chain(Forgets())
    model.set_weights([np.zeros(2)])
    with pytest.raises(ValueError, match="`stream_call` of"):
        rb.Stream(model)
    assert not model.get_weights()[0].any()


def test_the_protocol_outranks_an_inherited_per_step():
    model = chain(type("Declared", (Integrator,), {"per_step": True})())
    assert_close(streamed(rb.Stream(model), X, [3]), model(X))


def test_a_sequence_that_could_be_taken_for_a_summary_is_refused():
    class Flat(Integrator):
        def call(self, x):
            return super().call(x)[..., 0]

        def stream_call(self, x, state, context):
            y, state = super().stream_call(x, state, context)
            return y[..., 0], state

    with pytest.raises(ValueError, match="axis of features"):
        rb.Stream(chain(Flat(), shape=(7, 2)))


def test_a_missing_method_is_named():
    class Half(rb.Streamable, keras.layers.Layer):
        def call(self, x):
            return tf.cumsum(x, axis=1)

    with pytest.raises(NotImplementedError, match="Half must define `stream_state`"):
        rb.Stream(chain(Half()))
