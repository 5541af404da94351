"""A chunk's way through the learner: checked, conditioned, learned from, scored and returned."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import keras
import numpy as np

from keras_rnnbook import _checks, _files
from keras_rnnbook._types import ArrayLike, Config, Data
from keras_rnnbook.data.outliers import ErrorCodes, checked_codes
from keras_rnnbook.gradients import BPTT
from keras_rnnbook.graph import Batch, reading
from keras_rnnbook.online import packing
from keras_rnnbook.online.feed import Feed
from keras_rnnbook.online.keeper import Keeper
from keras_rnnbook.online.memory import FRESH
from keras_rnnbook.online.scores import RunningError
from keras_rnnbook.online.windows import Windows
from keras_rnnbook.training import Trainer, compile_state, count_discarded_values, read_targets


class OnlineLearner(Keeper):
    """Trains a compiled causal model on a stream, by the model's own gradient method.

    It keeps the state, the influence and the optimiser from call to call, and how the stream is
    cut into chunks makes no difference. Each row of the batch is a stream of its own.

    Args:
        update_every: The steps between updates. It defaults to the method's `update_every` or
            `truncate`, and otherwise to 1. It is rounded up to whole hops.
        delay: The target that is passed with step `t` belongs to step `t - delay`.
        standardize: Whether the model works in running standard units, and the caller in raw
            ones. With `"inputs"`, targets are left as they are.
        guard: Whether to leave out error codes and outliers, to undo diverging updates, and to
            go on without a dead sensor. With `"updates"`, readings are taken as they come.
        coverage: The share of targets that intervals are to hold, such as 0.9.
        error_codes: Values that stand for a missing reading, besides those that the guard
            recognises. With False, it recognises none.

    Attributes:
        model: The model, whose weights are updated in place.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(2, return_sequences=True)])
    >>> model.compile("adam", "mse", gradient="rtrl")
    >>> learner = rb.OnlineLearner(model)
    >>> learner.learn(np.ones((1, 5, 3)), np.zeros((1, 5, 2))).shape
    (1, 5, 2)
    """

    def __init__(
        self,
        model: keras.Model,
        update_every: int | None = None,
        *,
        delay: int = 0,
        standardize: bool | str = False,
        guard: bool | str = True,
        coverage: float | None = None,
        error_codes: ErrorCodes = None,
    ) -> None:
        if not isinstance(model, Trainer) or not model.trainable_weights:
            raise ValueError(
                "Expected a built and compiled `rb.Sequential` or `rb.Model` with trainable "
                f"weights; `rb.convert` makes one of a stock model. Received: {model!r}"
            )
        if not model.compiled:
            raise ValueError(
                f"Expected a built and compiled model. Received '{model.name}', which is not "
                'compiled. Call `model.compile(optimizer, loss, gradient="rtrl")` first.'
            )
        period = _checks.optional_integer("update_every", update_every) or model.gradient.period
        if period is None and isinstance(model.gradient, BPTT):
            raise ValueError(
                "Untruncated BPTT cannot run on a stream. Pass `update_every=k`, or compile with "
                '`gradient="rtrl"`, `"snap1"` or `rb.BPTT(truncate=k)`.'
            )
        options: Config = {
            "delay": _checks.integer("delay", delay, 0),
            "standardize": _switch("standardize", standardize, "inputs"),
            "guard": _switch("guard", guard, "updates"),
            "error_codes": checked_codes(error_codes),
            "coverage": None if coverage is None else _checks.fraction("coverage", coverage),
        }
        super().__init__(model, period or 1, options)

    def predict(
        self, chunk: Data, mask: Data = None, *, row: int | None = None, interval: bool = False
    ) -> Any:
        """The outputs for `chunk`, `(batch, time, ...)`, as things stand. Changes nothing.

        Args:
            row: Each row of the chunk is a candidate that goes on from this row's state. A
                learner of one row takes any number of candidates without being told.
            interval: Whether to return `(prediction, lower, upper)`.
        """
        self._feed.check_interval(interval)
        if row is not None and not _checks.integer("row", row, 0) < max(self._rows, 1):
            raise ValueError(f"Expected `row` below {max(self._rows, 1)}. Received: row={row}")
        with self._current():
            pure, shared = self._windows.pure, row is not None or self._rows < 2
            batch = self._read(chunk, mask, 0 if shared else self._rows)
            count, state = len(batch.mask), self._windows.state
            rows = np.arange(count)
            if shared:
                rows = np.full(count, (row or 0) if self._rows else FRESH)
                state = [x.numpy()[rows] for x in state]
            _, batch, told = self._feed.inputs(batch, rows)
            batch = self._without_faults(batch)
            outputs, _ = self._windows.runner(batch, state, cut=False)
            seen = pure.hops_seen(state) if state else 0
            result = self._feed.predictions(outputs, batch, seen, rows, interval)
        self._tell(told)
        return result

    def learn(
        self, chunk: Data, targets: Data, mask: Data = None, *, interval: bool = False
    ) -> Any:
        """Advances over `chunk` and learns from it. Returns the predictions before each update.

        Args:
            targets: As for `fit`, but late by the `delay`. A missing target, NaN, gives no
                loss. The target of an output without a time axis is for the chunk's end.
            mask: `(batch, time)`, False at steps to skip.
            interval: Whether to return `(prediction, lower, upper)`.
        """
        self._check_setup(self._weights)
        self._feed.check_interval(interval)
        with self._current():
            windows, feed = self._windows, self._feed
            batch = self._read(chunk, mask, self._rows)
            if not self._rows:
                feed.take(np.full(self._check_rows(len(batch.mask)), FRESH))
            inputs, present, told = feed.inputs(batch)
            present, objective = self._without_faults(present), windows.step.objective
            last = windows.runner.last_steps(present)
            seen = windows.pure.hops_seen(windows.state) if windows.state else 0
            batch = read_targets(objective, present, targets, last, seen, feed.raw_targets)
            with self._turns.moving():  # All is checked.
                feed.inputs, arrival = inputs, feed.arrival(batch)
                outputs, self._rows = windows.advance(present, arrival.due), len(batch.mask)
                result = feed.results(outputs, present, arrival, last, seen, interval)
        self._tell(told + arrival.told + windows.report())
        compile_state(self.model).warn_about_discarded(
            count_discarded_values(objective, arrival.due)
        )
        return result

    @property
    def error(self) -> RunningError:
        """`(model, last_value)`: the running RMSE of each output's channels, and the naive one."""
        with self._turns.lock:
            return self._feed.error()

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state from which it predicts, as that of a `rb.Stream`.

        Assign such a mapping to go on from it, as after a `reset` that ends there.
        """
        with self._turns.lock:
            return reading.state_to_dict(self._windows.pure, self._windows.state)

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        pieces = reading.read_state(self._windows.pure, state)
        rows = self._check_rows(len(pieces[0])) if pieces else 0
        with self._turns.lock:
            if self._turns.torn:  # The steps that wait may have been learned from already.
                self._windows.start([])
                self._turns.torn = False
            with self._closed():
                self._feed.take(np.full(rows, FRESH))
                self._windows.start(pieces)
                self._rows = rows

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Starts all rows afresh, or those given by number or by one flag each.

        Steps that wait for their window to fill are learned from first. Those that wait for
        their targets are dropped.
        """
        if rows is None or not self._rows:
            self.state = {}
        else:
            self._take(
                np.where(reading.unselected_elements(rows, self._rows), range(self._rows), FRESH)
            )

    def add_rows(self, count: int = 1) -> None:
        """Appends fresh rows to those that the first chunk has set."""
        count = _checks.integer("count", count)
        if self._rows:
            self._check_rows(self._rows + count)
            self._take(np.append(np.arange(self._rows), np.full(count, FRESH)))

    def remove_rows(self, rows: ArrayLike) -> None:
        """Drops the rows given by number or by one flag each. The others keep their order."""
        if len(kept := np.flatnonzero(reading.unselected_elements(rows, self._rows))):
            self._take(kept)
        else:
            self.reset()

    def save(self, path: _files.PathLike) -> None:
        """Writes everything needed to continue exactly, the model included, to one file.

        The file is replaced atomically. A model that could not be loaded again is refused.
        """
        header = {"update_every": self.update_every, "options": _chosen(self._options)}
        self._check_loads(arrays := self._stored())
        _files.save_archive(path, "learner", arrays, header)

    @classmethod
    def load(
        cls, path: _files.PathLike, custom_objects: Config | None = None, *, safe_mode: bool = True
    ) -> "OnlineLearner":
        """Opens a saved learner.

        Args:
            safe_mode: As in Keras. False lets a `lambda` in the file run, so trust the file.
        """
        arrays, header = _files.load_archive(path, "learner", "model", "update_every")
        model = packing.unpacked(arrays["model"], path, custom_objects, safe_mode)
        learner = cls(model, header["update_every"], **header.get("options", {}))
        learner.__setstate__(arrays)
        return learner

    def __reduce__(self) -> tuple[Any, ...]:
        with self._settled():
            make = partial(type(self), **_chosen(self._options))
            return make, (self.model, self.update_every), self._arrays()

    def _read(self, chunk: Data, mask: Data, rows: int) -> Batch:
        raw = self._feed.inputs.readings
        return reading.read_batch(self._windows.pure, chunk, mask, rows or None, raw)

    def _without_faults(self, batch: Batch) -> Batch:
        if (faults := reading.find_nonfinite_steps(self._windows.pure, batch)) is None:
            return batch
        hop = self._windows.pure.clock.hop
        whole = ", each with its hop" * (hop > 1)
        self._tell([f"Skipping {reading.describe_nonfinite(faults)}{whole}"])
        return reading.mask_hops(self._windows.pure, batch, faults)

    @contextmanager
    def _opened(self, rows: int = 0) -> Iterator[tuple[Windows, Feed]]:
        """For export. With `rows`, so many start afresh, and the steps that wait are dropped."""
        self._check_setup()
        self._check_rows(rows)
        with self._current(), self._turns.moving() if rows else nullcontext():
            if rows:
                self._feed.take(np.full(rows, FRESH))
                self._windows.start([])
                self._rows = rows
            yield self._windows, self._feed

    def _twin(self, rows: int) -> "OnlineLearner":
        """One that goes on from here with the same model, and without training noise."""
        twin = OnlineLearner(self.model, self.update_every, **self._options)
        twin.__setstate__(self._arrays())
        with opened(twin, 0 if self._rows else rows) as (windows, _):
            windows.pure.training, windows.pure.noises = not windows.pure.noises, []
        return twin


opened, twin_of = OnlineLearner._opened, OnlineLearner._twin  # noqa: SLF001
rows_of = attrgetter("_rows")


def _chosen(options: Config) -> Config:
    """Those that are not at their defaults. A subclass's constructor may know none of them."""
    defaults = {
        "delay": 0,
        "standardize": False,
        "guard": True,
        "error_codes": [],
        "coverage": None,
    }
    return {name: value for name, value in options.items() if value != defaults[name]}


def _switch(name: str, value: object, part: str) -> bool | str:
    return part if _checks.choice(name, value, (False, True, part)) == part else bool(value)
