"""The rules for calls that need no more than their masks handed in and out."""

from collections.abc import Hashable
from functools import cached_property, reduce
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, trials
from keras_rnnbook._compat import get_mask, under_mask
from keras_rnnbook._types import Config, Mask, Tensors
from keras_rnnbook.graph.calls import AttachMask, Call, Signal, Signals, signals, substitute
from keras_rnnbook.graph.ids import checked, checked_lookup, embedding_of
from keras_rnnbook.layers import mending, time_distributed
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.ops import masks

KEPT = "kept"  # of an output that has just the steps of the call's input
Training = bool | None
# At zero these have no finite value, or no finite gradient.
_SINGULAR = """
    Arctan2 Divide Log Log10 Log1p Log2 Mod Norm Normalize Power Reciprocal Rsqrt Sqrt Std
    TrueDivide
"""
_MERGES = ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract")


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
        return [x for i, x in enumerate(self.call.inputs) if i in self.data and x.timed]

    def joined(self) -> list[Signals]:
        """The sets of inputs whose steps it pairs."""
        return [self.sources(self.call.outputs[0])] if self.joins else []

    def strays(self, output: Signal) -> bool:
        """Whether the output has an input's steps along a later axis, which no mask covers."""
        return False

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
        return [checked(embedding, x) if i == self.data[0] else x for i, x in enumerate(xs)]

    def __call__(self, xs: Tensors, training: Training) -> Tensors:
        masked = any(steps_of(xs[i]) is not None for i in self.data)
        ys = self.masked(xs, training) if masked else self.unmasked(xs, training)
        if self._is_penalised:
            for y in filter(tf.is_tensor, ys):
                penalty = mending.penalty(self.operation, y)
                self.operation.add_loss(_compat.per_row(penalty, tf.shape(y)[0]))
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
                given = given if given.shape[2:] == xs[0].shape[2:] else masks.of_steps(given)
            if carried is not None and carried.shape.is_compatible_with(given.shape):
                kwargs["mask"] = masks.both(tf.cast(given, tf.bool), carried)
        return args, kwargs

    def mask(self, xs: Tensors) -> Mask:
        """That of its first input, with any that the graph passes by `mask=`."""
        given = self.arguments(xs, None)[1].get("mask")
        given = tf.cast(given, tf.bool) if tf.is_tensor(given) else None
        return masks.both(get_mask(xs[self.data[0]]), given)

    def mode(self, training: Training) -> Training:
        """The graph may fix a layer's mode, as in `layer(x, training=False)`."""
        fixed = self.call.kwargs.get("training")
        return training if fixed is None else fixed

    @cached_property
    def layer(self) -> Any:
        """What is called. Its activity penalty is left until its outputs have their masks."""
        if not isinstance(layer := self.operation, keras.Layer):
            return layer
        if self._is_penalised:
            layer = _compat.view_of(layer, activity_regularizer=None)
        return mending.mended(layer)

    @cached_property
    def _is_penalised(self) -> bool:
        layer = self.operation
        return bool(getattr(layer, "activity_regularizer", None)) and mending.needs_mending(layer)

    @cached_property
    def _takes_mode(self) -> bool:
        layer = self.operation
        return isinstance(layer, keras.Layer) and "training" in _compat.parameters(layer)


