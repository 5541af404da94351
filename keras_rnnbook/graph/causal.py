"""The state-passing form of a causal model: `(batch, state) -> (outputs, next state)`."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial, reduce
from itertools import compress
from typing import NamedTuple, Self

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Mask, State, T, Tensors
from keras_rnnbook.engines import Context, Transitions, policy_for
from keras_rnnbook.graph.alignment import AlignedRules
from keras_rnnbook.graph.batch import Batch, mask_by_hop
from keras_rnnbook.graph.calls import Signal, Substitution, signals, substitute
from keras_rnnbook.graph.causality import annotate_inputs, reduces_time
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.graph.ids import embedding_of
from keras_rnnbook.graph.input_masking import InputMasking, carried_mask, changes_timing
from keras_rnnbook.graph.lengths import ValidLengths, first_remainder
from keras_rnnbook.graph.masking.base import zero_masked_steps
from keras_rnnbook.graph.masking.masked_graph import MaskedValues
from keras_rnnbook.graph.probe import probe_call, probe_model
from keras_rnnbook.graph.rules import NoiseRule, StreamRule
from keras_rnnbook.graph.timed_graph import TimedGraph
from keras_rnnbook.graph.timing import Count, HopClock, Timing
from keras_rnnbook.layers.streamable import NotCausalError
from keras_rnnbook.layers.substitution import StockSubstitutes
from keras_rnnbook.ops import NoiseSamples, accumulation_dtype, masks, pad_to, partition


class ChunkResult(NamedTuple):
    """What a causal model computes on one chunk.

    Attributes:
        outputs: The model's outputs, flat and unfolded, including any warm-up.
        state: The state after the chunk.
        tensors: The tensor of every signal of the graph.
        hops_seen: `(batch, 1)`, the hops that came before the chunk. None without a warm-up.
        statistics: How far the running statistics have moved, where the caller tracks them.
    """

    outputs: Tensors
    state: State
    tensors: dict[Signal, tf.Tensor]
    hops_seen: tf.Tensor | None
    statistics: Sequence[tf.Tensor] = ()


class CausalModel(TimedGraph):
    """Runs a model chunk by chunk, on the model's own weights.

    An output without a time axis, such as a last state or a mean, is its value so far.

    Args:
        model: The model. The result is verified against its own `call`.
        purpose: What the model is for, such as "Streaming". Error messages start with it.
        substitution: Returns the operation to run in the place of each of the model's.

    Attributes:
        rules: The streaming rule for each call of `graph`, in order.
        state_specs: The name and the `(batch, width)` spec of each state tensor. Those of the rules
            come first, and a model with a warm-up ends with a count of its hops.
        phases: The phases in which the inputs are read. An encoder and its decoder take two.
        latency: The number of input steps before every output has its first step.
        lengths: The lengths of whole sequences that the model takes.
        noises: Each noise source with its rule, in the order of `Batch.noise`.

    Raises:
        NotCausalError: If the model cannot run chunk by chunk.
    """

    substitutes_stock_layers = True  # Whether a stock recurrent layer runs as one of this library.

    def __init__(
        self, model: keras.Model, purpose: str, substitution: Substitution | None = None
    ) -> None:
        default = StockSubstitutes() if self.substitutes_stock_layers else lambda x: x
        self.purpose = purpose
        read_graph = partial(Graph, model, purpose, substitution or default)
        graph = read_graph()
        self.unroll_policy = policy_for(model)
        # A model is verified once, and again only after something has been set on it.
        self._verdicts = _compat.TraceCache()
        if substitution is None:
            self._verdicts = vars(model).setdefault("_probed", self._verdicts)
        self.mask_traces = _compat.Cache()  # for `reading`, which checks masks of NumPy batches
        self.state_specs: dict[str, tf.TensorSpec] = {}
        try:
            self._find_rules(graph, expected_remainder=0)
            if any(rule.guesses_length for rule in self.rules):
                remainder = first_remainder(self.sequence_inputs, self.rules, self.clock)
                if remainder:
                    self._find_rules(read_graph(), remainder)
            self._declare_state()
            self.phases = range(max(x.phase for x in self.sequence_inputs) + 1)
            self._check_timing()
            self.noises = [(rule, source) for rule in self.rules for source in rule.noises]
            self._verify(model)
        except NotCausalError as error:
            raise NotCausalError(
                f"{purpose} needs a causal model, but {error}"
            ) from error.__cause__

    def __call__(
        self, batch: Batch, state: State, training: bool = False, transitions: Transitions = None
    ) -> ChunkResult:
        """Run the rules in order on one chunk.

        Masked steps are computed too, so a gradient needs inputs there that the model can take.
        If `transitions` is given, the recurrent layers record in it how their states moved.
        """
        hops_seen = self.hops_seen(state)
        batch = self.input_masking.add_model_masks(batch)
        valid_hops = mask_by_hop(reduce(masks.union, batch.masks))
        tensors = self._input_tensors(batch, valid_hops)
        next_state: State = []
        for rule, rule_state in self.split_by_rule(state):
            next_state += self._run_rule(
                rule, tensors, rule_state, batch, hops_seen, training, transitions
            )
        if hops_seen is not None:
            counted = self.all_hops(batch) if valid_hops is None else valid_hops
            next_state.append(self.clock.count_hops(hops_seen, counted))
        next_state = [tf.cast(new, old.dtype) for new, old in zip(next_state, state, strict=True)]
        return ChunkResult([tensors[y] for y in self.graph.outputs], next_state, tensors, hops_seen)

    @cached_property
    def at_input_rate(self) -> bool:
        """Whether every sequence in the model has exactly the time steps of the inputs."""
        return all(x.hop == 1 and not (x.warm_up or x.tail) for x in self._timings())

    @property
    def needs_end(self) -> bool:
        """Whether a stream in whole hops must be told of its end to give all that `call` gives."""
        return bool(self.clock.tail) or not self.lengths.takes(0)

    @property
    def needs_declared_length(self) -> bool:
        """Whether the model's `call` is the truth only at the length that its inputs declare."""
        is_declared = any(x.shape[1] for x in self.sequence_inputs)
        return is_declared and any(rule.needs_declared_length for rule in self.rules)

    @cached_property
    def per_step_lookups(self) -> list[Signal]:
        """The outputs of embeddings whose ids one time step gives, by weights or inside a layer."""
        with_memory = [x.call for x in self.rules if x.state_sizes or changes_timing(x.call)]
        return self.input_masking.find_hidden_lookups([call.name for call in with_memory])

    def require_one_phase(self) -> Self:
        """Return the model, or raise `NotCausalError` if it does not read all inputs together."""
        if len(self.phases) > 1:
            raise NotCausalError(
                f"{self.purpose} reads all inputs in step, but this model starts one sequence from "
                "the end of another. Stream its encoder and its decoder separately."
            )
        return self

    @property
    def state_dtypes(self) -> list[tf.DType]:
        """The dtype of each state tensor."""
        return [spec.dtype for spec in self.state_specs.values()]

    def initial_state(self, batch_size: Count) -> State:
        """Return the state with which a sequence starts, which is all zeros."""
        specs = self.state_specs.values()
        return [tf.zeros((batch_size, spec.shape[1]), spec.dtype) for spec in specs]

    def hops_seen(self, state: State) -> tf.Tensor | None:
        """Return the state's count of hops, `(batch, 1)`, or None if the model has no warm-up."""
        return state[-1] if self.clock.latency else None

    def split_by_rule(self, state: Sequence[T]) -> Iterator[tuple[StreamRule, list[T]]]:
        """Pair each rule with its part of a list that has one item for each state tensor."""
        counts = [len(rule.state_sizes) for rule in self.rules]
        return zip(self.rules, partition(state, counts), strict=True)

    def sample_noise(
        self, batch_size: Count, hops: Count, length: Count | None = None
    ) -> list[tf.Tensor | None]:
        """Return a value for `Batch.noise`. With `hops=None`, noise that varies in time is None.

        Given the inputs' `length`, the samples are those that `call` takes from the same seeds.
        """
        samples = []
        for rule, source in self.noises:
            timing = rule.call.timing
            if not rule.training(True) or (source.per_step and hops is None):
                sample = None
            elif not source.per_step:
                sample = source.sample(batch_size, 1)[:, None]
            elif length is None:
                sample = source.sample(batch_size, hops * self.clock.steps_per_hop(timing))
                sample = self.clock.fold(sample, timing)
            else:
                sample = source.sample(batch_size, timing.steps(length))
                sample = self.clock.align_and_fold(sample, timing, hops)
            samples.append(sample)
        return samples

    def valid_steps(self, batch: Batch, phase: int = 0) -> tf.Tensor:
        """Flag the hops, `(batch, hops)`, in which some state moves in this phase."""
        # Only the tensors' masks are taken from this run, so a traced graph drops the rest of it.
        # It needs the batch's masks only where a sequence would lose a partial last hop without.
        unmasked = batch._replace(masks=[None] * len(batch.masks))
        run_on = batch if self.input_masking.masks_whole_hops else unmasked
        tensors = self(run_on, self.initial_state(tf.shape(batch.mask)[0])).tensors

        rules = [rule for rule in self.rules if rule.state_sizes]
        if self.clock.hop > 1 or self.clock.tail:
            # A sequence's last steps may move a window's state, and yet reach no reduction.
            rules = [rule for rule in rules if reduces_time(rule.call)] or rules
        hop_masks = []
        for x in signals([rule.inputs for rule in rules]):
            if x.is_sequence and x.phase == phase:
                mask = masks.intersect(_compat.get_mask(tensors[x]), self.mask_of(batch, x))
                mask = self.clock.fold(mask, x.timing)
                hop_masks.append(mask if mask.shape.rank == 2 else tf.reduce_any(mask, axis=2))
        hop_masks = hop_masks or [batch.mask]
        longest = reduce(tf.maximum, [tf.shape(mask)[1] for mask in hop_masks])
        return reduce(tf.logical_or, [pad_to(mask, longest) for mask in hop_masks])

    def last_steps(self, batch: Batch, phase: int = 0) -> tf.Tensor:
        """Flag the hop at which each batch element's outputs without a time axis are scored.

        It is the last valid one. From a later hop, an approximate gradient would not reach back.
        """
        return masks.last_step_mask(self.valid_steps(batch, phase))

    def _input_tensors(self, batch: Batch, valid_hops: Mask) -> MaskedValues:
        """Return the batch's inputs as `call` takes them, under the masks that the model makes."""
        inputs = {}
        for signal, x in zip(self.graph.inputs, batch.inputs, strict=True):
            if signal.is_sequence:
                x = self.clock.unfold(x, signal.timing)
            else:
                x = masks.first_valid_step(x, valid_hops)
            inputs[signal] = tf.identity(x)  # A mask must not be attached to the caller's tensor.
        model_masks = self.input_masking.masks_of_inputs(list(inputs.values()))
        return MaskedValues(inputs, dict(zip(inputs, model_masks, strict=True)))

    def _noise_for(self, rule: StreamRule, batch: Batch) -> NoiseSamples:
        """Return the batch's noise samples for one rule, unfolded."""
        samples = {}
        for (owner, source), sample in zip(self.noises, batch.noise, strict=False):
            if owner is not rule or sample is None:
                continue
            if source.per_step:
                samples[source] = self.clock.unfold(sample, rule.call.timing)
            else:
                samples[source] = sample[:, 0]
        return samples

    def _run_rule(
        self,
        rule: StreamRule,
        tensors: MaskedValues,
        state: State,
        batch: Batch,
        hops_seen: tf.Tensor | None,
        training: bool,
        transitions: Transitions,
    ) -> State:
        """Run one rule under its mask, add its outputs to `tensors`, and return its next state."""
        call = rule.call
        inputs, options = substitute((rule.inputs, rule.options), tensors.seen_by(call).__getitem__)
        mask = self.mask_of(batch, call, hops_seen)
        if rule.reads_zeros and self._may_be_outside(batch, call):
            inputs = [masks.select(mask, inputs[0])]
            options["valid"] = mask
            mask = self._running_steps(batch, call)
        elif batch.steps_left and call.aligned_with and embedding_of(call.operation):
            # An id that is computed from the zeros past the end may lie outside the vocabulary.
            inputs = [masks.select(mask, x) for x in inputs]
        # Where a call changes the timing, the batch's masks already cover those on the tensors.
        carried = carried_mask(call, tensors)
        if not changes_timing(call):
            mask = masks.intersect(mask, carried)

        context = Context(mask, rule.training(training), self._noise_for(rule, batch), transitions)
        outputs, next_state = rule.stream_call(inputs, state, context, **options)
        for signal, y in zip(call.outputs, keras.tree.flatten(outputs), strict=True):
            if carried is not None and signal.is_sequence and not rule.mask_rule:
                onward = self.mask_of(batch, signal, hops_seen) if changes_timing(call) else carried
                y = _compat.replace_mask(y, masks.intersect(_compat.get_mask(y), onward))
                if rule.reads_zeros:
                    y = zero_masked_steps(y, onward)
            has_new_steps = signal.is_sequence and (rule.reads_zeros or changes_timing(call))
            if training and has_new_steps and self._may_be_outside(batch, signal):
                # Ones fill the masked steps, as a later logarithm has no finite gradient at zero.
                filled = masks.select(
                    self.mask_of(batch, signal, hops_seen), y, tf.ones((), y.dtype)
                )
                y = _compat.set_mask(filled, _compat.get_mask(y))
            tensors[signal] = y
        return next_state

    def _find_rules(self, graph: Graph, expected_remainder: int) -> None:
        """Take a graph that is fresh from the model, and give it its rules and its clock."""
        self.graph = graph
        self.input_masking = InputMasking(graph)
        self.sequence_inputs = annotate_inputs(graph)
        self.rules = AlignedRules(graph, expected_remainder).rules
        self.clock = HopClock(self._timings())

    def _declare_state(self) -> None:
        for rule in self.rules:
            for name, width in rule.state_sizes.items():
                output_dtype = rule.call.outputs[0].dtype
                dtype = tf.float64 if rule.float64_state else accumulation_dtype(output_dtype)
                self._add_state(f"{rule.call.name}_{name}", tf.TensorSpec((None, width), dtype))

    def _add_state(self, name: str, spec: tf.TensorSpec) -> None:
        self.state_specs[_checks.unique_name(name, self.state_specs)] = spec

    def _timings(self) -> list[Timing]:
        signals = [*self.graph.inputs, *(y for call in self.graph.calls for y in call.outputs)]
        return [signal.timing for signal in signals]

    def _check_timing(self) -> None:
        """Work out the latency and the valid lengths, and refuse what a stream cannot have."""
        self.lengths = ValidLengths(self.sequence_inputs, self.rules, self.clock)
        reading_first_steps = [rule.call for rule in self.rules if rule.is_known_early]
        self.input_masking.set_clock(self.clock, reading_first_steps)
        reduced = [call.timing for call in self.graph.calls if reduces_time(call)]
        self.latency = HopClock([*reduced, *(y.timing for y in self.graph.outputs)]).latency
        if len(self.phases) > 1 and (reading_first_steps or not self.at_input_rate):
            raise NotCausalError(
                "it starts one sequence from the end of another, and also counts time steps, as a "
                "stride does. Use whole sequences, or stream its encoder and its decoder "
                "separately."
            )
        if self.clock.latency:
            self._add_state("warm_up", tf.TensorSpec((None, 1)))

    def _verify(self, model: keras.Model) -> None:
        """Refuse noise that a stream would have to keep, and verify the model in inference."""
        for rule, source in self.noises:
            is_new_at_each_step = isinstance(rule, NoiseRule) and source.per_step
            if rule.call.aligned_with and not is_new_at_each_step and rule.training(False):
                raise NotCausalError(
                    f"the graph calls {rule.call} with `training=True`, and a stream cannot keep "
                    "its dropout mask. Leave that argument out, or use a plain `Dropout`."
                )
        self._verify_in_mode(model, training=False)

    def _verify_in_mode(self, model: keras.Model, training: bool) -> list[StreamRule]:
        """Verify each call and then the model. Return the rules whose calls are random."""

        def verify() -> list[bool]:
            is_random = [probe_call(rule, training) for rule in self.rules]
            probe_model(self, model, training)
            return is_random

        with self._verdicts.of(model):
            trainable = [layer.trainable for layer in _compat.sublayers(model)]
            return list(compress(self.rules, self._verdicts.get((training, *trainable), verify)))
