"""The Keras side of a plant's model: how it is built from records, called and stored."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Mask, Shape
from keras_rnnbook.cells import NARXCell
from keras_rnnbook.data.outliers import ErrorCodes
from keras_rnnbook.graph.masking import call_graph
from keras_rnnbook.layers.named import NARX
from keras_rnnbook.sysid.estimation.tracking import Information, Tracker
from keras_rnnbook.sysid.prediction.layers import Correction
from keras_rnnbook.sysid.prediction.network import PlantNetwork
from keras_rnnbook.sysid.prediction.predictor import Predictor
from keras_rnnbook.sysid.prediction.residual import ResidualModel
from keras_rnnbook.sysid.preparation import cleaning, records
from keras_rnnbook.sysid.preparation.records import Columns, Records
from keras_rnnbook.sysid.preparation.signals import MAX_FLOAT32_OFFSET, Pair, needs_float64
from keras_rnnbook.training import Model, settings


class PlantModel(Model):
    """A Keras model whose layers are made once records have shown their widths.

    A subclass passes the arguments of its cell to the constructor.
    """

    dtype_policy: keras.DTypePolicy
    _cell_class: ClassVar[Any] = NARXCell
    _has_residual_model: ClassVar[bool] = False  # whether `identify` fits one

    def __init__(self, cell_arguments: Config, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._dtype_is_default = kwargs.get("dtype") is None
        if self.compute_dtype not in ("float32", "float64"):
            raise ValueError(
                'Expected `dtype` to be "float32" or "float64", as feedback amplifies rounding. '
                f"Received: dtype={self.dtype_policy.name!r}"
            )
        # The cell checks its arguments at once, and spells out the lags.
        cell_config = self._cell_class(1, **cell_arguments).get_config()
        self._cell_arguments = _compat.Untracked({key: cell_config[key] for key in cell_arguments})
        self._predictor: _compat.Untracked[Predictor | None] = _compat.Untracked(None)
        # The subclass derives its intervals from these scaled errors.
        self._errors = _compat.Untracked[np.ndarray](np.zeros(0))
        self._information: _compat.Untracked[Information | None] = _compat.Untracked(None)
        self._plant_tracker: _compat.Untracked[Tracker | None] = _compat.Untracked(None)
        self._functional: keras.Model = None

    def build(self, input_shape: Shape | None = None) -> None:
        self._get_predictor()  # Only `identify` can build it.

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Mask = None) -> tf.Tensor:
        plain_call = partial(self._functional, inputs, training=training, mask=mask)
        return call_graph(self, inputs, training, mask, plain_call)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:2], self._network.output_count)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        self._get_predictor()  # There is nothing to train before `identify`.
        super().compile(*args, **kwargs)

    def get_config(self) -> Config:
        config = {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy.name}
        predictor = self._predictor.value
        if predictor:
            config["columns"] = [predictor.inputs.to_list(), predictor.outputs.to_list()]
            if predictor.residual_model:
                config["residual"] = predictor.residual_model.get_config()
            config["corrected"] = predictor.network.correction is not None
            config["errors"] = self._errors.value.tolist()
            noises = predictor.network.filter_noises
            if noises:
                config["noises"] = [variable.numpy().tolist() for variable in noises]
        return settings.add_to_config(config, self)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> keras.Model:
        return settings.build_with_settings(partial(cls._deserialize, custom_objects), config)

    def save_own_variables(self, store: Any) -> None:
        information = self._information.value
        tracker = self._plant_tracker.value
        if tracker and not tracker.is_calibrating:
            information = tracker.information
        if information:
            for key, value in zip(Information._fields, information, strict=True):
                store[key] = np.asarray(value)

    def load_own_variables(self, store: Any) -> None:
        information = None
        if len(store.keys()):  # A file of format 1 has none.
            values: list[Any] = [np.asarray(store[key])[()] for key in Information._fields]
            information = Information(*values)
        self._set_information(information)

    @classmethod
    def _deserialize(cls, custom_objects: Config | None, config: Config) -> keras.Model:
        """Return the model of a config, with all that `identify` had found but the weights."""
        config = keras.saving.deserialize_keras_object(config, custom_objects)
        columns = config.pop("columns", None)
        errors = config.pop("errors", [])
        residual = config.pop("residual", None)
        has_correction = config.pop("corrected", False)
        noises = config.pop("noises", [])
        model = cls(**config)
        if columns:
            inputs, outputs = (Columns.from_list(*entry) for entry in columns)
            network = model._make_network(inputs, outputs)
            model._attach_network(network, inputs, outputs, has_correction)
            for variable, value in zip(network.filter_noises, noises, strict=True):
                variable.assign(value)
            model._errors.value = np.array(errors)
            if residual:
                model._set_residual_model(ResidualModel.from_config(residual))
        return model

    def _get_predictor(self) -> Predictor:
        """Return the predictor, or say that the model has not been identified."""
        if self._predictor.value is None:
            raise ValueError(
                f"{_checks.describe(self)} takes its widths and its scaling from data. "
                "Call `identify(u, y)` first."
            )
        return self._predictor.value

    @property
    def _network(self) -> PlantNetwork:
        return self._get_predictor().network

    def _set_information(self, information: Information | None) -> None:
        """Set what `adapt` starts from, and drop what it had gathered."""
        self._information.value = information
        self._plant_tracker.value = None

    def _set_residual_model(self, residual_model: ResidualModel) -> None:
        self._predictor.value = self._get_predictor()._replace(residual_model=residual_model)

    def _prepare_for_identification(
        self, u: Records | None, y: Records, error_codes: ErrorCodes
    ) -> list[Pair]:
        """Build and scale the model for these records, and return their scaled parts."""
        recordings, inputs, outputs = cleaning.read_for_identification(u, y, error_codes)
        self._check_trainable()
        if self._predictor.value is None:
            if self._dtype_is_default and needs_float64(recordings):
                self.dtype_policy = keras.DTypePolicy("float64")
            network = self._make_network(inputs, outputs)
        else:
            self._check_same_widths(inputs, outputs)
            network = self._network  # Its variables stay, since streams and open loops use them.
        parts = records.usable_parts(recordings, network.lags, network.has_filter)
        self._check_identifiable(network, parts)
        self._attach_network(network, inputs, outputs, self._has_residual_model)
        network.adapt_scaling(parts)
        if self.compute_dtype == "float32" and needs_float64(parts):
            _checks.warn(
                f"A column's mean is over {MAX_FLOAT32_OFFSET:,} times its spread. The methods on "
                "records allow for that, but `fit`, streams and exported files would round the "
                'signal to float32. For those, subtract the offset or pass `dtype="float64"`.'
            )
        return [network.to_scaled(*part) for part in parts]

    def _make_network(self, inputs: Columns, outputs: Columns) -> PlantNetwork:
        """Return a new network for these columns, which is not yet the model's."""
        arguments: Config = dict(self._cell_arguments.value)
        if not inputs.width:  # It takes one input all the same, and never reads it.
            arguments["input_delays"] = []
        return self._make_layers(max(inputs.width, 1), outputs.width, arguments)

    def _make_layers(self, input_count: int, output_count: int, arguments: Config) -> PlantNetwork:
        """Return a network around a new cell with these arguments."""
        layer = NARX(output_count, **arguments, name="narx", dtype=self.dtype_policy)
        return PlantNetwork(layer, input_count)

    def _attach_network(
        self, network: PlantNetwork, inputs: Columns, outputs: Columns, has_correction: bool
    ) -> None:
        """Make this the model's network, and build the Keras graph if that is needed."""
        self._predictor.value = Predictor(network, inputs, outputs)
        if has_correction and network.correction is None:  # A model from version 0.2 has none.
            network.correction = Correction(name="correction", dtype=self.dtype_policy)
            self._functional = None
        if self._functional is None:
            self._functional = network.make_model("closed_loop", closed_loop=True)
            self._functional.trainable = self.trainable
            self.build((None, None, network.input_count))

    def _check_trainable(self) -> None:
        if not all(layer.trainable for layer in _compat.sublayers(self, include_self=True)):
            raise ValueError(f"Expected {_checks.describe(self)} to be trainable. It is frozen.")

    def _check_same_widths(self, inputs: Columns, outputs: Columns) -> None:
        before = self._get_predictor()
        if (inputs.width, outputs.width) != (before.inputs.width, before.outputs.width):
            raise ValueError(
                f"Expected {before.inputs.width} input(s) and {before.outputs.width} output(s), "
                f"as before. Received {inputs.width} and {outputs.width}. Make a new model for "
                "another plant."
            )

    def _check_identifiable(self, network: PlantNetwork, parts: Sequence[Pair]) -> None:
        """Refuse a network or records that `identify` cannot handle, before anything changes."""
        raise NotImplementedError
