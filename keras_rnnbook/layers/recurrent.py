"""What every recurrent layer shares: masks, directions, states in and out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Mask, Nested, Shape, State
from keras_rnnbook.cells.base import output_state_index
from keras_rnnbook.cells.keras_adapter import has_custom_initial_state
from keras_rnnbook.engines import Context, UnrollResult, current_policy
from keras_rnnbook.layers.patching import patch_activity_penalty
from keras_rnnbook.layers.recurrence import Recurrence
from keras_rnnbook.layers.streamable import NotCausalError, Streamable
from keras_rnnbook.ops import masks, noise

# A layer, and what it does in the place of `Recurrent.call`.
_diverted: ContextVar[tuple[object, Any]] = ContextVar("diverted", default=(None, None))


class Recurrent(Streamable, keras.layers.Layer):
    """A layer that carries a state along sequences. A subclass says how, by its core."""

    def __init__(
        self,
        *,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        zero_output_for_mask: bool = False,
        unroll: bool = False,  # Accepted as in Keras. It changes no result, so it is ignored.
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.return_sequences = return_sequences
        self.return_state = return_state
        self.go_backwards = go_backwards
        self.stateful = stateful
        self.zero_output_for_mask = zero_output_for_mask
        self.supports_masking = True
        # Out of the layer's weights, as in Keras.
        self._held: _compat.Untracked[list[keras.Variable] | None] = _compat.Untracked(None)

    @property
    def states(self) -> list[keras.Variable] | None:
        """The variables in which a stateful layer keeps its state between batches."""
        return self._held.value

    def reset_state(self) -> None:
        """Sets a stateful layer's state to zero."""
        for variable in self.states or []:
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def build(self, sequences_shape: Shape, initial_state_shape: object = None) -> None:
        shape = self._checked_shape(sequences_shape)
        self._width = shape[-1]
        self._build(shape[-1])
        for part in _compat.sublayers(self, include_self=True):
            if isinstance(part, Recurrent):
                patch_activity_penalty(part)
        if self.stateful:
            if shape[0] is None:
                raise ValueError(
                    f"Expected a fixed batch size for the stateful {_checks.describe(self)}, as in "
                    f"`keras.Input(batch_shape=...)`; or use `rb.Stream`. Received shape {shape}."
                )
            self._held.value = [
                keras.Variable("zeros", (shape[0], size), self.variable_dtype, trainable=False)
                for size in self._core().state_sizes.values()
            ]
            for variable, piece in zip(self._held.value, self._start(shape[0]) or [], strict=False):
                variable.assign(piece)

    def call(
        self, sequences: Any, initial_state: Any = None, mask: Mask = None, training: Any = None
    ) -> Nested[tf.Tensor]:
        if (diverted := _diverted.get())[0] is self:
            return diverted[1](sequences, initial_state, mask)
        core, x = self._core(), self._joined(sequences)
        mask, batch, steps = self._checked_mask(sequences, mask, x), tf.shape(x)[0], tf.shape(x)[1]
        if initial_state is None:
            initial_state = self.states or self._start(batch)
        if initial_state is None:
            state = [tf.zeros((batch, n), x.dtype) for n in core.state_sizes.values()]
        else:
            state = self._checked_state(initial_state, x)
        if self.go_backwards:
            x, mask = masks.reverse(x), masks.reverse(mask)
        draws = noise.sample_noise(
            core.get_noise_sources(x.shape[-1]) if training else [], batch, steps
        )

        result = core.unroll(x, state, Context(mask, bool(training), draws), self.return_sequences)

        for variable, piece in zip(self.states or [], result.state, strict=False):
            variable.assign(tf.cast(piece, variable.dtype))
        begun = None if initial_state is None else tf.zeros([1], tf.bool)
        onward = None if _checks.is_user_defined(self.compute_mask) else mask
        return self._present(result, mask, begun, onward)

    def stream_state(self, input_shape: Shape, /, initial_state: object = None) -> dict[str, int]:
        """The layer's own pieces, and then what its flags need to carry from chunk to chunk."""
        for part in _compat.sublayers(self, include_self=True):
            if getattr(part, "go_backwards", False) or hasattr(part, "backward_layer"):
                raise NotCausalError(
                    f"{_checks.describe(part)} reads the future. Use a layer that runs forward "
                    "only, or train by BPTT and predict on whole sequences."
                )
        sizes = dict(self._core().state_sizes)
        if self._reads_out():
            sizes[_checks.unique_name("output", sizes)] = self._core().output_widths[0]
        if initial_state is not None or (self._has_own_start() and not self.stateful):
            sizes["started"] = 1  # Zero marks a row that has yet to take its initial state.
        return sizes

    def stream_call(
        self, sequences: tf.Tensor, state: State, context: Context, /, initial_state: object = None
    ) -> tuple[Nested[tf.Tensor], State]:
        x, mask = self._joined(sequences), context.mask
        state = [tf.cast(piece, x.dtype) for piece in state]
        if initial_state is None and not self.stateful:
            initial_state = self._start(tf.shape(x)[0])
        begun = state.pop()[:, 0] > 0 if initial_state is not None else None
        held = state.pop() if self._reads_out() else None
        if begun is not None:
            state = masks.select_state(begun, state, self._checked_state(initial_state, x))
        result = self._core().unroll(x, state, context, self.return_sequences)
        if held is not None and mask is not None:
            held = tf.cast(held, result.last.dtype)
            # A read-out cannot be had again from the state, so masked steps repeat the kept one.
            y, seen = result.outputs, masks.cumulative_lengths(mask) > 0
            y = masks.select(seen, y, held[:, None]) if self.return_sequences else y
            result = UnrollResult(y, masks.select(seen[:, -1], result.last, held), result.state)
        after = result.state + [result.last] * (held is not None)
        if begun is not None:
            after.append((begun | (masks.lengths(masks.materialize(mask, x)) > 0))[:, None])
        return self._present(result, mask, begun, None), after

    def compute_mask(self, inputs: tf.Tensor, previous_mask: Nested[Mask]) -> Nested[Mask]:
        given = [m for m in keras.tree.flatten(previous_mask) if m is not None]
        if not given or not self.return_sequences:
            return None
        mask = reduce(keras.ops.logical_and, given)
        mask = keras.ops.flip(mask, 1) if self.go_backwards else mask
        count = len(self._core().output_widths)
        return mask if count == 1 and not self.return_state else [mask] * count

    def compute_output_spec(self, sequences: object, initial_state: object = None, **_: Any) -> Any:
        if initial_state is not None:
            self._check_state_shapes(initial_state, self._checked_shape(_shapes(sequences))[0])
        return keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor(shape, self.compute_dtype),
            self.compute_output_shape(_shapes(sequences)),
        )

    def compute_output_shape(
        self, sequences_shape: Shape, initial_state_shape: Any = None
    ) -> Shape:
        batch, steps, _ = self._checked_shape(sequences_shape)
        leading = (batch, steps) if self.return_sequences else (batch,)
        shapes = [(*leading, width) for width in self._core().output_widths]
        if self.return_state:
            sizes = self._returned_state(list(self._core().state_sizes.values()))
            shapes += keras.tree.map_structure(lambda size: (batch, size), sizes)
        return shapes[0] if len(shapes) == 1 else tuple(shapes)

    def get_config(self) -> Config:
        flags = "return_sequences return_state go_backwards stateful zero_output_for_mask"
        return super().get_config() | {flag: getattr(self, flag) for flag in flags.split()}

    def _build(self, width: int) -> None:
        raise NotImplementedError

    def _core(self) -> Recurrence:
        raise NotImplementedError

    def _returned_state(self, pieces: list[Any]) -> list[Any]:
        return pieces

    def _has_own_start(self) -> bool:
        return any(
            has_custom_initial_state(cell) for cell, _ in self._core().get_cells(self._width)
        )

    def _start(self, rows: tf.Tensor | int) -> State | None:
        """The state before the first step, unless it is zero."""
        if not self._has_own_start():
            return None
        cells = self._core().get_cells(self._width)
        return [piece for cell, _ in cells for piece in cell.get_initial_state(rows)]

    def _reads_out(self) -> bool:
        return any(
            output_state_index(cell) is None for cell, _ in self._core().get_cells(self._width)
        )

    def _joined(self, sequences: Nested[tf.Tensor]) -> tf.Tensor:
        if isinstance(sequences, tf.RaggedTensor):
            raise ValueError(
                f"Expected dense sequences for {_checks.describe(self)}. Received a ragged "
                "tensor. Pad it with `rb.pad`, and mask with `MaskNaN` or `mask_zero=True`."
            )
        self._checked_shape(_shapes(sequences))
        return tf.concat([tf.cast(x, self.compute_dtype) for x in keras.tree.flatten(sequences)], 2)

    def _checked_mask(self, sequences: object, given: Nested[Mask], x: tf.Tensor) -> Mask:
        if given is None:  # Keras leaves it so when the call has a second tensor.
            given = keras.tree.map_structure(_compat.get_mask, sequences)
        mask = None
        for m in (m for m in keras.tree.flatten(given) if m is not None):
            if not x.shape[:2].is_compatible_with(m.shape):
                raise ValueError(
                    f"Expected a mask of shape (batch, time) = {tuple(x.shape[:2])} for "
                    f"{_checks.describe(self)}. Received shape {tuple(m.shape)}."
                )
            if not x.shape[:2].is_fully_defined():
                m = self._checked_later("mask", m, tf.shape(x)[:2])
            mask = masks.intersect(mask, tf.cast(m, tf.bool))
        return mask

    def _present(
        self, result: UnrollResult, mask: Mask, begun: Mask, onward: Mask
    ) -> Nested[tf.Tensor]:
        """Shapes a result as `call` returns it.

        As in Keras, a row's output is zero until its first valid step, whatever its initial
        state. `begun` says which rows have had one; None means that the state started at zero.
        `onward` is the mask for later layers.
        """
        outputs = tf.nest.flatten(result.outputs if self.return_sequences else result.last)
        shown = None
        if mask is not None and self.return_sequences and self.zero_output_for_mask:
            shown = mask
        elif mask is not None and begun is not None and self.return_sequences:
            shown = begun[:, None] | (masks.cumulative_lengths(mask) > 0)
        elif mask is not None and begun is not None:
            shown = begun | (masks.lengths(mask) > 0)
        outputs = [tf.cast(masks.select(shown, y), self.compute_dtype) for y in outputs]
        if self.return_sequences and self.supports_masking:
            outputs = [_compat.set_mask(y, onward) for y in outputs]
        if self.return_state:
            outputs += self._returned_state([tf.cast(x, self.compute_dtype) for x in result.state])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _checked_shape(self, shape: Shape) -> Shape:
        width = getattr(self, "_width", None)
        flat = all(n is None or isinstance(n, int) for n in shape)
        if not flat or len(shape) != 3 or shape[-1] is None or width not in (None, shape[-1]):
            hint = " For one feature, add an axis: `x[..., None]`." if len(shape) == 2 else ""
            raise ValueError(
                f"Expected sequences of shape (batch, time, {width or 'features'}) for "
                f"{_checks.describe(self)}. Received shape {tuple(shape)}.{hint if flat else ''}"
            )
        return tuple(shape)

    def _checked_state(self, state: object, x: tf.Tensor) -> State:
        self._check_state_shapes(state, x.shape[0])
        state = [tf.cast(tf.convert_to_tensor(p), x.dtype) for p in keras.tree.flatten(state)]
        if x.shape[0] is not None and all(piece.shape.is_fully_defined() for piece in state):
            return state
        pieces = zip(state, self._core().state_sizes.values(), strict=True)
        return [self._checked_later("state", p, [tf.shape(x)[0], size]) for p, size in pieces]

    def _checked_later(self, name: str, tensor: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
        """Holds a tensor to a shape that is known only at run time. It would be broadcast."""
        if current_policy().portable:
            return tensor
        checks = []
        if not _compat.inside_xla():  # XLA ignores assertions, but the reshape still fails.
            expected = f"Expected the {name} of {_checks.describe(self)} to have the shape"
            fits = tf.reduce_all(tf.shape(tensor) == shape)
            message = [expected, shape, "Received:", tf.shape(tensor)]
            checks.append(tf.raw_ops.Assert(condition=fits, data=message))
        with tf.control_dependencies(checks):
            return tf.ensure_shape(tf.reshape(tensor, shape), tensor.shape)

    def _check_state_shapes(self, state: object, batch: int | None) -> None:
        expected = {name: (batch, size) for name, size in self._core().state_sizes.items()}
        received = [tuple(piece.shape) for piece in keras.tree.flatten(state)]
        pairs = zip(map(tf.TensorShape, expected.values()), received, strict=False)
        if len(received) != len(expected) or not all(e.is_compatible_with(r) for e, r in pairs):
            advice = " A stateful layer needs the same batch size each time." * self.stateful
            raise ValueError(
                f"Expected the state of {_checks.describe(self)} to have the shapes {expected}. "
                f"Received shapes {received}.{advice}"
            )


@contextmanager
def redirect_call(layer: Recurrent | None, to: Callable[..., Nested[tf.Tensor]]) -> Iterator[None]:
    """Where a subclass calls `super().call`, it gets `to(sequences, initial_state, mask)`."""
    token = _diverted.set((layer, to))
    try:
        with _compat.inline_functions():
            yield
    finally:
        _diverted.reset(token)


def get_recurrence(layer: Recurrent) -> Recurrence:
    return layer._core()  # noqa: SLF001 (Not a method, so that it stays out of users' way.)


def shared_dtype(inner: keras.layers.Layer, kwargs: Config) -> Config:
    """A layer's arguments, with the dtype of the cell or layer that does its work."""
    given = keras.dtype_policies.get(kwargs.get("dtype") or inner.dtype_policy)
    if given.name != inner.dtype_policy.name:
        raise ValueError(
            f"Expected the dtype of {_checks.describe(inner)}, {inner.dtype_policy.name}; to "
            f"change it, pass `dtype=` there. Received: dtype={given.name}"
        )
    return kwargs | {"dtype": given}


def _shapes(sequences: object) -> Shape:
    return keras.tree.map_structure(lambda x: tuple(x.shape), sequences)
