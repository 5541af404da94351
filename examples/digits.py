"""Connected spoken digits: one model from the waveform to CTC logits (Free Spoken Digit Dataset).

It trains on padded waveforms, and then recognises WAV files block by block, in Python and as a C
program. The C needs `make` and `cc`.

Takes 0 to 4 are the test set. The settings are the better of two trials under `--validate`. With
`--leave-out`, the int8 file can be refused for too large an error.
"""

import io
import subprocess
import time
import wave
from pathlib import Path
from typing import NamedTuple

import common
import keras
import matplotlib.pyplot as plt
import numpy as np
from datasets import fetch_digits
from keras import layers

import keras_rnnbook as rb

KIT = Path(__file__).resolve().parents[1] / "export"
RATE, FULL_SCALE = 8000, 32768
DIGITS = "0123456789"  # Label 0 is the blank, so a digit's label is one more than the digit.
BLOCK = RATE // 10
BATCH_SIZE = 16


class Recording(NamedTuple):
    label: int
    speaker: str
    take: int
    samples: np.ndarray


def read_blocks(file, size=BLOCK):
    """Yields the samples of a WAV file, between -1 and 1, in blocks of shape `(size, 1)`."""
    with wave.open(file) as reader:
        if reader.getparams()[:3] != (1, 2, RATE):
            raise ValueError(
                f"Expected one channel of 16 bits at {RATE} Hz. Received: {reader.getparams()}"
            )
        while block := reader.readframes(size):
            yield np.frombuffer(block, "int16").astype("float32")[:, None] / FULL_SCALE


