"""Says for each TensorFlow operation which axes of its inputs pass through it untouched.

A route maps such an axis of an input to the axis of the outputs that it becomes. An axis without a
route is one along which the operation works, so it must hold neither the batch nor time.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from keras_rnnbook.graph.axes.layouts import AxisError, Size, Value, size_of

Route: TypeAlias = dict[int, int]
# Returns a route for each of the first inputs. The others have none.
Router: TypeAlias = Callable[[tf.Operation, list[Value]], list[Route]]

_ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh
    BesselI0 BesselI0e BesselI1 BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast
    Ceil CheckNumerics ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu
    EnsureShape Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
    Floor FloorDiv FloorMod Greater GreaterEqual Identity Igamma Igammac Imag Inv Invert IsFinite
    IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr
    LookupTableFindV2 Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike
    Polygamma Pow PreventGradient Real RealDiv Reciprocal Relu Relu6 RightShift Rint Round Rsqrt
    SelectV2 Selu Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square SquaredDifference
    StopGradient StringToHashBucketFast StringToHashBucketStrong Sub Tan Tanh TruncateDiv
    TruncateMod Xdivy Xlog1py Xlogy ZerosLike Zeta
"""
# These work on the last axes of their first input, and keep all axes before those.
_ON_LAST_AXIS = """
    FFT FakeQuantWithMinMaxVarsPerChannel IFFT IRFFT LRN LogSoftmax MatrixDiagV3 NthElement RFFT
    Softmax TopKV2
"""
_ON_LAST_TWO_AXES = """
    Cholesky FFT2D IFFT2D IRFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant
    MatrixDiagPartV3 MatrixInverse Qr RFFT2D SelfAdjointEigV2 Svd
"""
_ON_IMAGES = "DepthToSpace ExtractImagePatches SpaceToDepth"
_REDUCTIONS = "All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum"
WINDOW_OPERATIONS = "AvgPool AvgPool3D Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D"


def attribute(operation: tf.Operation, name: str, default: Any = None) -> Any:
    """Return an attribute that only some types of operation have."""
    return operation.get_attr(name) if name in operation.node_def.attr else default


def _axes(argument: Value, rank: int) -> list[int]:
    return [axis % max(rank, 1) for axis in argument.entries()]


def _kept(rank: int, touched: Iterable[int] = ()) -> Route:
    """Return the route of an operation that leaves every axis in its place."""
    return {axis: axis for axis in set(range(rank)).difference(touched)}


def _removed(rank: int, removed: list[int]) -> Route:
    left = [axis for axis in range(rank) if axis not in removed]
    return {axis: place for place, axis in enumerate(left)}


def _inserted(rank: int, place: int) -> Route:
    return {axis: axis + (axis >= place % (rank + 1)) for axis in range(rank)}


