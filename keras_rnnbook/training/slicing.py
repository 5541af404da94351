"""Cuts one batch of `fit` or `evaluate` into windows, inside the trace of its step."""

from collections.abc import Collection
from functools import reduce

import keras
import tensorflow as tf

from keras_rnnbook._types import Data, Mask
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Batch, Signal, StreamRule, reading, sequences
from keras_rnnbook.ops import NoiseSource, map_tensors, pad_to
from keras_rnnbook.training.pairing import Pairing


class WindowSlicer:
    """Holds a batch of whole sequences, and gives out windows of it.

    Args:
        model: The model that will read the windows.
        x: Its inputs, as the user gave them.
        pairing: The targets and the sample weights.
        resample_noise: Whether a dropout mask holds for one window, and not for a whole sequence.

    Attributes:
        batch: The whole sequences.
        batch_size: Their number, which is an integer if it is known in the trace.
        padded_batch_size: That of a window. A replica that has no sequence gets a masked one.
    """

    def __init__(self, model: PureModel, x: Data, pairing: Pairing, resample_noise: bool) -> None:
        self._model = model
        graph = model.graph
        self._inputs: dict[Signal, tf.Tensor] = {}
        for signal, value in zip(graph.inputs, graph.flatten_inputs(x), strict=True):
            self._inputs[signal] = tf.convert_to_tensor(reading.read_input(signal, value, (None,)))
        inputs = list(self._inputs.values())
        self.batch_size = keras.ops.shape(inputs[0])[0]
        maximum = tf.maximum if tf.is_tensor(self.batch_size) else max
        self.padded_batch_size = maximum(self.batch_size, 1)
        # The windows run under XLA, which would clamp an id that untruncated BPTT refuses.
        masking = model.input_masking
        lookups = masking.run_lookups(list(map(tf.identity, inputs)), masking.find_hidden_lookups())
        with tf.control_dependencies(self._assert_lengths() + lookups):
            batch = sequences.make_whole_batch(model, [tf.identity(x) for x in inputs])

        # Noise that holds for a whole sequence is sampled here, and all the rest in `window`.
        noise = [None] * len(model.noises)
        if model.training and not resample_noise:
            noise = model.sample_noise(self.batch_size, None)
        indices = [term.output for term in pairing.terms]
        summary_phases = model.phases if model.has_summaries else ()
        self.batch = batch._replace(
            noise=noise,
            targets=[self._fold(graph.outputs[i], pairing.targets[i]) for i in indices],
            sample_weights=[
                self._fold(graph.outputs[i], pairing.sample_weights[i]) for i in indices
            ],
            last_steps=[model.last_steps(batch, phase) for phase in summary_phases],
        )

    def count_steps(self, inputs: Collection[Signal]) -> tf.Tensor:
        """Return the length of the longest of these inputs, in steps of the model's fastest."""
        pairs = [(signal, x) for signal, x in self._inputs.items() if signal in inputs]
        return reduce(
            tf.maximum, [signal.timing.input_steps(tf.shape(x)[1]) for signal, x in pairs]
        )

    def count_hops(self, inputs: Collection[Signal]) -> tf.Tensor:
        """Return the number of hops that it takes to finish the longest of these inputs."""
        return self._model.clock.hops_to_finish(self.count_steps(inputs))

    def window(self, phase: int, start: tf.Tensor, size: int) -> Batch:
        """Return `size` hops from `start` on, as tensors `(padded_batch_size, size, ...)`.

        Hops past the end of a sequence are masked, and so are the inputs of the other phases.
        """
        positions = start + tf.range(size)

        def cut(x: tf.Tensor) -> tf.Tensor:
            # Past its end a sequence repeats its last hop, as the model may not take zeros.
            return tf.gather(x, tf.minimum(positions, tf.shape(x)[1] - 1), axis=1)

        def cut_mask(mask: Mask, mask_phase: int) -> Mask:
            if mask is None:
                return None
            inside = (positions < tf.shape(mask)[1]) & (mask_phase == phase)
            return cut(mask) & (inside if mask.shape.rank == 2 else inside[:, None])

        def pad_batch(x: tf.Tensor) -> tf.Tensor:
            padded = pad_to(x, self.padded_batch_size, 0)
            return tf.ensure_shape(padded, [None, size, *x.shape[2:]])

        window = self.batch._replace(masks=(), last_steps=()).map(cut)
        noise = list(window.noise)
        for i, (rule, source) in enumerate(self._model.noises):
            if noise[i] is None and self._model.training and rule.training(True):
                noise[i] = self._sample_noise(rule, source, phase, size)
        window = window._replace(
            masks=list(map(cut_mask, self.batch.masks, [x.phase for x in self._inputs])),
            noise=noise,
            last_steps=list(map(cut_mask, self.batch.last_steps, self._model.phases)),
        )
        return window.map(pad_batch)

    def _sample_noise(
        self, rule: StreamRule, source: NoiseSource, phase: int, size: int
    ) -> tf.Tensor:
        """Return a noise sample `(batch, size, ...)` for one window of `size` hops."""
        clock = self._model.clock
        if any(x.phase != phase for x in rule.call.aligned_with):
            return tf.zeros([self.batch_size, size, *source.shape], source.dtype)
        if not source.per_step:
            return tf.repeat(source.sample(self.batch_size, 1)[:, None], size, axis=1)
        if not self._model.at_input_rate:
            timing = rule.call.timing
            sample = source.sample(self.batch_size, size * clock.steps_per_hop(timing))
            return clock.fold(sample, timing)
        # A sequence that fits in one window gets the very sample that untruncated BPTT would.
        steps = tf.minimum(self.count_steps(rule.call.aligned_with), size)
        return pad_to(source.sample(self.batch_size, steps), size)

    def _fold(self, output: Signal, x: tf.Tensor | None) -> tf.Tensor | None:
        """Return an output's targets or sample weights with an axis of hops, as a batch has."""
        if x is None or not output.is_sequence or len(x.shape) < 2:
            return map_tensors(lambda x: tf.expand_dims(x, 1), x)
        message = "Expected one target, and one weight if they vary in time, for each output step."
        steps = output.timing.steps(self.count_steps(output.aligned_with))
        with tf.control_dependencies([tf.debugging.assert_equal(tf.shape(x)[1], steps, message)]):
            hops = self.count_hops(output.aligned_with)
            return self._model.clock.align_and_fold(tf.identity(x), output.timing, hops)

    def _assert_lengths(self) -> list[tf.Operation]:
        """Return assertions against lengths on which windows would differ from the model's `call`.

        That would fail on too few time steps, and on some lengths that end within a hop.
        """
        model = self._model
        if model.at_input_rate:
            return []
        steps = self.count_steps(model.sequence_inputs)
        shortest = model.lengths.shortest
        message = f"Expected at least {shortest} steps, which the model's windows span. Received:"
        assertions = [tf.debugging.Assert(steps >= shortest, [message, steps])]
        for signal in model.sequence_inputs:
            given = tf.shape(self._inputs[signal])[1]
            message = f"Expected input '{signal.name}' to span the time of the others. Its steps:"
            is_as_long = (
                given * signal.timing.hop.numerator == steps * signal.timing.hop.denominator
            )
            assertions.append(tf.debugging.Assert(is_as_long, [message, given]))
        if not model.lengths.remainders.all():
            lengths = sequences.sequence_lengths(
                model, list(map(tf.identity, self._inputs.values()))
            )
            holds = tf.reduce_all(model.lengths.takes_each(lengths) | (lengths == 0))
            message = f"Expected {model.lengths.expected}. Crop the sequences. Received:"
            assertions.append(tf.debugging.Assert(holds, [message, lengths]))
        return assertions
