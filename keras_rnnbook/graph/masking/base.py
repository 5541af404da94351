"""The interface of a mask rule, and the rules that only hand masks in and out of a call."""

from collections.abc import Hashable
from functools import cached_property, reduce
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._compat import get_mask, replace_mask
from keras_rnnbook._types import Config, Mask, Tensors
from keras_rnnbook.graph.calls import Call, Signal, Signals, signals, substitute
from keras_rnnbook.graph.ids import assert_known_ids, call_embedding, embedding_of
from keras_rnnbook.layers import patching
from keras_rnnbook.ops import masks

# Two of the labels that `MaskRule.step_change` gives.
SAME_STEPS = "same"
REVERSED_STEPS = "reversed"

Training = bool | None  # As Keras passes it: None leaves the mode to the layer.


class MaskRule:
    """Makes one call of a graph on inputs that may be padded.

    This class makes the call as Keras would. A subclass overrides `call_masked`, and tells
    `MaskPlan` by the other methods what the call does to the time axis. Tensors go in and out as
    flat lists, in the order of `call.inputs` and `call.outputs`, each with its mask attached.

    Attributes:
        call: The call that the rule makes.
        operation: The layer or operation that is called.
        data_indices: The indices of the inputs other than those that are passed as `mask=`.
        per_step: Whether each time step of the outputs depends only on that step of the inputs.
        pairs_steps: Whether the call pairs the time steps of all its sequences.
        fixed_length: Whether the call takes only sequences of the length that the graph declares.
        checks_ids: Whether the rule checks the ids that it hands to an embedding.
    """

    per_step = False
    pairs_steps = False
    fixed_length = False
    checks_ids = True

    def __init__(self, call: Call) -> None:
        self.call = call
        self.operation = call.operation
        passed_masks = signals(call.kwargs.get("mask"))
        self.data_indices = [i for i, x in enumerate(call.inputs) if x not in passed_masks]

    def __call__(self, xs: Tensors, training: Training) -> Tensors:
        """Make the call, and add the layer's activity penalty for the valid time steps."""
        if any(step_mask_of(xs[i]) is not None for i in self.data_indices):
            ys = self.call_masked(xs, training)
        else:
            ys = self.call_unmasked(xs, training)
        if self._adds_activity_penalty:
            for y in filter(tf.is_tensor, ys):
                penalty = patching.activity_penalty(self.operation, y)
                self.operation.add_loss(_compat.scale_activity_penalty(penalty, tf.shape(y)[0]))
        return ys

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        """Make the call on inputs of which at least one has a mask."""
        return self.run(xs, training)

    def call_unmasked(self, xs: Tensors, training: Training) -> Tensors:
        """Make the call on inputs without masks."""
        return self.run(xs, training)

    def step_change(self, output: Signal) -> Hashable:
        """Return a label for how an output's time steps derive from those of the inputs.

        It is `SAME_STEPS` if they are the same, and None if the output has no time axis. Any other
        label stands for a change, such as a stride. Equal labels mean equal changes.
        """
        has_free_length = len(output.shape) > 1 and output.shape[1] is None
        return SAME_STEPS if has_free_length else None

    def step_sources(self, output: Signal) -> Signals:
        """Return the inputs from whose time steps those of an output derive."""
        data = [self.call.inputs[i] for i in self.data_indices]
        return [x for x in data if x.is_sequence]

    def paired_inputs(self) -> list[Signals]:
        """Return the groups of inputs whose time steps the call pairs with each other."""
        return [self.step_sources(self.call.outputs[0])] if self.pairs_steps else []

    def unmasked_time_axes(self, output: Signal) -> set[int]:
        """Return an output's further time axes, which no mask covers, as negative numbers."""
        return set()

    @property
    def searched_indices(self) -> list[int]:
        """The indices of the inputs in whose values the call looks for padding."""
        return []

    def find_mask(self, xs: Tensors, index: int) -> tf.Tensor:
        """Return the mask that the call makes from the values of one of `searched_indices`."""
        raise NotImplementedError

    def assert_ids(self, xs: Tensors) -> Tensors:
        """Return the inputs, with an assertion that any ids among them are in the vocabulary."""
        embedding = embedding_of(self.operation)
        if not embedding:
            return xs
        xs = list(xs)
        index = self.data_indices[0]
        xs[index] = assert_known_ids(embedding, xs[index])
        return xs

    def run(self, xs: Tensors, training: Training, **options: Any) -> Tensors:
        """Call the layer on just these tensors. `options` replace its keyword arguments."""
        args, kwargs = self.arguments(xs, training)
        if self.checks_ids and embedding_of(self.operation):
            return [call_embedding(self.layer, args, kwargs | options)]
        return keras.tree.flatten(self.layer(*args, **kwargs | options))

    def arguments(self, xs: Tensors, training: Training) -> tuple[tuple[Any, ...], Config]:
        """Return the call's positional and keyword arguments, with the tensors filled in."""
        tensors = dict(zip(self.call.inputs, xs, strict=True))
        args, kwargs = substitute((self.call.args, self.call.kwargs), tensors.__getitem__)
        mode = self.training_mode(training)
        if mode is not None and self._takes_training:
            kwargs["training"] = mode

        # A mask that the graph passes is narrowed by the one that the first input carries.
        passed = kwargs.get("mask")
        if not (tf.is_tensor(passed) and self.data_indices):
            return args, kwargs
        carried = get_mask(xs[self.data_indices[0]])
        if carried is None:
            return args, kwargs
        if carried.shape.rank == 2 < passed.shape.rank and passed.shape[2:] != xs[0].shape[2:]:
            # Before Keras 3.16 a graph holds Keras's own mask, which may have axes within a step.
            passed = masks.to_step_mask(passed)
        if carried.shape.is_compatible_with(passed.shape):
            kwargs["mask"] = masks.intersect(tf.cast(passed, tf.bool), carried)
        return args, kwargs

    def input_mask(self, xs: Tensors) -> Mask:
        """Return the mask of the first input, narrowed by any that the graph passes as `mask=`."""
        _, kwargs = self.arguments(xs, None)
        passed = kwargs.get("mask")
        passed = tf.cast(passed, tf.bool) if tf.is_tensor(passed) else None
        return masks.intersect(get_mask(xs[self.data_indices[0]]), passed)

    def training_mode(self, training: Training) -> Training:
        """Return the call's mode: the model's, unless fixed as in `layer(x, training=False)`."""
        fixed = self.call.kwargs.get("training")
        model_decides = training is not None and not _compat.GRAPHS_KEEP_TRAINING_ARGUMENT
        return training if fixed is None or model_decides else fixed

    @cached_property
    def layer(self) -> Any:
        """What `run` calls: the operation, patched where Keras mishandles masks."""
        layer = self.operation
        if not isinstance(layer, keras.Layer):
            return layer
        if self._adds_activity_penalty:
            # Keras would take the penalty before the outputs have their masks.
            layer = _compat.view_of(layer, activity_regularizer=None)
        return patching.patch_layer(layer)

    @cached_property
    def _adds_activity_penalty(self) -> bool:
        has_penalty = bool(getattr(self.operation, "activity_regularizer", None))
        return has_penalty and patching.needs_patching(self.operation)

    @cached_property
    def _takes_training(self) -> bool:
        layer = self.operation
        return isinstance(layer, keras.Layer) and "training" in _compat.call_parameters(layer)