class PerStep(MaskRule):
    """Treats each step alone, so its output has the mask of its inputs."""

    per_step = joins = True

    def steps(self, output: Signal) -> Hashable:
        return KEPT

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        # Beside a longer sequence, an axis of one step is only there to broadcast.
        single = self.call.outputs[0].shape[1:2] == (1,)
        shown = [i for i in self.data if single or self.call.inputs[i].shape[1:2] != (1,)]
        carried = [mask_of(xs[i]) for i in shown]
        if (mask := reduce(masks.either, carried, None)) is None:
            return self.run(bare(xs), training)
        if self._is_singular:
            xs = with_stand_ins(xs, self.data, mask, training)
        ys = self._outputs(xs, carried, training)
        fitting = [fitted(mask, xs[self.data[0]], y) for y in ys]
        if self._is_singular:
            ys = list(map(blanked, ys, fitting))
        if self._makes_masks:
            fitting = list(map(masks.both, fitting, map(get_mask, ys)))
        return list(map(under_mask, ys, fitting))

    def _outputs(self, xs: Tensors, carried: list[Mask], training: Training) -> Tensors:
        layer = self.operation
        if type(layer) is keras.layers.BatchNormalization and layer.trainable:
            if self.mode(training):
                return [normalized(self.layer, xs[self.data[0]], self.mask(xs))]
        elif type(layer).__name__ in _MERGES and isinstance(layer, keras.Layer):
            # Where just one of two masked sequences has a step, Keras gives that step.
            if len(set(map(id, carried))) > 1 and not any(x is None for x in carried):
                return self.run(xs, training)
        elif self._reads_masks or len(self.data) < len(xs):
            return self.run(xs, training)
        return self.run(bare(xs), training)

    @cached_property
    def _reads_masks(self) -> bool:
        own = isinstance(self.layer, keras.Layer) and self.layer.supports_masking
        wraps = time_distributed.is_time_distributed(self.operation)
        return own and (wraps or _checks.is_users(type(self.operation)))

    @cached_property
    def _makes_masks(self) -> bool:
        return self._reads_masks or isinstance(self.operation, AttachMask | keras.layers.Embedding)

    @cached_property
    def _is_singular(self) -> bool:
        if not isinstance(self.operation, keras.Layer):
            return type(self.operation).__name__ in _SINGULAR.split()
        activations = [getattr(x, "activation", None) for x in trials.layers_of(self.operation)]
        modules = [str(getattr(x, "__module__", "")) for x in filter(None, activations)]
        return trials.holds_users_code(self.operation) or not all(
            "activation" in x for x in modules
        )


class Masker(PerStep):
    """`MaskNaN`, `Masking` or an embedding with `mask_zero`: it finds padding by its value."""

    @property
    def searched(self) -> list[int]:
        return self.data[:1]

    def sources(self, output: Signal) -> Signals:
        return [self.call.inputs[self.data[0]]]

    def find(self, xs: Tensors, place: int) -> tf.Tensor:
        return unpadded(embedding_of(self.operation) or self.operation, xs[place])

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        mask = masks.both(self.mask(xs), self.find(xs, self.data[0]))
        if embedding_of(self.operation):
            ids = masks.select(get_mask(xs[self.data[0]]), xs[self.data[0]])
            return [under_mask(self.run([ids, *xs[1:]], training)[0], mask)]
        self.operation.compute_output_shape(xs[self.data[0]].shape)
        y = tf.cast(xs[self.data[0]], self.call.outputs[0].dtype)
        return [_compat.set_mask(masks.select(mask, y), mask)]

    unmasked = masked


class Recurrence(MaskRule):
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
        found = [*map(steps_of, sequences), *(masks.of_steps(tf.cast(x, tf.bool)) for x in given)]
        mask = reduce(masks.both, found)
        ys = self.run(bare(xs), training, **{} if args[2:] else {"mask": mask})
        onward = {KEPT: mask, None: None}
        labels = map(self.steps, self.call.outputs)
        found = [onward[x] if x in onward else masks.reverse(mask) for x in labels]
        return list(map(under_mask, ys, found))

    def unmasked(self, xs: Tensors, training: Training) -> Tensors:
        return (self.masked if signals(self.call.kwargs.get("mask")) else self.run)(xs, training)

    @cached_property
    def layer(self) -> Any:
        return _compat.with_masks(super().layer)


class Attending(MaskRule):
    """Keras's attention layers, which read the masks of queries and values themselves."""

    def steps(self, output: Signal) -> Hashable:
        return KEPT if output is self.call.outputs[0] else None

    def sources(self, output: Signal) -> Signals:
        args, kwargs = self.call.args, self.call.kwargs
        return signals(args[:1] or kwargs.get("query") or kwargs["inputs"])[:1]

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        (query,) = self.sources(self.call.outputs[0])
        mask = steps_of(xs[self.call.inputs.index(query)])
        # Keras takes the masks off the tensors that it is given.
        y, *scores = self.run([_compat.set_mask(tf.identity(x), steps_of(x)) for x in xs], training)
        return [under_mask(y, mask), *scores]


