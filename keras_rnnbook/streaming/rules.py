"""How each kind of call runs on one chunk of a longer sequence."""

import inspect
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _keras
from keras_rnnbook.layers import masking, time_distributed
from keras_rnnbook.layers.bidirectional import Bidirectional
from keras_rnnbook.layers.recurrent import Recurrent, Run
from keras_rnnbook.layers.stock import is_stock_recurrent
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.delays import DelayLine
from keras_rnnbook.ops.noise import Noise, drop
from keras_rnnbook.ops.tensors import Tensors
from keras_rnnbook.streaming.graph import Call, Signal, signals
from keras_rnnbook.streaming.per_step import is_declared, is_per_step, is_stock

_SCALING_NOISE = keras.layers.Dropout | keras.layers.SpatialDropout1D | keras.layers.GaussianDropout


class NotCausalError(ValueError):
    """The model has no state-passing form."""


class Rule:
    """Calls the operation as it is. Subclasses add state or noise.

    Attributes:
        sizes: The width of each piece of state, by name.
    """

    def __init__(self, call: Call) -> None:
        self.call, self.operation = call, call.operation
        self.sizes: dict[str, int] = {}
        self.noises: list[Noise] = []

    @property
    def sequences(self) -> list[Signal]:
        """The arguments whose steps the call reads."""
        return self.call.inputs

    def keeps_time(self, output: int) -> bool:
        return True

    def training(self, training: bool) -> bool:
        """The graph may fix a layer's mode, as in `layer(x, training=False)`."""
        fixed = self.call.kwargs.get("training")
        return training if fixed is None else bool(fixed)

    def __call__(self, args: Any, kwargs: Any, state: Tensors, run: Run) -> tuple[Any, Tensors]:
        if isinstance(self.operation, keras.layers.Layer):
            kwargs = {key: value for key, value in kwargs.items() if key != "training"}
            if "training" in inspect.signature(self.operation.call).parameters:
                kwargs["training"] = run.training
        if time_distributed.is_time_distributed(self.operation):
            mask = kwargs.setdefault("mask", _keras.get_mask(args[0]))
            y = time_distributed.call(
                self.operation, tf.cast(args[0], self.operation.input_dtype), **kwargs
            )
            return _keras.set_mask(y, mask if self.operation.supports_masking else None), state
        return self.operation(*args, **kwargs), state


class NoiseRule(Rule):
    """A dropout or noise layer, whose draw is made beforehand."""

    def __init__(self, call: Call, timed: bool) -> None:
        super().__init__(call)
        layer, (x,) = _unwrap(call.operation), call.outputs
        self.additive = isinstance(layer, keras.layers.GaussianNoise)
        shared: Any = getattr(layer, "noise_shape", None) or ()
        per_step = timed and not (len(shared) == len(x.shape) and shared[1] == 1)

        def sample(ones: tf.Tensor) -> tf.Tensor:
            blank = tf.zeros_like(ones) if self.additive else ones
            if timed and not per_step:
                return tf.squeeze(layer(blank[:, None], training=True), 1)
            return layer(blank, training=True)

        shape: Any = x.shape[1 + timed :]
        self.noises = [Noise(sample, shape, x.dtype, per_step)]

    def __call__(self, args: Any, kwargs: Any, state: Tensors, run: Run) -> tuple[Any, Tensors]:
        (noise,) = self.noises
        if noise not in run.draws:
            return super().__call__(args, kwargs, state, run)
        x, _ = super().__call__(args, kwargs, state, replace(run, training=False))
        y = x + run.draws[noise] if self.additive else drop(x, noise, run.draws)
        return _keras.set_mask(y, _keras.get_mask(x)), state


class RecurrentRule(Rule):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.sizes = self.operation._state_sizes()
        self.noises = self.operation._noises(sum(x.shape[-1] or 0 for x in self.sequences))
        self.initial_state = signals(call.argument(1, "initial_state"))
        self.is_started = call.argument(1, "initial_state") is not None
        if self.is_started:
            # Zero marks a row that has yet to take its initial state.
            self.sizes["started"] = 1

    @property
    def sequences(self) -> list[Signal]:
        return signals(self.call.argument(0, "sequences"))

    def keeps_time(self, output: int) -> bool:
        return output == 0 and self.operation.return_sequences

    def __call__(self, args: Any, kwargs: Any, state: Tensors, run: Run) -> tuple[Any, Tensors]:
        layer = self.operation
        given = dict(zip(("sequences", "initial_state", "mask"), args, strict=False)) | kwargs
        x, own_mask = layer._sequence_and_mask(given["sequences"], given.get("mask"))
        mask = masks.both(own_mask, run.mask)
        state = [tf.cast(piece, x.dtype) for piece in state]
        begun, flag = None, []
        if self.is_started:
            begun = state.pop()[:, 0] > 0
            state = masks.select_state(
                begun, state, layer._checked_state(given["initial_state"], x)
            )
            flag = [(begun | (masks.lengths(masks.full(mask, x)) > 0))[:, None]]
        result = layer._advance(x, state, replace(run, mask=mask, every_step=self.keeps_time(0)))
        return layer._present(result, mask, begun, own_mask), result.state + flag


