"""The translation of ONNX's operators, apart from products and control flow.

Each function takes an operator's inputs, with None for one that is left out, and its attributes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from keras_rnnbook.export.c.generator import syntax
from keras_rnnbook.export.c.generator.building import apply, cast, clip, look_up, pad, reduce
from keras_rnnbook.export.c.generator.nodes import Tensor, UnsupportedError, constant

Translation = Callable[..., Any]  # It returns a tensor, or a list of them.

# For each operator that only moves data, the inputs that hold the data. None stands for all.
MOVING_OPERATORS: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(["DepthToSpace", "Expand", "Flatten", "Reshape", "Slice", "Split"], (0,)),
    **dict.fromkeys(["SpaceToDepth", "Squeeze", "Tile", "Transpose", "Unsqueeze"], (0,)),
    **dict.fromkeys(["Compress", "Gather", "GatherElements", "GatherND", "ReverseSequence"], (0,)),
    "Concat": None,
}
# The dtypes that C99 lacks, each with the bits of its fraction and with its largest exponent.
HALF_PRECISION = {"float16": (10, 15), "bfloat16": (7, 127)}
_LARGEST_MULTIPLIED_POWER = 4
_LONGEST_SORTED_AXIS = 1024  # Each pair of values is compared.


def known(x: Tensor, what: str) -> np.ndarray:
    """Return the values of a tensor that must be constant."""
    if x.value is None:
        raise UnsupportedError(f"{what}, unless that is constant")
    return x.value


def count_along(x: Tensor, axis: int) -> Tensor:
    """Return 0, 1, 2, … in the shape in which they broadcast along one axis of `x`."""
    return constant(np.arange(x.shape[axis]).reshape(-1, *[1] * len(x.shape[axis:][1:])), np.int32)


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Do as `np.take_along_axis` does, with int32 indices that lie within the axis."""
    positions = np.arange(x.size, dtype=np.int32).reshape(x.shape)
    starts = apply("Mul", indices, math.prod(x.shape[axis:][1:]))
    return look_up(x, starts, positions.take([0], axis))


def _fold(operator: str, *operands: Tensor) -> Tensor:
    return functools.reduce(partial(apply, operator), operands)


def _cast(x: Tensor, to: int) -> Tensor:
    """Values in half precision are held in float32, but rounded, as a mask may depend on that."""
    dtype = tensor_dtype_to_np_dtype(to)
    if dtype.name not in HALF_PRECISION:
        return cast(x, dtype)
    fraction_bits, largest_exponent = HALF_PRECISION[dtype.name]
    x = cast(x, np.float32)
    exponent = apply("Floor", apply("Div", apply("Log", apply("Abs", x)), math.log(2)))
    exponent = clip(exponent, 1 - largest_exponent, largest_exponent)
    spacing = apply("Pow", 2, apply("Sub", exponent, fraction_bits))
    y = apply("Mul", apply("Round", apply("Div", x, spacing)), spacing)
    overflows = apply("Greater", apply("Abs", y), (2 - 2**-fraction_bits) * 2**largest_exponent)
    return apply("Where", overflows, apply("Mul", y, np.inf), y)


