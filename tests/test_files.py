"""Whatever goes wrong while a file is written or kept, no wrong numbers come out of it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from reference.tools import assert_close, randomise

import keras_rnnbook as rb
from keras_rnnbook import _files

WRITERS = {
    "model.keras": "model.save(path)",
    "stream": "rb.Stream(model).save(path)",
    "learner": "rb.OnlineLearner(model).save(path)",
    "model.onnx": "rb.export.to_onnx(model, path)",
    "served": "rb.export.to_saved_model(model, path)",
}
# A cap on the size of files makes each real write fail halfway. Its signal then kills one more.
JOB = """
import json, resource, signal, sys
from pathlib import Path
import keras, keras_rnnbook as rb

def contents():
    return {str(file): file.read_bytes() for file in Path().rglob("*") if file.is_file()}

def write(path):
    exec(writers[path], {"model": model, "path": path, "rb": rb})

writers = json.loads(sys.argv[1])
model = rb.Sequential([keras.Input((None, 1)), rb.layers.SRN(2)])
model.compile("adam", "mse", gradient="rtrl")
for path in writers:
    write(path)
before = contents()
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
for path in writers:
    try:
        write(path)
    except Exception as error:
        assert "File too large" in str(error), error
        assert contents() == before, path
    else:
        raise AssertionError(f"{path} was written")
print(json.dumps({file: data.hex() for file, data in before.items()}), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
write("served")
"""


@pytest.mark.slow
def test_failed_writes_and_then_a_kill_leave_the_old_files(tmp_path):
    command = sys.executable, "-B", "-c", JOB, json.dumps(WRITERS)
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert process.returncode == -signal.SIGXFSZ, process.stderr
    before = json.loads(process.stdout.splitlines()[-1])
    assert {Path(file).parts[0] for file in before} == set(WRITERS)
    assert {file: (tmp_path / file).read_bytes().hex() for file in before} == before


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


def small():
    model = rb.Sequential([keras.Input((None, 1)), rb.layers.TDNN(1, 1)])
    model.compile("sgd", "mse", gradient=rb.BPTT(2))
    return model


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", WRITERS)
def test_permissions_are_kept_and_a_url_is_no_local_name(tmp_path, monkeypatch, name):
    def write(path):
        exec(WRITERS[name], {"model": model, "path": path, "rb": rb})

    model, path = small(), tmp_path / name
    write(path)
    modes = {file: 0o700 if file.is_dir() else 0o600 for file in [path, *path.rglob("*")]}
    for file, mode in modes.items():
        file.chmod(mode)
    write(path)
    assert {file: file.stat().st_mode & 0o777 for file in modes} == modes
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="URL"):
        write(Path(f"file://{tmp_path}/other/{name}"))
    assert os.listdir(tmp_path) == [name]


def test_an_export_deletes_nothing_that_it_did_not_write(tmp_path):
    model = small()
    rb.export.to_saved_model(model, tmp_path / "exported", verify=False)
    for name in "assets/only.csv", "variables/notes.txt", "variables/a/b", ".env":
        folder = shutil.copytree(tmp_path / "exported", tmp_path / Path(name).name)
        users_file = folder / name
        users_file.parent.mkdir(exist_ok=True)
        users_file.write_text("mine")
        with pytest.raises(ValueError, match=f"'{users_file.name}'.*lost"):
            rb.export.to_saved_model(model, folder)
        assert users_file.read_text() == "mine"


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="device or pipe"):
        rb.Stream(small()).save(tmp_path / "pipe")


@pytest.mark.parametrize("fault", ["foreign", "plain", "inflating", "claiming", "header", "model"])
def test_a_large_archive_is_refused_before_it_is_read(tmp_path, fault):
    path, large = tmp_path / "file.npz", np.zeros(2**26, "uint8")
    header = {"kind": "keras-rnnbook learner", "version": 1, "update_every": 1}
    own = {"header": json.dumps(header), "model": np.zeros(1, "uint8")}
    if fault == "model":
        np.savez_compressed(path, x=large)
        own["model"] = np.fromfile(path, "uint8")
    arrays = {"foreign": {"x": large}, "plain": {"x": large}, "header": {"header": large}}
    arrays["inflating"] = own | {"state/h": large}
    (np.savez if fault == "plain" else np.savez_compressed)(path, **arrays.get(fault, own))
    if fault == "claiming":
        with zipfile.ZipFile(path, "a") as archive, archive.open("state/h.npy", "w") as entry:
            claim = {"descr": "<f4", "fortran_order": False, "shape": (2**26,)}
            np.lib.format.write_array_header_1_0(entry, claim)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="Expected"):
            rb.OnlineLearner.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("bit", [1, 16])
def test_no_flipped_bit_of_an_archive_gives_other_arrays(tmp_path, bit):
    arrays = {"large": np.arange(5000.0), "small": np.arange(3)}
    _files.save_archive(path := tmp_path / "file", "stream", arrays, {})
    good, refused = path.read_bytes(), 0
    start = good.index(arrays["large"].tobytes())
    for place in [*range(start + 1), *range(start + 39_999, len(good))]:
        path.write_bytes(good[:place] + bytes([good[place] ^ bit]) + good[place + 1 :])
        try:
            found, _ = _files.load_archive(path, "stream")
        except ValueError:
            refused += 1
        else:
            np.testing.assert_equal(found, arrays)
    assert refused > start / 2


@pytest.mark.parametrize("kind", [rb.Sequential, keras.Sequential])
@pytest.mark.parametrize("entry", ["metadata.json", "model.weights.h5"])
def test_each_entry_of_a_model_is_held_to_its_checksum(tmp_path, kind, entry):
    model = kind([keras.Input((None, 2)), rb.layers.GRU(3)])
    model.save(path := tmp_path / "model.keras")
    raw, data = bytearray(path.read_bytes()), zipfile.ZipFile(path).read(entry)
    weight = model.get_weights()[0].tobytes()
    raw[raw.index(weight if weight in data else data)] ^= 1
    path.write_bytes(raw)
    with pytest.raises((ValueError, zipfile.BadZipFile), match=r"checksum|CRC"):
        keras.saving.load_model(path)
    if kind is rb.Sequential:
        with pytest.raises(ValueError, match=f"'{entry}' fails its checksum"):
            model.load_weights(path)