def write_wav(path, samples):
    with wave.open(str(path), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((samples * FULL_SCALE).astype("int16").tobytes())


def read_recordings():
    for name, content in fetch_digits().items():
        digit, speaker, take = Path(name).stem.split("_")
        samples = np.concatenate(list(read_blocks(io.BytesIO(content))))
        yield Recording(int(digit) + 1, speaker, int(take), samples)


def join(recordings, shortest, longest, rng):
    """Strings of one speaker's digits, and their labels. Each recording is used once."""
    waveforms, labels = [], []
    for speaker in sorted({x.speaker for x in recordings}):
        left = [x for x in recordings if x.speaker == speaker]
        rng.shuffle(left)
        while left:
            count = rng.integers(shortest, longest + 1)
            string, left = left[:count], left[count:]
            # A pause of up to 0.1 s comes before each digit. The model does not look ahead, so the
            # 0.2 s at the end are its time to name the last one.
            parts = [np.pad(x.samples, [(rng.integers(RATE // 10), 0), (0, 0)]) for x in string]
            waveforms.append(np.pad(np.concatenate(parts), [(0, RATE // 5), (0, 0)]))
            labels.append([x.label for x in string])
    return waveforms, labels


def distort(samples, rng):
    """The waveform at another speed, tilt of the spectrum and level, and with some noise."""
    x = samples[:, 0]
    x = np.interp(np.arange(0, len(x), rng.uniform(0.88, 1.12)), np.arange(len(x)), x)
    x = np.convolve(x, [1, rng.uniform(-0.7, 0.7)]) * 10 ** rng.uniform(-0.6, 0.6)
    if rng.random() < 0.5:
        x += rng.normal(0, x.std() * 10 ** rng.uniform(-2.5, -1), len(x))
    return x[:, None].astype("float32")


def make_model(units):
    return rb.Sequential(
        [
            keras.Input((None, 1), name="audio"),
            rb.layers.MaskNaN(),
            rb.layers.LogMel(RATE, name="log_mel"),
            layers.Rescaling(1 / 4, offset=1.5),  # The floor of -13.8 becomes about -2.
            layers.Conv1D(units, 5, strides=2, padding="causal", activation="relu"),
            layers.LayerNormalization(),
            rb.layers.GRU(units, return_sequences=True),
            layers.Dropout(0.2),
            rb.layers.GRU(units, return_sequences=True),
            layers.Dropout(0.2),
            layers.Dense(len(DIGITS) + 1, name="logits"),
        ]
    )


def train(model, recordings, epochs, rng):
    """Each epoch joins and distorts the recordings anew."""
    model.compile(
        keras.optimizers.AdamW(weight_decay=0.05, global_clipnorm=1.0),
        keras.losses.CTC(),
        metrics=[rb.ctc.ErrorRate()],
    )
    rate = keras.optimizers.schedules.CosineDecay(0.003, epochs)
    for epoch in range(epochs):
        waveforms, labels = join(recordings, 1, 4, rng)
        batches = rb.batches([distort(x, rng) for x in waveforms], labels, BATCH_SIZE)
        model.optimizer.learning_rate = rate(epoch)
        model.fit(batches, initial_epoch=epoch, epochs=epoch + 1, shuffle=False, verbose=2)


def recognise(stream, path, beam_width=None):
    """The digits in a WAV file, which is read block by block as if from a microphone."""
    stream.reset()
    decoder = rb.ctc.Decoder(beam_width)
    for block in read_blocks(str(path)):
        decoder.update(stream(block[None]))  # It returns the digits so far.
    return decoder.update(stream.flush())[0]


def build_program(model, folder, **options):
    """Writes the model as C, and returns the program that transcribes WAV files with it."""
    print(rb.export.to_c(model, folder / "digits", **options))
    settings = "MODEL=digits", "BUILD=.", "PROGRAM=transcribe"
    subprocess.run(["make", "-s", "-f", KIT / "c/Makefile", *settings], cwd=folder, check=True)
    return folder / "transcribe"


def run_program(program, paths):
    command = [program.resolve(), str(RATE), DIGITS, *paths]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [[DIGITS.index(digit) + 1 for digit in line] for line in lines.splitlines()]


def count_edits(expected, heard):
    """The fewest insertions, deletions and substitutions that turn one list into the other."""
    row = range(len(heard) + 1)
    for i, label in enumerate(expected, 1):
        above, row = row, [i]
        for j, guess in enumerate(heard):
            row.append(min(above[j] + (guess != label), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def plot(model, waveform, labels):
    frames = model.get_layer("log_mel")(waveform[None])[0]
    probabilities = keras.ops.softmax(model(waveform[None])[0])
    seconds = len(waveform) / RATE
    figure, (above, below) = plt.subplots(2, sharex=True)
    above.imshow(np.transpose(frames), origin="lower", aspect="auto", extent=(0, seconds, 0, 24))
    above.set(ylabel="Mel bin", title="Spoken: " + " ".join(DIGITS[i - 1] for i in labels))
    below.plot(np.linspace(0, seconds, len(probabilities)), probabilities[:, 1:], label=[*DIGITS])
    below.set(xlabel="Seconds", ylabel="Probability")
    below.legend(ncols=10, loc="upper center", bbox_to_anchor=(0.5, -0.3), columnspacing=0.6)
    return figure


flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=80, help="passes over the data (default: 80)")
flags.add_argument("--validate", action="store_true", help="score takes 5 to 9, not 0 to 4")
flags.add_argument("--leave-out", metavar="SPEAKER", help="train on the others, and score this one")
args = flags.parse_args()
keras.utils.set_random_seed(args.seed)
rng = np.random.default_rng(args.seed)

recordings = list(read_recordings())
speakers = sorted({x.speaker for x in recordings})
if args.leave_out not in (None, *speakers):
    flags.error(f"expected --leave-out to be one of {speakers}, received {args.leave_out!r}")
takes = range(5, 10) if args.validate else range(5)
known = [x for x in recordings if x.take >= takes.stop and x.speaker != args.leave_out]
scored = [x for x in recordings if x.take in takes]
if args.leave_out:
    scored = [x for x in recordings if x.speaker == args.leave_out]
if args.quick:
    known = known[:: 1 + len(known) // 500]
print(f"{len(known):,} training digits, {len(scored):,} to score")

model = make_model(32 if args.quick else 96)
started = time.perf_counter()
train(model, known, args.epochs, rng)
minutes = (time.perf_counter() - started) / 60
print(f"Trained {model.count_params():,} weights in {minutes:.1f} minutes")

# The scored strings are the same for every seed, and longer than those of training.
waveforms, labels = join(scored, 3, 7, np.random.default_rng(0))
folder = args.output / "digits"
folder.mkdir(parents=True, exist_ok=True)
paths = [folder / f"{i}_{''.join(DIGITS[k - 1] for k in x)}.wav" for i, x in enumerate(labels)]
for path, waveform in zip(paths, waveforms, strict=True):
    write_wav(path, waveform)
model.save(folder / "digits.keras")

stream = rb.Stream(model)
recognise(stream, paths[0])  # The first call compiles, so it is not timed.
program = build_program(model, folder)
methods = {
    "One padded batch": lambda: rb.ctc.Decoder().update(model(rb.pad(waveforms))),
    "Block by block": lambda: [recognise(stream, path) for path in paths],
    "Block by block, beam of 4": lambda: [recognise(stream, path, 4) for path in paths],
    "C": lambda: run_program(program, paths),
}
samples = rb.pad(join(known[:: 1 + len(known) // 100], 2, 2, rng)[0])
try:
    int8_program = build_program(model, folder / "int8", quantize="int8", samples=samples)
    methods["C in int8"] = lambda: run_program(int8_program, paths)
except rb.export.ExportError as refusal:  # Rounding moves some trained models too far.
    print(f"The int8 file was refused. {refusal}")
for method, transcribe in methods.items():
    started = time.perf_counter()
    heard = transcribe()
    factor = (time.perf_counter() - started) / (sum(map(len, waveforms)) / RATE)
    edits = sum(map(count_edits, labels, heard))
    print(f"{method}: {edits / len(scored):.2%} digit error, real-time factor {factor:.2g}")
print(f"Try: {program} {RATE} {DIGITS} {paths[0]}")
common.save(plot(model, waveforms[0], labels[0]), args.output / "digits.png")
