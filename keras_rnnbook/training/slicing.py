"""Cuts one batch of `fit`, inside its trace, into windows."""

from collections.abc import Iterable
from functools import reduce

import keras
import tensorflow as tf

from keras_rnnbook._types import Data, Mask
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Batch, Signal, StreamRule, reading
from keras_rnnbook.ops import NoiseSource, map_tensors, pad_to
from keras_rnnbook.training.losses import Pairing


class Slicer:
    def __init__(self, model: PureModel, x: Data, pairing: Pairing, redraws: bool) -> None:
        """If it `redraws`, noise that would hold for a sequence holds for one window."""
        self._model, graph = model, model.graph
        given = zip(graph.inputs, graph.flatten_inputs(x), strict=True)
        inputs = [tf.convert_to_tensor(reading.read_input(s, x, (None,))) for s, x in given]
        self._inputs = dict(zip(graph.inputs, inputs, strict=True))
        self.rows = keras.ops.shape(inputs[0])[0]  # an integer where it is known
        # A replica that was dealt no rows gets a masked one.
        self.height = tf.maximum(self.rows, 1) if tf.is_tensor(self.rows) else max(self.rows, 1)
        with tf.control_dependencies(self._length_checks()):
            batch, outputs = model.make_ragged_batch(list(map(tf.identity, inputs))), graph.outputs
        scored, held = [term.output for term in pairing.terms], model.training and not redraws
        self.batch = batch._replace(
            noise=model.sample_noise(self.rows, None) if held else [None] * len(model.noises),
            targets=[self._with_time(outputs[i], pairing.targets[i]) for i in scored],
            sample_weights=[self._with_time(outputs[i], pairing.weights[i]) for i in scored],
            last_steps=[
                model.last_steps(batch, phase) for phase in model.phases if model.has_summaries
            ],
        )

    def steps(self, inputs: Iterable[Signal]) -> tf.Tensor:
        """The length of the longest of these inputs."""
        return reduce(tf.maximum, [tf.shape(x)[1] for s, x in self._inputs.items() if s in inputs])

    def hops(self, inputs: Iterable[Signal]) -> tf.Tensor:
        return self._model.clock.hops(self.steps(inputs))

    def window(self, phase: int, start: tf.Tensor, size: int) -> Batch:
        """Hops past a sequence's end, and all those of other phases, are masked."""
        model, batch, at = self._model, self.batch, start + tf.range(size)
        window = batch.map(lambda x: tf.gather(x, tf.minimum(at, tf.shape(x)[1] - 1), axis=1))

        def within(mask: Mask, whole: Mask, own: int) -> Mask:
            if mask is None:
                return None
            inside = (at < tf.shape(whole)[1]) & (own == phase)
            return mask & (inside if mask.shape.rank == 2 else inside[:, None])

        def drawn(site: tuple[StreamRule, NoiseSource], held: tf.Tensor) -> tf.Tensor:
            rule, noise = site
            if not (model.training and rule.training(True)) or held is not None:
                return held
            if any(x.phase != phase for x in rule.call.aligned_with):
                return tf.zeros([self.rows, size, *noise.shape], noise.dtype)
            if not noise.per_step:
                return tf.repeat(noise.sample(self.rows, 1)[:, None], size, axis=1)
            if not model.at_input_rate:
                timing = rule.call.timing
                return model.clock.fold(
                    noise.sample(self.rows, size * model.clock.steps_per_hop(timing)), timing
                )
            # A sequence that fits in one window gets the very draw that BPTT would make.
            steps = tf.minimum(self.steps(rule.call.aligned_with), size)
            return pad_to(noise.sample(self.rows, steps), size)

        def full_height(x: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(pad_to(x, self.height, 0), [None, size, *x.shape[2:]])

        return window._replace(
            masks=list(map(within, window.masks, batch.masks, [x.phase for x in self._inputs])),
            noise=list(map(drawn, model.noises, window.noise)),
            last_steps=list(map(within, window.last_steps, batch.last_steps, model.phases)),
        ).map(full_height)

    def _with_time(self, output: Signal, x: tf.Tensor) -> tf.Tensor:
        if x is None or not output.is_sequence or len(x.shape) < 2:
            return map_tensors(lambda x: tf.expand_dims(x, 1), x)
        message = "Expected one target, and one weight if they vary in time, for each output step."
        steps = output.timing.steps(self.steps(output.aligned_with))
        with tf.control_dependencies([tf.debugging.assert_equal(tf.shape(x)[1], steps, message)]):
            return self._model.clock.align_and_fold(
                tf.identity(x), output.timing, self.hops(output.aligned_with)
            )

    def _length_checks(self) -> list[tf.Operation]:
        """The model's own `call` would fail on too few steps, or go on with a part of a hop."""
        model, checks = self._model, []
        if model.at_input_rate:
            return []
        steps, hop = self.steps(model.sequence_inputs), model.clock.hop
        least = 1 + max(y.timing.delay for rule in model.rules for y in rule.call.outputs)
        message = f"Expected at least {least} steps, which the model's windows span. Received:"
        checks.append(tf.debugging.Assert(steps >= least, [message, steps]))
        for rule in [rule for rule in model.rules if rule.needs_whole_hops][:1]:
            message = f"Expected a multiple of {hop} steps for {rule.call}. Crop them. Received:"
            checks.append(tf.debugging.Assert(steps % hop == 0, [message, steps]))
        return checks
