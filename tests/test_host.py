"""Importing and using the package leaves the process, Keras and TensorFlow as they were."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow  # Each test starts Python and imports TensorFlow.

PATCHED = [
    "keras.src.models.cloning._clone_functional_model",
    "keras.src.models.cloning._clone_sequential_model",
    "keras.src.saving.saving_lib._load_model_from_fileobj",
]

LIST_CHANGES = """
import json, sys

# These are imported only on use.
sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "tf2onnx", "matplotlib", "pandas"]))
import keras, tensorflow

def members():
    '''Each attribute of the modules of Keras and TensorFlow, and of the classes in them.'''
    found = {}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] not in ("keras", "tensorflow"):
            continue
        for key, value in list(vars(module).items()):
            found[name, key] = value
            if issubclass(type(value), type) and value.__module__ == name:
                found[name, key, "__bases__"] = value.__bases__
                found.update({(name, key, member): x for member, x in vars(value).items()})
    return found

before = members()
import keras_rnnbook
after = members()

changed = [path for path in before if after.get(path) is not before[path]]
added_to_classes = [path for path in after.keys() - before if path[2:] and path[:2] in before]
print(json.dumps(sorted(".".join(path) for path in changed + added_to_classes)))
"""

IMPORT_WITHOUT_PRIVATE_NAMES = """
import copy, json, warnings, keras, numpy as np
from keras.src.models import cloning
from keras.src.saving import saving_lib

load = saving_lib._load_model_from_fileobj
del cloning._clone_sequential_model, cloning._clone_functional_model
del saving_lib._load_model_from_fileobj
for base in keras.Model.__mro__:
    if "_resolve_auto_jit_compile" in vars(base):
        del base._resolve_auto_jit_compile
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import keras_rnnbook as rb
saving_lib._load_model_from_fileobj = load  # Keras itself would call it by its new name.

model = rb.Sequential([keras.Input((None, 1)), rb.layers.SRN(1)])
model.compile("sgd", "mse")
model.train_on_batch(np.ones((2, 3, 1)), np.ones((2, 1)))
assert type(copy.deepcopy(model)) is rb.Sequential
print(json.dumps([str(w.message) for w in caught if w.category is RuntimeWarning]))
"""


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


def printed_json(code):
    result = run_python(code)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_the_import_needs_no_exporter_and_changes_only_the_hooks_for_cloning_and_loading():
    assert printed_json(LIST_CHANGES) == PATCHED


def test_without_those_hooks_the_import_works_and_says_what_is_lost():
    about_loading, about_cloning = sorted(
        printed_json(IMPORT_WITHOUT_PRIVATE_NAMES), key=lambda text: "clone_model" in text
    )
    assert "clone_model" in about_cloning
    assert "checksums" in about_loading


def test_the_arguments_and_the_environment_are_left_alone(tmp_path):
    script = f"""
import os, sys, keras, numpy as np, tensorflow as tf
class Arguments(list):
    __getitem__ = __iter__ = None
arguments, environment = sys.argv, dict(os.environ)
sys.argv, os.dup2 = Arguments(), None
import keras_rnnbook as rb
sys.argv = arguments
model = rb.Sequential([keras.Input((None, 1)), rb.layers.SRN(1)])
rb.export.to_onnx(model, {str(tmp_path / "m.onnx")!r})
assert dict(os.environ) == environment
"""
    # An earlier import of tf2onnx in this process would hand down the level that it sets.
    result = run_python(script, TF_CPP_MIN_LOG_LEVEL="1")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("backend", ["jax", "openvino"])
def test_another_back_end_gets_one_clear_error(backend):
    last = run_python("import keras_rnnbook", KERAS_BACKEND=backend).stderr.splitlines()[-1]
    assert last.startswith("ImportError: keras-rnnbook needs Keras's TensorFlow back end")
    assert backend in last
