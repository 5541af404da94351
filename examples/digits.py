"""Connected spoken digits: one model from the waveform to CTC logits (Free Spoken Digit Dataset).

It trains on padded waveforms, and then recognises WAV files block by block, in Python and as a C
program. The C needs `make` and `cc`.
"""

import io
import resource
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
            layers.Dense(len(DIGITS) + 1, name="logits"),
        ]
    )


def train(model, recordings, epochs, rng):
    """Each epoch joins and distorts the recordings anew."""
    strings = [join(recordings, 1, 4, rng) for _ in range(1)]
    steps = epochs * -(-len(strings[0][1]) // BATCH_SIZE)
    rate = keras.optimizers.schedules.CosineDecay(0.005, steps, alpha=0.01)
    model.compile(keras.optimizers.AdamW(rate, 0.05, global_clipnorm=1.0), keras.losses.CTC())
    for epoch in range(epochs):
        waveforms, labels = join(recordings, 1, 4, rng)
        batches = rb.batches([distort(x, rng) for x in waveforms], labels, BATCH_SIZE)
        model.fit(batches, initial_epoch=epoch, epochs=epoch + 1, shuffle=False, verbose=2)
