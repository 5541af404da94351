"""One batch of `fit` by a method that works through its sequences piece by piece."""

from functools import partial, reduce
from typing import Any

import tensorflow as tf

from keras_rnnbook import _keras
from keras_rnnbook._holders import Cache
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.buckets import bucket, pad_to
from keras_rnnbook.ops.tensors import Tensors
from keras_rnnbook.streaming.form import Feed
from keras_rnnbook.streaming.graph import Signal
from keras_rnnbook.streaming.rules import RecurrentRule
from keras_rnnbook.training import objective, replicas
from keras_rnnbook.training.methods import Method
from keras_rnnbook.training.pure import PureForm
from keras_rnnbook.training.splitting import split_objective
from keras_rnnbook.training.windows import Carry, Sums, Window, Windows, join

# Without updates inside a sequence, XLA is handed this many steps at a time, so neither memory
# nor the number of compilations depends on the length.
_SPAN = 1024


class Batch:
    """Trains on one batch, inside a trace of `train_step`."""

    def __init__(
        self, model: Any, method: Method, cache: Cache, x: Any, y: Any, sample_weight: Any
    ) -> None:
        self.model, self.period = model, method.period
        # Keras traces a step more than once, and this is the slow part to trace.
        key = tuple(map(id, model.trainable_weights))
        pure = cache.get(("form", key), lambda: PureForm(model, method.name))
        self.form = form = pure.form
        self.goal = goal = split_objective(model, form, y, sample_weight, method.name)
        self.windows = cache.get(("windows", key), lambda: Windows(pure, method, goal.terms))
        self.inputs = dict(zip(form.graph.inputs, _conformed(form, x), strict=True))
        first = next(iter(self.inputs.values()))
        self.rows = tf.shape(first)[0] if first.shape[0] is None else first.shape[0]
        # Noise that holds for a whole sequence is drawn once.
        self.held = [
            noise.draw(self.rows, 1) if rule.training(True) and not noise.per_step else None
            for rule, noise in form.noises
        ]
        self.predictions: dict[int, tf.Tensor] = {}

    def train(self) -> tuple[tf.Tensor, Any]:
        """Returns this replica's share of the loss, and the outputs if metrics need them."""
        windows, optimizer = self.windows, self.model.optimizer
        if not optimizer.built:
            with tf.init_scope():
                optimizer.build(windows.pure.trainable)
        penalty = windows.weight_penalty()
        carry = windows.start(self.rows)
        carry = carry._replace(state=self._resumed(carry.state))
        sums = windows.nothing()
        for phase in sorted(set(self.form.phases.values())):
            carry, sums = self._read(phase, carry, sums)
        if self.period is None:
            self._update(sums)
        self._suspend(carry.state)

        losses = windows.losses(sums.scores)
        for part, loss in zip(windows.parts, losses, strict=True):
            objective.track(part.term and part.term.tracker, loss, self.rows)
        weighted = [loss * part.weight for part, loss in zip(windows.parts, losses, strict=True)]
        outputs = [y for _, y in sorted(self.predictions.items())]
        return tf.add_n([penalty, *weighted]), outputs and self.form.graph.pack_outputs(outputs)

    def _read(self, phase: int, carry: Carry, sums: Sums) -> tuple[Carry, Sums]:
        """Works through the inputs of one phase."""
        windows, form = self.windows, self.form
        lengths = {x: tf.shape(self.inputs[x])[1] for x in form.phases}
        steps = reduce(tf.maximum, [n for x, n in lengths.items() if form.phases[x] == phase])
        steps = replicas.largest(steps)
        span = self._span()
        block = windows.influence.block(span if isinstance(span, int) else _SPAN)
        turns = (steps + span - 1) // span
        ends = self._ends(phase, steps)
        wanted = _keras.has_metrics(self.model)
        own = [i for i, y in enumerate(form.graph.outputs) if wanted and self._phase(y) == phase]
        shown: list[Any] = []

        def turn(i: tf.Tensor, loop: Any) -> Any:
            carry, before, stores = loop
            window = self._window(phase, i * span, span, ends)
            length = tf.minimum(steps - i * span, span)
            start = before if self.period is None else windows.nothing()
            values, scale = windows.pure.values(), self._scales()[0]
            after, sums, (outputs, valid) = windows.compiled(
                values, carry, start, window, length, scale, block
            )
            if self.period is not None:
                replicas.when(windows.has_targets(sums), partial(self._update, sums))
                sums = Sums([], tf.nest.map_structure(tf.add, before.scores, sums.scores))
            shown[:] = [(outputs[j], valid[j]) for j in own]
            filled = [masks.full(mask, y) for y, mask in shown]
            kept = [y for y, _ in shown] + filled
            stores = [store.write(i, x) for store, x in zip(stores, kept, strict=True)]
            after = tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), after, carry)
            return after, sums, stores

        dtypes = [form.graph.outputs[j].dtype for j in own] + ["bool"] * len(own)
        stores = [tf.TensorArray(dtype, turns) for dtype in dtypes]
        sums = sums if self.period is None else Sums([], sums.scores)
        carry, sums, stores = replicas.repeat(turns, turn, (carry, sums, stores))
        whole = [join(store.stack()) for store in stores]
        for j, (_, masked), y, mask in zip(own, shown, whole, whole[len(own) :], strict=False):
            signal = form.graph.outputs[j]
            if signal in form.clocks:
                size = self._steps(form.clocks[signal])
                y = _keras.set_mask(y[:, :size], None if masked is None else mask[:, :size])
            else:
                y = tf.gather(y, ends, batch_dims=1)
            self.predictions[j] = y
        return carry, sums

    def _span(self) -> Any:
        """The steps in one call of XLA. Phases share it, and so share the compiled program."""
        if self.period:
            return self.period
        lengths = [self.inputs[x].shape[1] for x in self.form.phases]
        if None not in lengths:
            return min(bucket(max(lengths)), _SPAN)
        longest = reduce(tf.maximum, [self._steps({x}) for x in self.form.phases])
        return tf.minimum(bucket(replicas.largest(longest)), _SPAN)

    def _window(self, phase: int, start: tf.Tensor, span: Any, ends: tf.Tensor) -> Window:
        form, positions = self.form, start + tf.range(span)

        def sized(x: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(x, [None, span if isinstance(span, int) else None, *x.shape[2:]])

        def cut(x: tf.Tensor, timed: bool) -> tf.Tensor:
            x = x if timed else tf.expand_dims(x, 1)
            return sized(tf.gather(x, tf.minimum(positions, tf.shape(x)[1] - 1), axis=1))

        def within(clock: set[Signal]) -> tf.Tensor:
            current = all(form.phases[x] == phase for x in clock)
            valid = positions < (self._steps(clock) if current else 0)
            return sized(tf.broadcast_to(valid, [self.rows, span]))

        draws = []
        for (rule, noise), held in zip(form.noises, self.held, strict=True):
            clock = form.clock_of(rule)
            if noise.per_step and rule.training(True):
                # A sequence that fits in one span gets the very draw that BPTT would make.
                steps = tf.minimum(self._steps(clock), span)
                current = all(form.phases[x] == phase for x in clock)
                blank = tf.zeros([self.rows, 0, *noise.shape], noise.dtype)
                draws.append(
                    sized(pad_to(noise.draw(self.rows, steps) if current else blank, span))
                )
            else:
                draws.append(None if held is None else cut(held, False))
        feed = Feed(
            [cut(x, signal in form.clocks) for signal, x in self.inputs.items()],
            [within({x}) if x in form.clocks else None for x in self.inputs],
            draws,
        )
        window = Window(feed, [], [], [])
        for part in self.windows.parts:
            timed = part.signal in form.clocks
            y = part.term and self.goal.targets[part.term.output]
            weight = part.term and self.goal.weights[part.term.output]
            window.targets.append(None if y is None else cut(self._matched(y, part.signal), timed))
            per_step = timed and weight is not None and len(weight.shape) > 1
            weight = self._matched(weight, part.signal) if per_step else weight
            window.weights.append(None if weight is None else cut(weight, per_step))
            last = (positions == ends[:, None]) & (self._phase(part.signal) == phase)
            window.due.append(within(form.clocks[part.signal]) if timed else sized(last))
        return window

    def _matched(self, y: tf.Tensor, signal: Signal) -> tf.Tensor:
        """Targets or weights, once they are known to be as long as the output."""
        if signal not in self.form.clocks:
            return y
        steps = self._steps(self.form.clocks[signal])
        message = "Expected one target, and one weight if they vary in time, for each input step."
        with tf.control_dependencies([tf.debugging.assert_equal(tf.shape(y)[1], steps, message)]):
            return tf.identity(y)

    def _ends(self, phase: int, steps: tf.Tensor) -> tf.Tensor:
        """The step at which each row's outputs without a time axis are scored."""
        form, ends = self.form, tf.fill([self.rows], steps)
        if self.period is not None and any(x not in form.clocks for x in form.graph.outputs):
            # Past a row's last valid step, a truncated gradient would reach none of its steps.
            # Only masks are taken from this pass, so the graph drops the rest of it.
            seen = form(form.feed(self.inputs.values(), None), form.zeros(self.rows)).tensors
            read = [x for rule in form.rules if rule.sizes for x in rule.sequences]
            valid = [
                masks.full(_keras.get_mask(seen[x]), seen[x])
                for x in read
                if self._phase(x) == phase
            ]
            ends = reduce(tf.maximum, map(masks.ends, valid), tf.ones_like(ends))
        return ends - 1

    def _phase(self, signal: Signal) -> int:
        return max((self.form.phases[x] for x in self.form.sources[signal]), default=0)

    def _steps(self, clock: set[Signal]) -> tf.Tensor:
        return tf.shape(next(x for signal, x in self.inputs.items() if signal in clock))[1]

    def _scales(self) -> tuple[tf.Tensor, tf.Tensor]:
        steps = self.period or self._steps(set(self.form.clocks))
        return self.windows.scales(self.model.optimizer, self.rows * steps)

    def _update(self, sums: Sums) -> None:
        gradients = self.windows.gradients(sums, *self._scales())
        self.model.optimizer.apply(gradients, self.windows.pure.trainable)

    def _stateful(self) -> list[Any]:
        """For each piece of state, the variable in which a stateful layer keeps it, or None."""
        variables: list[Any] = []
        for rule in self.form.rules:
            own = (isinstance(rule, RecurrentRule) and rule.operation.states) or []
            variables += own + [None] * (len(rule.sizes) - len(own))
        return variables

    def _resumed(self, zeros: Tensors) -> Tensors:
        pairs = zip(self._stateful(), zeros, strict=True)
        return [z if v is None else tf.ensure_shape(v.value, z.shape) + z for v, z in pairs]

    def _suspend(self, state: Tensors) -> None:
        for variable, piece in zip(self._stateful(), state, strict=True):
            if variable is not None:
                variable.assign(piece)


def _conformed(form: Any, x: Any) -> Tensors:
    """The inputs as the model's own call would take them."""
    inputs = []
    for signal, given in zip(form.graph.inputs, form.graph.flatten_inputs(x), strict=True):
        given = tf.cast(given, signal.dtype)
        if given.shape.rank == len(signal.shape) - 1 and signal.shape[-1] == 1:
            given = given[..., None]
        expected = tf.TensorShape([None, *signal.shape[1:]])
        if not expected.is_compatible_with(given.shape):
            raise ValueError(
                f"Expected input '{signal.name}' of shape {signal.shape}. "
                f"Received shape {tuple(given.shape)}."
            )
        inputs.append(tf.ensure_shape(given, expected))
    return inputs
