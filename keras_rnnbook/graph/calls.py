"""The parts of a model's graph: signals, which are its tensors, and the calls that make them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Mask, Shape
from keras_rnnbook.graph.timing import Timing
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.time_distributed import is_time_distributed

# Returns the operation that runs in the place of a given one.
Substitution = Callable[[keras.Operation], keras.Operation]


@dataclass(eq=False, repr=False)
class Signal:
    """A tensor of the graph. A model that is nested twice has separate signals each time.

    `Graph` sets the first five attributes, and `CausalModel` fills in the rest.

    Attributes:
        name: The name of the input, or of the call that makes the signal.
        shape: The declared shape, with None for a free size.
        dtype: The name of the dtype.
        is_sequence: Whether axis 1 is time.
        consumers: The operations that read the signal.
        aligned_with: The input sequences whose time steps the signal has.
        depends_on: All the input sequences from which the signal is computed.
        first_phase: For an input, the number of phases that must end before it is read.
        timing: When the signal's time steps fall, relative to those of the inputs. Without a time
            axis, it is that of the step from which the signal is known, if it is a first step's.
    """

    name: str
    shape: Shape
    dtype: str
    is_sequence: bool = False
    consumers: list[keras.Operation] = field(default_factory=list)
    aligned_with: set["Signal"] = field(default_factory=set)
    depends_on: set["Signal"] = field(default_factory=set)
    first_phase: int = 0
    timing: Timing = field(default_factory=Timing)

    @property
    def phase(self) -> int:
        """The phase in which the signal is computed. A decoder's is one after its encoder's."""
        return max((x.first_phase for x in self.depends_on), default=0)

    @property
    def step_shape(self) -> Shape:
        """The shape without the batch axis, and without the time axis if there is one."""
        return self.shape[2:] if self.is_sequence else self.shape[1:]

    def spec(self, batch_size: int | None, length: int | None) -> tf.TensorSpec:
        """Return the signal's spec for a batch size and a chunk of `length` input steps."""
        steps = length and self.timing.chunk_steps(length)
        leading = (batch_size, steps) if self.is_sequence else (batch_size,)
        return tf.TensorSpec((*leading, *self.step_shape), self.dtype)


Signals = list[Signal]


@dataclass(eq=False)
class Call:
    """One call of a layer or of a `keras.ops` operation in a graph.

    Attributes:
        operation: What is called.
        name: A name that is unique within the graph.
        args: The positional arguments, with a `Signal` in the place of each tensor.
        kwargs: The keyword arguments, likewise.
        outputs: The signals that the call makes, flattened.
        owner: The model whose `call` method makes this call, if a user wrote that method.
        skips_padding: Whether the call is part of an `rb` model, which leaves out masked steps.
        expected_remainder: The input steps that a whole sequence is taken to have after its last
            whole hop, if the call must know that from the start.
    """

    operation: keras.Operation
    name: str
    args: tuple[Any, ...]
    kwargs: Config
    outputs: Signals
    owner: keras.Model | None = None
    skips_padding: bool = False
    expected_remainder: int = 0

    @property
    def inputs(self) -> Signals:
        """The signals among the arguments, flattened."""
        return signals((self.args, self.kwargs))

    @property
    def aligned_with(self) -> set[Signal]:
        """The input sequences whose time steps the call reads. Empty if it reads no sequence."""
        return {x for signal in self.inputs for x in signal.aligned_with}

    @property
    def timing(self) -> Timing:
        """The timing of the sequences that the call reads, once they have been aligned."""
        return next((x.timing for x in self.inputs if x.is_sequence), Timing())

    def __str__(self) -> str:
        place = f" in the `call` of {_checks.describe(self.owner)}" if self.owner else ""
        return _checks.describe(self.operation) + place


class SkipsPadding:
    """Marks the models that carry masks by the rules of `graph.masking`, and not as Keras does."""


class AttachMask:
    """The operation that stands for the `mask` argument in `nested_model(x, mask=mask)`."""

    name = "mask"

    def __call__(self, x: tf.Tensor, mask: Mask) -> tf.Tensor:
        return _compat.set_mask(keras.ops.copy(x), mask)


def signals(structure: object) -> Signals:
    """Return the signals in a nested structure, flattened."""
    return [x for x in keras.tree.flatten(structure) if isinstance(x, Signal)]


def substitute(structure: object, value_of: Callable[[Signal], object]) -> Any:
    """Return the structure with `value_of(signal)` in the place of each signal."""
    return keras.tree.map_structure(
        lambda x: value_of(x) if isinstance(x, Signal) else x, structure
    )


def unwrap(operation: keras.Operation) -> keras.Operation:
    """Return the layer inside a `TimeDistributed`, or any other operation as it is."""
    return operation.layer if is_time_distributed(operation) else operation


def vocabulary_size(signal: Signal) -> int | None:
    """Return how many different ids a signal may hold, or None if it feeds no embedding."""
    layers = map(unwrap, signal.consumers)
    sizes = [layer.input_dim for layer in layers if isinstance(layer, keras.layers.Embedding)]
    return min(sizes, default=None)


def padding_value(signal: Signal) -> float | None:
    """Return the value that marks a time step of the signal as padding, if a layer masks one."""
    for layer in signal.consumers:
        if isinstance(layer, MaskNaN):
            return float("nan")
        if isinstance(layer, keras.layers.Masking):
            return layer.mask_value
        if getattr(layer, "mask_zero", False):
            return 0
    return None


def match_names(given: Any, names: list[str], what: str) -> list[Any]:
    """Return one item for each name, from a dictionary, a list or a single item.

    Raises:
        ValueError: If the keys or the number of items do not match. The message calls the items
            `what`.
    """
    if isinstance(given, dict):
        if set(given) != set(names):
            raise ValueError(f"Expected {what} named {names}. Received: {list(given)}")
        return [given[name] for name in names]
    is_list = isinstance(given, list | tuple)
    if len(names) == 1:
        # A plain nested list is the data itself, while `[array]` lists one input.
        lists_one_array = is_list and len(given) == 1 and hasattr(given[0], "shape")
        return [given[0]] if lists_one_array else [given]
    if not is_list or len(given) != len(names):
        received = f"a list of {len(given)}" if is_list else f"one {type(given).__name__}"
        raise ValueError(f"Expected {len(names)} {what}, {names}. Received {received}.")
    return list(given)


def unique_names(structure: object, defaults: list[str]) -> list[str]:
    """Return a distinct name for each leaf: its key in a flat dictionary, or else its default."""
    if isinstance(structure, dict) and len(structure) == len(defaults):
        defaults = [str(path[0]) for path, _ in keras.tree.flatten_with_path(structure)]
    names: list[str] = []
    for name in defaults:
        names.append(_checks.unique_name(name, names))
    return names