class MeanRule(Rule):
    """The mean so far."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.sizes = {"sum": call.outputs[0].shape[-1] or 0, "count": 1}

    def keeps_time(self, output: int) -> bool:
        return False

    def __call__(self, args: Any, kwargs: Any, state: Tensors, run: Run) -> tuple[Any, Tensors]:
        (x,), mask = args, kwargs.get("mask")
        mask = masks.both(_keras.get_mask(x) if mask is None else mask, run.mask)
        parts = zip(state, masking.totals(x, mask), strict=True)
        state = [piece + tf.cast(part, piece.dtype) for piece, part in parts]
        return tf.cast(masking.mean(*state), self.operation.compute_dtype), state


class ConvolutionRule(Rule):
    """A causal `Conv1D`. Like the layer itself, it takes no notice of a Keras mask."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        depth = (self.operation.kernel_size[0] - 1) * self.operation.dilation_rate[0]
        self.line = DelayLine(((depth, 0),), call.inputs[0].shape[-1] or 0)
        self.sizes = {"inputs": self.line.size}

    def __call__(self, args: Any, kwargs: Any, state: Tensors, run: Run) -> tuple[Any, Tensors]:
        x = tf.cast(args[0], state[0].dtype)
        mask = masks.full(run.mask, x)
        signal = self.line.extend(state[0], masks.pack(x, mask))
        packed = self.operation(signal)[:, self.line.depth :]
        outputs = masks.recall(packed, tf.zeros_like(packed[:, 0]), masks.counts(mask))
        outputs.set_shape([*x.shape[:2], None])
        return outputs, [self.line.after(signal, masks.lengths(mask))]


def rule_for(call: Call, timed: bool) -> Rule:
    """The rule for a call, which reads a time axis if `timed`; or a refusal that names it."""
    operation, kind = call.operation, type(call.operation)
    for part in _keras.sublayers(operation, True) if isinstance(operation, keras.Layer) else []:
        if getattr(part, "stateful", False) and not (timed and isinstance(operation, Recurrent)):
            raise NotCausalError(f"{call} hides a state. Try `rb.convert(model)`.")
    if isinstance(_unwrap(operation), _SCALING_NOISE | keras.layers.GaussianNoise) and is_stock(
        _unwrap(operation)
    ):
        return NoiseRule(call, timed)
    if not timed and (is_stock(operation) or isinstance(operation, Recurrent | masking.MaskedMean)):
        return Rule(call)
    if is_per_step(call) if timed else is_declared(operation):
        return Rule(call)
    if isinstance(operation, Recurrent):
        for part in _keras.sublayers(operation, include_self=True):
            if isinstance(part, Bidirectional) or getattr(part, "go_backwards", False):
                raise NotCausalError(
                    f"{_checks.describe(part)} reads the future. Use a layer that runs forward "
                    "only, or train by BPTT and predict on whole sequences."
                )
        return RecurrentRule(call)
    last = getattr(operation, "data_format", "channels_last") == "channels_last"
    if kind is masking.MaskedMean or (
        kind is keras.layers.GlobalAveragePooling1D and last and not operation.keepdims
    ):
        return MeanRule(call)
    if kind is keras.layers.Conv1D and operation.padding == "causal" and last:
        if tuple(operation.strides) == (1,):
            return ConvolutionRule(call)
        raise NotCausalError(f"{call} has a stride, so its steps are not the stream's.")
    if is_stock_recurrent(operation):
        raise NotCausalError(f"{call} is a stock layer. `rb.convert(model)` rebuilds it.")
    raise NotCausalError(
        f"{call} looks across steps, or is not known not to. If a layer treats each step of each "
        "row alone, declare that with `per_step = True` on its class or on the instance."
    )


def _unwrap(operation: Any) -> Any:
    return operation.layer if time_distributed.is_time_distributed(operation) else operation