def _elementwise(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    rank = max(x.rank for x in inputs)
    return [{axis: axis + rank - x.rank for axis in range(x.rank)} for x in inputs]


def _on_last(count: int, operands: int = 1) -> Router:
    return lambda _, inputs: [_kept(x.rank - count) for x in inputs[:operands]]


def _along(position: int) -> Router:
    """Return the router of an operation whose axes are its input at this position."""
    return lambda _, xs: [_kept(xs[0].rank, _axes(xs[position], xs[0].rank))]


def _reduce(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    rank = inputs[0].rank
    route = _kept if attribute(operation, "keep_dims") else _removed
    return [route(rank, _axes(inputs[1], rank))]


def _concatenate(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    *parts, axis = inputs
    return [_kept(x.rank, _axes(axis, x.rank)) for x in parts]


def _squeeze(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    (x,) = inputs
    axes = [axis % x.rank for axis in operation.get_attr("squeeze_dims")]
    if not axes:
        raise AxisError("drops every axis of size 1, as that of time is in a chunk of one step")
    return [_removed(x.rank, axes)]


def _pad(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    margins = np.reshape(inputs[1].entries(), (-1, 2))
    return [_kept(inputs[0].rank, np.flatnonzero(margins.any(axis=1)))]


def is_whole(x: Value, axis: int, start: Any, stop: Any, stride: Any = 1) -> bool:
    """Return whether a slice takes all of an axis. None stands for an open end."""
    takes_all = start in (None, 0) and stop in (None, size_of(x.axes[axis])) and stride == 1
    if not takes_all and any(isinstance(bound, Size) for bound in (start, stop, stride)):
        raise AxisError("slices by the length or the batch size", is_certain=True)
    return takes_all


def _slice(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    x, starts, sizes = inputs
    bounds = enumerate(zip(starts.entries(), sizes.entries(), strict=True))
    return [{i: i for i, (start, n) in bounds if is_whole(x, i, start, None if n == -1 else n)}]


def slices_of(operation: tf.Operation, inputs: list[Value]) -> dict[int, tuple[int, Any, Any, Any]]:
    """Return the place in the output, start, stop and stride of each axis that `x[key]` keeps."""
    x, *arguments = inputs
    bounds = list(zip(*(argument.entries() for argument in arguments), strict=True))

    def flagged(name: str) -> list[int]:
        return [i for i in range(len(bounds)) if operation.get_attr(f"{name}_mask") >> i & 1]

    ellipsis, new_axes, indices = flagged("ellipsis"), flagged("new_axis"), flagged("shrink_axis")
    unnamed = x.rank - (len(bounds) - len(ellipsis) - len(new_axes))
    slices: dict[int, tuple[int, Any, Any, Any]] = {}
    axis = place = 0
    for i, (start, stop, stride) in enumerate(bounds):
        if i in ellipsis:
            slices |= {axis + n: (place + n, None, None, 1) for n in range(unnamed)}
            axis, place = axis + unnamed, place + unnamed
        elif i in new_axes:
            place += 1
        elif i in indices:
            is_whole(x, axis, start, 0)  # This refuses a size as an index.
            axis += 1
        else:
            start = None if i in flagged("begin") else start
            slices[axis] = place, start, None if i in flagged("end") else stop, stride
            axis, place = axis + 1, place + 1
    return slices | {axis + n: (place + n, None, None, 1) for n in range(x.rank - axis)}


def _strided_slice(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    slices = slices_of(operation, inputs).items()
    return [{axis: place for axis, (place, *key) in slices if is_whole(inputs[0], axis, *key)}]


def _gather(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    table, indices = inputs[:2]
    shared = operation.get_attr("batch_dims")
    shared += indices.rank if shared < 0 else 0
    if operation.type == "ResourceGather":
        return [{}, _kept(indices.rank)]
    (axis,) = _axes(inputs[2], table.rank)
    after = {i: i + indices.rank - shared - 1 for i in range(axis + 1, table.rank)}
    looked_up = {i: i + axis - shared for i in range(shared, indices.rank)}
    return [_kept(axis) | after, _kept(shared) | looked_up]


def _matmul(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    a, b = inputs
    rank = max(a.rank, b.rank)
    routes = [{axis: axis + rank - x.rank for axis in range(x.rank - 2)} for x in inputs]
    flips_a = attribute(operation, "transpose_a") or attribute(operation, "adj_x")
    flips_b = attribute(operation, "transpose_b") or attribute(operation, "adj_y")
    routes[0][a.rank - (1 if flips_a else 2)] = rank - 2
    routes[1][b.rank - (2 if flips_b else 1)] = rank - 1
    return routes


def _einsum(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    left, result = operation.get_attr("equation").decode().replace("...", ".").split("->")
    terms = left.split(",")
    spans = [x.rank - len(term) + 1 if "." in term else 0 for x, term in zip(inputs, terms)]  # noqa: B905

    def labels(term: str, span: int) -> list[object]:
        before, _, after = term.partition(".")
        return [*before, *range(-span, 0), *after]

    places = {label: i for i, label in enumerate(labels(result, max(spans) * ("." in result)))}
    routes = []
    for term, span in zip(terms, spans, strict=True):
        own = labels(term, span)
        routes.append(
            {i: places[x] for i, x in enumerate(own) if x in places and own.count(x) == 1}
        )
    return routes


def spatial_axes(operation: tf.Operation, rank: int) -> range:
    """Return the axes along which a convolution or a pooling slides its window."""
    channels_first = attribute(operation, "data_format", b"").startswith(b"NC")
    return range(2, rank) if channels_first else range(1, rank - 1)


def _window(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    rank = inputs[0].rank
    margins = attribute(operation, "explicit_paddings") or [0] * 2 * rank
    route = {0: 0}
    for i, axis in enumerate(spatial_axes(operation, rank)):
        pooled = attribute(operation, "ksize")
        size = pooled[axis] if pooled else size_of(inputs[1].axes[i])
        is_padded = any(margins[2 * axis : 2 * axis + 2])
        if size == operation.get_attr("strides")[axis] == 1 and not is_padded:
            route[axis] = axis
    return [route]


def _batch_normalize(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    if operation.get_attr("is_training"):
        return []
    return [{axis: axis for axis in (0, *spatial_axes(operation, inputs[0].rank))}]


def _add_bias(operation: tf.Operation, inputs: list[Value]) -> list[Route]:
    rank = inputs[0].rank
    channels = 1 if operation.get_attr("data_format").startswith(b"NC") else rank - 1
    return [_kept(rank, [channels])]


ROUTERS: dict[str, Router] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_ON_LAST_AXIS.split(), _on_last(1)),
    **dict.fromkeys(_ON_LAST_TWO_AXES.split(), _on_last(2)),
    **dict.fromkeys(_ON_IMAGES.split(), _on_last(3)),
    **dict.fromkeys(_REDUCTIONS.split(), _reduce),
    **dict.fromkeys(WINDOW_OPERATIONS.split(), _window),
    **dict.fromkeys(["BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "MatMul"], _matmul),
    **dict.fromkeys(["Cumprod", "Cumsum", "CumulativeLogsumexp", "ReverseV2"], _along(1)),
    **dict.fromkeys(["GatherV2", "ResourceGather"], _gather),
    **dict.fromkeys(["MatrixSolve", "MatrixTriangularSolve"], _on_last(2, operands=2)),
    **dict.fromkeys(["Cross", "LowerBound", "UpperBound"], _on_last(1, operands=2)),
    **dict.fromkeys(["MirrorPad", "Pad", "PadV2"], _pad),
    **dict.fromkeys(["Roll", "SplitV"], _along(2)),
    "BiasAdd": _add_bias,
    "Bitcast": lambda op, xs: [_kept(min(xs[0].rank, op.outputs[0].shape.rank))],
    "ConcatV2": _concatenate,
    "Einsum": _einsum,
    "ExpandDims": lambda _, xs: [_inserted(xs[0].rank, xs[1].entries()[0])],
    "FusedBatchNormV3": _batch_normalize,
    "GatherNd": lambda _, xs: [{}, _kept(xs[1].rank - 1)],
    "OneHot": lambda op, xs: [_inserted(xs[0].rank, op.get_attr("axis"))],
    "Pack": lambda op, xs: [_inserted(x.rank, op.get_attr("axis")) for x in xs],
    "Select": lambda _, xs: [_kept(x.rank) for x in xs],
    "Slice": _slice,
    "Split": lambda _, xs: [{}, _kept(xs[1].rank, _axes(xs[0], xs[1].rank))],
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Transpose": lambda _, xs: [{axis: i for i, axis in enumerate(_axes(xs[1], xs[0].rank))}],
    "Unpack": lambda op, xs: [_removed(xs[0].rank, [op.get_attr("axis") % xs[0].rank])],
}
