"""The commands and the clients' code, just as the manual gives them."""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import wave
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference.manual import CLIENTS, ROOT, blocks

import keras_rnnbook as rb
from keras_rnnbook.export import command

KIT = ROOT / "export"
# `.ci/run` makes these installs, MLflow has its own test, and TensorFlow Serving is not at hand.
ELSEWHERE = "micromamba", "sudo apt-get", "pip", "python export/serving", "mlflow", "docker", "curl"
ELSEWHERE += ("python examples/",)  # Each has its own test, and may download data.


def write_files_of_text_and_speech():
    alphabet = sorted(set("First Citizen:"))
    ids = keras.Input((None,), dtype="int32"), keras.layers.Embedding(len(alphabet), 3)
    scores = rb.layers.SRN(4, return_sequences=True), keras.layers.Dense(len(alphabet))
    Path("output").mkdir()
    rb.export.to_onnx(rb.Sequential([*ids, *scores]), "output/shakespeare.onnx", streaming=True)
    Path("output/shakespeare.json").write_text(json.dumps(alphabet))

    sizes = {"source_vocabulary_size": 6, "target_vocabulary_size": 5}
    rb.models.EncoderDecoder(rb.layers.SRN(3), rb.layers.SRN(3), **sizes).save("speller.keras")

    recogniser = rb.Sequential([keras.Input((None, 1)), rb.layers.LogMel(), keras.layers.Dense(11)])
    Path("out").mkdir()
    rb.export.to_c(recogniser, "out/digits")
    for name in "first.wav", "second.wav":
        with wave.open(name, "wb") as writer:
            writer.setparams((1, 2, 8000, 0, "NONE", ""))
            writer.writeframes(np.arange(800, dtype="int16").tobytes())


@pytest.mark.slow
@pytest.mark.skipif(
    not (
        all(map(shutil.which, ["node", "arm-none-eabi-gcc", "qemu-system-arm"]))
        and (KIT / "node_modules").exists()
        and "LIBTENSORFLOW" in os.environ
    ),
    reason="needs node, libtensorflow and the Cortex-M4 tools, as `.ci/run` installs them",
)
def test_every_block_runs(kit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(KIT)
    onnx_learner = importlib.import_module("onnx_learner")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), os.pathsep)
    for target in KIT, KIT / "onnx_stream.mjs", KIT / "node_modules":
        Path(target.name).symlink_to(target)
    Path("libtensorflow").symlink_to(os.environ["LIBTENSORFLOW"])
    layers = rb.layers.SRN(4, return_sequences=True), keras.layers.Dense(1, name="forecast")
    model = kit.randomised(rb.Sequential([keras.Input((None, 2), name="sensors"), *layers]))
    model.compile("sgd", "mse", gradient="rtrl")
    model.save("model.keras")
    rb.OnlineLearner(model).save("learner.npz")
    x = np.random.default_rng(0).standard_normal((1, 25, 2), "float32")
    np.save("inputs.npy", x)
    np.save("x.npy", x)
    x.tofile("inputs.bin")
    np.save("targets.npy", y := x[..., :1])
    write_files_of_text_and_speech()

    text = "".join(blocks(CLIENTS, "sh") + blocks(ROOT / "docs/guides/export.md", "sh"))
    for line in dict.fromkeys(text.replace("\\\n", "").splitlines()):
        if line.startswith("rnnbook-export"):
            assert command.main(shlex.split(line)[1:]) == 0, line
        elif not line.startswith(ELSEWHERE):
            subprocess.run(line, shell=True, check=True, timeout=300)
    assert_allclose(np.load("outputs.npy"), model(x), atol=1e-5)
    # The three targets have each read the inputs, and have handed one stream on by its state.
    continued = model(np.tile(x, (1, 3, 1)))[0, -x.shape[1] :, 0]
    assert_allclose(np.fromfile("outputs.bin", "float32"), continued, atol=1e-5)
    assert_allclose(np.load("predictions.npy")[:, 0], model(x)[:, 0], atol=1e-5)

    program = re.search(r"(?:^    .*\n)+", onnx_learner.__doc__, re.M)[0]
    names = {"OnnxLearner": onnx_learner.OnnxLearner, "x": x, "y": y}
    exec(textwrap.dedent(program), names)
    assert names["forecast"].shape == y.shape
    script, for_wasm = blocks(CLIENTS, "js")
    shown = subprocess.check_output(["node", "--input-type=module", "-e", script], text=True)
    assert shown.startswith("[ 1, 3, 1 ]")
    from_disk = 'const fetch = async (x) => new Response((await import("fs")).readFileSync(x));'
    script = f"{from_disk}{for_wasm}console.log(forecast[0]);"
    shown = subprocess.check_output(["node", "--input-type=module", "-e", script], cwd="build/wasm")
    assert_allclose(float(shown), model(np.array([[[0.1, 0.2]]]))[0, 0, 0], atol=1e-5)
    mapped = re.search(r'"(\./node_modules/.+)"', (KIT / "onnx_stream.mjs").read_text())[1]
    assert Path(mapped).is_file()
