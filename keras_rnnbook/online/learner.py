"""Checks each chunk, hands whole windows to the update step, and keeps the rest waiting."""

import tempfile
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, _files
from keras_rnnbook._types import ArrayLike, Arrays, Config, Data, State
from keras_rnnbook.gradients import BPTT, Carry, PureModel
from keras_rnnbook.graph import Batch, Runner, reading
from keras_rnnbook.online.program import Program, summary_targets
from keras_rnnbook.ops import apply, flatten, masks
from keras_rnnbook.training import Trainer, UpdateStep, objective_of, read_targets


class OnlineLearner:
    """Trains a compiled causal model on a stream, by the model's own gradient method.

    It keeps the state, the influence and the optimiser from call to call, and how the stream is
    cut into chunks makes no difference. Each row of the batch is a stream of its own.

    Args:
        update_every: The steps between updates. It defaults to the method's `update_every` or
            `truncate`, and otherwise to 1.

    Attributes:
        model: The model, whose weights are updated in place.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(2, return_sequences=True)])
    >>> model.compile("adam", "mse", gradient="rtrl")
    >>> learner = rb.OnlineLearner(model)
    >>> learner.learn(np.ones((1, 5, 3)), np.zeros((1, 5, 2))).shape
    (1, 5, 2)
    """

    def __init__(self, model: keras.Model, update_every: int | None = None) -> None:
        if not isinstance(model, Trainer) or not model.compiled or not model.trainable_weights:
            raise ValueError(
                "Expected a built and compiled `rb.Sequential` or `rb.Model` with trainable "
                f"weights; `rb.convert` makes one of a stock model. Received: {model!r}"
            )
        period = _checks.optional_integer("update_every", update_every) or model.gradient.period
        if period is None and isinstance(model.gradient, BPTT):
            raise ValueError(
                "Untruncated BPTT cannot run on a stream. Pass `update_every=k`, or compile with "
                '`gradient="rtrl"`, `"snap1"` or `rb.BPTT(truncate=k)`.'
            )
        self.model, self.update_every = model, period or 1
        self._pure = pure = PureModel(model, "Online learning")
        self._runner = Runner(pure)
        self._step = UpdateStep(model, objective_of(model, pure), guarded=True)
        self._step.gradient.influence.check_memory(1)
        self._made_for, self._programs = self._setup(), _compat.Cache()
        self._rows: int | None = None
        self._carry: Carry | None = None  # after the last whole window
        self._waiting: Batch | None = None  # the steps since then
        self._state: State = []  # after those too

    def predict(self, chunk: Data, mask: Data = None) -> Any:
        """The outputs for `chunk`, `(batch, time, ...)`, as things stand. Changes nothing."""
        return self._pure.graph.pack_outputs(self._runner(self._read(chunk, mask), self._state)[0])

    def learn(self, chunk: Data, targets: Data, mask: Data = None) -> Any:
        """Advances over `chunk` and learns from it. Returns the predictions before each update.

        Args:
            targets: As for `fit`. A step whose target holds NaN advances the state and gives no
                loss. The target of an output without a time axis is for the chunk's end.
            mask: `(batch, time)`, False at steps to skip.
        """
        if self._setup() != self._made_for:
            raise ValueError(
                "The model was compiled again, or some of its weights were frozen or thawed. "
                "Make a new `OnlineLearner` for it."
            )
        inputs, graph, objective = self._read(chunk, mask), self._pure.graph, self._step.objective
        last, (rows, steps) = self._runner.last_steps(inputs), inputs.mask.shape
        batch = read_targets(objective, inputs, targets, last)
        # An output without a time axis is not kept by step, so its target ends the window.
        closes = any(not np.isnan(y).all() for y in summary_targets(objective, batch))
        if self._waiting is not None:
            batch = self._waiting.map(lambda *both: np.concatenate(both, axis=1), batch)
        total = batch.mask.shape[1]
        done = total if closes else total - total % self.update_every
        pieces, skipped = [], 0
        if done:
            learned, skipped = self._learn(batch.map(lambda x: x[:, :done]))
            pieces.append([y[:, total - steps :] for y in learned])
        self._waiting = batch.map(lambda x: x[:, done:].copy()) if done < total else None
        if rest := min(total - done, steps):
            pieces.append(self._look_ahead(inputs.map(lambda x: x[:, -rest:])))
        self._rows = rows
        _warn_of(skipped)
        joined = [np.concatenate(ys, axis=1) for ys in zip(*pieces, strict=True)]
        pairs = zip(graph.outputs, joined, strict=True)
        return graph.pack_outputs([y if signal.timed else y[last] for signal, y in pairs])

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Starts all rows afresh, or those given by number or by one flag each.

        Steps that wait for their window to fill are learned from first.
        """
        keep = None if rows is None or self._rows is None else reading.kept_rows(rows, self._rows)
        skipped = 0 if self._waiting is None else self._learn(self._waiting)[1]
        self._waiting = None
        if keep is None:
            self._rows, self._carry, self._state = None, None, []
        else:
            cleared = apply(partial(masks.select, keep), (self._carry, self._state))
            self._carry, self._state = cleared
        _warn_of(skipped)

    def save(self, path: _files.PathLike) -> None:
        """Writes everything needed to continue exactly, the model included, to one file.

        The file is replaced atomically.
        """
        with tempfile.TemporaryDirectory() as folder:
            self.model.save(file := Path(folder, "model.keras"))
            arrays = {"model": np.fromfile(file, np.uint8)}
        w = self._waiting
        waiting = [] if w is None else [*w.inputs, *w.targets, w.mask]
        lists = {"carry": flatten(self._carry), "waiting": waiting, "seeds": self._seeds()}
        arrays |= {f"{k}/{i}": np.array(x) for k, xs in lists.items() for i, x in enumerate(xs)}
        state = zip(self._pure.state, self._state, strict=False)
        arrays |= {f"state/{name}": np.array(x) for name, x in state}
        _files.save_archive(path, "learner", arrays, {"update_every": self.update_every})

    @classmethod
    def load(cls, path: _files.PathLike, custom_objects: Config | None = None) -> "OnlineLearner":
        """Opens a saved learner, with Keras's safe mode on."""
        arrays, header = _files.load_archive(path, "learner", "model", "update_every")
        with tempfile.TemporaryDirectory() as folder:
            arrays["model"].tofile(file := Path(folder, "model.keras"))
            model = keras.saving.load_model(file, custom_objects)
        learner = cls(model, header["update_every"])
        learner._resume(arrays)
        return learner

    def _resume(self, arrays: Mapping[str, np.ndarray]) -> None:
        def listed(name: str) -> Arrays:
            stored = _files.section(arrays, name)
            return [stored[str(i)] for i in range(len(stored))]

        pure, count = self._pure, len(self._pure.graph.inputs)
        if carry := list(map(tf.constant, listed("carry"))):
            self._carry = Carry(carry[: len(pure.state)], carry[len(pure.state) :])
        if waiting := listed("waiting"):
            valid = [waiting[-1] if x.timed else None for x in pure.graph.inputs]
            self._waiting = Batch(waiting[:count], valid, targets=waiting[count:-1])
        if state := _files.section(arrays, "state"):
            self._state = reading.read_state(pure, state)
        self._rows = next(map(len, [*self._state, *waiting]), None)
        for variable, value in zip(self._seeds(), listed("seeds"), strict=True):
            variable.assign(value)

    def _setup(self) -> list[object]:
        return [self.model.optimizer, *(variable.trainable for variable in self._pure.variables)]

    def _seeds(self) -> list[keras.Variable]:
        """The states of the random generators, which a `.keras` file leaves out."""
        weights = set(map(id, self.model.weights))
        layers = [r.operation for r in self._pure.rules if isinstance(r.operation, keras.Layer)]
        return [v for layer in layers for v in layer.variables if id(v) not in weights]

    def _read(self, chunk: Data, mask: Data) -> Batch:
        batch, faults = reading.read_batch(self._pure, chunk, mask, self._rows)
        if not faults.any():
            return batch
        _warn(f"Skipping {reading.describe_faults(faults)}")
        # The mask hides a faulty step, but not a faulty input that has no time axis.
        pairs = zip(batch.inputs, batch.masks, strict=True)
        inputs = [np.nan_to_num(x, posinf=0, neginf=0) if m is None else x for x, m in pairs]
        return Batch(inputs, apply(lambda valid: valid & ~faults, batch.masks))

    def _learn(self, batch: Batch) -> tuple[Arrays, int]:
        rows = len(batch.mask)
        run = self._programs.get(rows, partial(Program, self._step, self.update_every, batch))
        self._carry, outputs, skipped = run(batch, self._carry or self._step.start(rows))
        self._state = self._carry.state
        return outputs, skipped

    def _look_ahead(self, batch: Batch) -> Arrays:
        outputs, state = self._runner(batch, self._state)
        if all(np.isfinite(piece).all() for piece in state):
            self._state = state
        return list(map(np.asarray, self._pure.along_time(outputs, batch.mask.shape[1])))


def _warn_of(skipped: int) -> None:
    """Comes last in a call, so that all is in order even if warnings are errors."""
    if skipped:
        _warn(f"The loss, gradient or state was not finite in {skipped} update(s), left out")


def _warn(message: str) -> None:
    warnings.warn(f"{message}. The learner goes on.", RuntimeWarning, stacklevel=4)
