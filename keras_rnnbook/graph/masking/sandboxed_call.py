"""Runs a call whose code is unknown on made-up inputs."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Arrays, T, Tensors
from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.masking.base import MaskRule

Lengths = dict[int, int]  # of the inputs at some places
Masks = dict[int, np.ndarray]  # likewise
_NOISE = ("dropout", "rate", "recurrent_dropout", "stddev")
# A subclass of one of these has its rate, in the same meaning.
_NOISY = (
    keras.layers.AlphaDropout,
    keras.layers.Dropout,
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
)
_ANY_SIZE = 4


class PlainCall(MaskRule):
    """Makes the call as Keras does, but for its warning that a layer does not take masks."""

    @cached_property
    def layer(self) -> Any:
        layer = super().layer
        return _compat.mask_accepting_view(layer) if isinstance(layer, keras.Layer) else layer


class SandboxedCall:
    """It runs a copy of the call, without dropout."""

    def __init__(self, call: Call) -> None:
        self.copies = _compat.ShallowCopier()
        self.call = replace(call, operation=self.copies(call.operation))
        for part in verification.layers_of(self.call.operation):
            if isinstance(part, _NOISY) or not _checks.is_user_defined(type(part)):
                rates = [name for name in _NOISE if isinstance(vars(part).get(name), float)]
                vars(part).update(dict.fromkeys(rates, 0.0))
        self.plain_call = PlainCall(self.call)
        self.batch_size = next((x.shape[0] for x in call.inputs if x.shape and x.shape[0]), 2)

    def try_run(self, body: Callable[..., T], *args: object) -> T | None:
        """None if the call does not take what it is given."""

        def run() -> T:
            with verification.sandbox(self.call.operation, lively=True), ignore_mask_warnings():
                return body(*args)

        try:
            return verification.run_isolated(run)
        except Exception:
            return None

    def integer_inputs(self, lengths: Lengths, top: int = 1) -> Arrays:
        """Whole numbers from 1 to `top`, which nearly every layer takes."""
        generator, xs = np.random.default_rng(0), []
        for i, x in enumerate(self.call.inputs):
            sizes = {0: x.shape[:1] == (None,) and self.batch_size, 1: lengths.get(i)}
            shape = [sizes.get(axis) or n or _ANY_SIZE for axis, n in enumerate(x.shape)]
            dtype = bytes if x.dtype == "string" else tf.as_dtype(x.dtype).as_numpy_dtype
            xs.append(generator.integers(1, top + 1, shape).astype(dtype))
        return xs

    def to_tensors(self, xs: Arrays, masks: Masks) -> Tensors:
        found = [tf.constant(x, s.dtype) for x, s in zip(xs, self.call.inputs, strict=True)]
        for i, mask in masks.items():
            _compat.set_mask(found[i], tf.constant(mask))
        return found

    def try_call(self, xs: Arrays, sequences: Collection[int]) -> Any:
        """InnerPaddingGuard as the call nests them, for inputs whose steps are all valid."""

        def run() -> Any:
            args, kwargs = self.plain_call.arguments(
                self.to_tensors(xs, all_valid(xs, sequences)), False
            )
            return self.plain_call.layer(*args, **kwargs)

        return self.try_run(run)


def all_valid(xs: Arrays, sequences: Collection[int]) -> Masks:
    return {i: np.ones(xs[i].shape[:2], bool) for i in sequences}


@contextmanager
def ignore_mask_warnings() -> Iterator[None]:
    """Without Keras's warning that a layer drops a mask."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*does not support masking")
        yield
