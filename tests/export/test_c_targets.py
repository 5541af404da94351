"""The kit's projects run generated C on this computer, on an emulated Cortex-M4, and in Node."""

import functools
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_rnnbook as rb

KIT = Path(__file__).parents[2] / "export"
TOOLS = {
    "c": ["cc"],
    "cortex_m4": ["arm-none-eabi-gcc", "qemu-system-arm"],
    "wasm": ["node"],
}
BAD_STATE, NOT_FINITE, BAD_ID, FAILED = 1, 2, 3, 64

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("c_targets")]  # Each is built once.


def command(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=600, **options)


def skip_without_tools(target):
    for tool in ["make", "awk", *TOOLS[target]]:
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    if target == "wasm" and not importlib.util.find_spec("ziglang"):
        pytest.skip("needs the package ziglang")
    if target == "cortex_m4":
        found = command("arm-none-eabi-gcc", "-print-file-name=rdimon.specs").stdout.strip()
        if not Path(found).is_absolute():
            pytest.skip("needs libnewlib-arm-none-eabi")


class Project:
    """One of the kit's projects, built for some generated code as its README says."""

    def __init__(self, target, source, folder):
        skip_without_tools(target)
        self.target, self.folder = target, folder
        self.make = ["make", "--silent", "-f", KIT / target / "Makefile", f"BUILD={folder}"]
        self.make += [f"MODEL={source.with_suffix('')}", f"PYTHON={sys.executable}"]
        built = command(*self.make)
        assert built.returncode == 0, built.stderr[-2000:]

    def run(self, *arrays):
        """Go on from `state.bin` in the working folder. Return the exit code and the outputs."""
        files = ["state.bin", *(f"{i}.bin" for i in range(len(arrays))), "outputs.bin"]
        for path, x in zip(files[1:], [*arrays, np.empty(0)], strict=True):
            x.tofile(path)
        words = {
            "c": [self.folder / "run", *files],
            "cortex_m4": [*self.make, "run", f"FILES={' '.join(files)}"],
            "wasm": ["node", self.folder / "run.mjs", *files],
        }
        done = command(*words[self.target])
        code = done.returncode
        if code and self.target == "cortex_m4":  # make ends its message with the emulator's code.
            code = int(done.stderr.split()[-1])
        outputs = np.fromfile("outputs.bin", "float32")
        return SimpleNamespace(code=code, message=done.stderr, outputs=outputs)


def readings(steps, features, seed=0):
    return np.random.default_rng(seed).normal(size=(1, steps, features)).astype("float32")


def make_learner(kit):
    lstm = rb.layers.LSTM(5, return_sequences=True, name="lstm")
    layers = [keras.Input((None, 3), name="sensors"), lstm, keras.layers.Dense(2, name="forecast")]
    model = kit.randomised(rb.Sequential(layers))
    model.compile(keras.optimizers.Adam(0.01), "mse", gradient=rb.RTRL(update_every=1))
    return rb.OnlineLearner(model)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def models(kit):
    stream = [
        keras.Input((None, 3), name="x"),
        keras.layers.Conv1D(4, 3, padding="causal", activation="tanh"),
        rb.layers.GRU(6, return_sequences=True),
        keras.layers.Dense(2, activation="softmax"),
    ]
    tokens = [
        keras.Input((None,), dtype="int32", name="ids"),
        keras.layers.Embedding(9, 3),
        rb.layers.SRN(4, return_sequences=True),
    ]
    return {
        "model": kit.randomised(rb.Sequential(stream)),
        "next-token": kit.randomised(rb.Sequential(tokens)),
        "learner": make_learner(kit),
    }


