"""The model as an export sees it: a copy on this library's layers, and in full precision."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Arrays, Data, Mask, Nested
from keras_rnnbook.export.convolutions import patch_convolution
from keras_rnnbook.export.ids import add_id_check
from keras_rnnbook.export.samples import Samples
from keras_rnnbook.graph import CausalModel, unique_names
from keras_rnnbook.graph.calls import SkipsPadding
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.layers.stock import is_stock_recurrent
from keras_rnnbook.layers.substitution import StockSubstitutes


class Source:
    """A model that is being exported. The user's model is only ever called, and a copy is traced.

    Attributes:
        model: The user's model, which gives the expected outputs.
        copy: A copy on the same weights, in which stock recurrent layers run their substitutes.
        samples: The inputs on which the exported file is verified.
        layers: The model and all the layers within it.
        stateful: The stateful ones among those layers.
        weights: The variables that a trace of the copy reads.
        output_names: The names of the flat outputs in a file.
    """

    def __init__(self, model: keras.Model, samples: Data) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(
                "Expected a Keras model, or for `to_onnx` and `to_saved_model` an `OnlineLearner`. "
                f"Received: model={model!r}"
            )
        self.model = model
        self._expected_outputs = _compat.Cache()
        with _compat.ignore_mask_warnings():
            self.samples = Samples(model, samples)
            self.samples.find_valid_lengths(self.expected)
        self.layers = _compat.sublayers(model, include_self=True)
        self.stateful = [layer for layer in self.layers if getattr(layer, "stateful", False)]
        self.weights = model.weights
        _warn_of_dropped_masks(model)
        self.output_names = self._find_output_names()

        self._copier = _compat.ShallowCopier()
        self._substitutes = StockSubstitutes(self._copier)
        self._recurrent_layers = _outermost_recurrent_layers(model)
        self._leaves = self._find_leaves()  # before the copies are renamed
        self.copy = self._make_copy()

    @property
    def tolerance(self) -> float:
        """The default tolerance. It allows for Keras's rounding if that is in half precision."""
        return verification.default_tolerance(self.model)

    def leaves(self) -> dict[str, keras.Layer]:
        """Return the copies of the innermost recurrent layers, each under its name in a report."""
        return self._leaves

    def causal(self) -> CausalModel:
        """Return the copy in its state-passing form."""
        causal = CausalModel(self.model, "A streaming export", self._copy_or_substitute)
        return causal.require_one_phase()

    def call(self, model: keras.Model, inputs: Sequence[tf.Tensor]) -> Nested[tf.Tensor]:
        """Call the model or its copy on flat inputs, of any batch size and length."""
        packed = self.samples.pack(list(map(tf.identity, inputs)))
        return _compat.any_length_view(model)(packed, training=False)

    def expected(self, inputs: Arrays, perturb: verification.Perturbation | None = None) -> Arrays:
        """Return the flat outputs of the user's model. Unperturbed ones are computed only once."""
        if perturb is not None:
            return self.evaluate(self._call_model, inputs, perturb)
        # The entry holds the inputs too, so that their id is not used again.
        _, outputs = self._expected_outputs.get(
            id(inputs), lambda: (inputs, self.evaluate(self._call_model, inputs, None))
        )
        return outputs

    def evaluate(
        self,
        function: Callable[..., Nested[tf.Tensor]],
        inputs: Arrays,
        perturb: verification.Perturbation | None,
    ) -> Arrays:
        """Return the flat outputs of a function that uses the model, from a zero state.

        It runs on the CPU, and does not move the model's states or seeds. `perturb` is applied to
        the inputs and to the weights.
        """
        if perturb is not None:
            inputs = list(map(perturb, inputs))
        outputs = self._run_isolated(function, inputs, perturb)
        return [np.asarray(y) for y in keras.tree.flatten(outputs)]

    def _call_model(self, *inputs: tf.Tensor) -> Nested[tf.Tensor]:
        return self.call(self.model, inputs)

    def _run_isolated(
        self,
        function: Callable[..., Nested[tf.Tensor]],
        inputs: Arrays,
        perturb: verification.Perturbation | None = None,
    ) -> Nested[tf.Tensor]:
        def run() -> Nested[tf.Tensor]:
            with verification.sandbox(self.model, perturb=perturb):
                return function(*map(tf.constant, inputs))

        with _compat.ignore_mask_warnings():
            return verification.run_isolated(run)

    def _find_output_names(self) -> list[str]:
        graph = _compat.graph_of(self.model)
        if graph and not _checks.overrides_call(self.model):
            outputs = _compat.output_structure(graph)
        else:
            outputs = self._run_isolated(self._call_model, self.samples.example())
        count = len(keras.tree.flatten(outputs))
        graph_names_them = graph and len(graph.output_names) == count
        defaults = graph.output_names if graph_names_them else ["output"] * count
        input_names = [x.name for x in self.samples.signals]
        return [_checks.unique_name(name, input_names) for name in unique_names(outputs, defaults)]

    def _find_leaves(self) -> dict[str, keras.Layer]:
        leaves: dict[str, keras.Layer] = {}
        for layer in self._recurrent_layers:
            parts = _compat.sublayers(self._substitutes(layer))
            inner_layers = [part for part in parts if isinstance(part, RNN)]
            for part in inner_layers:
                leaves[f"{layer.name}/{part.name}"] = self._copier(part)
            if not inner_layers:
                leaves[layer.name] = self._copy_or_substitute(layer)
        return leaves

    def _copy_or_substitute(self, operation: keras.Operation) -> keras.Operation:
        return self._copier(self._substitutes(operation))

    def _make_copy(self) -> keras.Model:
        copy = self._copier(self.model)
        for layer in self.layers:
            self._prepare_copy(layer)
        for layer in self._recurrent_layers:
            substitute = self._substitutes(layer)
            if substitute is not layer:
                self._copier(layer).call = _make_stock_call(substitute)
                for part in _compat.sublayers(substitute, include_self=True):
                    _make_portable(part)
        return copy

    def _prepare_copy(self, layer: keras.Layer) -> None:
        """Change the copy of one of the model's layers so that it can be traced into a file."""
        copy = self._copier(layer)
        _make_portable(copy)
        if time_distributed.is_time_distributed(layer):
            copy.call = partial(time_distributed.call, copy)
        elif isinstance(layer, keras.layers.Embedding):
            add_id_check(copy)
        else:
            patch_convolution(copy)


