"""Whether XLA may compile a model's time loops."""

import inspect
from types import SimpleNamespace
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.trainers.trainer import model_supports_jit

WITHOUT_XLA = "_without_xla"  # the attribute that marks a model compiled with `jit_compile=False`


class JitCompileHooks:
    """Gives `jit_compile` its meaning in this library's models. Other models are left to Keras."""

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile the model, and note an explicit `jit_compile=False`.

        Keras keeps only the resolved value, which is also False after "auto".
        """
        super().compile(*args, **kwargs)  # type: ignore[misc]
        arguments = inspect.signature(keras.Model.compile).bind(self, *args, **kwargs).arguments
        if arguments.get("jit_compile") is False:
            vars(self)[WITHOUT_XLA] = True
        else:
            vars(self).pop(WITHOUT_XLA, None)

    def _resolve_auto_jit_compile(self) -> bool:
        # The layers compile their own loops. A compiled step would compile again for each new
        # length, and would drop assertions.
        return False


def xla_is_disabled(model: keras.Layer | None) -> bool:
    """Return whether this is one of this library's models, compiled with `jit_compile=False`."""
    return getattr(model, WITHOUT_XLA, False)


def xla_is_supported() -> bool:
    """Return whether Keras would use XLA here: not with an Apple GPU or op determinism."""
    model_without_layers = SimpleNamespace(_flatten_layers=list)
    return model_supports_jit(model_without_layers)


def outermost_layer() -> keras.Layer | None:
    """Return the outermost layer whose `call` is running in this thread, if there is one."""
    call_context = global_state.get_global_attribute("current_call_ctx")
    return getattr(call_context, "entry_layer", None)
