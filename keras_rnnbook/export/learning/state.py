"""What a learning file keeps in its state, and the way from there back into a learner."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import ArrayLike, Values
from keras_rnnbook.export.signatures import signature_keys, state_input_names
from keras_rnnbook.graph import read_array
from keras_rnnbook.online.learner import OnlineLearner, opened, twin_of
from keras_rnnbook.online.windows import Position
from keras_rnnbook.ops import map_tensors

# JSON has neither NaN nor infinity, which a feed's memory holds. These stand for them.
_INFINITY, _NAN = 2.0**127, 2.0**126


class Held(NamedTuple):
    """All that changes as a learner goes on, apart from its scores."""

    position: Position
    weights: Values
    optimizer: Values
    feed: dict[str, Any]


class Layout:
    """A learner's present values as a file's pieces of state: finite, and with two axes.

    Zeros in the piece `learner_started` say that these values are yet to be added to the rest.
    """

    def __init__(self, twin: OnlineLearner, rows: int) -> None:
        with opened(twin) as (windows, feed):
            variables = windows.pure.trainable, twin.model.optimizer.variables
            held = Held(windows.position(rows), *variables, feed.conditioning())
        self.start: Held = map_tensors(np.array, held)
        self.started = _checks.unique_name("learner_started", windows.pure.state_specs)
        self.specs = {self.started: tf.TensorSpec((rows, 1))}
        self._names: list[str | None] = []  # for each leaf; None if it never changes
        self._gapped: set[str] = set()
        for path, x in _compat.flatten_with_tuple_paths(self.start):
            if x is None or not x.size or str(path[-1]).endswith("/steps"):
                self._names.append(None)
                continue
            own = path[1:] if path[0] == "position" else path
            name = "_".join(map(str, ["learner", *own])).replace("/", "_")
            shape = 1, x.size
            if own[0] == "state":  # as in a streaming file
                name, shape = list(windows.pure.state_specs)[own[1]], x.shape
            self._names.append(name := _checks.unique_name(name, self.specs))
            dtype = x.dtype if x.dtype.kind == "f" and x.itemsize > 2 else "float32"
            self.specs[name] = tf.TensorSpec(shape, "int64" if x.dtype.kind in "iu" else dtype)
            if own[0] in ("feed", "waiting") and x.dtype.kind == "f":
                self._gapped.add(name)

    def written(self, held: Held) -> dict[str, tf.Tensor]:
        pieces = {self.started: tf.ones(self.specs[self.started].shape)}
        for name, x in zip(self._names, tf.nest.flatten(held), strict=True):
            if name:
                x = tf.reshape(tf.cast(x, self.specs[name].dtype), self.specs[name].shape)
                if name in self._gapped:
                    clipped = tf.clip_by_value(x, -_INFINITY, _INFINITY)
                    x = tf.where(~tf.math.is_nan(x), clipped, _NAN)
                pieces[name] = x
        return pieces

    def read(self, pieces: Mapping[str, tf.Tensor]) -> Held:
        leaves = tf.nest.flatten(self.start)
        for i, (name, like) in enumerate(zip(self._names, leaves.copy(), strict=True)):
            if name:
                x = tf.convert_to_tensor(pieces[name])
                if name in self._gapped:
                    x = tf.where(
                        x == _NAN, x * np.nan, tf.where(abs(x) == _INFINITY, x * np.inf, x)
                    )
                leaves[i] = tf.cast(tf.reshape(x, like.shape), like.dtype)
        return tf.nest.pack_sequence_as(self.start, leaves)

    def first(self) -> dict[str, np.ndarray]:
        """Those pieces of the present values that are not zero."""
        return {name: x.numpy() for name, x in self.written(self.start).items() if np.any(x)}


def load_state(learner: OnlineLearner, state: Mapping[str, ArrayLike]) -> None:
    """Has a learner go on from where a file that was exported from it, or from its like, now is.

    It takes the weights, the optimiser, the state, the influence, the scaling, the guards and the
    steps that wait. Its own are replaced, and if `state` is refused, nothing has changed.

    Args:
        state: The file's `state_*` inputs or `next_state_*` outputs, by name.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(2, return_sequences=True)])
    >>> model.compile("adam", "mse", gradient="rtrl")
    >>> rb.export.load_state(rb.OnlineLearner(model), np.load("state.npz"))  # doctest: +SKIP
    """
    if not isinstance(learner, OnlineLearner) or not isinstance(state, Mapping):
        raise ValueError(
            "Expected an `OnlineLearner`, and a mapping from names to arrays. Received "
            f"{type(learner).__name__} and {type(state).__name__}."
        )
    keys = {key.removeprefix("next_"): key for key in sorted(state, reverse=True)}
    given = {name: state[key] for name, key in keys.items() if name.startswith("state_")}
    rows = max(np.shape(given.get("state_learner_started", 0))[:1], default=0) or 1
    with opened(learner):
        layout = Layout(twin_of(learner, rows), rows)
        held = map_tensors(np.array, layout.read(_checked(given, layout)))
        with opened(learner, rows) as (windows, feed):
            variables = windows.pure.trainable + learner.model.optimizer.variables
            for variable, value in zip(variables, held.weights + held.optimizer, strict=True):
                variable.assign(value)
            windows.go_to(held.position)
            feed.restore_conditioning(held.feed)


def _checked(given: dict[str, ArrayLike], layout: Layout) -> dict[str, np.ndarray]:
    # A SavedModel allows fewer characters in a name.
    found = dict(zip(signature_keys(given), given.values(), strict=True))
    wanted = dict(
        zip(signature_keys(state_input_names(layout.specs)), layout.specs.items(), strict=True)
    )
    found = _upgraded(found, wanted, layout)
    if found.keys() != wanted.keys():
        raise ValueError(
            "Expected the state of a file with this learner's model, layer names, optimiser and "
            f"options. It lacks {sorted(wanted.keys() - found)[:4]}, and has besides "
            f"{sorted(found.keys() - wanted)[:4]}. Load the learner that was exported."
        )
    pieces = {}
    for key, (name, spec) in wanted.items():
        pieces[name] = read_array(found[key], f"'{key}'", tuple(spec.shape), spec.dtype)
        if not np.isfinite(pieces[name]).all():
            raise ValueError(f"Expected '{key}' to be finite. Received NaN or infinity.")
    if not pieces[layout.started].all():
        raise ValueError(
            "Expected the state of a file that has run. Received the zeros that start it, which "
            "stand for the learner as it was exported."
        )
    return pieces


def _upgraded(found: dict[str, Any], wanted: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """A file from version 0.2 holds the guard and the scaler as one, and less of the guard."""
    older = {key: re.sub(r"(readings\d*)_(guard|scaler)_", r"\1_", key) for key in wanted}
    if not any(old in found for key, old in older.items() if key != old):
        return found
    starts = layout.written(layout.start)
    kept = {key: x for key, x in found.items() if not re.search(r"_readings\d*_", key)}
    moved = (key for key in wanted if key != older[key])
    return kept | {key: found.get(older[key], starts[wanted[key][0]].numpy()) for key in moved}
