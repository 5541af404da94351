"""One batch of `fit` by a method that works through its sequences piece by piece."""

from functools import partial
from typing import Any

import tensorflow as tf

from keras_rnnbook import _keras
from keras_rnnbook._holders import Cache
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.tensors import Tensors
from keras_rnnbook.streaming.rules import RecurrentRule
from keras_rnnbook.training import objective, replicas
from keras_rnnbook.training.methods import Method
from keras_rnnbook.training.pure import PureForm
from keras_rnnbook.training.slicing import Slicer
from keras_rnnbook.training.splitting import split_objective
from keras_rnnbook.training.windows import Carry, Sums, Windows, join

# Without updates inside a sequence, XLA is handed this many steps at a time, so one program and
# one amount of memory serve every length.
_SPAN = 1024


class Batch:
    """Trains on one batch, inside a trace of `train_step`."""

    def __init__(
        self, model: Any, method: Method, cache: Cache, x: Any, y: Any, sample_weight: Any
    ) -> None:
        self.model, self.period = model, method._period
        # Keras traces a step more than once, and this is the slow part to trace.
        key = tuple(map(id, model.trainable_weights))
        pure = cache.get(("form", key), lambda: PureForm(model, method._name))
        self.form = pure.form
        goal = split_objective(model, self.form, y, sample_weight, method._name)
        self.windows = cache.get(("windows", key), lambda: Windows(pure, method, goal.terms))
        self.data = Slicer(self.form, self.windows.parts, goal, x)
        self.predictions: dict[int, tf.Tensor] = {}

    def train(self) -> tuple[tf.Tensor, Any]:
        """Returns this replica's share of the loss, and the outputs if metrics need them."""
        windows, optimizer = self.windows, self.model.optimizer
        if not optimizer.built:
            with tf.init_scope():
                optimizer.build(windows.pure.trainable)
        penalty = windows.weight_penalty()
        carry = windows.start(self.data.height)
        carry = carry._replace(state=self._resumed(carry.state))
        sums = windows.nothing()
        for phase in sorted(set(self.form.phases.values())):
            carry, sums = self._read(phase, carry, sums)
        if self.period is None:
            self._update(sums)
        self._suspend(carry.state)

        losses = [penalty]
        for part, loss in zip(windows.parts, windows.losses(sums.scores), strict=True):
            objective.track(part.term and part.term.tracker, loss, self.data.rows)
            losses.append(loss * part.weight)
        outputs = [y for _, y in sorted(self.predictions.items())]
        return tf.add_n(losses), outputs and self.form.graph.pack_outputs(outputs)

    def _read(self, phase: int, carry: Carry, sums: Sums) -> tuple[Carry, Sums]:
        """Works through the inputs of one phase."""
        windows, form, data = self.windows, self.form, self.data
        steps = replicas.largest(data.steps([x for x, p in form.phases.items() if p == phase]))
        span = self.period or _SPAN
        block, final = windows.influence.block(span), phase == max(form.phases.values())
        turns = (steps + span - 1) // span
        ends = tf.fill([data.rows], steps - 1)
        if any(part.signal not in form.clocks for part in windows.parts):
            # From past a row's last valid step, an approximate gradient would not reach its steps.
            ends = form.last_valid(data.inputs.values(), None, phase)
        wanted = _keras.has_metrics(self.model)
        own = [i for i, y in enumerate(form.graph.outputs) if wanted and form.phase_of(y) == phase]
        masked: list[bool] = []

        def turn(i: tf.Tensor, loop: Any) -> Any:
            carry, before, stores = loop
            after, sums, (outputs, valid) = windows.compiled(
                windows.pure.values(),
                carry,
                windows.nothing() if self.period else before,
                data.window(phase, i * span, span, ends),
                tf.minimum(steps - i * span, span),
                self._scales()[0],
                block,
                tf.logical_or(not final, i + 1 < turns),
            )
            if self.period:
                replicas.when(windows.has_targets(sums), partial(self._update, sums))
                sums = Sums([], tf.nest.map_structure(tf.add, before.scores, sums.scores))
            masked[:] = [valid[j] is not None for j in own]
            kept = [outputs[j] for j in own] + [masks.full(valid[j], outputs[j]) for j in own]
            stores = [store.write(i, x) for store, x in zip(stores, kept, strict=True)]
            after = tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), after, carry)
            return after, sums, stores

        dtypes = [form.graph.outputs[j].dtype for j in own] + ["bool"] * len(own)
        start = carry, Sums([], sums.scores) if self.period else sums
        carry, sums, stores = replicas.repeat(
            turns, turn, (*start, [tf.TensorArray(dtype, turns) for dtype in dtypes])
        )
        whole = [join(store.stack())[: data.rows] for store in stores]
        for j, has_mask, y, mask in zip(own, masked, whole, whole[len(own) :], strict=False):
            if clock := form.clocks.get(form.graph.outputs[j]):
                size = data.steps(clock)
                y = _keras.set_mask(y[:, :size], mask[:, :size] if has_mask else None)
            else:
                y = tf.gather(y, ends, batch_dims=1)
            self.predictions[j] = y
        return carry, sums

    def _scales(self) -> tuple[tf.Tensor, tf.Tensor]:
        steps = self.period or self.data.steps(self.form.phases)
        return self.windows.scales(self.model.optimizer, self.data.rows * steps)

    def _update(self, sums: Sums) -> None:
        # For a class that is out of range XLA gives NaN, where TensorFlow would raise.
        checks = [
            tf.debugging.Assert(
                ~tf.math.is_nan(score.total),
                [
                    f"Expected classes in [0, {part.signal.shape[-1]}),",
                    "and finite inputs. Received a loss of NaN.",
                ],
            )
            for part, score in zip(self.windows.parts, sums.scores, strict=True)
            if part.loss and objective.takes_classes(part.loss)
        ]
        with tf.control_dependencies(checks):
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
