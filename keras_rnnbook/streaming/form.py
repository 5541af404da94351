"""The state-passing form of a causal model: `(chunk, state) -> (outputs, next state)`."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _keras
from keras_rnnbook.layers.recurrent import Run
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.noise import Noise
from keras_rnnbook.ops.tensors import Tensors, partition, wide
from keras_rnnbook.streaming.graph import Graph, Signal, has_time, unique
from keras_rnnbook.streaming.rules import NotCausalError, RecurrentRule, Rule, rule_for


class Feed(NamedTuple):
    """One chunk of everything that the form reads."""

    inputs: Tensors
    masks: list[tf.Tensor | None]  # for each input; steps to skip, besides those the model masks
    draws: list[tf.Tensor | None]  # for each of `Form.noises`, or empty for none


class Chunk(NamedTuple):
    outputs: Tensors
    state: Tensors
    tensors: dict[Signal, tf.Tensor]


class Form:
    """Runs a model chunk by chunk on the model's own weights.

    An output without a time axis, such as a last state or a mean, is its value so far.

    Attributes:
        state: The spec of each piece of state, by name. Zeros start a sequence.
        clocks: For each signal with a time axis, the inputs whose steps it follows.
        phases: The order in which inputs are read. An input comes later than those from which
            its layers take their initial state, as a decoder's does.
    """

    def __init__(self, model: keras.Model, purpose: str, stand_ins: Any = None) -> None:
        self.graph = graph = Graph(model, purpose, stand_ins)
        timed = [x for x in graph.inputs if has_time(x)]
        # Beside a longer sequence, an axis of one step is only there to broadcast.
        self.clocks = {x: {x} for x in [x for x in timed if x.shape[1] != 1] or timed}
        self.phases = dict.fromkeys(self.clocks, 0)
        self.sources = {x: {x} & self.clocks.keys() for x in graph.inputs}
        self.rules: list[Rule] = []
        self.state: dict[str, tf.TensorSpec] = {}
        try:
            if not self.clocks:
                raise NotCausalError("none of its inputs has a time axis.")
            for call in graph.calls:
                self._add(rule_for(call, any(x in self.clocks for x in call.inputs)))
        except NotCausalError as error:
            raise NotCausalError(f"{purpose} needs a causal model, but {error}") from None
        self.noises: list[tuple[Rule, Noise]] = [(r, n) for r in self.rules for n in r.noises]

    def zeros(self, batch: Any) -> Tensors:
        return [tf.zeros((batch, spec.shape[1]), spec.dtype) for spec in self.state.values()]

    def input_specs(self, steps: int | None) -> list[tf.TensorSpec]:
        return [
            tf.TensorSpec((None, steps if x in self.clocks else x.shape[1], *x.shape[2:]), x.dtype)
            if len(x.shape) > 1
            else tf.TensorSpec((None,), x.dtype)
            for x in self.graph.inputs
        ]

    def chunk_specs(self, steps: int | None) -> list[tf.TensorSpec]:
        """The inputs, and then a mask."""
        return [*self.input_specs(steps), tf.TensorSpec((None, steps), tf.bool)]

    def feed(self, inputs: Any, mask: tf.Tensor | None, draws: Any = ()) -> Feed:
        """A feed in which all sequences share one mask."""
        shared = [mask if x in self.clocks else None for x in self.graph.inputs]
        return Feed(list(inputs), shared, list(draws))

    def clock_of(self, rule: Rule) -> set[Signal]:
        return {x for signal in rule.sequences for x in self.clocks.get(signal, ())}

    def phase_of(self, signal: Signal) -> int:
        return max((self.phases[x] for x in self.sources[signal]), default=0)

    def valid_steps(self, chunk: Chunk, phase: int = 0) -> Tensors:
        """The model's own mask on each sequence that moves the state in this phase."""
        read = [x for rule in self.rules if rule.sizes for x in rule.sequences]
        tensors = [chunk.tensors[x] for x in read if self.phase_of(x) == phase]
        return [masks.full(_keras.get_mask(x), x) for x in tensors]

    def last_valid(self, inputs: Any, mask: tf.Tensor | None, phase: int = 0) -> tf.Tensor:
        """Each row's last valid step, or its first if it has none."""
        feed = self.feed(inputs, None)
        rows = tf.shape(feed.inputs[0])[0]
        # Only masks are taken from this pass, so a graph drops the rest of it.
        valid = self.valid_steps(self(feed, self.zeros(rows)), phase)
        ends = [masks.ends(masks.both(own, mask)) for own in valid]
        return reduce(tf.maximum, ends, tf.ones([rows], tf.int32)) - 1

    def by_rule(self, state: Tensors) -> list[Tensors]:
        return partition(state, [len(rule.sizes) for rule in self.rules])

    def require_one_phase(self, purpose: str) -> None:
        if any(self.phases.values()):
            raise NotCausalError(
                f"{purpose} reads all inputs in step, but this model starts one sequence from the "
                "end of another. Stream its encoder and its decoder separately."
            )

    def __call__(
        self,
        feed: Feed,
        state: Tensors,
        training: bool = False,
        observer: Callable[[Any], None] | None = None,
    ) -> Chunk:
        given = dict(zip(self.graph.inputs, feed.masks, strict=True))
        tensors = {
            signal: tf.identity(masks.select(given[signal], tf.cast(x, signal.dtype)))
            for signal, x in zip(self.graph.inputs, feed.inputs, strict=True)
        }
        draws: dict[Rule, dict[Noise, tf.Tensor]] = {rule: {} for rule in self.rules}
        for (rule, noise), draw in zip(self.noises, feed.draws, strict=False):
            if draw is not None:
                draws[rule][noise] = draw

        after: Tensors = []
        for rule, own in zip(self.rules, self.by_rule(state), strict=True):
            args, kwargs = keras.tree.map_structure(
                lambda x: tensors[x] if isinstance(x, Signal) else x,
                (rule.call.args, rule.call.kwargs),
            )
            clock = self.clock_of(rule)
            mask = reduce(masks.both, [given[x] for x in given if x in clock], None)
            run = Run(mask, draws[rule], rule.training(training), True, observer)
            outputs, own = rule(args, kwargs, own, run)
            tensors.update(zip(rule.call.outputs, keras.tree.flatten(outputs), strict=True))
            after += own
        outputs = [tensors[signal] for signal in self.graph.outputs]
        after = [tf.cast(new, old.dtype) for new, old in zip(after, state, strict=True)]
        return Chunk(outputs, after, tensors)

    def _add(self, rule: Rule) -> None:
        call, clock = rule.call, self.clock_of(rule)
        sources = {x for signal in call.inputs for x in self.sources[signal]}
        initial = rule.initial_state if isinstance(rule, RecurrentRule) else []
        for signal in call.inputs if clock else []:
            if signal in self.clocks:
                continue
            if self.sources[signal] & clock or (self.sources[signal] and signal not in initial):
                raise NotCausalError(
                    f"{call} feeds '{signal.name}', which sums up a whole sequence, into each step."
                )
            rank = max(len(x.shape) for x in call.inputs)
            if signal not in initial and len(signal.shape) == rank and signal.shape[1] != 1:
                raise NotCausalError(
                    f"{call} joins a sequence with '{signal.name}', which is not one. Give the "
                    "input that it comes from a time axis of size None."
                )
            for x in clock if self.sources[signal] else ():
                earlier = max(self.phases[source] for source in self.sources[signal])
                self.phases[x] = max(self.phases[x], earlier + 1)
        for i, signal in enumerate(call.outputs):
            self.sources[signal] = sources
            if clock and rule.keeps_time(i):
                self.clocks[signal] = clock
        for piece, size in rule.sizes.items():
            spec = tf.TensorSpec((None, size), wide(call.outputs[0].dtype))
            self.state[unique(f"{call.name}_{piece}", self.state)] = spec
        self.rules.append(rule)
