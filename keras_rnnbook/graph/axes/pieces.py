"""Takes a user's `call` apart into calls that stream, where as a whole it reads no fixed window.

A transposed convolution pads its own input, which a stream can do only at the start of a call. So
the `call` runs on symbolic tensors, which also stand for its weights and pass through `tf.*`
functions. Each operation on the data then becomes a layer that holds the weights it reads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Config


class TensorFlowFunction(keras.Operation):
    """A `tf.*` function as an operation of a Keras graph."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(name=_numbered(function.__name__))
        self.function = function

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class OneOutput(keras.Layer):
    """Makes a call for just one of its outputs, as the rule for a window gives only one."""

    def __init__(self, operation: keras.Operation, index: int) -> None:
        super().__init__(name=operation.name, autocast=False)
        self.operation = operation
        self.index = index

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return keras.tree.flatten(self.operation(x))[self.index]


class _Weight(keras.Operation):
    """Stands for a weight. It takes an input only because each node of a graph needs one."""

    def __init__(self, variable: keras.Variable, dtype: str) -> None:
        super().__init__()
        self.variable = variable
        self._dtype = dtype if tf.as_dtype(variable.dtype).is_floating else variable.dtype

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.variable.shape, self._dtype)

    def call(self, x: Any) -> tf.Tensor:
        return tf.cast(keras.ops.convert_to_tensor(self.variable), self._dtype)


@dataclass(eq=False)
class _Recipe:
    """How to make a call whose arguments are constants, other recipes, or the data."""

    operation: keras.Operation
    arguments: tuple[Any, Config]
    output: int = 0

    def run(self, *data: tf.Tensor) -> Any:
        """Return all outputs, with `data` in the places of the symbolic tensors."""
        remaining = iter(data)

        def value(x: Any) -> Any:
            return next(remaining) if isinstance(x, keras.KerasTensor) else _value_of(x)

        args, kwargs = keras.tree.map_structure(value, self.arguments)
        return self.operation.call(*args, **kwargs)

    def constants(self) -> list[Any]:
        """Return the other arguments of this call, and of those that lead to it."""
        flat = keras.tree.flatten(self.arguments)
        return [y for x in flat for y in (x.constants() if isinstance(x, _Recipe) else [x])]

    def variables(self) -> list[keras.Variable]:
        """Return the weights that the call reads."""
        if isinstance(self.operation, _Weight):
            return [self.operation.variable]
        inner = [x for x in keras.tree.flatten(self.arguments) if isinstance(x, _Recipe)]
        return [variable for x in inner for variable in x.variables()]


class Piece(keras.Layer):
    """One operation on the data, with all the work on weights that leads to its other arguments."""

    def __init__(self, recipe: _Recipe, dtype: Any) -> None:
        super().__init__(name=recipe.operation.name, dtype=dtype, autocast=False)
        self.recipe = recipe
        self.read_weights = recipe.variables()

    @property
    def constants(self) -> list[Any]:
        """The arguments that are fixed in the piece."""
        return self.recipe.constants()

    def call(self, inputs: Any) -> Any:
        return self.recipe.run(*keras.tree.flatten(inputs))


class TransposedPiece(Piece):
    """A transposed convolution, with the attributes by which the stock layer's rule reads it."""

    use_bias = False

    def __init__(self, recipe: _Recipe, dtype: Any, kernel_shape: tuple[int, ...]) -> None:
        super().__init__(recipe, dtype)
        self.kernel_size = tuple(kernel_shape[:-2])
        self.filters = kernel_shape[-2]
        self.activation = keras.activations.linear
        for name in "strides", "dilation_rate":
            sizes = keras.tree.flatten(getattr(recipe.operation, name))
            setattr(self, name, tuple(sizes * (len(self.kernel_size) // len(sizes))))

    @property
    def kernel(self) -> tf.Tensor:
        """The kernel, as the user's code computes it."""
        return _value_of(self.recipe.arguments[0][1])

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        kernel = keras.KerasTensor((*self.kernel_size, self.filters, input_shape[-1]))
        spec = self.recipe.operation.compute_output_spec(keras.KerasTensor(input_shape), kernel)
        return tuple(spec.shape)


def graph_in_pieces(layer: keras.Layer, inputs: Any, options: Config) -> keras.Model:
    """Return the graph of a layer's `call`, which may use weights and `tf.*` functions."""
    first = keras.tree.flatten(inputs)[0]
    stand_ins = {
        name: _Weight(x, layer.compute_dtype)(first)
        for name, x in vars(layer).items()
        if isinstance(x, keras.Variable)
    }
    with _compat.symbolic_tensorflow(TensorFlowFunction):
        outputs = _compat.rebound_view(layer, **stand_ins).call(inputs, **options)
    new: dict[int, Any] = {}

    def renewed(structure: Any) -> Any:
        return keras.tree.map_structure(lambda x: new.get(id(x), x), structure)

    for node in _compat.nodes(_compat.Functional(inputs, outputs)):
        results = _call_again(node, renewed((node.args, node.kwargs)), layer)
        new.update(zip(map(id, node.outputs), keras.tree.flatten(results), strict=True))
    return _compat.Functional(inputs, renewed(outputs), name=layer.name)


def _call_again(node: _compat.Node, arguments: tuple[Any, Config], owner: keras.Layer) -> Any:
    """Return a node's outputs: recipes if they come from weights alone, and else new tensors."""
    operation = node.operation
    if isinstance(operation, _Weight):
        return _Recipe(operation, ((None,), {}))
    args, kwargs = arguments
    flat = keras.tree.flatten(arguments)
    data = [x for x in flat if isinstance(x, keras.KerasTensor)]
    reads_weights = any(isinstance(x, _Recipe) for x in flat)
    if reads_weights and isinstance(operation, keras.Layer):
        raise TypeError("it passes a weight to another layer")
    if not data:
        return [_Recipe(operation, arguments, i) for i in range(len(node.outputs))]
    if piece := transposed_piece(node, arguments, owner.dtype_policy):
        return piece(args[0])
    if reads_weights:
        piece = Piece(_Recipe(operation, arguments), owner.dtype_policy)
        return piece(data if len(data) > 1 else data[0])
    return operation(*args, **kwargs)


def transposed_piece(node: _compat.Node, arguments: tuple[Any, Config], dtype: Any) -> Piece | None:
    """Return the piece for `keras.ops.conv_transpose`, unless its kernel comes from the data."""
    operation, (args, _) = node.operation, arguments
    if isinstance(operation, keras.Layer) or type(operation).__name__ != "ConvTranspose":
        return None
    if len(args) != 2 or operation.data_format != "channels_last":
        return None
    x, kernel = args
    if isinstance(x, keras.KerasTensor) and isinstance(kernel, _Recipe | np.ndarray | tf.Tensor):
        return TransposedPiece(_Recipe(operation, arguments), dtype, tuple(node.args[1].shape))
    return None


def _value_of(x: Any) -> Any:
    return keras.tree.flatten(x.run())[x.output] if isinstance(x, _Recipe) else x


def _numbered(name: str) -> str:
    return f"{name}_{keras.backend.get_uid(name)}"
