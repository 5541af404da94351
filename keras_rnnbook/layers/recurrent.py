"""The base class of the recurrent layers, which handles Keras's flags, masks and states."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Mask, Nested, Shape, State
from keras_rnnbook.cells.base import Cell, output_state_index
from keras_rnnbook.cells.keras_adapter import has_custom_initial_state
from keras_rnnbook.engines import Context, UnrollResult
from keras_rnnbook.layers.arguments import check_state_shapes, resolve_mask, resolve_state
from keras_rnnbook.layers.patching import patch_activity_penalty
from keras_rnnbook.layers.recurrence import Recurrence
from keras_rnnbook.layers.streamable import NotCausalError, Streamable, StreamResult
from keras_rnnbook.ops import masks, sample_noise

# `redirect_call` sets this to a layer, and the function that replaces its `Recurrent.call`.
_redirection: ContextVar[tuple[object, Any]] = ContextVar("redirection", default=(None, None))


class Recurrent(Streamable, keras.layers.Layer):
    """A layer that carries a state along sequences. `rb.layers.RNN` documents its arguments.

    A subclass defines `_build_recurrence` and `_make_recurrence`, which say what it computes.
    """

    def __init__(
        self,
        *,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        zero_output_for_mask: bool = False,
        unroll: bool = False,  # Keras's layers take this. It changes no result.
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.return_sequences = return_sequences
        self.return_state = return_state
        self.go_backwards = go_backwards
        self.stateful = stateful
        self.zero_output_for_mask = zero_output_for_mask
        self.supports_masking = True
        # As in Keras, the state of a stateful layer is not among its weights.
        self._state_variables: _compat.Untracked[list[keras.Variable] | None]
        self._state_variables = _compat.Untracked(None)

    @property
    def states(self) -> list[keras.Variable] | None:
        """The variables `(batch, size)` that hold a built stateful layer's state, or else None."""
        return self._state_variables.value

    def reset_state(self) -> None:
        """Set the state of a stateful layer to zero. Any other layer is left as it is."""
        for variable in self.states or []:
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def build(self, sequences_shape: Shape, initial_state_shape: object = None) -> None:
        shape = self._parse_input_shape(sequences_shape)
        self._input_size = shape[-1]
        self._build_recurrence(self._input_size)
        for layer in _compat.sublayers(self, include_self=True):
            if isinstance(layer, Recurrent):
                patch_activity_penalty(layer)
        if self.stateful:
            self._build_state_variables(shape)

    def call(
        self,
        sequences: Nested[tf.Tensor],
        initial_state: Nested[tf.Tensor] | None = None,
        mask: Mask = None,
        training: bool | None = None,
    ) -> Nested[tf.Tensor]:
        """Run the layer over a batch of sequences.

        Args:
            sequences: `(batch, time, features)`.
            initial_state: One tensor `(batch, size)` for each state tensor. The default is zero,
                or for a stateful layer the state that the previous batch left.
            mask: A boolean `(batch, time)`. A time step at which it is False is skipped. The
                default is the Keras mask of `sequences`.
            training: Whether to apply dropout.

        Returns:
            The last valid output, `(batch, units)`, or with `return_sequences` all outputs,
            `(batch, time, units)`. With `return_state`, a tuple of that and each state tensor.

        Raises:
            ValueError: If an argument has the wrong shape, or the sequences are ragged.
        """
        redirected_layer, replacement = _redirection.get()
        if redirected_layer is self:
            return replacement(sequences, initial_state, mask)

        recurrence = self._make_recurrence()
        x = self._join_inputs(sequences)
        mask = resolve_mask(self, sequences, mask, x)
        batch_size = tf.shape(x)[0]
        steps = tf.shape(x)[1]
        if initial_state is None:
            initial_state = self.states or self._get_custom_initial_state(batch_size)
        if initial_state is None:
            state = [tf.zeros((batch_size, n), x.dtype) for n in recurrence.state_sizes.values()]
        else:
            state = resolve_state(self, recurrence.state_sizes, initial_state, x)
        if self.go_backwards:
            x = masks.reverse(x)
            mask = masks.reverse(mask)
        noise_sources = recurrence.get_noise_sources(x.shape[-1]) if training else []
        context = Context(mask, bool(training), sample_noise(noise_sources, batch_size, steps))

        result = recurrence.unroll(x, state, context, self.return_sequences)

        for variable, tensor in zip(self.states or [], result.state, strict=False):
            variable.assign(tf.cast(tensor, variable.dtype))
        started = None if initial_state is None else tf.zeros([1], tf.bool)
        # If a subclass computes its own mask, Keras attaches that one.
        output_mask = None if _checks.is_user_defined(self.compute_mask) else mask
        return self._format_result(result, mask, started, output_mask)

    def stream_state(self, input_shape: Shape, /, initial_state: object = None) -> dict[str, int]:
        """Declare the state that a stream carries for this layer.

        Args:
            input_shape: The shape of the sequences, `(batch, time, features)`.
            initial_state: The shapes of the initial state, if the model passes one.

        Returns:
            The width of each of the layer's state tensors, by name. A cell with a read-out adds
            "output", its latest output. An initial state adds the flag "started".

        Raises:
            NotCausalError: If any part of the layer reads backward in time.
        """
        for layer in _compat.sublayers(self, include_self=True):
            if getattr(layer, "go_backwards", False) or hasattr(layer, "backward_layer"):
                raise NotCausalError(
                    f"{_checks.describe(layer)} reads the future. Use a layer that runs forward "
                    "only, or train by BPTT and predict on whole sequences."
                )
        recurrence = self._make_recurrence()
        sizes = dict(recurrence.state_sizes)
        if self._has_read_out():
            sizes[_checks.unique_name("output", sizes)] = recurrence.output_widths[0]
        if initial_state is not None or (self._has_custom_initial_state() and not self.stateful):
            sizes["started"] = 1  # It is zero until the batch element has taken its initial state.
        return sizes

    def stream_call(
        self,
        sequences: Nested[tf.Tensor],
        state: State,
        context: Context,
        /,
        initial_state: Nested[tf.Tensor] | None = None,
    ) -> StreamResult:
        """Run the layer on the next chunk of its sequences, as `rb.Streamable` describes.

        Args:
            sequences: The chunk, `(batch, time, features)`.
            state: One tensor `(batch, size)` for each entry of `stream_state`.
            context: The chunk's mask, and the mode.
            initial_state: The state for batch elements that have had no valid time step yet.

        Returns:
            What `call` returns for these time steps, and the next state.
        """
        recurrence = self._make_recurrence()
        x = self._join_inputs(sequences)
        mask = context.mask
        state = [tf.cast(tensor, x.dtype) for tensor in state]
        if initial_state is None and not self.stateful:
            initial_state = self._get_custom_initial_state(tf.shape(x)[0])

        # Take off what `stream_state` has appended to the layer's own state.
        started = None if initial_state is None else state.pop()[:, 0] > 0
        previous_output = state.pop() if self._has_read_out() else None
        if started is not None:
            start = resolve_state(self, recurrence.state_sizes, initial_state, x)
            state = masks.select_state(started, state, start)

        result = recurrence.unroll(x, state, context, self.return_sequences)

        next_state = list(result.state)
        if previous_output is not None:
            result = self._repeat_previous_output(result, previous_output, mask)
            next_state.append(result.last)
        if started is not None:
            has_valid_step = masks.lengths(masks.materialize(mask, x)) > 0
            next_state.append((started | has_valid_step)[:, None])
        return self._format_result(result, mask, started, output_mask=None), next_state

    def compute_mask(self, inputs: tf.Tensor, previous_mask: Nested[Mask]) -> Nested[Mask]:
        input_masks = [mask for mask in keras.tree.flatten(previous_mask) if mask is not None]
        if not input_masks or not self.return_sequences:
            return None
        mask = reduce(keras.ops.logical_and, input_masks)
        if self.go_backwards:
            mask = keras.ops.flip(mask, 1)
        num_outputs = len(self._make_recurrence().output_widths)
        return mask if num_outputs == 1 and not self.return_state else [mask] * num_outputs

    def compute_output_spec(self, sequences: object, initial_state: object = None, **_: Any) -> Any:
        sequences_shape = _get_shapes(sequences)
        if initial_state is not None:
            batch_size = self._parse_input_shape(sequences_shape)[0]
            check_state_shapes(self, self._make_recurrence().state_sizes, initial_state, batch_size)
        return keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor(shape, self.compute_dtype),
            self.compute_output_shape(sequences_shape),
        )

    def compute_output_shape(
        self, sequences_shape: Shape, initial_state_shape: object = None
    ) -> Shape:
        batch_size, steps, _ = self._parse_input_shape(sequences_shape)
        recurrence = self._make_recurrence()
        leading_shape = (batch_size, steps) if self.return_sequences else (batch_size,)
        shapes = [(*leading_shape, width) for width in recurrence.output_widths]
        if self.return_state:
            sizes = self._nest_returned_state(list(recurrence.state_sizes.values()))
            shapes += keras.tree.map_structure(lambda size: (batch_size, size), sizes)
        return shapes[0] if len(shapes) == 1 else tuple(shapes)

    def get_config(self) -> Config:
        return super().get_config() | {
            "return_sequences": self.return_sequences,
            "return_state": self.return_state,
            "go_backwards": self.go_backwards,
            "stateful": self.stateful,
            "zero_output_for_mask": self.zero_output_for_mask,
        }

    def _build_recurrence(self, input_size: int) -> None:
        """Add the weights, for inputs of this width."""
        raise NotImplementedError

    def _make_recurrence(self) -> Recurrence:
        """Return what the layer computes, as its attributes stand now."""
        raise NotImplementedError

    def _nest_returned_state(self, state: list[Any]) -> list[Any]:
        """Nest the state tensors, or their sizes, as `return_state` gives them."""
        return state

    def _build_state_variables(self, input_shape: Shape) -> None:
        batch_size = input_shape[0]
        if batch_size is None:
            raise ValueError(
                f"Expected a fixed batch size for the stateful {_checks.describe(self)}, as in "
                f"`keras.Input(batch_shape=...)`; or use `rb.Stream`. Received shape {input_shape}."
            )
        variables = [
            keras.Variable("zeros", (batch_size, size), self.variable_dtype, trainable=False)
            for size in self._make_recurrence().state_sizes.values()
        ]
        self._state_variables.value = variables
        initial_state = self._get_custom_initial_state(batch_size)
        for variable, tensor in zip(variables, initial_state or [], strict=False):
            variable.assign(tensor)

    def _get_cells(self) -> list[Cell]:
        return [cell for cell, _ in self._make_recurrence().get_cells(self._input_size)]

    def _has_read_out(self) -> bool:
        return any(output_state_index(cell) is None for cell in self._get_cells())

    def _has_custom_initial_state(self) -> bool:
        return any(has_custom_initial_state(cell) for cell in self._get_cells())

    def _get_custom_initial_state(self, batch_size: tf.Tensor | int) -> State | None:
        """Return the state from which the cells start, or None if that is simply zero."""
        if not self._has_custom_initial_state():
            return None
        return [x for cell in self._get_cells() for x in cell.get_initial_state(batch_size)]

    def _parse_input_shape(self, shape: Shape) -> Shape:
        """Return `(batch, time, features)` as a tuple, after checking that it suits the layer."""
        built_size = getattr(self, "_input_size", None)
        is_one_shape = all(size is None or isinstance(size, int) for size in shape)
        has_features = is_one_shape and len(shape) == 3 and shape[-1] is not None
        if has_features and built_size in (None, shape[-1]):
            return tuple(shape)
        hint = ""
        if is_one_shape and len(shape) == 2:
            hint = " For one feature, add an axis: `x[..., None]`."
        raise ValueError(
            f"Expected sequences of shape (batch, time, {built_size or 'features'}) for "
            f"{_checks.describe(self)}. Received shape {tuple(shape)}.{hint}"
        )

    def _join_inputs(self, sequences: Nested[tf.Tensor]) -> tf.Tensor:
        """Check the input, and join it along its features if it is several, as a NARX's can be."""
        if isinstance(sequences, tf.RaggedTensor):
            raise ValueError(
                f"Expected dense sequences for {_checks.describe(self)}. Received a ragged "
                "tensor. Pad it with `rb.pad`, and mask with `MaskNaN` or `mask_zero=True`."
            )
        self._parse_input_shape(_get_shapes(sequences))
        return tf.concat([tf.cast(x, self.compute_dtype) for x in keras.tree.flatten(sequences)], 2)

    def _repeat_previous_output(
        self, result: UnrollResult, previous_output: tf.Tensor, mask: Mask
    ) -> UnrollResult:
        """Repeat the previous chunk's output up to each batch element's first valid time step.

        The output of a read-out cannot be computed again from the state alone.
        """
        if mask is None:
            return result
        previous_output = tf.cast(previous_output, result.last.dtype)
        has_new_output = masks.cumulative_lengths(mask) > 0
        outputs = result.outputs
        if self.return_sequences:
            outputs = masks.select(has_new_output, outputs, previous_output[:, None])
        last = masks.select(has_new_output[:, -1], result.last, previous_output)
        return UnrollResult(outputs, last, result.state)

    def _format_result(
        self, result: UnrollResult, mask: Mask, started: Mask, output_mask: Mask
    ) -> Nested[tf.Tensor]:
        """Return a result as `call` does, with `output_mask` attached for later layers."""
        keep = self._find_nonzero_outputs(mask, started)
        outputs = tf.nest.flatten(result.outputs if self.return_sequences else result.last)
        outputs = [tf.cast(masks.select(keep, y), self.compute_dtype) for y in outputs]
        if self.return_sequences and self.supports_masking:
            outputs = [_compat.set_mask(y, output_mask) for y in outputs]
        if self.return_state:
            state = [tf.cast(tensor, self.compute_dtype) for tensor in result.state]
            outputs += self._nest_returned_state(state)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _find_nonzero_outputs(self, mask: Mask, started: Mask) -> Mask:
        """Return a mask of the outputs to keep. The others are set to zero.

        As in Keras, a batch element's output is zero until its first valid time step, whatever its
        initial state. `started`, `(batch,)`, says which had one in an earlier chunk. It is None if
        the state began at zero, in which case those outputs are zero already.
        """
        if mask is None:
            return None
        if self.return_sequences and self.zero_output_for_mask:
            return mask
        if started is None:
            return None
        if self.return_sequences:
            return started[:, None] | (masks.cumulative_lengths(mask) > 0)
        return started | (masks.lengths(mask) > 0)


@contextmanager
def redirect_call(layer: Recurrent | None, to: Callable[..., Nested[tf.Tensor]]) -> Iterator[None]:
    """Make `super().call` in the layer's own `call` run `to(sequences, initial_state, mask)`."""
    token = _redirection.set((layer, to))
    try:
        with _compat.inline_functions():
            yield
    finally:
        _redirection.reset(token)


def get_recurrence(layer: Recurrent) -> Recurrence:
    """Return what a layer computes. It is a function, to stay out of the public interface."""
    return layer._make_recurrence()  # noqa: SLF001


def with_dtype_of(inner: keras.layers.Layer, kwargs: Config) -> Config:
    """Return a layer's `kwargs`, with the dtype of the cell or layer that does its work."""
    policy = keras.dtype_policies.get(kwargs.get("dtype") or inner.dtype_policy)
    if policy.name != inner.dtype_policy.name:
        raise ValueError(
            f"Expected the dtype of {_checks.describe(inner)}, {inner.dtype_policy.name}; to "
            f"change it, pass `dtype=` there. Received: dtype={policy.name}"
        )
    return kwargs | {"dtype": policy}


def _get_shapes(sequences: object) -> Shape:
    return keras.tree.map_structure(lambda x: tuple(x.shape), sequences)
