"""The state-passing form of a causal model: `(batch, state) -> (outputs, next state)`."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import compress
from typing import NamedTuple, Self

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Mask, State, T, Tensors
from keras_rnnbook.engines import Context, Transitions
from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import Call, Graph, Signal, StandIn, signals, substitute
from keras_rnnbook.graph.probe import probe_call, probe_model
from keras_rnnbook.graph.rules import NoiseRule, Rule, rule_of
from keras_rnnbook.layers.streamable import NotCausalError
from keras_rnnbook.ops import Noise, masks, pad_to, partition, wide


class Computed(NamedTuple):
    outputs: Tensors
    state: State
    tensors: dict[Signal, tf.Tensor]


class CausalModel:
    """Runs a model chunk by chunk on the model's own weights.

    An output without a time axis, such as a last state or a mean, is its value so far.
    Before it is handed over, it is tried against the model's own `call`.
    """

    def __init__(self, model: keras.Model, purpose: str, stand_in: StandIn | None = None) -> None:
        self.graph, self.purpose = Graph(model, purpose, stand_in or (lambda x: x)), purpose
        # A model is tried once, and again only when something has been set on it.
        self._probed = _compat.Programs()
        if stand_in is None:
            self._probed = vars(model).setdefault("_probed", self._probed)
        timed = [x for x in self.graph.inputs if x.timed]
        # Beside a longer sequence, an axis of one step is only there to broadcast.
        self.sequences = [x for x in timed if x.shape[1] != 1] or timed
        for x in self.graph.inputs:
            x.timed = x in self.sequences
            x.sources = x.follows = {x} if x.timed else set()
        self.rules: list[Rule] = []
        self.state: dict[str, tf.TensorSpec] = {}  # Zeros start a sequence.
        self.dtypes: list[tf.DType] = []  # in which the pieces are held here; at least as wide
        try:
            if not timed:
                raise NotCausalError("none of its inputs has a time axis.")
            for call in self.graph.calls:
                self._add(rule_of(call))
            self.phases = range(max(x.phase for x in self.sequences) + 1)
            self.noises = [(rule, noise) for rule in self.rules for noise in rule.noises]
            self._probe(model)
        except NotCausalError as error:
            raise NotCausalError(
                f"{purpose} needs a causal model, but {error}"
            ) from error.__cause__

    def __call__(
        self, batch: Batch, state: State, training: bool = False, noted: Transitions = None
    ) -> Computed:
        """Masked steps are computed too, so a gradient needs inputs there that the model takes."""
        tensors, valid = {}, reduce(masks.either, batch.masks)
        for signal, x in zip(self.graph.inputs, batch.inputs, strict=True):
            tensors[signal] = tf.identity(x if signal.timed else masks.first(x, valid))
        draws: dict[Rule, dict[Noise, tf.Tensor]] = {rule: {} for rule in self.rules}
        for (rule, noise), draw in zip(self.noises, batch.draws, strict=False):
            if draw is not None:
                draws[rule][noise] = draw if noise.per_step else draw[:, 0]

        after: State = []
        for rule, own in self.by_rule(state):
            inputs, options = substitute((rule.inputs, rule.options), tensors.__getitem__)
            mask = self.mask_of(batch, rule.call)
            context = Context(mask, rule.training(training), draws[rule], noted)
            outputs, own = rule.stream_call(inputs, own, context, **options)
            tensors.update(zip(rule.call.outputs, keras.tree.flatten(outputs), strict=True))
            after += own
        after = [tf.cast(new, old.dtype) for new, old in zip(after, state, strict=True)]
        return Computed([tensors[signal] for signal in self.graph.outputs], after, tensors)

    def in_one_phase(self) -> Self:
        if len(self.phases) > 1:
            raise NotCausalError(
                f"{self.purpose} reads all inputs in step, but this model starts one sequence from "
                "the end of another. Stream its encoder and its decoder separately."
            )
        return self

    def zeros(self, rows: tf.Tensor | int) -> State:
        pairs = zip(self.state.values(), self.dtypes, strict=True)
        return [tf.zeros((rows, spec.shape[1]), dtype) for spec, dtype in pairs]

    def draws(self, rows: tf.Tensor | int, per_step: int | None) -> list[tf.Tensor | None]:
        """Training noise, as a batch holds it. That which varies is drawn for `per_step` steps."""
        draws = []
        for rule, noise in self.noises:
            wanted = rule.training(True) and (per_step or not noise.per_step)
            draw = noise.draw(rows, per_step) if wanted else None
            draws.append(draw if draw is None or noise.per_step else draw[:, None])
        return draws

    def by_rule(self, state: Sequence[T]) -> Iterator[tuple[Rule, list[T]]]:
        return zip(self.rules, partition(state, [len(r.sizes) for r in self.rules]), strict=True)

    def batch(self, inputs: Sequence[tf.Tensor], mask: Mask) -> Batch:
        """From inputs as the model's `call` takes them, and a mask that all sequences share."""
        timed = [signal.timed for signal in self.graph.inputs]
        inputs = [x if own else x[:, None] for x, own in zip(inputs, timed, strict=True)]
        return Batch(inputs, [mask if own else None for own in timed])

    def mask_of(self, batch: Batch, part: Signal | Call) -> Mask:
        """The batch's mask on the steps of a signal or a call."""
        pairs = zip(self.graph.inputs, batch.masks, strict=True)
        return reduce(masks.both, [mask for x, mask in pairs if x in part.follows], None)

    def valid_steps(self, batch: Batch, phase: int = 0) -> tf.Tensor:
        """The steps, `(batch, time)`, at which some state moves in this phase."""
        # Only masks are taken from this pass, so a graph drops the rest of it.
        whole = batch._replace(masks=[None] * len(batch.masks))
        tensors = self(whole, self.zeros(tf.shape(batch.mask)[0])).tensors
        read = [x for rule in self.rules if rule.sizes for x in signals(rule.inputs)]
        read = [x for x in read if x.timed and x.phase == phase]
        valid = [masks.both(_compat.get_mask(tensors[x]), self.mask_of(batch, x)) for x in read]
        valid = valid or [batch.mask]
        size = reduce(tf.maximum, [tf.shape(mask)[1] for mask in valid])
        return reduce(tf.logical_or, [pad_to(mask, size) for mask in valid])

    def last_steps(self, batch: Batch, phase: int = 0) -> tf.Tensor:
        """Flags the step at which each row's outputs without a time axis are scored.

        It is the last valid one: from past it, an approximate gradient would not reach the row.
        """
        return masks.last(self.valid_steps(batch, phase))

    def _probe(self, model: keras.Model) -> None:
        for rule, noise in self.noises:
            held = rule.call.follows and not (isinstance(rule, NoiseRule) and noise.per_step)
            if held and rule.training(False):
                raise NotCausalError(
                    f"the graph calls {rule.call} with `training=True`, and a stream cannot keep "
                    "its dropout mask. Leave that argument out, or use a plain `Dropout`."
                )
        self._random_calls(model, training=False)

    def _random_calls(self, model: keras.Model, training: bool) -> list[Rule]:
        """Tries each call and then the model. Returns those that draw noise of their own."""

        def probe() -> list[bool]:
            random = [probe_call(rule, training) for rule in self.rules]
            probe_model(self, model, training)
            return random

        with self._probed.of(model):
            flags = [layer.trainable for layer in _compat.sublayers(model)]
            return list(compress(self.rules, self._probed.get((training, *flags), probe)))

    def _add(self, rule: Rule) -> None:
        call, follows = rule.call, rule.call.follows
        initial = signals(rule.options.get("initial_state")) if rule.sizes else []
        for signal in [x for x in call.inputs if follows and not x.timed]:
            if signal.sources & follows or (signal.sources and signal not in initial):
                raise NotCausalError(
                    f"{call} feeds '{signal.name}', which sums up a whole sequence, into each step."
                )
            rank = max(len(x.shape) for x in call.inputs)
            if signal not in initial and len(signal.shape) == rank and signal.shape[1] != 1:
                raise NotCausalError(
                    f"{call} joins a sequence with '{signal.name}', which is not one. Give the "
                    "input that it comes from a time axis of size None."
                )
            for x in follows if signal.sources else ():
                x.waits = max(x.waits, signal.phase + 1)
        for y in call.outputs:
            y.sources = {source for x in call.inputs for source in x.sources}
            y.timed = bool(follows) and rule.keeps_time(y)
            y.follows = follows if y.timed else set()
        for piece, size in rule.sizes.items():
            spec = tf.TensorSpec((None, size), wide(call.outputs[0].dtype))
            self.state[_checks.unique(f"{call.name}_{piece}", self.state)] = spec
            self.dtypes.append(tf.float64 if rule.exact_state else spec.dtype)
        self.rules.append(rule)
