"""The online learner. `online/learning/step.py` says what happens to a chunk."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, Self

import keras
import numpy as np

from keras_rnnbook import _checks, _files
from keras_rnnbook._types import ArrayLike, Config, Data, T
from keras_rnnbook.data.outliers import ErrorCodes
from keras_rnnbook.graph import states
from keras_rnnbook.online.atomic import Atomic, model_lock
from keras_rnnbook.online.component import NEW
from keras_rnnbook.online.learning import storage
from keras_rnnbook.online.learning.compiled import CompiledLearner
from keras_rnnbook.online.learning.options import read_options
from keras_rnnbook.online.learning.predictions import Predictions
from keras_rnnbook.online.learning.reporting import Warnings
from keras_rnnbook.online.learning.session import Session
from keras_rnnbook.online.scores import RunningError


class OnlineLearner:
    """Trains a compiled causal model on a stream, by the model's own gradient method.

    It keeps the state, the influence and the optimiser from call to call, and how the stream is
    cut into chunks makes no difference. Each batch element is a stream of its own. A call takes
    effect whole or not at all.

    - The stream is cut into windows of `update_every` time steps, masked ones included. An update
      uses its window's mean loss. An unfinished window waits for the next call, or is learned from
      when the state, the batch size or a setting is changed.
    - With strides, `learn` returns what a stream would, and a masked time step is skipped with its
      hop. With a look-ahead, pass each target beside its own inputs, as in `fit`.
    - An input without a time axis holds for its chunk. An output without one takes one target for
      each chunk, or None until that is known.
    - Dropout acts on the predictions too, as one pass both predicts and learns.
    - With a `delay`, learning runs that many time steps behind, while predictions stay current. The
      delay counts masked time steps too, and is a multiple of the hop.
    - `standardize` covers float inputs, which need a time axis, and the targets of a loss that is a
      distance, such as MSE. Only such outputs have an `error` and intervals. The last layer must
      have no activation, and `mask=` takes the place of a `Masking` layer.
    - Intervals come from adaptive conformal inference (Gibbs and Candès 2021). So `coverage` holds
      in the long run, and not at each time step. They are infinite until an error is known.
    - A state or an influence that overflows is put back or restarted, with a warning.
    - A native learner still updates its model in place, which costs more than the arithmetic of a
      single time step. So pass chunks, or export the learner. `predict` runs in TensorFlow.

    Calls from several threads take turns. A signal's handler may `save` or `predict`, and sees the
    state from before the call in progress. The first call for each batch size compiles for several
    seconds, during which TensorFlow may drop a handler's error. So set a timeout only for later
    calls. If streams come and go often, keep spare batch elements masked, and `reset` one for each
    newcomer.

    Args:
        model: A built and compiled `rb.Sequential` or `rb.Model` that is causal.
        update_every: The time steps between updates. It defaults to the method's `update_every` or
            `truncate`, and otherwise to 1. It is rounded up to whole hops.
        delay: The target that is passed with time step `t` belongs to time step `t - delay`.
        standardize: Whether the model works in running standard units, and the caller in raw
            ones. With `"inputs"`, targets are left as they are.
        guard: Whether to leave out error codes and outliers, to undo diverging updates, and to
            go on without a dead sensor. With `"updates"`, readings are taken as they come.
        coverage: The share of targets that intervals are to hold, such as 0.9.
        error_codes: Values that stand for a missing reading, besides those that the guard
            recognises. With False, it recognises none.
        native: Whether to learn in generated C, which is compiled for the first chunk. That covers
            RTRL and SnAp-1 with SGD, RMSprop or Adam, and no dropout.

    Raises:
        ValueError: If the model is not compiled or not causal, its loss does not split over time,
            or it does not suit an option. The message says what to change.
        ImportError: If `native` finds no compiler.

    Examples:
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
        standardize: bool | Literal["inputs"] = False,
        guard: bool | Literal["updates"] = True,
        coverage: float | None = None,
        error_codes: ErrorCodes = None,
        native: bool = False,
    ) -> None:
        options = read_options(
            model, update_every, delay, standardize, guard, coverage, error_codes
        )
        self._native = bool(_checks.choice("native", native, (False, True)))
        kind = CompiledLearner
        if native:
            from keras_rnnbook.native.learner import NativeLearner

            kind = NativeLearner
        with model_lock(model):  # Keras builds the losses and the optimiser on first use.
            self._session = Atomic(Session(model, options, compile_learner=kind), model)

    def learn(
        self, chunk: Data, targets: Data, mask: Data = None, *, interval: bool = False
    ) -> Predictions:
        """Advance over a chunk and learn from it.

        A window is learned under one set of weights. So after `set_weights`, an unfinished window
        is run again from its start.

        Args:
            chunk: The model's inputs, `(batch, time, ...)`. The length is a multiple of the
                model's hop, and the first chunk sets the batch size.
            targets: As for `fit`, but late by the `delay`. A missing target, NaN, gives no
                loss. The target of an output without a time axis is for the chunk's end.
            mask: `(batch, time)`, False at the time steps to skip.
            interval: Whether to return `(prediction, lower, upper)`.

        Returns:
            The predictions, each made before its own update, as NumPy arrays in the structure
            and the shapes of a stream's outputs. Standardised ones are 0 until a target has come.

        Raises:
            ValueError: On a wrong shape, an id or a class out of range, `interval` without a
                `coverage`, or a model that was compiled again. Nothing has changed.
            RuntimeWarning: If warnings are errors. It comes last, so the chunk has been learned.
        """
        return self._change(lambda session: session.learn(chunk, targets, mask, interval))

    def predict(
        self, chunk: Data, mask: Data = None, *, row: int | None = None, interval: bool = False
    ) -> Predictions:
        """Predict a chunk as things stand, without advancing or learning.

        Args:
            chunk: The model's inputs, `(batch, time, ...)`.
            mask: `(batch, time)`, False at the time steps to skip.
            row: The index of one of the learner's batch elements. Each batch element of the chunk
                is then a candidate that goes on from that one's state. A learner with a single
                batch element takes any number of candidates without being told.
            interval: Whether to return `(prediction, lower, upper)`.

        Returns:
            The predictions, in the form that `learn` gives.

        Raises:
            ValueError: On a wrong shape, an id or a `row` out of range, or `interval` without a
                `coverage`.
        """
        predictions, warnings = self._read_current(
            lambda session: session.predict(chunk, mask, row, interval)
        )
        warnings.emit(self.model)
        return predictions

    @property
    def model(self) -> keras.Model:
        """The model, whose weights are updated in place."""
        return self._session.state.keras_model

    @property
    def update_every(self) -> int:
        """The time steps between updates. For another number, make a new learner."""
        return self._session.state.compiled.options.update_every

    @property
    def native(self) -> bool:
        """Whether it learns in C."""
        return self._native

    @property
    def steps_seen(self) -> int:
        """The time steps that `learn` has taken, so whether an interrupted call counted."""
        return self._session.state.steps_seen

    @property
    def error(self) -> RunningError:
        """`(model, last_value)`: the running RMSE of each output's channels, and the naive one."""
        return self._session.read(Session.error)

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state from which it predicts, `{name: (batch, size)}`, as in a `rb.Stream`.

        Assign such a mapping to go on from it, as after a `reset` that ends there.
        """
        stream = self._session.state.stream
        return {name: np.array(x) for name, x in stream.hidden().items() if stream.batch_size}

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        self._change(lambda session: session.restart(state))

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Start streams afresh. The weights and the scaling stay.

        Time steps that wait for their window to fill are learned from first. Those that wait for
        their targets are dropped.

        Args:
            rows: The batch elements to reset, as numbers or as one flag each. By default all are
                reset, and the next chunk may have another batch size.

        Raises:
            ValueError: If `rows` names a batch element that the learner does not have.
        """

        def reset(session: Session) -> None:
            batch_size = session.stream.batch_size
            if rows is None or not batch_size:
                session.restart({})
            else:
                is_kept = states.unselected_elements(rows, batch_size)
                session.select(np.where(is_kept, np.arange(batch_size), NEW))

        self._change(reset)

    def add_rows(self, count: int = 1) -> None:
        """Append fresh batch elements to those that the first chunk has set.

        Args:
            count: How many to append.

        Raises:
            ValueError: If the influence or the delayed time steps would pass their memory limit.
        """
        count = _checks.integer("count", count)

        def add(session: Session) -> None:
            if batch_size := session.stream.batch_size:
                session.check_batch_size(batch_size + count)
                session.select(np.append(np.arange(batch_size), np.full(count, NEW)))

        self._change(add)

    def remove_rows(self, rows: ArrayLike) -> None:
        """Drop some batch elements. The others keep their order.

        Args:
            rows: Those to drop, as numbers or as one flag each.

        Raises:
            ValueError: If `rows` names a batch element that the learner does not have.
        """

        def remove(session: Session) -> None:
            kept = np.flatnonzero(states.unselected_elements(rows, session.stream.batch_size))
            if len(kept):
                session.select(kept)
            else:
                session.restart({})

        self._change(remove)

    def save(self, path: _files.PathLike) -> None:
        """Write everything needed to continue exactly, the model included, to one file.

        Args:
            path: The `.npz` file, which is replaced atomically.

        Raises:
            ValueError: If the model could not be loaded again. The old file stays.
        """
        arrays = self._read_current(partial(storage.to_arrays, with_model=True))
        storage.check_loads(self.model, self._session.state.compiled.options, arrays)
        header = {"update_every": self.update_every, "options": self._keyword_options()}
        _files.save_archive(path, "learner", arrays, header)

    @classmethod
    def load(
        cls,
        path: _files.PathLike,
        custom_objects: Config | None = None,
        *,
        safe_mode: bool = True,
        native: bool = False,
    ) -> Self:
        """Open a saved learner.

        Args:
            path: A file that `save` wrote, in this release or an earlier one.
            custom_objects: As in Keras, for the classes and functions of your own in the model.
            safe_mode: As in Keras. False lets a `lambda` in the file run, so trust the file.
            native: Whether to go on in C. A file is the same however it was learned.

        Returns:
            A learner that continues as the saved one would have.

        Raises:
            ValueError: If the file is damaged, foreign, oversized or in a newer format.
        """
        arrays, header = _files.load_archive(path, "learner", "model", "update_every")
        model = storage.unpack_model(arrays["model"], path, custom_objects, safe_mode)
        learner = cls(model, header["update_every"], **header.get("options", {}), native=native)
        learner.__setstate__(arrays)
        return learner

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = self._read_current(storage.to_arrays)
        return (
            partial(type(self), **self._keyword_options(), native=self.native),
            (self.model, self.update_every),
            arrays,
        )

    def __setstate__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._change(lambda session: storage.restore(session, arrays))

    def _change(self, function: Callable[[Session], T]) -> T:
        """Call `function` on the session, whole or not at all, and then warn of what it met."""

        def run(session: Session) -> tuple[T, Warnings]:
            return function(session), session.take_warnings()

        result, warnings = self._session.change(run)
        warnings.emit(self.model)
        return result

    def _read_current(self, function: Callable[[Session], T]) -> T:
        """Call `function` on the session, once that has followed what was set on the model."""

        def follow_model() -> None:
            if self._session.state.model_has_changed():
                self._change(Session.follow_model)

        return self._session.read(function, prepare=follow_model)

    def _keyword_options(self) -> Config:
        options = self._session.state.compiled.options._asdict()
        del options["update_every"]
        return options


# For export, which is no part of the learner's public interface.
change_session = OnlineLearner._change  # noqa: SLF001
read_session = OnlineLearner._read_current  # noqa: SLF001