class OneLength(MaskRule):
    """It takes no unpadded sequence, so nothing says what it should give but Keras."""

    one_length = True


class Refusal(MaskRule):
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


def is_masker(operation: object) -> bool:
    embedding = embedding_of(operation)
    return type(operation) in (MaskNaN, keras.layers.Masking) or bool(
        embedding and embedding.mask_zero
    )


def unpadded(masker: keras.Layer, x: tf.Tensor) -> tf.Tensor:
    """Compares in the dtype of `x`. In the layer's own, the padding value may be rounded away."""
    if isinstance(masker, keras.layers.Embedding):
        return tf.not_equal(x, tf.zeros((), x.dtype))
    if not isinstance(masker, MaskNaN) and not np.isnan(masker.mask_value):
        x = x if x.dtype.is_floating else tf.cast(x, tf.float32)
        return tf.reduce_any(tf.not_equal(x, tf.constant(masker.mask_value, x.dtype)), axis=-1)
    gaps = keras.ops.isnan(x)
    return ~(tf.reduce_any if isinstance(masker, MaskNaN) else tf.reduce_all)(gaps, axis=-1)


def mask_of(x: tf.Tensor) -> Mask:
    """The attached mask, unless it is one of whole rows."""
    mask: Any = get_mask(x)
    return mask if tf.is_tensor(mask) and mask.shape.rank > 1 else None


def steps_of(x: tf.Tensor) -> Mask:
    return masks.of_steps(mask_of(x))


def bare(xs: Tensors) -> Tensors:
    return [under_mask(x, None) for x in xs]


def blanked(y: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Zeros at the masked steps. Its own mask stays."""
    blank = _compat.map_prediction(lambda x: masks.select(mask, x), y)
    return _compat.set_mask(blank, get_mask(y))


def fitted(mask: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """The mask of `x` for the output `y`, which may have lost the axes within a step."""
    rank = mask.shape.rank
    kept = y.shape.rank >= max(rank, x.shape.rank) and y.shape[:rank].is_compatible_with(mask.shape)
    return mask if kept else masks.of_steps(mask)


def with_stand_ins(xs: Tensors, places: list[int], mask: tf.Tensor, training: Training) -> Tensors:
    """With a valid step in the place of each masked one. From log(0) a gradient would be NaN."""
    if not (training or _compat.tape_is_recording()):
        return xs
    xs = list(xs)
    for i in places:
        x = xs[i]
        own: tf.Tensor = mask if mask_of(x) is None else mask_of(x)
        rank = own.shape.rank
        if x.dtype.is_floating and x.shape[:rank].is_compatible_with(own.shape) and x.shape[1] != 1:
            steps = tf.reshape(x, tf.concat([[tf.size(own)], tf.shape(x)[rank:]], 0))
            donor = tf.gather(steps, tf.argmax(tf.cast(tf.reshape(own, [-1]), tf.int32)))
            donor = tf.where(tf.reduce_any(own), donor, tf.constant(0.5, x.dtype))
            filled = tf.ensure_shape(masks.select(own, x, tf.stop_gradient(donor)), x.shape)
            xs[i] = _compat.set_mask(filled, get_mask(x))
    return xs


def normalized(layer: keras.Layer, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Batch normalization by the valid steps. If there are none, its statistics stay."""
    valid = masks.select(mask, tf.ones(tf.shape(x)[:-1], tf.bool))
    before = [tf.convert_to_tensor(v.value) for v in layer.non_trainable_weights]
    y = layer(under_mask(x, None), training=True, mask=valid)
    for variable, value in zip(layer.non_trainable_weights, before, strict=True):
        variable.assign(tf.where(tf.reduce_any(valid), variable.value, value))
    return y
