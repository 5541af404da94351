"""Builds a layer from the state dict of PyTorch's `nn.RNN`, `nn.LSTM` or `nn.GRU`.

PyTorch names each entry as in `weight_ih_l0` or `bias_hh_l1_reverse`. The `ih` entries act on the
input, the `hh` entries on the state, and `weight_hr` is an LSTM's projection. A matrix is the
transpose of Keras's.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

import keras
import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook._types import Arrays, Config
from keras_rnnbook.layers.bidirectional import Bidirectional
from keras_rnnbook.layers.named import GRU, LSTM, SRN
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.stacked import Stacked

_STEM = r"(?:weight_(?:ih|hh|hr)|bias_(?:ih|hh))"
_ENTRY_NAME = re.compile(rf"{_STEM}_l(0|[1-9][0-9]*)(?:_reverse)?")
# This also matches the entries of an `nn.LSTMCell` or a pruned module, so none is passed over.
_MODULE_PATH = re.compile(rf"(?:(.*?)\.)??(?:parametrizations\.)?{_STEM}")
# For each of Keras's gates, its place among PyTorch's. A GRU has `zrn` here, and `rzn` there.
_GATE_ORDERS = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 1, 2, 3]}
_LAYER_CLASSES = {"RNN": SRN, "GRU": GRU, "LSTM": LSTM}


def from_torch(
    state_dict: Mapping[str, object],
    return_sequences: bool = True,
    *,
    return_state: bool = False,
    prefix: str | None = None,
    nonlinearity: Literal["tanh", "relu"] | None = None,
    dtype: str | keras.DTypePolicy | None = None,
    name: str | None = None,
) -> Recurrent:
    """Build the layer that computes what a PyTorch `nn.RNN`, `nn.LSTM` or `nn.GRU` does.

    The kind of module, its sizes, `num_layers`, `bidirectional`, `bias` and `proj_size` follow from
    the names and shapes of the entries. The layer reads `(batch, time, features)`, as with
    `batch_first=True`, and has no dropout. A mask takes the place of a packed sequence, and masked
    time steps give zeros. PyTorch need not be installed.

    For an `nn.LSTMCell` or the like, append `_l0` to each name. Remove pruning and parametrizations
    such as `weight_norm` in PyTorch first.

    Args:
        state_dict: Tensors or arrays by PyTorch's names, such as `module.state_dict()` or what
            `np.load` returns. It may be that of a whole model, whose other modules are left out.
        return_sequences: Whether to return PyTorch's `output`, `(batch, time, width)`. If not, the
            layer returns the last layer's `h_n`, with its directions concatenated.
        return_state: Whether to return the final state too. Its order, which is also that of
            `initial_state`, is `h_n[0], h_n[1], ...`, and for an LSTM
            `h_n[0], c_n[0], h_n[1], c_n[1], ...`.
        prefix: The path of the module within a model, such as "encoder.rnn". It is needed only if
            the model has several recurrent modules.
        nonlinearity: That of an `nn.RNN`, "tanh" or "relu", which a state dict does not record.
        dtype: The layer's dtype. The default is Keras's, whatever the dtype of the entries.
        name: The layer's name.

    Returns:
        A built `SRN`, `LSTM` or `GRU` with a copy of the weights. It is within a `Bidirectional`
        if the module is bidirectional, and several layers are within a `Stacked`.

    Raises:
        ValueError: If an entry of the module is missing, has the wrong shape or would go unused;
            if the state dict and `prefix` do not single out one recurrent module; or if
            `nonlinearity` is given for an LSTM or a GRU.

    Warns:
        UserWarning: If an `nn.RNN` is taken to have tanh, because `nonlinearity` is not given.

    Examples:
        >>> state_dict = {"weight_ih_l0": np.ones((12, 3)), "weight_hh_l0": np.ones((12, 4))}
        >>> layer = rb.layers.from_torch(state_dict)
        >>> type(layer).__name__, layer(np.ones((2, 5, 3))).shape
        ('GRU', TensorShape([2, 5, 4]))
    """
    module = _Module(state_dict, prefix)
    weights = module.convert_weights()
    options = module.get_cell_options(nonlinearity) | {"dtype": dtype}

    def make_layer(**flags: Any) -> Recurrent:
        if len(module.directions) == 2:
            return Bidirectional(_LAYER_CLASSES[module.kind](**options), **flags)
        return _LAYER_CLASSES[module.kind](**options, **flags)

    flags: Config = {
        "return_sequences": return_sequences,
        "return_state": return_state,
        "zero_output_for_mask": True,  # `pad_packed_sequence` fills with zeros too.
        "name": name,
    }
    if module.num_layers == 1:
        layer = make_layer(**flags)
    else:
        layer = Stacked([make_layer() for _ in range(module.num_layers)], **flags)
    layer.build((None, None, module.input_size))
    layer.set_weights(weights)
    return layer


class _Module:
    """One recurrent module of a state dict, with the arguments that its entries show.

    One entry of a kind is enough to switch an option on, so that the others count as missing.
    """

    def __init__(self, state_dict: Mapping[str, Any], prefix: str | None) -> None:
        self._state_dict = state_dict
        self._prefix = prefix = _resolve_prefix(state_dict, prefix)
        names = [key.removeprefix(prefix) for key in map(str, state_dict) if key.startswith(prefix)]
        if unused := [prefix + name for name in names if not _ENTRY_NAME.fullmatch(name)]:
            raise ValueError(
                "Expected only the weights and biases of an nn.RNN, nn.LSTM or nn.GRU. Received "
                f"also {unused}, which the layer would not use. Remove any pruning or "
                "parametrization in PyTorch first. For a cell such as nn.LSTMCell, append '_l0' "
                "to each name. Leave out entries that are no part of the module."
            )
        self.num_layers = 1 + max(int(match[1]) for match in map(_ENTRY_NAME.match, names) if match)
        self.directions = ["", "_reverse"] if any("_reverse" in name for name in names) else [""]
        self.bias = any(name.startswith("bias") for name in names)
        self.input_size = self._read("weight_ih_l0").shape[1]
        self.proj_size = 0
        if any(name.startswith("weight_hr") for name in names):
            self.kind, self._sized_by = "LSTM", "weight_hr_l0"
            self.proj_size, self.hidden_size = shape = self._read(self._sized_by).shape
            if self.proj_size >= self.hidden_size:
                raise ValueError(
                    f"Expected '{prefix}weight_hr_l0' to have the shape (proj_size, hidden_size), "
                    f"with fewer rows than columns. Received {shape}."
                )
            return
        self._sized_by = "weight_hh_l0"
        rows, self.hidden_size = shape = self._read(self._sized_by).shape
        # An LSTM that has lost its projection fits no kind, because proj_size < hidden_size.
        kinds = {len(order) * self.hidden_size: kind for kind, order in _GATE_ORDERS.items()}
        if rows not in kinds:
            raise ValueError(
                f"Expected '{prefix}weight_hh_l0' to have the shape (gates * hidden_size, "
                "hidden_size), with 1 gate for nn.RNN, 3 for nn.GRU or 4 for nn.LSTM. Received "
                f"{shape}. An LSTM with `proj_size` also needs '{prefix}weight_hr_l0'."
            )
        self.kind = kinds[rows]

    def convert_weights(self) -> Arrays:
        """Return the weights of every layer and direction, in the order and layout of our cells."""
        weights = []
        input_size, output_size = self.input_size, self.proj_size or self.hidden_size
        for number in range(self.num_layers):
            for suffix in (f"_l{number}{direction}" for direction in self.directions):
                weights.append(self._read_gates(f"weight_ih{suffix}", input_size))
                weights.append(self._read_gates(f"weight_hh{suffix}", output_size))
                if self.bias:
                    biases = np.stack([self._read_gates(f"bias_{x}{suffix}") for x in ("ih", "hh")])
                    # A GRU's reset gate scales part of the second bias, so its two are not added.
                    weights.append(biases if self.kind == "GRU" else biases.sum(axis=0))
                if self.proj_size:
                    weights.append(
                        self._read(f"weight_hr{suffix}", output_size, self.hidden_size).T
                    )
            input_size = len(self.directions) * output_size
        return weights

    def get_cell_options(self, nonlinearity: str | None) -> Config:
        """Return the arguments of the matching `SRN`, `LSTM` or `GRU` that go to its cell."""
        options: Config = {"units": self.hidden_size, "use_bias": self.bias}
        if self.proj_size:
            options["proj_size"] = self.proj_size
        if nonlinearity is not None:
            if self.kind != "RNN":
                raise ValueError(
                    "Expected `nonlinearity` only for an nn.RNN. Received "
                    f"nonlinearity={nonlinearity!r} for an nn.{self.kind}."
                )
            options["activation"] = _checks.choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        elif self.kind == "RNN":
            _checks.warn(
                "A state dict does not record the nonlinearity of an nn.RNN, so the layer has "
                'PyTorch\'s default, tanh. Pass `nonlinearity="tanh"` or `nonlinearity="relu"`.'
            )
        return options

    def _read_gates(self, name: str, *columns: int) -> np.ndarray:
        """Return an entry transposed, with its gates in Keras's order."""
        order = _GATE_ORDERS[self.kind]
        gates = np.split(self._read(name, len(order) * self.hidden_size, *columns), len(order))
        return np.concatenate([gates[i] for i in order]).T

    def _read(self, name: str, *shape: int) -> np.ndarray:
        """Return an entry in float64. It must have the shape, or if none is given, be a matrix."""
        key = self._prefix + name
        if key not in self._state_dict:
            raise ValueError(
                f"Expected an entry '{key}', as the others show a module with "
                f"num_layers={self.num_layers}, bidirectional={len(self.directions) == 2} and "
                f"bias={self.bias}. The state dict has none."
            )
        try:
            value = self._state_dict[key]
            if hasattr(value, "detach"):
                # NumPy cannot read a tensor that requires grad, is on a GPU or is in bfloat16.
                value = value.detach().cpu()
                value = (value.double() if value.is_floating_point() else value).numpy()
            value = np.asarray(value).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"Expected '{key}' to be an array of real numbers. {error}") from error
        if not shape and (value.ndim != 2 or not value.size):
            raise ValueError(f"Expected '{key}' to be a matrix. Received shape {value.shape}.")
        if shape and value.shape != shape:
            raise ValueError(
                f"Expected '{key}' to have the shape {shape}, as '{self._prefix}{self._sized_by}' "
                f"shows an nn.{self.kind} with hidden_size={self.hidden_size}. "
                f"Received {value.shape}."
            )
        return value


def _resolve_prefix(state_dict: Mapping[str, object], prefix: str | None) -> str:
    """Return the text before the names of the chosen module's entries, with its final dot."""
    if not isinstance(state_dict, Mapping):
        raise ValueError(
            "Expected a mapping from PyTorch's names to arrays, such as `module.state_dict()` "
            f"or `np.load(path)`. Received an object of type {type(state_dict).__name__}."
        )
    keys = list(map(str, state_dict))
    paths = sorted({match[1] or "" for match in map(_MODULE_PATH.match, keys) if match})
    if not paths:
        raise ValueError(
            "Expected the entries of an nn.RNN, nn.LSTM or nn.GRU, such as 'weight_ih_l0'. The "
            f"first names here are {keys[:8]}. From a checkpoint, pass the state dict within it."
        )
    path = paths[0] if prefix is None and len(paths) == 1 else prefix
    if not isinstance(path, str) or path.removesuffix(".") not in paths:
        raise ValueError(
            f"Expected `prefix` to choose one of the state dict's recurrent modules, {paths}. "
            f"Received: prefix={prefix!r}"
        )
    path = path.removesuffix(".")
    return f"{path}." if path else ""
