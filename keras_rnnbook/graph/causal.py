"""The state-passing form of a causal model: `(batch, state) -> (outputs, next state)`."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import compress
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Mask, State, T, Tensors
from keras_rnnbook.engines import Context, Transitions, policy_for
from keras_rnnbook.graph.batch import Batch, mask_by_hop
from keras_rnnbook.graph.calls import Call, Signal, Substitution, signals, substitute
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.graph.input_masking import InputMasking, carried_mask, changes_timing
from keras_rnnbook.graph.masking.base import zero_masked_steps
from keras_rnnbook.graph.masking.masked_graph import MaskedValues
from keras_rnnbook.graph.probe import probe_call, probe_model
from keras_rnnbook.graph.rules import NoiseRule, StreamRule, find_rule
from keras_rnnbook.graph.timing import HopClock, Timing
from keras_rnnbook.layers.streamable import NotCausalError
from keras_rnnbook.layers.substitution import StockSubstitutes
from keras_rnnbook.ops import NoiseSource, accumulation_dtype, masks, pad_to, partition


class ChunkResult(NamedTuple):
    outputs: Tensors
    state: State
    tensors: dict[Signal, tf.Tensor]
    hops_seen: tf.Tensor | None  # the hops before these, if the model has a warm-up
    statistics: Sequence[tf.Tensor] = ()  # how far the moving ones have moved


class CausalModel:
    """Runs a model chunk by chunk on the model's own weights.

    An output without a time axis, such as a last state or a mean, is its value so far.
    Before it is handed over, it is tried against the model's own `call`.
    """

    substitutes_stock_layers = True  # whether it runs a stock recurrent layer as one of ours

    def __init__(
        self, model: keras.Model, purpose: str, substitution: Substitution | None = None
    ) -> None:
        default = StockSubstitutes() if self.substitutes_stock_layers else lambda x: x
        self.graph, self.purpose = Graph(model, purpose, substitution or default), purpose
        self.unroll_policy, self.input_masking = policy_for(model), InputMasking(self.graph)
        # A model is tried once, and again only when something has been set on it.
        self._probed = _compat.TraceCache()
        if substitution is None:
            self._probed = vars(model).setdefault("_probed", self._probed)
        timed = [x for x in self.graph.inputs if x.is_sequence]
        # Beside a longer sequence, an axis of one step is only there to broadcast.
        self.sequence_inputs = [x for x in timed if x.shape[1] != 1] or timed
        for x in self.graph.inputs:
            x.is_sequence = x in self.sequence_inputs
            x.depends_on = x.aligned_with = {x} if x.is_sequence else set()
        self.rules: list[StreamRule] = []
        self.state_specs: dict[str, tf.TensorSpec] = {}  # Zeros start a sequence.
        try:
            if not timed:
                raise NotCausalError("none of its inputs has a time axis.")
            for call in self.graph.calls:
                self._add(find_rule(call))
            self.phases = range(max(x.phase for x in self.sequence_inputs) + 1)
            self._set_clock()
            self.noises = [(rule, noise) for rule in self.rules for noise in rule.noises]
            self._probe(model)
        except NotCausalError as error:
            raise NotCausalError(
                f"{purpose} needs a causal model, but {error}"
            ) from error.__cause__

    def __call__(
        self, batch: Batch, state: State, training: bool = False, transitions: Transitions = None
    ) -> ChunkResult:
        """Masked steps are computed too, so a gradient needs inputs there that the model takes."""
        clock, seen, batch = (
            self.clock,
            self.hops_seen(state),
            self.input_masking.add_model_masks(batch),
        )
        given, valid = {}, mask_by_hop(reduce(masks.union, batch.masks))
        for signal, x in zip(self.graph.inputs, batch.inputs, strict=True):
            x = (
                clock.unfold(x, signal.timing)
                if signal.is_sequence
                else masks.first_valid_step(x, valid)
            )
            given[signal] = tf.identity(x)
        found = zip(given, self.input_masking.masks_of_inputs([*given.values()]), strict=True)
        tensors = MaskedValues(given, dict(found))
        draws: dict[StreamRule, dict[NoiseSource, tf.Tensor]] = {rule: {} for rule in self.rules}
        for (rule, noise), draw in zip(self.noises, batch.noise, strict=False):
            if draw is not None:
                draws[rule][noise] = (
                    clock.unfold(draw, rule.call.timing) if noise.per_step else draw[:, 0]
                )

        after: State = []
        for rule, own in self.split_by_rule(state):
            known = tensors.seen_by(rule.call)
            inputs, options = substitute((rule.inputs, rule.options), known.__getitem__)
            mask = self.mask_of(batch, rule.call, seen)
            if rule.zeros_warm_up and rule.call.timing.warm_up:
                inputs, mask = [masks.select(mask, inputs[0])], self.mask_of(batch, rule.call)
            carried = carried_mask(rule.call, tensors)
            moves = carried is not None and changes_timing(rule.call)
            mask = mask if moves else masks.intersect(mask, carried)
            context = Context(mask, rule.training(training), draws[rule], transitions)
            outputs, own = rule.stream_call(inputs, own, context, **options)
            for signal, y in zip(rule.call.outputs, keras.tree.flatten(outputs), strict=True):
                if carried is not None and signal.is_sequence and not rule.mask_rule:
                    onward = self.mask_of(batch, signal, seen) if moves else carried
                    y = _compat.replace_mask(y, masks.intersect(_compat.get_mask(y), onward))
                    y = zero_masked_steps(y, onward) if rule.zeros_warm_up else y
                if training and signal.timing.delay > rule.call.timing.delay:
                    # At zeros a later layer, such as a logarithm, may have no finite gradient.
                    own_mask, one = self.mask_of(batch, signal, seen), tf.ones((), y.dtype)
                    y = _compat.set_mask(masks.select(own_mask, y, one), _compat.get_mask(y))
                tensors[signal] = y
            after += own
        if seen is not None:
            after.append(clock.count_hops(seen, self._every_hop(batch) if valid is None else valid))
        after = [tf.cast(new, old.dtype) for new, old in zip(after, state, strict=True)]
        return ChunkResult([tensors[signal] for signal in self.graph.outputs], after, tensors, seen)

    def run_sequences(self, inputs: Tensors, training: bool = False) -> Tensors:
        """What the model's `call` gives on sequences of any length. With `draws`, in training."""
        batch, rows = self.make_ragged_batch(inputs), tf.shape(inputs[0])[0]
        length = tf.shape(inputs[self.graph.inputs.index(self.sequence_inputs[0])])[1]
        if training:  # From the same seeds, these are the draws that `call` makes.
            batch = batch._replace(noise=self.sample_noise(rows, self.clock.hops(length), length))
        outputs = self(batch, self.initial_state(rows), training).outputs
        return [
            _compat.map_with_mask(y, partial(self.clock.trim, timing=x.timing, length=length))
            if x.is_sequence and not self.at_input_rate
            else y
            for x, y in zip(self.graph.outputs, outputs, strict=True)
        ]

    def hide_warm_up(
        self, outputs: Tensors, batch: Batch, seen: tf.Tensor, cut: bool = True
    ) -> Tensors:
        """A chunk's outputs, zero in a row's warm-up, and `cut` where that holds for all rows."""
        shown = list(outputs)
        for i, signal in enumerate(self.graph.outputs):
            if signal.is_sequence and signal.timing.warm_up:
                y = masks.select(
                    self.past_warm_up(batch, signal, seen), tf.convert_to_tensor(shown[i])
                )
                shown[i] = y[:, self.warm_up_steps(batch, signal, seen) :] if cut else y
        return shown

    def warm_up_steps(self, batch: Batch, output: Signal, seen: tf.Tensor) -> tf.Tensor | int:
        """How many of an output's steps in this chunk are warm-up in every row."""
        if not (output.is_sequence and output.timing.warm_up):
            return 0
        heard = tf.reduce_sum(tf.cast(self.past_warm_up(batch, output, seen), tf.int32), axis=0)
        return tf.reduce_sum(1 - tf.minimum(heard, 1))

    @property
    def at_input_rate(self) -> bool:
        """Whether each signal has just the steps of the inputs."""
        return self.clock.hop == 1 and not self.clock.latency

    def hops_seen(self, state: State) -> tf.Tensor | None:
        return state[-1] if self.clock.latency else None

    def require_one_phase(self) -> Self:
        if len(self.phases) > 1:
            raise NotCausalError(
                f"{self.purpose} reads all inputs in step, but this model starts one sequence from "
                "the end of another. Stream its encoder and its decoder separately."
            )
        return self

    @property
    def state_dtypes(self) -> list[tf.DType]:
        return [spec.dtype for spec in self.state_specs.values()]

    def initial_state(self, rows: tf.Tensor | int) -> State:
        return [tf.zeros((rows, spec.shape[1]), spec.dtype) for spec in self.state_specs.values()]

    def sample_noise(self, rows: Any, hops: Any, length: Any = None) -> list[tf.Tensor | None]:
        """Training noise, as a batch holds it. That which varies is drawn if `hops` is not None.

        With the inputs' `length`, it is drawn just as the model's `call` would draw it.
        """
        draws: list[tf.Tensor | None] = []
        for rule, noise in self.noises:
            clock, timing = self.clock, rule.call.timing
            if not rule.training(True) or (noise.per_step and hops is None):
                draws.append(None)
            elif not noise.per_step:
                draws.append(noise.sample(rows, 1)[:, None])
            elif length is None:
                draws.append(
                    clock.fold(noise.sample(rows, hops * clock.steps_per_hop(timing)), timing)
                )
            else:
                draws.append(
                    clock.align_and_fold(noise.sample(rows, timing.steps(length)), timing, hops)
                )
        return draws

    def split_by_rule(self, state: Sequence[T]) -> Iterator[tuple[StreamRule, list[T]]]:
        return zip(
            self.rules, partition(state, [len(r.state_sizes) for r in self.rules]), strict=True
        )

    def make_batch(self, inputs: Sequence[tf.Tensor], mask: Mask) -> Batch:
        """From inputs of whole hops as `call` takes them, and a mask that all sequences share."""
        timed = [x.is_sequence for x in self.graph.inputs]
        fold = partial(self.clock.fold, timing=Timing())
        inputs = [fold(x) if own else x[:, None] for x, own in zip(inputs, timed, strict=True)]
        return Batch(inputs, [fold(mask) if own else None for own in timed])

    def make_ragged_batch(self, inputs: Sequence[tf.Tensor], mask: Mask = None) -> Batch:
        """From whole sequences, each of any length. Masked steps fill up the last hop."""
        inputs, valid = list(inputs), list[Mask]()
        found = (
            self.input_masking.masks_of_inputs(inputs)
            if self.input_masking.masks_whole_hops
            else []
        )
        mask = reduce(masks.intersect, map(masks.to_step_mask, found), mask)
        for i, (signal, x) in enumerate(zip(self.graph.inputs, inputs, strict=True)):
            own = masks.materialize(mask, x) if signal.is_sequence else None
            if signal.is_sequence and self.clock.hop > 1:
                size = self.clock.hops(steps := keras.ops.shape(x)[1]) * self.clock.hop
                inputs[i] = tf.gather(x, tf.minimum(tf.range(size), steps - 1), axis=1)
                own = self.clock.fold(pad_to(own, size), Timing())
            valid.append(own)
        batch = self.make_batch(inputs, None)._replace(masks=valid)
        whole_hops = any(rule.needs_whole_hops for rule in self.rules)
        return self.input_masking.check_sequences(batch, found, whole_hops)

    def mask_of(self, batch: Batch, part: Signal | Call, seen: tf.Tensor | None = None) -> Mask:
        """The batch's mask on the steps of a signal or a call; with `seen`, less their warm-up."""
        batch = self.input_masking.add_model_masks(batch)
        pairs = zip(self.graph.inputs, batch.masks, strict=True)
        mask = reduce(masks.intersect, [mask for x, mask in pairs if x in part.aligned_with], None)
        warming = seen is not None and part.timing.warm_up
        begun = self.past_warm_up(batch, part, seen) if warming else None
        return masks.intersect(self.clock.mask_at(mask, part.timing), begun)

    def valid_steps(self, batch: Batch, phase: int = 0) -> tf.Tensor:
        """The steps, `(batch, time)`, at which some state moves in this phase."""
        # Only masks are taken from this pass, so a graph drops the rest of it.
        whole = batch._replace(masks=[None] * len(batch.masks))
        if (
            self.input_masking.masks_whole_hops
        ):  # Without its masks, a row would lose a partial last hop.
            whole = batch
        tensors = self(whole, self.initial_state(tf.shape(batch.mask)[0])).tensors
        rules = [rule for rule in self.rules if rule.state_sizes]
        if self.clock.hop > 1:  # A sequence's last steps may reach no summary.
            rules = [x for x in rules if not all(y.is_sequence for y in x.call.outputs)] or rules
        valid, read = [], signals([rule.inputs for rule in rules])
        for x in [x for x in read if x.is_sequence and x.phase == phase]:
            own = masks.intersect(_compat.get_mask(tensors[x]), self.mask_of(batch, x))
            own = self.clock.fold(own, x.timing)
            valid.append(own if own.shape.rank == 2 else tf.reduce_any(own, axis=2))
        valid = valid or [batch.mask]
        size = reduce(tf.maximum, [tf.shape(mask)[1] for mask in valid])
        return reduce(tf.logical_or, [pad_to(mask, size) for mask in valid])

    def last_steps(self, batch: Batch, phase: int = 0) -> tf.Tensor:
        """Flags the step at which each row's outputs without a time axis are scored.

        It is the last valid one: from past it, an approximate gradient would not reach the row.
        """
        return masks.last_step_mask(self.valid_steps(batch, phase))

    def past_warm_up(self, batch: Batch, part: Signal | Call, seen: tf.Tensor) -> tf.Tensor:
        if (valid := self.mask_of(batch, part)) is None:
            rows, hops = keras.ops.shape(self._every_hop(batch))
            valid = tf.ones((rows, hops * self.clock.steps_per_hop(part.timing)), tf.bool)
        return self.clock.past_warm_up(valid, part.timing, seen)

    def _every_hop(self, batch: Batch) -> tf.Tensor:
        return masks.materialize(
            None, batch.inputs[self.graph.inputs.index(self.sequence_inputs[0])]
        )

    def _set_clock(self) -> None:
        self.clock = HopClock(y.timing for rule in self.rules for y in rule.call.outputs)
        self.input_masking.set_clock(self.clock)
        summed = [
            x.call.timing for x in self.rules if not all(y.is_sequence for y in x.call.outputs)
        ]
        self.latency = HopClock([*summed, *(y.timing for y in self.graph.outputs)]).latency
        if padded := [y.name for y in self.graph.outputs if y.timing.padding]:
            raise NotCausalError(f"its output '{padded[0]}' starts with steps of padding.")
        if len(self.phases) > 1 and not self.at_input_rate:
            raise NotCausalError(
                "it starts one sequence from the end of another, and has a stride or an unpadded "
                "window. Use whole sequences, or stream its encoder and its decoder separately."
            )
        if self.clock.latency:
            self.state_specs[_checks.unique_name("warm_up", self.state_specs)] = tf.TensorSpec(
                (None, 1)
            )

    def _probe(self, model: keras.Model) -> None:
        for rule, noise in self.noises:
            held = rule.call.aligned_with and not (isinstance(rule, NoiseRule) and noise.per_step)
            if held and rule.training(False):
                raise NotCausalError(
                    f"the graph calls {rule.call} with `training=True`, and a stream cannot keep "
                    "its dropout mask. Leave that argument out, or use a plain `Dropout`."
                )
        self._random_calls(model, training=False)

    def _random_calls(self, model: keras.Model, training: bool) -> list[StreamRule]:
        """Tries each call and then the model. Returns those that draw noise of their own."""

        def probe() -> list[bool]:
            random = [probe_call(rule, training) for rule in self.rules]
            probe_model(self, model, training)
            return random

        with self._probed.of(model):
            flags = [layer.trainable for layer in _compat.sublayers(model)]
            return list(compress(self.rules, self._probed.get((training, *flags), probe)))

    def _add(self, rule: StreamRule) -> None:
        call, follows = rule.call, rule.call.aligned_with
        initial = signals(rule.options.get("initial_state")) if rule.state_sizes else []
        for signal in [x for x in call.inputs if follows and not x.is_sequence]:
            if signal.depends_on & follows or (signal.depends_on and signal not in initial):
                raise NotCausalError(
                    f"{call} feeds '{signal.name}', which sums up a whole sequence, into each step."
                )
            rank = max(len(x.shape) for x in call.inputs)
            if signal not in initial and len(signal.shape) == rank and signal.shape[1] != 1:
                raise NotCausalError(
                    f"{call} joins a sequence with '{signal.name}', which is not one. Give the "
                    "input that it comes from a time axis of size None."
                )
            for x in follows if signal.depends_on else ():
                x.first_phase = max(x.first_phase, signal.phase + 1)
        timings = [x.timing for x in call.inputs if x.is_sequence]
        if len({(x.hop, x.warm_up, x.padding) for x in timings}) > 1:
            raise NotCausalError(
                f"{call} joins sequences whose steps fall at different times. Crop or pad their "
                "starts, so that they have one length."
            )
        timing = rule.timing()
        for y in call.outputs:
            y.depends_on = {source for x in call.inputs for source in x.depends_on}
            y.is_sequence = bool(follows) and rule.keeps_time(y)
            y.aligned_with, y.timing = (follows, timing) if y.is_sequence else (set(), Timing())
        for piece, size in rule.state_sizes.items():
            dtype = tf.float64 if rule.float64_state else accumulation_dtype(call.outputs[0].dtype)
            spec = tf.TensorSpec((None, size), dtype)
            self.state_specs[_checks.unique_name(f"{call.name}_{piece}", self.state_specs)] = spec
        self.rules.append(rule)
