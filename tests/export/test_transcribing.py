"""The C program that transcribes WAV files, against the greedy decoding of the model's own call."""

import shutil
import subprocess
import wave
from pathlib import Path

import keras
import numpy as np
import pytest
from reference.tools import normal, randomise

import keras_rnnbook as rb

KIT = Path(__file__).parents[2] / "export"
SAMPLES = (3000 * normal(2400) * np.repeat(normal(50), 48)).clip(-32768, 32767).astype("int16")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("transcribing"),
    pytest.mark.skipif(not all(map(shutil.which, ["make", "awk", "cc"])), reason="needs C tools"),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Return the program, and the text that the model hears in the samples."""
    layers = [
        keras.Input((None, 1)),
        rb.layers.LogMel(frame_length=32, frame_step=16, num_mel_bins=5),
        keras.layers.LayerNormalization(),
        rb.layers.GRU(8, return_sequences=True),
        keras.layers.Dense(4),
    ]
    model, folder = randomise(rb.Sequential(layers), scale=1.5), tmp_path_factory.mktemp("c")
    rb.export.to_c(model, folder / "m", verify=False)
    settings = "MODEL=m", "BUILD=.", "PROGRAM=transcribe"
    subprocess.run(["make", "-f", KIT / "c/Makefile", *settings], cwd=folder, check=True)
    [labels] = rb.ctc.Decoder().update(model(SAMPLES[None, :, None] / 32768))
    assert len(set(labels)) > 1
    return folder / "transcribe", "".join("abc"[i - 1] for i in labels)


def write(path, channels=1, width=2, rate=8000):
    with wave.open(str(path), "wb") as writer:
        writer.setparams((channels, width, rate, 0, "NONE", ""))
        writer.writeframes(SAMPLES.tobytes())
    return path


def run(program, *paths, alphabet="abc"):
    command = [program, "8000", alphabet, *paths]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_each_file_starts_afresh_and_other_chunks_are_skipped(built, tmp_path):
    program, text = built
    plain, tagged = write(tmp_path / "plain.wav"), tmp_path / "tagged.wav"
    content, tag = plain.read_bytes(), b"LIST\3\0\0\0abc\0"
    tagged.write_bytes(content[:36] + tag + content[36:] + tag)
    assert run(program, plain, tagged).stdout == f"{text}\n{text}\n"


def test_what_it_would_mishear_is_refused(built, tmp_path):
    program, _ = built
    content = write(tmp_path / "plain.wav").read_bytes()
    (tmp_path / "cut.wav").write_bytes(content[:-9])
    (tmp_path / "raw.wav").write_bytes(content[44:])
    for done, reason in [
        (run(program, write(tmp_path / "a.wav", rate=16000)), "at 16000 Hz"),
        (run(program, write(tmp_path / "b.wav", channels=2)), "received 2 of"),
        (run(program, write(tmp_path / "c.wav", width=1)), "8-bit"),
        (run(program, tmp_path / "cut.wav"), "ends early"),
        (run(program, tmp_path / "raw.wav"), "expected a WAV file"),
        (run(program, tmp_path / "plain.wav", alphabet="ab"), "a character for each logit"),
    ]:
        assert done.returncode == 64
        assert reason in done.stderr