@pytest.fixture(scope="module")
def report(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    return functools.cache(lambda name: rb.export.to_c(models[name], folder / name, verify=False))


@pytest.fixture(scope="module")
def build(report, tmp_path_factory):
    @functools.cache
    def build(target, name):
        return Project(target, report(name).path, tmp_path_factory.mktemp(target))

    return build


@pytest.fixture(scope="module")
def learned(kit):
    """What Python's learner predicts over 90 steps, and its weights after the first 60."""
    x, y, learner = readings(90, 3), readings(90, 2, seed=1), make_learner(kit)
    y[:, 10:13] = np.nan  # no target
    first = learner.learn(x[:, :60], y[:, :60])
    weights = learner.model.get_weights()
    predictions = np.hstack([first, learner.learn(x[:, 60:], y[:, 60:])])
    return SimpleNamespace(x=x, y=y, predictions=predictions, weights=weights)


@pytest.fixture(scope="module")
def receiver(kit):
    return make_learner(kit)


@pytest.mark.parametrize("target", TOOLS)
def test_a_restarted_stream_agrees_with_keras(target, build, models):
    x = readings(40, 3)
    runs = [build(target, "model").run(part) for part in np.split(x, [17], axis=1)]
    assert [run.code for run in runs] == [0, 0]
    outputs = np.hstack([run.outputs for run in runs])
    assert_allclose(outputs, np.ravel(models["model"](x)), atol=1e-5)


@pytest.mark.parametrize("target", TOOLS)
def test_a_restarted_learner_agrees_with_python_and_comes_back(target, build, learned, receiver):
    x, y = learned.x, learned.y
    parts = slice(25), slice(25, 60)
    runs = [build(target, "learner").run(x[:, part], y[:, part]) for part in parts]
    assert [run.code for run in runs] == [0, 0]
    outputs = np.hstack([run.outputs for run in runs])
    assert_allclose(outputs, learned.predictions[:, :60].ravel(), atol=1e-5)

    rb.export.load_state(receiver, Path("state.bin").read_bytes())
    for weight, expected in zip(receiver.model.get_weights(), learned.weights, strict=True):
        assert_allclose(weight, expected, atol=1e-5)
    assert_allclose(receiver.learn(x[:, 60:], y[:, 60:]), learned.predictions[:, 60:], atol=1e-5)


def test_a_learners_state_moves_from_one_target_to_the_next(build, learned):
    parts = zip(TOOLS, np.split(learned.x, 3, axis=1), np.split(learned.y, 3, axis=1), strict=True)
    outputs = [build(target, "learner").run(x, y).outputs for target, x, y in parts]
    assert_allclose(np.hstack(outputs), learned.predictions.ravel(), atol=1e-5)


@pytest.mark.parametrize("target", TOOLS)
def test_a_bad_input_gives_its_status_and_the_stream_goes_on_without_it(target, build, models):
    project, x = build(target, "model"), readings(12, 3)
    refused = project.run(np.insert(x, 5, [0, np.nan, 0], axis=1))
    assert refused.code == NOT_FINITE
    assert "hop 5: status 2, an input is NaN" in refused.message
    outputs = np.hstack([refused.outputs, project.run(x[:, 5:]).outputs])
    assert_allclose(outputs, np.ravel(models["model"](x)), atol=1e-5)


@pytest.mark.parametrize("target", TOOLS)
def test_ids_are_integers_within_the_vocabulary(target, build, models):
    ids = np.array([[3, 8, 0, 5, 9, 1]], "int32")
    refused = build(target, "next-token").run(ids)
    assert refused.code == BAD_ID
    assert_allclose(refused.outputs, np.ravel(models["next-token"](ids[:, :4])), atol=1e-5)


@pytest.mark.parametrize("target", TOOLS)
def test_bad_files_leave_the_stored_state_as_it_was(target, build, learned):
    project, state = build(target, "learner"), Path("state.bin")
    x, y = learned.x[:, :4], learned.y[:, :4]
    assert project.run(x, y).code == 0
    stored = state.read_bytes()
    for arrays, words in [
        ((x.ravel()[:-1], y), "whole number of hops"),
        ((x, y[:, :3]), "as many hops"),
        ((x[:, :3], y), "as many hops"),
        ((x,), "usage"),
    ]:
        failed = project.run(*arrays)
        assert (failed.code, state.read_bytes()) == (FAILED, stored)
        assert words in failed.message

    assert build(target, "model").run(x).code == BAD_STATE
    state.write_bytes(stored[:-1])
    assert (project.run(x, y).code, state.read_bytes()) == (BAD_STATE, stored[:-1])


# Two streams of one compiled module take turns. The second is restored, and later reset.
TWO_STREAMS = """
import { readFileSync } from "node:fs";
import { Stream } from "./stream.mjs";

const module = await WebAssembly.compile(readFileSync("model.wasm"));
const [first, second] = [await Stream.create(module), await Stream.create(module)];
const outputs = [first.step([3])];
second.restore(first.store().buffer);
outputs.push(first.step([8]), second.step([8]));
second.reset();
const errors = [[], [1, 2], [2.5], [NaN], [-1]].map((ids) => {
  try { first.step(ids); } catch (error) { return error.status ?? error.name; }
});
outputs.push(second.step([3]), first.step([5]));
console.log(JSON.stringify({ outputs: outputs.map((y) => [...y]), errors }));
"""


def test_the_javascript_module_keeps_streams_apart_and_checks_arguments(build, models):
    folder = build("wasm", "next-token").folder
    done = command("node", "--input-type=module", "--eval", TWO_STREAMS, cwd=folder)
    assert done.returncode == 0, done.stderr[-2000:]
    results = json.loads(done.stdout)
    expected = np.array(models["next-token"](np.array([[3, 8, 5]])))
    assert_allclose(results["outputs"], expected[0, [0, 1, 1, 0, 2]], atol=1e-5)
    assert results["errors"] == [*["RangeError"] * 4, BAD_ID]


def test_a_project_is_rebuilt_for_another_model(build, report, tmp_path):
    sources, x = [report(name).path for name in ("next-token", "model")], readings(3, 3)
    *_, rebuilt = (Project("c", source, tmp_path / "build") for source in sources)
    outputs = rebuilt.run(x).outputs
    Path("state.bin").unlink()
    assert outputs.size == 6
    assert_array_equal(outputs, build("c", "model").run(x).outputs)


def test_a_model_with_two_outputs_is_refused(tmp_path):
    x = keras.Input((None, 3))
    model = keras.Model(x, [keras.layers.Dense(units)(x) for units in (1, 2)])
    source = rb.export.to_c(model, "two", verify=False).path
    with pytest.raises(AssertionError, match="expected a step with one input"):
        Project("c", source, tmp_path / "build")