class RecurrentRule(MaskRule):
    """The rule for a recurrent layer, of this library or of Keras.

    Both kinds skip masked steps themselves. The rule masks their outputs, as Keras's lose the mask.
    """

    pairs_steps = True

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        args, kwargs = self.arguments(xs, training)
        sequences = keras.tree.flatten(args[0] if args else kwargs["sequences"])
        positional_mask = args[2:3]  # The arguments are `sequences, initial_state, mask`.
        step_masks = [step_mask_of(x) for x in sequences]
        for passed in keras.tree.flatten((kwargs.get("mask"), positional_mask)):
            if passed is not None:
                step_masks.append(masks.to_step_mask(tf.cast(passed, tf.bool)))
        mask = reduce(masks.intersect, step_masks)

        options = {} if positional_mask else {"mask": mask}
        ys = self.run(without_masks(xs), training, **options)
        output_masks = [self._output_mask(output, mask) for output in self.call.outputs]
        return list(map(replace_mask, ys, output_masks))

    def call_unmasked(self, xs: Tensors, training: Training) -> Tensors:
        if signals(self.call.kwargs.get("mask")):
            return self.call_masked(xs, training)
        return self.run(xs, training)

    def step_change(self, output: Signal) -> Hashable:
        # The outputs after the first may be final states.
        first = self.call.outputs[0]
        is_like_first = output.shape[:2] == first.shape[:2] and len(output.shape) == len(
            first.shape
        )
        if not (self.operation.return_sequences and is_like_first):
            return None
        return REVERSED_STEPS if getattr(self.operation, "go_backwards", False) else SAME_STEPS

    @cached_property
    def layer(self) -> Any:
        return _compat.mask_accepting_view(super().layer)

    def _output_mask(self, output: Signal, mask: Mask) -> Mask:
        change = self.step_change(output)
        if change is None:
            return None
        return mask if change == SAME_STEPS else masks.reverse(mask)


class FixedLengthRule(MaskRule):
    """The rule for a call that takes only one length, such as `Flatten` over time.

    There is no unpadded sequence to agree with, so the call does what it does in Keras.
    """

    fixed_length = True


class RefusingRule(MaskRule):
    """The rule for a call that cannot leave out masked steps. It runs only without a mask."""

    def __init__(self, call: Call, reason: str) -> None:
        super().__init__(call)
        self.reason = reason

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        raise masking_error(self.call, self.reason)


def masking_error(call: Call, reason: str) -> ValueError:
    """Return the error for a call that cannot leave out masked steps. `reason` follows "which"."""
    return ValueError(
        f"Expected layers that can leave out masked steps. Received {call}, which {reason}. Or "
        "remove the mask, and give the model sequences of one length."
    )


def mask_of(x: tf.Tensor) -> Mask:
    """Return the mask that is attached to a tensor, unless it only has the batch axis."""
    mask: Any = get_mask(x)
    return mask if tf.is_tensor(mask) and mask.shape.rank > 1 else None


def step_mask_of(x: tf.Tensor) -> Mask:
    """Return the mask that is attached to a tensor, reduced to `(batch, time)`."""
    return masks.to_step_mask(mask_of(x))


def without_masks(xs: Tensors) -> Tensors:
    """Return the same values with no masks attached."""
    return [replace_mask(x, None) for x in xs]


def zero_masked_steps(y: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Return `y` with zeros where `mask` is False. The mask that is attached to `y` stays."""
    zeroed = _compat.map_prediction(lambda x: masks.select(mask, x), y)
    return _compat.set_mask(zeroed, get_mask(y))
