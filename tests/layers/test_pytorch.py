"""`from_torch` against PyTorch's own results, which `reference/record_pytorch.py` recorded."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
from reference.tools import assert_close, hide, streamed

import keras_rnnbook as rb

# It is a whole model's state dict, with the inputs and each module's results beside it.
RECORDING = dict(np.load(Path(__file__).parents[1] / "reference/pytorch.npz"))
MODULES = [key.removesuffix("/output") for key in RECORDING if key.endswith("/output")]
X = RECORDING["x"]
MASK = np.arange(X.shape[1]) < RECORDING["lengths"][:, None]


def entries(module, prefix=""):
    own = [key for key in RECORDING if key.startswith(f"{module}.")]
    return {prefix + key.removeprefix(f"{module}."): RECORDING[key] for key in own}


def load(module, **options):
    nonlinearity = {"rnn": "tanh", "rnn_relu": "relu"}.get(module)
    return rb.layers.from_torch(RECORDING, prefix=module, nonlinearity=nonlinearity, **options)


def state(module, time):
    """PyTorch's `h` and `c`, in the documented order."""
    stacks = [RECORDING[key] for x in "hc" if (key := f"{module}/{x}_{time}") in RECORDING]
    return [tensor for cell in zip(*stacks, strict=True) for tensor in cell]


def refused(state_dict, *words, **options):
    with pytest.raises(ValueError, match=".*".join(map(re.escape, words))):
        rb.layers.from_torch(state_dict, **options)


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("module", MODULES)
def test_outputs_equal_pytorchs(module):
    output = load(module)(X)
    assert output.dtype == "float32"
    assert_close(output, RECORDING[f"{module}/output"], 1e-6)


@pytest.mark.parametrize("module", MODULES)
def test_a_padded_batch_with_states_equals_a_packed_sequence(module):
    layer = load(module, return_state=True, dtype="float64")
    actual = layer(hide(X, MASK), initial_state=state(module, 0), mask=MASK)
    assert_close(actual, [RECORDING[f"{module}/packed_output"], *state(module, "n")], 1e-12)


@pytest.mark.parametrize(("module", "directions"), [("gru", 1), ("lstm_projected", 2)])
def test_without_sequences_the_output_is_the_last_layers_final_h(module, directions):
    layer = load(module, return_sequences=False)
    expected = np.hstack(RECORDING[f"{module}/h_n"][-directions:])
    assert_close(layer(X, initial_state=state(module, 0), mask=MASK), expected, 1e-6)


@pytest.mark.parametrize("module", ["rnn_relu", "gru_no_bias", "lstm_projected"])
def test_the_layer_saves_and_loads(module, tmp_path):
    rb.Sequential([keras.Input((None, 2)), load(module, name="mine")]).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert model.layers[0].name == "mine"
    assert_close(model(X), RECORDING[f"{module}/output"], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("export", [rb.export.to_onnx, rb.export.to_litert, rb.export.to_c])
def test_a_projected_lstm_streams_and_exports(export, tmp_path):
    if export is rb.export.to_litert:
        pytest.importorskip("ai_edge_litert")
    model = rb.Sequential([keras.Input((None, 2)), load("lstm_projected_no_bias")])
    assert_close(streamed(rb.Stream(model), X, [2]), RECORDING["lstm_projected_no_bias/output"])
    assert export(model, tmp_path / "m").error < 1e-5


@pytest.mark.parametrize("proj_size", [-1, 1.5, 3, 4])
def test_a_projection_is_narrower_than_the_units(proj_size):
    with pytest.raises(ValueError, match=f"proj_size={proj_size}"):
        rb.layers.LSTM(3, proj_size=proj_size)


def test_an_rnn_without_a_nonlinearity_has_tanh_and_a_warning():
    with pytest.warns(UserWarning, match="relu"):
        layer = rb.layers.from_torch(entries("rnn"))
    assert_close(layer(X), RECORDING["rnn/output"], 1e-6)
    refused(entries("rnn"), "nonlinearity='gelu'", nonlinearity="gelu")
    refused(entries("gru"), "only for an nn.RNN", nonlinearity="relu")


@pytest.mark.parametrize("prefix", [None, "module.encoder", "module.encoder."])
def test_the_one_recurrent_module_of_a_model_is_found(prefix, tmp_path):
    np.savez(tmp_path / "m.npz", **entries("gru", "module.encoder."), **entries("head", "head."))
    layer = rb.layers.from_torch(np.load(tmp_path / "m.npz"), prefix=prefix)
    assert_close(layer(X), RECORDING["gru/output"], 1e-6)


def test_a_second_recurrent_module_or_cell_is_not_passed_over():
    refused(RECORDING, "`prefix`", "'gru'", "'lstm'")
    refused(RECORDING, "prefix='head'", prefix="head")
    refused(entries("gru", "a.") | {"b.weight_ih": np.ones((9, 2))}, "['a', 'b']")


@pytest.mark.parametrize(
    "name", ["weight_hh_l0_mask", "parametrizations.weight_hh_l0.original0", "weight_ih_l00", "h0"]
)
def test_an_entry_that_would_go_unused_is_named(name):
    refused(entries("gru", "m.") | {f"m.{name}": np.ones((9, 3))}, f"'m.{name}'", "not use")


@pytest.mark.parametrize("module", MODULES)
def test_every_missing_or_misshapen_entry_is_named(module):
    whole = entries(module, "m.")
    for key, value in whole.items():
        refused({k: v for k, v in whole.items() if k != key}, f"'{key}'")
        for wrong in value[None], value[:0], np.concatenate([value, value]), None, value * 1j:
            refused(whole | {key: wrong}, f"'{key}'")
        if value.shape != value.T.shape:
            refused(whole | {key: value.T}, f"'{key}'")


def test_a_missing_layer_is_named():
    refused({k: v for k, v in entries("gru_no_bias").items() if "l1" not in k}, "'weight_ih_l1'")


def test_what_is_no_state_dict_is_refused():
    refused(list(entries("gru").values()), "mapping", "list")
    refused({"epoch": 3, "model": entries("gru")}, "'epoch'", "checkpoint")


def test_half_precision_biases_are_added_without_rounding():
    half = {key: value.astype("float16") for key, value in entries("lstm").items()}
    bias = rb.layers.from_torch(half).get_weights()[2]
    assert_close(bias, half["bias_ih_l0"].astype("float32") + half["bias_hh_l0"], 1e-7)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_pytorchs_own_tensors(dtype):
    torch = pytest.importorskip("torch")
    module = torch.nn.GRU(2, 3, batch_first=True)
    module.load_state_dict({key: torch.tensor(value) for key, value in entries("gru").items()})
    layer = rb.layers.from_torch(dict(module.to(getattr(torch, dtype)).named_parameters()))
    assert_close(layer(X), module.double()(torch.tensor(X))[0].detach(), 1e-6)
