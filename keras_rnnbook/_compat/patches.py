"""The only changes that importing this library makes to Keras.

Keras offers a model no hook for being cloned or loaded, so three private functions are wrapped.
The wrappers change nothing for a model that has no part from this library. If Keras has moved a
function, the import goes on, and a warning says what no longer holds.
"""

import warnings
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import IO, Any

import keras

from keras_rnnbook._compat.views import view_of

_Function = Callable[..., keras.Model]


def patch_clone_model(
    model_class: type, finish: Callable[[keras.Model, keras.Model], keras.Model]
) -> None:
    """Make `clone_model` return `finish(original, clone)` for instances of `model_class`.

    By itself Keras always builds one of its own classes.
    """

    def wrap(clone: _Function) -> _Function:
        def clone_and_finish(model: keras.Model, *args: Any, **kwargs: Any) -> keras.Model:
            if not isinstance(model, model_class):
                return clone(model, *args, **kwargs)
            uncompiled = view_of(model, compiled=False)
            return finish(model, clone(uncompiled, *args, **kwargs))

        return clone_and_finish

    _patch(
        "keras.src.models.cloning",
        ["_clone_sequential_model", "_clone_functional_model"],
        wrap,
        "`keras.models.clone_model` may turn an `rb` model into a plain Keras model, which treats "
        "padding differently. Use `copy.deepcopy(model)`, or pass the clone to `rb.convert`.",
    )


def patch_load_model(check: Callable[[keras.Model, IO[bytes]], None]) -> None:
    """Make `load_model` call `check(model, file)` for each `.keras` file that it reads."""

    def wrap(load: _Function) -> _Function:
        def load_and_check(fileobj: IO[bytes], *args: Any, **kwargs: Any) -> keras.Model:
            model = load(fileobj, *args, **kwargs)
            check(model, fileobj)
            return model

        return load_and_check

    _patch(
        "keras.src.saving.saving_lib",
        ["_load_model_from_fileobj"],
        wrap,
        "`keras.saving.load_model` does not test a file's checksums, and may load damaged "
        "weights. Test the file first, with `zipfile.ZipFile(path).testzip()`.",
    )


def _patch(
    module_name: str, names: list[str], wrap: Callable[[_Function], _Function], consequence: str
) -> None:
    """Wrap the named functions of a module, and warn of the `consequence` if any is missing."""
    try:
        module = import_module(module_name)
    except ImportError:
        module = None
    missing = []
    for name in names:
        original = getattr(module, name, None)
        if original is None:
            missing.append(name)
        else:
            setattr(module, name, wraps(original)(wrap(original)))
    if missing:
        warnings.warn(
            f"keras-rnnbook cannot find {missing} in Keras {keras.__version__}, so {consequence}",
            RuntimeWarning,
            stacklevel=3,
        )
