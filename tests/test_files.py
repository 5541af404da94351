"""Whatever goes wrong while a file is written or kept, no wrong numbers come out of it."""

import ast
import signal
import subprocess
import sys

import keras
import pytest
from reference.tools import assert_close, randomise

import keras_rnnbook as rb

WRITERS = {
    "model.keras": "model.save(path)",
    "stream": "rb.Stream(model).save(path)",
    "learner": "rb.OnlineLearner(model).save(path)",
    "model.onnx": "rb.export.to_onnx(model, path)",
    "served": "rb.export.to_saved_model(model, path)",
}
# A cap on the size of files makes a real write fail halfway. Its signal then kills the next one.
JOB = """
import resource, signal, sys
from pathlib import Path
import keras, keras_rnnbook as rb

def contents():
    return {{file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}}

path = sys.argv[1]
model = rb.Sequential([keras.Input((None, 1)), rb.layers.SRN(2)])
model.compile("adam", "mse", gradient="rtrl")
{write}
before = contents()
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
try:
    {write}
except Exception as error:
    print(error, flush=True)
    assert contents() == before
    print(repr({{str(file): hash(tuple(data)) for file, data in before.items()}}), flush=True)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    {write}
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_write_and_then_a_kill_leave_the_old_file(tmp_path, name):
    command = sys.executable, "-B", "-c", JOB.format(write=WRITERS[name]), name
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == -signal.SIGXFSZ, process.stderr
    assert "File too large" in process.stdout
    before = ast.literal_eval(process.stdout.splitlines()[-1])
    assert before
    assert {file: hash(tuple((tmp_path / file).read_bytes())) for file in before} == before


def test_a_damaged_model_is_refused_or_still_right(tmp_path):
    model = randomise(rb.Sequential([keras.Input((None, 2)), rb.layers.GRU(3)]))
    model.save(path := tmp_path / "model.keras")
    good, refused = path.read_bytes(), 0
    places = range(0, len(good), len(good) // 20)
    weight = good.index(model.get_weights()[0].tobytes())
    flipped = [good[:n] + bytes([good[n] ^ 0x55]) + good[n + 1 :] for n in (*places, weight)]
    for damaged in [good[:n] for n in places] + flipped:
        path.write_bytes(damaged)
        try:
            loaded = keras.saving.load_model(path)
        except Exception:
            refused += 1
        else:
            assert_close(loaded.get_weights(), model.get_weights(), 0)
    assert refused >= len(places)
