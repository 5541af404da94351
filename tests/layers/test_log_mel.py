"""`LogMel` against NumPy's FFT and `tf.signal`, under masks, in streams, and in exported files."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from reference.tools import assert_close, normal, randomise, streamed

import keras_rnnbook as rb

SMALL = {"frame_length": 32, "frame_step": 12, "num_mel_bins": 5}
X = 0.1 * normal(3, 200, 1, dtype="float32")


def by_fft(x, sampling_rate=8000, frame_length=256, frame_step=160, num_mel_bins=24):
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], frame_length, 1)[:, ::frame_step]
    power = abs(np.fft.rfft(frames * np.hanning(frame_length + 1)[:-1])) ** 2
    mels = 2595 * np.log10(1 + np.fft.rfftfreq(frame_length, 1 / sampling_rate) / 700)
    edges = np.linspace(0, 2595 * np.log10(1 + sampling_rate / 1400), num_mel_bins + 2)
    filters = [np.interp(mels, edges[i : i + 3], [0, 1, 0]) for i in range(num_mel_bins)]
    return np.log(power @ np.transpose(filters) + 1e-6)


def recogniser(**options):
    front = [keras.Input((None, 1), name="audio"), rb.layers.MaskNaN()]
    body = [
        keras.layers.Conv1D(4, 3, strides=2, padding="causal", activation="tanh"),
        rb.layers.GRU(4, return_sequences=True, name="y"),
    ]
    return randomise(rb.Sequential([*front, rb.layers.LogMel(**SMALL | options), *body]), scale=0.3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampling_rate": 16000, "frame_length": 400, "num_mel_bins": 40},
        {"frame_length": 33, "frame_step": 50, "num_mel_bins": 1},
    ],
)
def test_equals_the_fft(options):
    x = normal(2, 900, 1) * np.logspace(-5, 0, 900)[:, None]
    x[0, :450] = 0
    assert_close(rb.layers.LogMel(**options, dtype="float64")(x), by_fft(x, **options), 1e-10)
    assert_close(rb.layers.LogMel(**options)(x), by_fft(x, **options), 1e-4)


def test_equals_tf_signal():
    x = normal(2, 900, 1)
    power = abs(tf.signal.stft(x[..., 0], 256, 160)) ** 2
    filters = tf.signal.linear_to_mel_weight_matrix(24, 129, 8000, 0.0, 4000.0, tf.float64)
    assert_close(rb.layers.LogMel(dtype="float64")(x), np.log(power @ filters + 1e-6), 1e-7)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_rounds_only_the_result(policy):
    x = np.sin(np.arange(640, dtype="float32"))[None, :, None]  # It leaves most bins quiet.

    def run_each_way(dtype):
        layers = [rb.layers.MaskNaN(dtype=dtype), rb.layers.LogMel(dtype=dtype)]
        model = rb.Sequential([keras.Input((None, 1)), *layers])
        return layers[1](layers[0](x)), model(x), rb.Stream(model)(x)

    half = policy.removeprefix("mixed_")
    for frames, exact in zip(run_each_way(policy), run_each_way("float32"), strict=True):
        expected = tf.cast(exact, half)
        assert_close(frames, expected, 0)
    with pytest.raises(ValueError, match=f"Received {half}"):
        rb.layers.LogMel(dtype=policy)(tf.cast(x, half))


def test_padding_changes_nothing():
    model, x = recogniser(), X.copy()
    x[0, 131:] = x[1, :50] = x[2, 70:95] = np.nan
    y = model(x)
    for waveform, outputs, mask in zip(x, y, y._keras_mask, strict=True):
        assert_close(outputs[mask], model(waveform[None, ~np.isnan(waveform[:, 0])])[0])


def test_a_plain_keras_model_keeps_the_frames_without_padding():
    layers = [keras.Input((None, 1)), rb.layers.MaskNaN(), rb.layers.LogMel(**SMALL)]
    y = keras.Sequential(layers)(rb.pad([X[0], X[1, :67], X[2, :68]]))
    assert list(np.sum(y._keras_mask, 1)) == [15, 3, 4]
    assert_close(y[1, :3], by_fft(X[1:2, :67], **SMALL)[0], 1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("frame_step", [12, 32, 40])
def test_a_stream_takes_chunks_of_any_length(frame_step):
    model = recogniser(frame_step=frame_step)
    stream = rb.Stream(model)
    assert_close(np.hstack([streamed(stream, X, [1, 31, 32, 101]), stream.flush()]), model(X))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*does not support masking")
def test_a_native_stream():
    model = recogniser()
    stream = rb.Stream(model, native=True)
    assert_close(np.hstack([streamed(stream, X, [1, 101]), stream.flush()]), model(X))


def test_saves_and_loads(tmp_path):
    model = recogniser(sampling_rate=11025)
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(X), model(X), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("export", "name", "options"),
    [
        (rb.export.to_onnx, "m.onnx", {}),
        (rb.export.to_onnx, "m.onnx", {"streaming": True}),
        (rb.export.to_litert, "m.tflite", {}),
        (rb.export.to_saved_model, "m", {}),
        (rb.export.to_c, "m", {}),
    ],
)
def test_exports(export, name, options, tmp_path):
    if export is rb.export.to_litert:
        pytest.importorskip("ai_edge_litert")
    assert export(recogniser(), tmp_path / name, **options).error < 1e-5


@pytest.mark.slow
def test_an_int8_file_keeps_the_quiet_bins_beside_a_loud_one(tmp_path):
    audio = keras.Input((None, 1), name="audio")
    frames = rb.layers.LogMel()(audio)
    model = randomise(rb.Model(audio, [frames, keras.layers.Dense(64)(frames)]))
    x = (np.sin(np.arange(900))[:, None] + 0.01 * normal(2, 900, 1)).astype("float32")
    rb.export.to_onnx(model, tmp_path / "m.onnx", quantize="int8", samples=x)
    actual = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"audio": x})[0]
    assert_close(actual, by_fft(x), 1e-3)


def test_refusals():
    with pytest.raises(ValueError, match="fewer bins or longer frames"):
        rb.layers.LogMel(num_mel_bins=128)
    with pytest.raises(ValueError, match="frame_step=0"):
        rb.layers.LogMel(frame_step=0)
    for shape in [(1, 300), (1, 300, 2)]:
        with pytest.raises(ValueError, match=r"\(batch, samples, 1\)"):
            rb.layers.LogMel()(np.ones(shape))
    with pytest.raises(ValueError, match="at least one frame"):
        rb.layers.LogMel()(np.ones((1, 255, 1)))
    traced = tf.function(rb.layers.LogMel(), input_signature=[tf.TensorSpec((1, None, 1))])
    with pytest.raises(tf.errors.InvalidArgumentError, match="at least one frame"):
        traced(np.ones((1, 255, 1), "float32"))
