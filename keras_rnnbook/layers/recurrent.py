"""What every recurrent layer shares: masks, directions, states in and out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _keras
from keras_rnnbook._holders import Untracked
from keras_rnnbook.ops import masks, modes, noise
from keras_rnnbook.ops.noise import Draws, Noise
from keras_rnnbook.ops.tensors import Tensors


@dataclass(frozen=True)
class Run:
    """The conditions of one run over some sequences.

    Attributes:
        every_step: Whether all outputs are wanted, or only the last.
        observer: Is shown each cell's transition, when the sequences have a single step.
    """

    mask: tf.Tensor | None
    draws: Draws
    training: bool
    every_step: bool
    observer: Callable[[Any], None] | None = None


class Advanced(NamedTuple):
    outputs: Any  # (batch, time, units), held across masked steps; None unless `every_step`
    last: Any  # (batch, units), after the last valid step
    state: Tensors


class Recurrent(keras.layers.Layer):
    """A layer that carries a state along sequences. A subclass says how, in `_advance`."""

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
        self._held: Untracked[list[keras.Variable] | None] = Untracked(None)

    @property
    def states(self) -> list[keras.Variable] | None:
        """The variables in which a stateful layer keeps its state between batches."""
        return self._held.value

    def reset_state(self) -> None:
        """Sets a stateful layer's state to zero."""
        for variable in self.states or []:
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    reset_states = reset_state

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        shape = self._checked_shape(sequences_shape)
        self._width = shape[-1]
        self._build(shape[-1])
        if self.stateful:
            if shape[0] is None:
                raise ValueError(
                    f"Expected a fixed batch size for the stateful {_checks.describe(self)}, as in "
                    f"`keras.Input(batch_shape=...)`; or use `rb.Stream`. Received shape {shape}."
                )
            self._held.value = [
                keras.Variable("zeros", (shape[0], size), self.variable_dtype, trainable=False)
                for size in self._state_sizes().values()
            ]

    def call(
        self, sequences: Any, initial_state: Any = None, mask: Any = None, training: Any = None
    ) -> Any:
        x, mask = self._sequence_and_mask(sequences, mask)
        batch, steps = tf.shape(x)[0], tf.shape(x)[1]
        if initial_state is None:
            initial_state = self.states
        if initial_state is None:
            state = [tf.zeros((batch, n), x.dtype) for n in self._state_sizes().values()]
        else:
            state = self._checked_state(initial_state, x)
        if self.go_backwards:
            x, mask = masks.reverse(x), masks.reverse(mask)
        draws = noise.draw(self._noises(x.shape[-1]) if training else [], batch, steps)

        result = self._advance(x, state, Run(mask, draws, bool(training), self.return_sequences))

        for variable, piece in zip(self.states or [], result.state, strict=False):
            variable.assign(tf.cast(piece, variable.dtype))
        begun = None if initial_state is None else tf.zeros([1], tf.bool)
        return self._present(result, mask, begun, mask)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        given = [m for m in keras.tree.flatten(previous_mask) if m is not None]
        if not given or not self.return_sequences:
            return None
        mask = reduce(keras.ops.logical_and, given)
        mask = keras.ops.flip(mask, 1) if self.go_backwards else mask
        count = len(self._output_widths())
        return mask if count == 1 and not self.return_state else [mask] * count

    def compute_output_spec(self, sequences: Any, initial_state: Any = None, **kwargs: Any) -> Any:
        if initial_state is not None:
            self._check_state_shapes(initial_state, self._checked_shape(_shapes(sequences))[0])
        return keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor(shape, self.compute_dtype),
            self.compute_output_shape(_shapes(sequences)),
        )

    def compute_output_shape(self, sequences_shape: Any, initial_state_shape: Any = None) -> Any:
        batch, steps, _ = self._checked_shape(sequences_shape)
        leading = (batch, steps) if self.return_sequences else (batch,)
        shapes = [(*leading, width) for width in self._output_widths()]
        if self.return_state:
            shapes += [(batch, size) for size in self._state_sizes().values()]
        return shapes[0] if len(shapes) == 1 else tuple(shapes)

    def get_config(self) -> dict[str, Any]:
        flags = "return_sequences return_state go_backwards stateful zero_output_for_mask"
        return super().get_config() | {flag: getattr(self, flag) for flag in flags.split()}

    # What a subclass defines.

    def _build(self, width: int) -> None:
        raise NotImplementedError

    def _state_sizes(self) -> dict[str, int]:
        raise NotImplementedError

    def _output_widths(self) -> list[int]:
        raise NotImplementedError

    def _noises(self, width: int) -> list[Noise]:
        raise NotImplementedError

    def _advance(self, x: tf.Tensor, state: Tensors, run: Run) -> Advanced:
        """Runs forward in time from `state`. It ignores the layer's flags."""
        raise NotImplementedError

    # The steps of `call`, which the state-passing form shares.

    def _sequence_and_mask(self, sequences: Any, mask: Any) -> tuple[tf.Tensor, tf.Tensor | None]:
        if isinstance(sequences, tf.RaggedTensor):
            raise ValueError(
                f"Expected dense sequences for {_checks.describe(self)}. Received a ragged "
                "tensor. Pad it with `rb.pad`, and mask with `MaskNaN` or `mask_zero=True`."
            )
        self._checked_shape(_shapes(sequences))
        parts = keras.tree.flatten(sequences)
        # Keras leaves `mask` unfilled when the call has a second tensor, such as `initial_state`.
        given = keras.tree.flatten(mask) if mask is not None else map(_keras.get_mask, parts)
        x, mask = tf.concat([tf.cast(part, self.compute_dtype) for part in parts], 2), None
        for m in (m for m in given if m is not None):
            if not x.shape[:2].is_compatible_with(m.shape):
                raise ValueError(
                    f"Expected a mask of shape (batch, time) = {tuple(x.shape[:2])} for "
                    f"{_checks.describe(self)}. Received shape {tuple(m.shape)}."
                )
            if not x.shape[:2].is_fully_defined():
                m = self._checked_later("mask", m, tf.shape(x)[:2])
            mask = masks.both(mask, tf.cast(m, tf.bool))
        return x, mask

    def _present(
        self,
        result: Advanced,
        mask: tf.Tensor | None,
        begun: tf.Tensor | None,
        passed_on: tf.Tensor | None,
    ) -> Any:
        """Shapes a result as `call` returns it.

        As in Keras, a row's output is zero until its first valid step, whatever its initial
        state. `begun` says which rows have had one; None means that the state started at zero.
        `passed_on` is the mask for later layers, which must not get one that the model lacks.
        """
        outputs = tf.nest.flatten(result.outputs if self.return_sequences else result.last)
        shown = None
        if mask is not None and self.return_sequences and self.zero_output_for_mask:
            shown = mask
        elif mask is not None and begun is not None and self.return_sequences:
            shown = begun[:, None] | (masks.counts(mask) > 0)
        elif mask is not None and begun is not None:
            shown = begun | (masks.lengths(mask) > 0)
        outputs = [tf.cast(masks.select(shown, y), self.compute_dtype) for y in outputs]
        if self.return_sequences and self.supports_masking:
            outputs = [_keras.set_mask(y, passed_on) for y in outputs]
        if self.return_state:
            outputs += [tf.cast(piece, self.compute_dtype) for piece in result.state]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _checked_shape(self, shape: Any) -> tuple[Any, Any, int]:
        width = getattr(self, "_width", None)
        flat = all(n is None or isinstance(n, int) for n in shape)
        if not flat or len(shape) != 3 or shape[-1] is None or width not in (None, shape[-1]):
            hint = " For one feature, add an axis: `x[..., None]`." if len(shape) == 2 else ""
            raise ValueError(
                f"Expected sequences of shape (batch, time, {width or 'features'}) for "
                f"{_checks.describe(self)}. Received shape {tuple(shape)}.{hint if flat else ''}"
            )
        return tuple(shape)

    def _checked_state(self, state: Any, x: tf.Tensor) -> Tensors:
        self._check_state_shapes(state, x.shape[0])
        state = [tf.cast(tf.convert_to_tensor(p), x.dtype) for p in keras.tree.flatten(state)]
        if x.shape[0] is not None and all(piece.shape.is_fully_defined() for piece in state):
            return state
        pieces = zip(state, self._state_sizes().values(), strict=True)
        return [self._checked_later("state", p, [tf.shape(x)[0], size]) for p, size in pieces]

    def _checked_later(self, name: str, tensor: tf.Tensor, shape: Any) -> tf.Tensor:
        """Holds a tensor to a shape that is known only at run time. It would be broadcast."""
        if modes.lowering():
            return tensor
        checks = []
        if not modes.inside_xla():  # XLA ignores assertions, but the reshape still fails.
            expected = f"Expected the {name} of {_checks.describe(self)} to have the shape"
            fits = tf.reduce_all(tf.shape(tensor) == shape)
            message = [expected, shape, "Received:", tf.shape(tensor)]
            checks.append(tf.raw_ops.Assert(condition=fits, data=message))
        with tf.control_dependencies(checks):
            return tf.ensure_shape(tf.reshape(tensor, shape), tensor.shape)

    def _check_state_shapes(self, state: Any, batch: int | None) -> None:
        expected = {name: (batch, size) for name, size in self._state_sizes().items()}
        received = [tuple(piece.shape) for piece in keras.tree.flatten(state)]
        if len(received) != len(expected) or not all(
            tf.TensorShape(e).is_compatible_with(r)
            for e, r in zip(expected.values(), received, strict=True)
        ):
            advice = " A stateful layer needs the same batch size each time." * self.stateful
            raise ValueError(
                f"Expected the state of {_checks.describe(self)} to have the shapes {expected}. "
                f"Received shapes {received}.{advice}"
            )


def shared_dtype(inner: keras.layers.Layer, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A layer's arguments, with the dtype of the cell or layer that does its work."""
    given = keras.dtype_policies.get(kwargs.get("dtype") or inner.dtype_policy)
    if given.name != inner.dtype_policy.name:
        raise ValueError(
            f"Expected the dtype of {_checks.describe(inner)}, {inner.dtype_policy.name}; to "
            f"change it, pass `dtype=` there. Received: dtype={given.name}"
        )
    return kwargs | {"dtype": given}


def _shapes(sequences: Any) -> Any:
    return keras.tree.map_structure(lambda x: tuple(x.shape), sequences)