def _make_portable(copy: keras.Layer) -> None:
    """Make a copy of a layer compute in float32 instead of half precision, under a plain name."""
    if copy.compute_dtype in ("float16", "bfloat16") and copy.variable_dtype == "float32":
        copy.dtype_policy = "float32"
    copy.name = re.sub(r"^_|\W", "x", copy.name, flags=re.A)  # It becomes the name of a scope.


def _outermost_recurrent_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return the recurrent layers, stock or ours, that no other recurrent layer holds."""
    if isinstance(layer, Recurrent) or is_stock_recurrent(layer):
        return [layer]
    layers = []
    for child in _compat.children(layer):
        layers += _outermost_recurrent_layers(child)
    return list(dict.fromkeys(layers))


def _make_stock_call(substitute: keras.Layer) -> Callable[..., Nested[tf.Tensor]]:
    """Return a `call` for the copy of a stock recurrent layer, which runs its substitute."""

    def call(
        sequences: tf.Tensor, initial_state: Data = None, mask: Mask = None, **_: object
    ) -> Nested[tf.Tensor]:
        # The identity has no mask attached, so the substitute sees only what the stock layer would.
        sequences = tf.identity(sequences)
        return substitute(sequences, initial_state=initial_state, mask=mask, training=False)

    return call


def _warn_of_dropped_masks(model: keras.Model) -> None:
    """Warn if padding changes the results of a plain Keras model, and so will those of its file."""
    names = [] if isinstance(model, SkipsPadding) else _layers_that_drop_masks(model)
    if names:
        _checks.warn(
            f"This Keras drops the mask after {names}, so padding changes the model's results, "
            "and the exported file will do the same. `rb.convert(model)` keeps the mask."
        )


def _layers_that_drop_masks(model: keras.Model) -> list[str]:
    """Return the names of the stock layers that get a mask and return a sequence without it."""
    names = []
    graphs = map(_compat.graph_of, _compat.sublayers(model, include_self=True))
    for graph in filter(None, graphs):
        for layer, args, kwargs, outputs in _compat.nodes(graph):
            if not (isinstance(layer, keras.layers.TimeDistributed) or is_stock_recurrent(layer)):
                continue
            masks = [kwargs.get("mask"), *map(_compat.get_mask, keras.tree.flatten(args))]
            is_masked = any(mask is not None for mask in masks)
            returns_sequence = len(outputs[0].shape) > 2
            if is_masked and returns_sequence and not layer.supports_masking:
                names.append(layer.name)
    return list(dict.fromkeys(names))
