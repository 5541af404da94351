"""A stock convolutional-recurrent network names an appliance by its power use, frame by frame.

It is converted in one line, and streamed in ONNX Runtime and in LiteRT. The data is ACSF1.

The settings were fixed before any run.
"""

import time
from functools import partial

import common
import keras
import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from sktime.datasets import load_acsf1

import keras_rnnbook as rb

CLASSES, CROP = 10, 240


def read(split):
    """Recordings `(count, 1460, 1)`, which repeat in fours, and their appliances."""
    x, y = load_acsf1(split=split, return_type="numpy3D")
    return x.transpose(0, 2, 1).astype("float32"), y.astype(int)


def in_onnx_runtime(path):
    """A function from named inputs to named outputs, and a state of zeros."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [y.name for y in session.get_outputs()]
    dtypes = {"tensor(float)": "float32", "tensor(double)": "float64"}
    state = {x.name: np.zeros((1, x.shape[1]), dtypes[x.type]) for x in session.get_inputs()[1:]}
    return lambda **feed: dict(zip(names, session.run(None, feed), strict=True)), state


def in_litert(path):
    run = Interpreter(str(path), num_threads=1).get_signature_runner()
    details = run.get_input_details().items()
    return run, {name: np.zeros(d["shape"], "float32") for name, d in details if name != "power"}


def listen(run, state, recording, steps):
    """The probabilities after each chunk of one recording, and the median seconds for a chunk."""
    probabilities, seconds = [], []
    for chunk in recording.reshape(-1, 1, steps, 1):
        start = time.perf_counter()
        results = run(power=chunk, **state)
        state = {name: results[f"next_{name}"] for name in state}
        seconds.append(time.perf_counter() - start)
        probabilities.append(results["appliance"][0])
    return np.array(probabilities), np.median(seconds)


flags = common.parser(__doc__)
flags.add_argument(
    "--validate", action="store_true", help="score a held-out 30% of the training set"
)
args = flags.parse_args()
keras.utils.set_random_seed(args.seed)
rng = np.random.default_rng(args.seed)

x, y = read("train")
if args.validate:
    held = rng.permutation(len(y)) < 0.3 * len(y)
    name, x, y, x_scored, y_scored = "held-out", x[~held], y[~held], x[held], y[held]
else:
    name, (x_scored, y_scored) = "test", read("test")
if args.quick:  # fewer and shorter recordings
    x_scored, y_scored = x_scored[::3, :CROP], y_scored[::3]
window = x_scored.shape[1]

stock = keras.Sequential(
    [
        keras.Input((None, 1), name="power"),
        layers.Conv1D(48, 8, strides=4),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.SeparableConv1D(64, 5),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.GRU(64, return_sequences=True),
        layers.GlobalAveragePooling1D(),
        layers.Dense(CLASSES, activation="softmax", name="appliance"),
    ]
)
# There are ten recordings of each appliance, so training sees many short pieces of them.
rows = rng.integers(0, len(x), 32 * (150 if args.quick else 1500))
starts = 4 * rng.integers(0, (x.shape[1] - CROP) // 4 + 1, len(rows))
rate = keras.optimizers.schedules.CosineDecay(0.005, len(rows) // 32)
stock.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
stock.fit(x[rows[:, None], starts[:, None] + np.arange(CROP)], y[rows], verbose=2)

model = rb.convert(stock)

stream = rb.Stream(model)
print(f"A frame is {stream.hop} samples, and the first {stream.latency} are warm-up.")
args.output.mkdir(parents=True, exist_ok=True)


def export(write, file, **options):
    return write(model, args.output / f"appliances_{file}", samples=x[:2, :CROP], **options).path


onnx, litert = partial(export, rb.export.to_onnx), partial(export, rb.export.to_litert)
frame_file = onnx("frame.onnx", streaming=True, steps=stream.hop)
chunk_file, window_file = onnx("chunk.onnx", streaming=True), onnx("window.onnx")
runtimes = {
    "ONNX Runtime": map(in_onnx_runtime, [frame_file, window_file]),
    "ONNX Runtime with dynamic shapes": map(in_onnx_runtime, [chunk_file, window_file]),
    "LiteRT": map(in_litert, [litert("frame.tflite"), litert("window.tflite", steps=window)]),
}

whole = stock.predict(x_scored, verbose=0)
distances = np.linalg.norm(x_scored[:, None, :, 0] - x[:, :window, 0], axis=-1)
print(f"Nearest recording: {np.mean(y[distances.argmin(1)] == y_scored):.1%} of {name} recordings")
print(f"Stock model, whole window: {np.mean(whole.argmax(1) == y_scored):.1%}")
for runtime, ((run, state), (rerun, zeros)) in runtimes.items():
    histories, frames, windows = [], [], []
    for recording in x_scored:  # in turn, so that both meet the same load on the machine
        history, seconds = listen(run, state, recording, stream.hop)
        histories.append(history)
        frames.append(seconds)
        windows.append(listen(rerun, zeros, np.tile(recording, (5, 1)), window)[1])
    guesses, frame, again = np.array(histories), np.median(frames), np.median(windows)
    print(
        f"{runtime}, frame by frame: {np.mean(guesses[:, -1].argmax(1) == y_scored):.1%}; "
        f"probabilities within {abs(guesses[:, -1] - whole).max():.0e}; {1e6 * frame:.0f} µs a "
        f"frame against {1e6 * again:.0f} µs for the window, {again / frame:.1f} times less"
    )

figure, axes = plt.subplots(figsize=(7, 4))
heard = stream.hop * np.arange(1, guesses.shape[1] + 1)
right = np.mean(guesses.argmax(2) == y_scored[:, None], axis=0)
axes.plot(heard[heard > stream.latency], right[heard > stream.latency])
axes.set(xlabel="Samples read", ylabel="Accuracy", ylim=(0, 1), title=f"ACSF1, {name} recordings")
common.save(figure, args.output / "appliances.png")
