"""What `compile` was asked about XLA. Keras keeps only what it made of it, and tells no layer."""

import inspect
from collections.abc import Callable
from functools import wraps
from types import SimpleNamespace
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.trainers.trainer import model_supports_jit

WITHOUT_XLA = "_without_xla"


def steer_jit_compile(compiles_itself: Callable[[keras.Model], bool]) -> None:
    """From now on "auto" leaves the step of such a model alone, and False is remembered."""
    # On `keras.Model` these would pass for a user's own, and Keras would load models uncompiled.
    base: Any = next(kind for kind in keras.Model.__mro__ if "compile" in vars(kind))
    resolve, compile_ = base._resolve_auto_jit_compile, base.compile
    load, signature = base.compile_from_config, inspect.signature(compile_)

    def resolved(model: keras.Model) -> bool:
        return resolve(model) and not compiles_itself(model)

    @wraps(compile_)
    def compiled(model: keras.Model, *args: Any, **kwargs: Any) -> None:
        compile_(model, *args, **kwargs)
        vars(model).pop(WITHOUT_XLA, None)
        if signature.bind(model, *args, **kwargs).arguments.get("jit_compile") is False:
            vars(model)[WITHOUT_XLA] = True

    @wraps(load)
    def loaded(model: keras.Model, config: dict[str, Any]) -> None:
        load(model, config)
        vars(model).pop(WITHOUT_XLA, None)  # A file says False for "auto" too.

    base._resolve_auto_jit_compile, base.compile = resolved, compiled
    base.compile_from_config = loaded


def refuses_xla(model: keras.Layer | None) -> bool:
    """Whether it was compiled with `jit_compile=False`, and not just with "auto"."""
    return getattr(model, WITHOUT_XLA, False)


def xla_is_supported() -> bool:
    """Whether Keras would use XLA in this process: not with an Apple GPU or op determinism."""
    return model_supports_jit(SimpleNamespace(_flatten_layers=list))


def outermost_layer() -> keras.Layer | None:
    """Of those whose `call` is running."""
    return getattr(global_state.get_global_attribute("current_call_ctx"), "entry_layer", None)
