"""Learning from a stream that never ends."""

import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _files
from keras_rnnbook._holders import Cache
from keras_rnnbook.ops import masks, modes
from keras_rnnbook.ops.tensors import Tensors, flatten
from keras_rnnbook.streaming import chunks
from keras_rnnbook.streaming.stream import Stream
from keras_rnnbook.training.methods import BPTT
from keras_rnnbook.training.online import Program
from keras_rnnbook.training.pure import PureForm
from keras_rnnbook.training.targets import Targets
from keras_rnnbook.training.trainer import Trainer
from keras_rnnbook.training.windows import Windows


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
        period = _checks.optional_integer("update_every", update_every) or model.gradient._period
        if period is None and isinstance(model.gradient, BPTT):
            raise ValueError(
                "Untruncated BPTT cannot run on a stream. Pass `update_every=k`, or compile with "
                '`gradient="rtrl"`, `"snap1"` or `rb.BPTT(truncate=k)`.'
            )
        self.model, self.update_every = model, period or 1
        self._pure = PureForm(model, "Online learning")
        self._form, self._made_for = self._pure.form, self._setup()
        self._form.require_one_phase("Online learning")
        # The stream runs ahead of the carry, through the steps that wait for a full window.
        self._stream = Stream(model)
        self._carry: Tensors = []
        self._waiting: list[np.ndarray] = []
        self._programs = Cache()
        self._targets = Targets(model, self._form, self._pure.purpose)
        self._windows = Windows(self._pure, model.gradient, self._targets.terms)
        self._windows.influence.check_memory(1)
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)

    def predict(self, chunk: Any, mask: Any = None) -> Any:
        """The outputs for `chunk`, `(batch, time, ...)`, as things stand. Changes nothing."""
        arrays = self._read(chunk, mask)
        return self._form.graph.pack_outputs(self._stream._run(arrays.inputs, arrays.mask)[0])

    def learn(self, chunk: Any, targets: Any, mask: Any = None) -> Any:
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
        inputs, valid, _ = self._read(chunk, mask)
        form, steps = self._form, valid.shape[1]
        ends = self._ends(inputs, valid)
        goals, closes = self._targets.read(targets, valid.shape, ends)
        arrays = _extend(self._waiting, [*chunks.along_time(form, inputs, steps), *goals, valid])
        total = arrays[-1].shape[1]
        done = total if closes else total - total % self.update_every
        pieces, skipped = [], 0
        if done:
            learned, skipped = self._learn([x[:, :done] for x in arrays])
            pieces.append([y[:, total - steps :] for y in learned])
        self._waiting = [x[:, done:].copy() for x in arrays] if done < total else []
        if rest := min(total - done, steps):
            tail = [
                x[:, -rest:] if s in form.clocks else x
                for s, x in zip(form.graph.inputs, inputs, strict=True)
            ]
            pieces.append(self._look_ahead(tail, valid[:, -rest:]))
        self._stream._batch = len(valid)
        _warn_of(skipped)
        joined = (np.concatenate(parts, axis=1) for parts in zip(*pieces, strict=True))
        outputs = [
            y if signal in form.clocks else y[np.arange(len(y)), ends]
            for signal, y in zip(form.graph.outputs, joined, strict=True)
        ]
        return form.graph.pack_outputs(outputs)

    def reset(self, rows: Any = None) -> None:
        """Starts all rows afresh, or those given by number or by one flag each.

        Steps that wait for their window to fill are learned from first.
        """
        batch = self._stream._batch
        keep = None if rows is None or batch is None else chunks.kept_rows(rows, batch)
        skipped = self._learn(self._waiting)[1] if self._waiting else 0
        self._waiting = []
        self._stream.reset(rows)
        self._carry = (
            [] if keep is None else [masks.select(tf.constant(keep), x) for x in self._carry]
        )
        _warn_of(skipped)

    def save(self, path: _files.PathLike) -> None:
        """Writes everything needed to continue exactly, the model included, to one file.

        The file is replaced atomically.
        """
        with tempfile.TemporaryDirectory() as folder:
            self.model.save(file := Path(folder, "model.keras"))
            arrays = {"model": np.fromfile(file, np.uint8)}
        lists = {"carry": self._carry, "waiting": self._waiting, "seeds": self._seeds()}
        arrays |= {f"{k}/{i}": np.array(x) for k, xs in lists.items() for i, x in enumerate(xs)}
        arrays |= {f"state/{name}": x for name, x in self._stream.state.items()}
        _files.save_archive(path, "learner", arrays, {"update_every": self.update_every})

    @classmethod
    def load(cls, path: _files.PathLike, custom_objects: Any = None) -> "OnlineLearner":
        """Opens a saved learner, with Keras's safe mode on."""
        arrays, header = _files.load_archive(path, "learner", "model", "update_every")
        with tempfile.TemporaryDirectory() as folder:
            arrays["model"].tofile(file := Path(folder, "model.keras"))
            model = keras.saving.load_model(file, custom_objects)
        learner = cls(model, header["update_every"])

        def listed(name: str) -> list[np.ndarray]:
            stored = _files.section(arrays, name)
            return [stored[str(i)] for i in range(len(stored))]

        learner._carry = list(map(tf.constant, listed("carry")))
        learner._waiting = listed("waiting")
        learner._stream.state = _files.section(arrays, "state")
        for variable, value in zip(learner._seeds(), listed("seeds"), strict=True):
            variable.assign(value)
        return learner

    def _setup(self) -> list[Any]:
        return [self.model.optimizer, *(variable.trainable for variable in self._pure.variables)]

    def _seeds(self) -> list[keras.Variable]:
        """The states of the random generators, which a `.keras` file leaves out."""
        weights = set(map(id, self.model.weights))
        layers = [r.operation for r in self._form.rules if isinstance(r.operation, keras.Layer)]
        return [v for layer in layers for v in layer.variables if id(v) not in weights]

    def _read(self, chunk: Any, mask: Any) -> chunks.Arrays:
        inputs, valid, faults = chunks.read_chunk(self._form, chunk, mask, self._stream._batch)
        if faults.any():
            _warn(f"Skipping {chunks.describe_faults(faults)}")
            # The mask hides a faulty step, but not a faulty input that has no time axis.
            pairs = zip(self._form.graph.inputs, inputs, strict=True)
            inputs = [
                x if s in self._form.clocks else np.nan_to_num(x, posinf=0, neginf=0)
                for s, x in pairs
            ]
        return chunks.Arrays(inputs, valid & ~faults, faults)

    def _ends(self, inputs: list[np.ndarray], mask: np.ndarray) -> Any:
        """Each row's last valid step in a chunk, where its outputs without a time axis are due."""
        form = self._form
        if all(y in form.clocks for y in form.graph.outputs):
            return -1

        def trace() -> Any:
            return modes.program(lambda *x: form.last_valid(x[:-1], x[-1]), form.chunk_specs(None))

        return self._programs.get("ends", trace)(*map(tf.constant, [*inputs, mask])).numpy()

    def _learn(self, arrays: list[np.ndarray]) -> tuple[list[np.ndarray], int]:
        """Runs windows, of which the last may be short. Also counts those that were left out."""
        program, steps = self._program(arrays), arrays[-1].shape[1]
        self._carry = self._carry or flatten(self._windows.start(len(arrays[0])))
        pieces, skipped = [], 0
        for start in range(0, steps, program.capacity):
            size = min(program.capacity, steps - start)
            given = [program.pad(x[:, start : start + size]) for x in arrays]
            turns = tf.constant(-(-size // self.update_every))
            self._carry, outputs, bad = program.run(*given, turns, *self._carry)
            pieces.append([y.numpy()[:, :size] for y in outputs])
            skipped += int(bad)
        self._stream._state = self._carry[: len(self._form.state)]
        return [np.concatenate(parts, axis=1) for parts in zip(*pieces, strict=True)], skipped

    def _look_ahead(self, inputs: list[np.ndarray], mask: np.ndarray) -> list[np.ndarray]:
        outputs, state = self._stream._run(inputs, mask)
        if all(np.isfinite(piece).all() for piece in state):
            self._stream._state = state
        return chunks.along_time(self._form, outputs, mask.shape[1], self._form.graph.outputs)

    def _program(self, arrays: list[np.ndarray]) -> Program:
        make = partial(Program, self.model, self._windows, self.update_every, arrays)
        return self._programs.get(len(arrays[0]), make)


def _extend(waiting: list[np.ndarray], arrays: list[np.ndarray]) -> list[np.ndarray]:
    if not waiting:
        return arrays
    return [np.concatenate(pair, axis=1) for pair in zip(waiting, arrays, strict=True)]


def _warn_of(skipped: int) -> None:
    """Comes last in a call, so that all is in order even if warnings are errors."""
    if skipped:
        _warn(f"The loss, gradient or state was not finite in {skipped} update(s), left out")


def _warn(message: str) -> None:
    warnings.warn(f"{message}. The learner goes on.", RuntimeWarning, stacklevel=4)
