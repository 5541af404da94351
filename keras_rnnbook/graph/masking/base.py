"""What a mask rule is, and those for layers that need only their masks handed in and out."""

from collections.abc import Hashable
from functools import cached_property, reduce
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._compat import get_mask, replace_mask
from keras_rnnbook._types import Config, Mask, Tensors
from keras_rnnbook.graph.calls import Call, Signal, Signals, signals, substitute
from keras_rnnbook.graph.ids import assert_known_ids, checked_lookup, embedding_of
from keras_rnnbook.layers import patching
from keras_rnnbook.ops import masks

KEPT = "kept"  # of an output that has just the steps of the call's input
Training = bool | None


class MaskRule:
    """Makes the call as Keras would. Tensors go in and out flat, each with its mask attached."""

    per_step = False  # whether a step of its output depends on that step of its inputs alone
    checks_ids = True
    joins = False  # whether it pairs the steps of its sequences
    one_length = False  # whether it takes only sequences of the declared length

    def __init__(self, call: Call) -> None:
        self.call, self.operation = call, call.operation
        given = signals(call.kwargs.get("mask"))
        self.data = [i for i, x in enumerate(call.inputs) if x not in given]  # places of inputs

    def steps(self, output: Signal) -> Hashable:
        """How the output's steps come of the input's: `KEPT`, another label, or None for none."""
        return KEPT if len(output.shape) > 1 and output.shape[1] is None else None

    def sources(self, output: Signal) -> Signals:
        """The inputs whose steps the output has."""
        return [x for i, x in enumerate(self.call.inputs) if i in self.data and x.is_sequence]

    def joined(self) -> list[Signals]:
        """The sets of inputs whose steps it pairs."""
        return [self.sources(self.call.outputs[0])] if self.joins else []

    def strays(self, output: Signal) -> set[int]:
        """The axes, counted from the end, along which the output has steps that no mask covers."""
        return set()

    @property
    def searched(self) -> list[int]:
        """The places of the inputs in whose values it finds padding."""
        return []

    def find(self, xs: Tensors, place: int) -> tf.Tensor:
        raise NotImplementedError

    def checked(self, xs: Tensors) -> Tensors:
        """Its inputs, once any ids among them have proved to be known."""
        if not (embedding := embedding_of(self.operation)):
            return xs
        return [
            assert_known_ids(embedding, x) if i == self.data[0] else x for i, x in enumerate(xs)
        ]

    def __call__(self, xs: Tensors, training: Training) -> Tensors:
        masked = any(step_mask_of(xs[i]) is not None for i in self.data)
        ys = self.masked(xs, training) if masked else self.unmasked(xs, training)
        if self._is_penalised:
            for y in filter(tf.is_tensor, ys):
                penalty = patching.activity_penalty(self.operation, y)
                self.operation.add_loss(_compat.scale_activity_penalty(penalty, tf.shape(y)[0]))
        return ys

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        return self.run(xs, training)

    def unmasked(self, xs: Tensors, training: Training) -> Tensors:
        return self.run(xs, training)

    def run(self, xs: Tensors, training: Training, **options: Any) -> Tensors:
        args, kwargs = self.arguments(xs, training)
        if self.checks_ids and embedding_of(self.operation):
            return [checked_lookup(self.layer, args, kwargs | options)]
        return keras.tree.flatten(self.layer(*args, **kwargs | options))

    def arguments(self, xs: Tensors, training: Training) -> tuple[tuple[Any, ...], Config]:
        tensors = dict(zip(self.call.inputs, xs, strict=True))
        args, kwargs = substitute((self.call.args, self.call.kwargs), tensors.__getitem__)
        if (mode := self.mode(training)) is not None and self._takes_mode:
            kwargs["training"] = mode
        if tf.is_tensor(given := kwargs.get("mask")) and self.data:
            carried = get_mask(xs[self.data[0]])
            if carried is not None and carried.shape.rank == 2 < given.shape.rank:
                # Before 3.16 a graph holds Keras's own mask, which may still be one of words.
                given = given if given.shape[2:] == xs[0].shape[2:] else masks.to_step_mask(given)
            if carried is not None and carried.shape.is_compatible_with(given.shape):
                kwargs["mask"] = masks.intersect(tf.cast(given, tf.bool), carried)
        return args, kwargs

    def mask(self, xs: Tensors) -> Mask:
        """That of its first input, with any that the graph passes by `mask=`."""
        given = self.arguments(xs, None)[1].get("mask")
        given = tf.cast(given, tf.bool) if tf.is_tensor(given) else None
        return masks.intersect(get_mask(xs[self.data[0]]), given)

    def mode(self, training: Training) -> Training:
        """The graph may fix a layer's mode, as in `layer(x, training=False)`."""
        fixed = self.call.kwargs.get("training")
        overridden = training is not None and not _compat.GRAPHS_KEEP_TRAINING_ARGUMENT
        return training if fixed is None or overridden else fixed

    @cached_property
    def layer(self) -> Any:
        """What is called. Its activity penalty is left until its outputs have their masks."""
        if not isinstance(layer := self.operation, keras.Layer):
            return layer
        if self._is_penalised:
            layer = _compat.view_of(layer, activity_regularizer=None)
        return patching.patch_layer(layer)

    @cached_property
    def _is_penalised(self) -> bool:
        layer = self.operation
        return bool(getattr(layer, "activity_regularizer", None)) and patching.needs_patching(layer)

    @cached_property
    def _takes_mode(self) -> bool:
        layer = self.operation
        return isinstance(layer, keras.Layer) and "training" in _compat.call_parameters(layer)