def _power(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.value is not None and exponent.size == 1:
        power = exponent.value.item()
        x = x.broadcast_to(np.broadcast_shapes(x.shape, exponent.shape))
        if power in range(1, _LARGEST_MULTIPLIED_POWER + 1):
            return _fold("Mul", *[x] * int(power))
    return apply("Pow", x, cast(exponent, x.dtype))


def _modulo(x: Tensor, divisor: Tensor, fmod: int = 0) -> Tensor:
    if x.dtype.kind == "f":
        return apply("Mod", x, divisor)
    remainder = apply("Sub", x, apply("Mul", apply("Div", x, divisor), divisor))
    if fmod:
        return remainder
    differs = apply("Less", apply("Mul", _sign(remainder), _sign(divisor)), 0)
    return apply("Where", differs, apply("Add", remainder, divisor), remainder)


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else apply("Max", x, low)
    return x if high is None else apply("Min", x, high)


def _sign(x: Tensor) -> Tensor:
    otherwise = x if x.dtype.kind == "u" else _unless_negative(x, constant(-1, x.dtype))
    return apply("Where", apply("Greater", x, 0), 1, otherwise)


def _is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    infinities = [-np.inf] * detect_negative + [np.inf] * detect_positive
    return _fold("Or", *(apply("Equal", x, infinity) for infinity in infinities))


def _unless_negative(x: Tensor, otherwise: Tensor) -> Tensor:
    return apply("Where", apply("Less", x, 0), otherwise, x)


def _elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return _unless_negative(x, apply("Mul", apply("Sub", apply("Exp", x), 1), alpha))


def _selu(x: Tensor, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return apply("Mul", _elu(x, alpha), gamma)


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(apply("Add", apply("Mul", x, alpha), beta), 0, 1)


def _softplus(x: Tensor) -> Tensor:
    small = apply("Exp", apply("Neg", apply("Abs", x)))
    total = apply("Add", small, 1)
    # The ratio gives back the digits that the sum has rounded off.
    ratio = apply("Div", small, apply("Sub", total, 1))
    log1p = apply(
        "Where", apply("Equal", total, 1), small, _fold("Mul", apply("Log", total), ratio)
    )
    return apply("Add", apply("Max", x, 0), log1p)


def _softmax(x: Tensor, axis: int = -1) -> Tensor:
    powers = apply("Exp", apply("Sub", x, reduce("Max", x, [axis])))
    return apply("Div", powers, reduce("Add", powers, [axis]))


def _log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    shifted = apply("Sub", x, reduce("Max", x, [axis]))
    return apply("Sub", shifted, _log_of_sum(shifted, [axis]))


def _log_of_sum(exponents: Tensor, axes: Sequence[int]) -> Tensor:
    return apply("Log", reduce("Add", apply("Exp", exponents), axes))


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    largest = reduce("Max", x, axes)
    shift = apply("Where", _is_infinite(largest), 0, largest)
    return apply("Add", _log_of_sum(apply("Sub", x, shift), axes), shift)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return apply("Div", reduce("Add", x, axes), math.prod(x.shape[axis] for axis in axes))


def _sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce("Add", apply("Mul", x, x), axes)


def _reduction(combine: Callable[[Tensor, Sequence[int]], Tensor]) -> Translation:
    """Return the translation of a `Reduce...` operator, whose axes are an input or an attribute."""

    def translate(
        x: Tensor,
        axes_input: Tensor | None = None,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        if axes_input is not None:
            axes = known(axes_input, "the axes of a reduction").ravel().tolist()
        if not axes and not noop_with_empty_axes:
            axes = range(len(x.shape))
        y = combine(x, axes)
        return y if keepdims else y.reshape(np.delete(y.shape, axes).astype(int).tolist())

    return translate


def _find_extreme(
    operator: str, x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    if select_last_index:
        raise UnsupportedError(f"the operator Arg{operator} with `select_last_index`")
    length = x.shape[axis]
    is_extreme = apply("Equal", x, reduce(operator, x, [axis]))
    first = reduce("Min", apply("Where", is_extreme, count_along(x, axis), length), [axis])
    # Nothing equals a NaN, which then gives index 0.
    y = cast(apply("Where", apply("Less", first, length), first, 0), np.int64)
    y.node.bounds = 0, length - 1
    return y if keepdims else y.reshape(np.delete(y.shape, axis).astype(int).tolist())


def _top_k(
    x: Tensor, k: Tensor, axis: int = -1, largest: int = 1, **attributes: int
) -> list[Tensor]:
    """Sort without a branch: a value's place is the number of values that come before it."""
    axis %= len(x.shape)
    length = x.shape[axis]
    if length > _LONGEST_SORTED_AXIS:
        raise UnsupportedError(f"the operator TopK on more than {_LONGEST_SORTED_AXIS} values")
    if length == 1:
        return [x, constant(np.zeros(x.shape, np.int64))]
    keys = apply("Where", apply("IsNaN", x), np.inf, x) if x.dtype.kind == "f" else x
    leading = (slice(None),) * axis
    own, other = keys[(*leading, None)], keys[(*leading, slice(None), None)]
    own_index = count_along(x, axis)
    is_earlier = apply("Less", count_along(other, axis), own_index)
    wins_tie = apply("And", apply("Equal", other, own), is_earlier)
    comes_before = apply("Or", apply("Greater" if largest else "Less", other, own), wins_tie)
    places = reduce("Add", cast(comes_before, np.int32), [axis])

    wanted = count_along(other, axis)[: known(k, "the k of TopK").item()]
    found = reduce("Add", apply("Where", apply("Equal", places, wanted), own_index, 0), [axis + 1])
    indices = found[(*leading, slice(None), 0)]
    indices.node.bounds = 0, length - 1
    return [take_along(x, indices, axis), cast(indices, np.int64)]


def _triangle(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else known(k, "the diagonal of Trilu").item()
    kept = (np.triu if upper else np.tril)(np.ones(x.shape[-2:], bool), diagonal)
    return apply("Where", constant(kept), x, constant(0, x.dtype))


def _cumulative_sum(x: Tensor, axis_input: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = int(known(axis_input, "the axis of CumSum").item()) % len(x.shape)
    length = x.shape[axis]

    def shifted(y: Tensor, steps: int) -> Tensor:
        margins = [(0, 0)] * len(y.shape)
        margins[axis] = (0, steps) if reverse else (steps, 0)
        padded = pad(y, margins)
        start = steps if reverse else 0
        return padded.view(padded.positions.take(range(start, start + length), axis))

    total = shifted(x, 1) if exclusive else x
    for doubling in range((length - 1).bit_length()):
        total = apply("Add", total, shifted(total, 2**doubling))
    return total


def _pad(x: Tensor, pads: Tensor, value: Tensor | None = None, mode: bytes = b"constant") -> Tensor:
    margins = known(pads, "the margins of Pad").reshape(2, -1).T
    kept = [slice(max(-before, 0), min(after, 0) or None) for before, after in margins]
    x = x[tuple(kept)]
    margins = np.maximum(margins, 0).tolist()
    if mode == b"constant":
        return pad(x, margins, 0 if value is None else value)
    return x.view(np.pad(x.positions, margins, mode.decode()))  # type: ignore[call-overload]


def _along(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """Return a scalar or a vector in the shape in which it broadcasts along one axis of `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape([-1, *[1] * len(x.shape[axis:][1:])])


def _batch_normalization(
    x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, momentum: float = 0.9
) -> Tensor:
    scale, bias, mean, variance = (_along(parameter, x, 1) for parameter in parameters)
    factor = apply("Div", scale, apply("Sqrt", apply("Add", variance, epsilon)))
    return apply("Add", apply("Mul", apply("Sub", x, mean), factor), bias)


def _quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1) -> Tensor:
    zero = zero or constant(0, np.uint8)
    limits = np.iinfo(zero.dtype.name)
    steps = apply("Round", apply("Div", x, _along(scale, x, axis)))
    shifted = apply("Add", steps, cast(_along(zero, x, axis), x.dtype))
    return cast(clip(shifted, limits.min, limits.max), zero.dtype)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1) -> Tensor:
    y = cast(x, scale.dtype)
    if zero is not None:
        y = apply("Sub", y, cast(_along(zero, x, axis), scale.dtype))
    return apply("Mul", y, _along(scale, x, axis))


TRANSLATIONS: dict[str, Translation] = {name: partial(apply, name) for name in syntax.OPERATORS} | {
    "Identity": lambda x: x,
    "Cast": _cast,
    "Shape": lambda x, start=0, end=None: constant(x.shape[start:end], np.int64),
    "Size": lambda x: constant(x.size, np.int64),
    "Pad": _pad,
    "Sum": partial(_fold, "Add"),
    "Max": partial(_fold, "Max"),
    "Min": partial(_fold, "Min"),
    "Pow": _power,
    "Mod": _modulo,
    "Clip": _clip,
    "Sign": _sign,
    "IsInf": _is_infinite,
    "Reciprocal": lambda x: apply("Div", 1, x),
    "Relu": lambda x: apply("Max", x, 0),
    "LeakyRelu": lambda x, alpha=0.01: _unless_negative(x, apply("Mul", x, alpha)),
    "PRelu": lambda x, slope: _unless_negative(x, apply("Mul", x, slope)),
    "Elu": _elu,
    "Selu": _selu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: apply("Mul", x, _hard_sigmoid(x, 1 / 6)),
    "Softplus": _softplus,
    "Softsign": lambda x: apply("Div", x, apply("Add", apply("Abs", x), 1)),
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "ReduceSum": _reduction(partial(reduce, "Add")),
    "ReduceProd": _reduction(partial(reduce, "Mul")),
    "ReduceMax": _reduction(partial(reduce, "Max")),
    "ReduceMin": _reduction(partial(reduce, "Min")),
    "ReduceMean": _reduction(_mean),
    "ReduceSumSquare": _reduction(_sum_of_squares),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceL1": _reduction(lambda x, axes: reduce("Add", apply("Abs", x), axes)),
    "ReduceL2": _reduction(lambda x, axes: apply("Sqrt", _sum_of_squares(x, axes))),
    "GlobalAveragePool": lambda x: _mean(x, range(2, len(x.shape))),
    "GlobalMaxPool": lambda x: reduce("Max", x, range(2, len(x.shape))),
    "ArgMax": partial(_find_extreme, "Max"),
    "ArgMin": partial(_find_extreme, "Min"),
    "TopK": _top_k,
    "Trilu": _triangle,
    "CumSum": _cumulative_sum,
    "BatchNormalization": _batch_normalization,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
}
