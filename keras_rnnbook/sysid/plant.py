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
from keras_rnnbook.data.scaling import fixed_moments
from keras_rnnbook.graph.masking import call_graph
from keras_rnnbook.layers.named import NARX
from keras_rnnbook.sysid.estimation.tracking import Information, Tracker
from keras_rnnbook.sysid.prediction.correction import Correction
from keras_rnnbook.sysid.prediction.network import Network
from keras_rnnbook.sysid.prediction.predictor import Predictor
from keras_rnnbook.sysid.prediction.residual import Residual
from keras_rnnbook.sysid.preparation import records
from keras_rnnbook.sysid.preparation.records import Columns, Pair
from keras_rnnbook.training import Model, settings

_LARGEST_OFFSET = 1000  # times a column's spread


class PlantModel(Model):
    """A subclass passes its cell's arguments. The layers are made once the widths are known."""

    dtype_policy: keras.DTypePolicy
    _cell: ClassVar[Any] = NARXCell
    _corrected: ClassVar[bool] = False  # whether `identify` also fits a residual model

    def __init__(self, layer: Config, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._may_widen = kwargs.get("dtype") is None
        if self.compute_dtype not in ("float32", "float64"):
            raise ValueError(
                'Expected `dtype` to be "float32" or "float64", as feedback amplifies rounding. '
                f"Received: dtype={self.dtype_policy.name!r}"
            )
        # The cell checks its arguments at once, and spells out the lags.
        config = self._cell(1, **layer).get_config()
        self._arguments = _compat.Untracked({key: config[key] for key in layer})
        self._parts: _compat.Untracked[Predictor | None] = _compat.Untracked(None)
        self._errors = _compat.Untracked[np.ndarray](np.zeros(0))  # for `_spread`; scaled
        self._information: _compat.Untracked[Information | None] = _compat.Untracked(None)
        self._follower: _compat.Untracked[Tracker | None] = _compat.Untracked(None)
        self._functional: keras.Model = None

    def build(self, input_shape: Shape | None = None) -> None:
        self._identified()

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Mask = None) -> tf.Tensor:
        plain = partial(self._functional, inputs, training=training, mask=mask)
        return call_graph(self, inputs, training, mask, plain)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:2], self._network.cell.units)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        self._identified()
        super().compile(*args, **kwargs)

    def get_config(self) -> Config:
        dtype = self.dtype_policy.name
        config = {"name": self.name, "trainable": self.trainable, "dtype": dtype}
        if self._parts.value:
            config["columns"] = [
                [width, names, spacing and list(spacing), codes]
                for width, names, spacing, codes in self._parts.value[1:3]
            ]
            if residual := self._parts.value.residual:
                config["residual"] = residual.get_config()
            config["corrected"] = self._network.correction is not None
            config["errors"] = self._errors.value.tolist()
            if noises := self._network.noises:
                config["noises"] = [variable.numpy().tolist() for variable in noises]
        return settings.add_to_config(config, self)

    def save_own_variables(self, store: Any) -> None:
        tracker = self._follower.value
        known = tracker.known if tracker and not tracker.calibrating else self._information.value
        for key, value in zip(Information._fields, known or (), strict=False):
            store[key] = np.asarray(value)

    def load_own_variables(self, store: Any) -> None:
        keys = Information._fields if len(store.keys()) else ()  # Format version 1 has none.
        found: list[Any] = [np.asarray(store[key])[()] for key in keys]
        self._learned(self._errors.value, Information(*found) if found else None)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> keras.Model:
        return settings.build_with_settings(partial(cls._made_from, custom_objects), config)

    @classmethod
    def _made_from(cls, custom_objects: Config | None, config: Config) -> keras.Model:
        config = keras.saving.deserialize_keras_object(config, custom_objects)
        columns, errors = config.pop("columns", None), config.pop("errors", [])
        residual, corrected = config.pop("residual", None), config.pop("corrected", False)
        noises, model = config.pop("noises", []), cls(**config)
        if columns:
            inputs, outputs = (Columns.from_list(*entry) for entry in columns)
            network = model._network_for(inputs, outputs)
            model._adopt(network, inputs, outputs, corrected)
            for variable, value in zip(network.noises, noises, strict=True):
                variable.assign(value)
            model._errors.value = np.array(errors)
            model._correct_by(residual and Residual.from_config(residual))
        return model

    def _identified(self) -> Predictor:
        if self._parts.value is None:
            raise ValueError(
                f"{_checks.describe(self)} takes its widths and its scaling from data. "
                "Call `identify(u, y)` first."
            )
        return self._parts.value

    @property
    def _network(self) -> Network:
        return self._identified().network

    def _network_for(self, inputs: Columns, outputs: Columns) -> Network:
        arguments: Config = self._arguments.value | ({} if inputs.width else {"input_delays": []})
        return self._new_network(outputs.width, max(inputs.width, 1), arguments)

    def _new_network(self, outputs: int, inputs: int, arguments: Config) -> Network:
        return Network(NARX(outputs, **arguments, name="narx", dtype=self.dtype_policy), inputs)

    def _learned(self, errors: np.ndarray, known: Information | None) -> None:
        self._errors.value, self._information.value, self._follower.value = errors, known, None

    def _correct_by(self, residual: Residual | None) -> None:
        self._parts.value = self._identified()._replace(residual=residual)

    def _check_trainable(self) -> None:
        if not all(layer.trainable for layer in _compat.sublayers(self, include_self=True)):
            raise ValueError(f"Expected {_checks.describe(self)} to be trainable. It is frozen.")

    def _adopt(self, network: Network, inputs: Columns, outputs: Columns, corrected: bool) -> None:
        self._parts.value = Predictor(network, inputs, outputs)
        if corrected and network.correction is None:  # A model from version 0.2 has none.
            network.correction = Correction(name="correction", dtype=self.dtype_policy)
            self._functional = None
        if self._functional is None:
            self._functional = network.model("closed_loop", closed=True)
            self._functional.trainable = self.trainable
            self.build((None, None, network.widths[0]))

    def _prepare(self, pairs: list[Pair], columns: tuple[Columns, Columns]) -> list[Pair]:
        """Builds and scales the model for these records. Returns their unbroken parts, scaled."""
        self._check_trainable()
        if self._parts.value is None:
            if self._may_widen and needs_float64(pairs):
                self.dtype_policy = keras.DTypePolicy("float64")
            network = self._network_for(*columns)
        else:
            # The variables stay, since streams and open-loop models refer to them.
            network, *known, _ = self._parts.value
            before, now = [c.width for c in known], [c.width for c in columns]
            if before != now:
                raise ValueError(
                    f"Expected {before[0]} input(s) and {before[1]} output(s), as before. "
                    f"Received {now[0]} and {now[1]}. Make a new model for another plant."
                )
        parts = records.unbroken(pairs, network.lags, network.has_filter)
        self._admit(network, parts)
        self._adopt(network, *columns, self._corrected)
        network.scale_to(parts)
        if self.compute_dtype == "float32" and needs_float64(parts):
            _checks.warn(
                f"A column's mean is over {_LARGEST_OFFSET:,} times its spread. The methods on "
                "records allow for that, but `fit`, streams and exported files would round the "
                'signal to float32. For those, subtract the offset or pass `dtype="float64"`.'
            )
        return [network.scaled(*part) for part in parts]

    def _admit(self, network: Network, parts: Sequence[Pair]) -> None:
        """Refuses a job that `identify` cannot do, before anything changes."""
        raise NotImplementedError


def needs_float64(parts: Sequence[Pair]) -> bool:
    """Whether float32 would lose a small signal on a large offset."""
    signals = (np.concatenate(x) for x in zip(*parts, strict=True))
    moments = [fixed_moments(x[:, ~np.isnan(x).all(axis=0)]) for x in signals]
    return any((abs(mean) > _LARGEST_OFFSET * deviation).any() for mean, deviation in moments)
