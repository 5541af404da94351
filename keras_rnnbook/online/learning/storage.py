"""A learner as the arrays of a file or a pickle. It is stored only if it would load again."""

import io
import tempfile
from collections.abc import Mapping
from pathlib import Path
from weakref import WeakKeyDictionary

import keras
import numpy as np

from keras_rnnbook import _checks, _files
from keras_rnnbook._types import Config
from keras_rnnbook.graph import states
from keras_rnnbook.online.component import stored_array
from keras_rnnbook.online.learning import migration
from keras_rnnbook.online.learning.options import LearnerOptions
from keras_rnnbook.online.learning.session import Session
from keras_rnnbook.training import user_objects
from keras_rnnbook.verification import run_isolated

# For each model, the config with which a saved file was last seen to load.
_LOADABLE_CONFIGS: WeakKeyDictionary[keras.Model, bytes] = WeakKeyDictionary()


def to_arrays(session: Session, with_model: bool = False) -> dict[str, np.ndarray]:
    """Return all that a learner needs to go on exactly, by key.

    Args:
        session: The learner's state.
        with_model: Whether to add the bytes of the model's `.keras` file, as `model`. Otherwise the
            values of the variables that learn are added, since a pickle takes the model itself only
            later, when another call may have changed it.
    """
    states.check_storable(list(session.stream.hidden().values()), "the learner")
    arrays = {f"step/{name}": x for name, x in session.stream.arrays().items()}
    for i, scores in session.scores.items():
        arrays |= {f"scores/{i}/{key}": x for key, x in scores.arrays().items()}
    arrays |= {f"seeds/{i}": np.array(seed) for i, seed in enumerate(session.compiled.seeds)}
    arrays["rows"] = np.array(session.stream.batch_size)
    arrays["steps_seen"] = np.array(session.steps_seen)
    arrays["format"] = np.array(_files.FORMAT_VERSION)  # A pickle has no header to say it.
    if not session.has_same_setup():  # What it holds must suit the model as that now is.
        restore(Session(session.keras_model, session.compiled.options), arrays)
    elif not with_model:
        values = session.variables.read()
        arrays |= {f"variables/{i}": np.array(x) for i, x in enumerate(values)}
    if with_model:
        arrays["model"] = _pack_model(session.keras_model)
    return arrays


def restore(session: Session, arrays: Mapping[str, np.ndarray]) -> None:
    """Have a session go on from what `to_arrays` returned, in this release or an earlier one."""
    if "format" not in arrays:
        arrays = migration.upgrade_learner(session, arrays)
    batch_size = int(stored_array(arrays, "rows"))
    session.check_batch_size(batch_size)
    compiled = session.compiled
    state = {
        name: _read_state_tensor(arrays, name, like)
        for name, like in compiled.fresh_state(batch_size).items()
    }
    if any(name not in state for name in _files.arrays_under(arrays, "step")):
        raise _unsuitable()
    if batch_size:
        states.read_state(compiled.model, _files.arrays_under(state, "hidden"))
    session.stream.assign(state, batch_size)
    session.steps_seen = int(stored_array(arrays, "steps_seen"))
    for i, scores in session.scores.items():
        scores.restore(arrays, f"scores/{i}/")
    if values := _files.arrays_under(arrays, "variables"):
        session.variables.write([values[str(i)] for i in range(len(values))])
    for i, seed in enumerate(compiled.seeds):
        seed.assign(stored_array(arrays, f"seeds/{i}"))


def check_loads(
    model: keras.Model, options: LearnerOptions, arrays: Mapping[str, np.ndarray]
) -> None:
    """Refuse arrays that would not load. Keras saves much that it cannot load, so this tries."""
    config = user_objects.read_config(io.BytesIO(arrays["model"].tobytes()))
    if _LOADABLE_CONFIGS.get(model) == config:
        return
    custom_objects = user_objects.find_custom_objects(config, model)

    def load() -> None:
        session = Session(unpack_model(arrays["model"], "", custom_objects, False), options)
        restore(session, arrays)
        if b"__lambda__" in config:  # It has lost its globals, which shows only when it runs.
            session.stream.restart(1, [])
            session.stream.trace()

    try:
        run_isolated(load)
    except Exception as error:
        raise ValueError(
            f"Expected a model that loads again, so nothing was saved. '{model.name}' "
            "does not. Give each class of your own a `get_config` that `from_config` takes, "
            "and use a named function in place of a `lambda` that reads a global name. "
            f"Received {type(error).__name__}: {error}"
        ) from error
    _LOADABLE_CONFIGS[model] = config


def unpack_model(
    data: np.ndarray, path: _files.PathLike, custom_objects: Config | None, safe_mode: bool
) -> keras.Model:
    """Load a model from the bytes of its `.keras` file, which were stored at `path`."""
    safe_mode = bool(_checks.choice("safe_mode", safe_mode, (False, True)))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.keras")
        data.tofile(file)
        _files.check_inflation(file, f"the model in '{path}'")
        return keras.saving.load_model(file, custom_objects, safe_mode=safe_mode)


def _pack_model(model: keras.Model) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.keras")
        model.save(file)
        return np.fromfile(file, np.uint8)


def _read_state_tensor(arrays: Mapping[str, np.ndarray], name: str, like: np.ndarray) -> np.ndarray:
    key = f"step/{name}"
    if name.startswith("carry/") and key not in arrays:
        raise _unsuitable()
    x = stored_array(arrays, key)
    if x.shape != like.shape:
        raise _unsuitable()
    return x.astype(like.dtype)


def _unsuitable() -> ValueError:
    return ValueError(
        "Expected the learner's state and influence to suit its model. The model was compiled for "
        "another gradient method since, or some of its weights were frozen or thawed. Make a new "
        "`OnlineLearner` for it."
    )
