"""What a learner holds: in step with its model, and stored only if it is whole and would load."""

import io
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Config
from keras_rnnbook.graph import reading
from keras_rnnbook.online import migration, packing
from keras_rnnbook.online.feed import Feed
from keras_rnnbook.online.memory import FRESH, check_size
from keras_rnnbook.online.turns import Turns
from keras_rnnbook.online.windows import Windows
from keras_rnnbook.training import user_objects

# A call reads the weights and writes them at its end, so learners of one model take turns.
_LOCKS: WeakKeyDictionary[keras.Model, Any] = WeakKeyDictionary()


class Keeper:
    def __init__(self, model: keras.Model, update_every: int, options: Config) -> None:
        self.model, self.update_every = model, update_every
        self._build(options)

    def _build(self, options: Config) -> None:
        model, update_every, self._options, self._rows = self.model, self.update_every, options, 0
        self._loadable = b""  # the config with which a saved file was last seen to load
        self._weights = model.weights  # Keras takes long to list them.
        self._made_for, lock = self._setup(), _LOCKS.setdefault(model, threading.RLock())
        self._turns = Turns(lock, "Load the last file that was saved, or call `reset()`")
        with lock:  # Keras builds the losses and the optimiser on first use.
            self._windows = Windows(model, update_every, options["delay"], bool(options["guard"]))
            objective = self._windows.step.objective
            self._feed = Feed(objective, **options)
            losses = [term.loss for term in objective.terms]
            self._watch = _compat.AttributeWatcher(model, model.optimizer, *losses)
        self._check_rows(1)

    @contextmanager
    def _settled(self) -> Iterator[None]:
        """A copy cannot know what has changed, so that is followed first, if it can be."""
        same = self._setup() == self._made_for
        with self._current() if same else self._turns.taken():
            reading.check_storable(self._windows.state, "the learner")
            if not same:  # What it holds must suit the model as that now is.
                self._on(self.model, self._arrays())
            yield

    def _on(self, model: keras.Model, arrays: Mapping[str, np.ndarray]) -> "Keeper":
        other = Keeper(model, self.update_every, self._options)
        other.__setstate__(arrays)
        return other

    def _stored(self) -> dict[str, np.ndarray]:
        with self._settled():
            return {"model": packing.packed(self.model)} | self._arrays()

    def _check_loads(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Keras saves much that it cannot load, and only to try shows what."""

        def load() -> None:
            model = packing.unpacked(arrays["model"], "", custom_objects, safe_mode=False)
            windows = self._on(model, arrays)._windows  # noqa: SLF001
            if b"__lambda__" in config:  # It has lost its globals, which shows when it runs.
                windows.trace()

        config = user_objects.read_config(io.BytesIO(arrays["model"].tobytes()))
        if config == self._loadable:
            return
        custom_objects = user_objects.find_custom_objects(config, self.model)
        try:
            verification.run_isolated(load)
        except Exception as error:
            raise ValueError(
                f"Expected a model that loads again, so nothing was saved. '{self.model.name}' "
                "does not. Give each class of your own a `get_config` that `from_config` takes, "
                "and use a named function in place of a `lambda` that reads a global name. "
                f"Received {type(error).__name__}: {error}"
            ) from error
        self._loadable = config

    def _arrays(self) -> dict[str, np.ndarray]:
        feed = {f"feed/{name}": x for name, x in self._feed.arrays().items()}
        return self._windows.arrays() | feed | migration.marked({"rows": np.array(self._rows)})

    def __setstate__(self, arrays: Mapping[str, np.ndarray]) -> None:
        if "format" not in arrays:
            self._build(migration.upgrade_guard(self.model, self._options, arrays))
        self._windows.restore(arrays)
        self._rows = migration.rows_of_learner(arrays)
        self._feed.take(np.full(self._check_rows(self._rows), FRESH))
        self._feed.restore(migration.feed_of_learner(arrays, self._feed))

    def _setup(self, weights: Sequence[keras.Variable] = ()) -> list[object]:
        flags = [variable.trainable for variable in weights or self.model.weights]
        return [self.model.optimizer, _compat.compile_token(self.model), *flags]

    def _check_setup(self, weights: Sequence[keras.Variable] = ()) -> None:
        if self._setup(weights) != self._made_for:
            raise ValueError(
                "The model was compiled again, or some of its weights were frozen or thawed. "
                "Make a new `OnlineLearner` for it."
            )

    def _check_rows(self, rows: int) -> int:
        self._windows.step.influence.check_memory(rows)
        if delay := self._options["delay"]:
            advice = f"That is for {rows} row(s). Use fewer rows, or a coarser step"
            check_size(rows * self._feed.row_bytes(), "delay", delay, advice)
        return rows

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Follows what has been set on the model's layers, optimiser or losses."""
        with self._turns.taken(), self._watch.changes() as changed:
            if changed:
                self._check_setup()
                # Steps that wait were predicted by the model as it was, and are learned by that.
                with self._turns.moving():
                    self._windows.close()
                self._tell(self._windows.report())
                self._windows.derive()
            yield

    @contextmanager
    def _closed(self) -> Iterator[None]:
        with self._current(), self._turns.moving():
            self._windows.close()
            yield
        self._tell(self._windows.report())

    def _tell(self, messages: list[str]) -> None:
        tell(messages)

    def _take(self, rows: np.ndarray) -> None:
        with self._closed():
            self._windows.take(rows)
            self._feed.take(rows)
            self._rows = len(rows)


def tell(messages: list[str]) -> None:
    """Comes last in a call, so that all is in order even if warnings are errors."""
    for message in messages:
        _checks.warn(f"{message}. The learner goes on.", RuntimeWarning)