class RecurrentRule(MaskRule):
    """A recurrent layer, ours or Keras's. Both skip masked steps, but Keras's drop the mask."""

    joins = True

    def steps(self, output: Signal) -> Hashable:
        sequence = self.operation.return_sequences and (
            output is self.call.outputs[0] or output.shape[:2] == self.call.outputs[0].shape[:2]
        )
        if not sequence or len(output.shape) != len(self.call.outputs[0].shape):
            return None
        return "reversed" if getattr(self.operation, "go_backwards", False) else KEPT

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        args, kwargs = self.arguments(xs, training)
        sequences = keras.tree.flatten(args[0] if args else kwargs["sequences"])
        given = [x for x in keras.tree.flatten((kwargs.get("mask"), args[2:3])) if x is not None]
        found = [
            *map(step_mask_of, sequences),
            *(masks.to_step_mask(tf.cast(x, tf.bool)) for x in given),
        ]
        mask = reduce(masks.intersect, found)
        ys = self.run(without_masks(xs), training, **{} if args[2:] else {"mask": mask})
        onward = {KEPT: mask, None: None}
        labels = map(self.steps, self.call.outputs)
        found = [onward[x] if x in onward else masks.reverse(mask) for x in labels]
        return list(map(replace_mask, ys, found))

    def unmasked(self, xs: Tensors, training: Training) -> Tensors:
        return (self.masked if signals(self.call.kwargs.get("mask")) else self.run)(xs, training)

    @cached_property
    def layer(self) -> Any:
        return _compat.mask_accepting_view(super().layer)


class FixedLengthRule(MaskRule):
    """It takes no unpadded sequence, so nothing says what it should give but Keras."""

    one_length = True


class RefusingRule(MaskRule):
    def __init__(self, call: Call, reason: str) -> None:
        super().__init__(call)
        self.reason = reason

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        raise refusal(self.call, self.reason)


def refusal(call: Call, reason: str) -> ValueError:
    return ValueError(
        f"Expected layers that can leave out masked steps. Received {call}, which {reason}. Or "
        "remove the mask, and give the model sequences of one length."
    )


def mask_of(x: tf.Tensor) -> Mask:
    """The attached mask, unless it is one of whole rows."""
    mask: Any = get_mask(x)
    return mask if tf.is_tensor(mask) and mask.shape.rank > 1 else None


def step_mask_of(x: tf.Tensor) -> Mask:
    return masks.to_step_mask(mask_of(x))


def without_masks(xs: Tensors) -> Tensors:
    return [replace_mask(x, None) for x in xs]


def zero_masked_steps(y: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Zeros at the masked steps. Its own mask stays."""
    blank = _compat.map_prediction(lambda x: masks.select(mask, x), y)
    return _compat.set_mask(blank, get_mask(y))
