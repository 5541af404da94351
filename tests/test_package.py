"""Rules for the package as a whole."""

import ast
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from make_reference import HANDED, PAGE, members, page, public

import keras_rnnbook as rb

PACKAGE = Path(rb.__file__).parent
SOURCES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")
# Each part imports only from those before it, and from the modules that start with `_`.
ORDER = [
    *[
        "data",
        "ops",
        "cells",
        "engines",
        "verification",
        "layers",
        "padding",
        "graph",
        "gradients",
        "training",
    ],
    *["online", "conversion", "sysid", "models", "testing", "export"],
]
RELEASED = Path(__file__).parent / "stored" / "signatures.json"


def signatures():
    found = {}
    for name, item in [*public(), *((kind.__name__, kind) for kind in HANDED)]:
        own = {f".{key}": x for key, x in members(item).items()} if inspect.isclass(item) else {}
        for key, member in ({"": item} | own).items():
            parameters = inspect.signature(member).parameters if inspect.isfunction(member) else {}
            found[name + key] = [
                [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
                for p in parameters.values()
            ]
    return found


def test_released_names_and_arguments_stay():
    current, released = signatures(), json.loads(RELEASED.read_text())
    assert current.keys() == released.keys(), "Add a new public name to signatures.json."
    for name, before in released.items():
        now = current[name]
        assert all(parameter in now for parameter in before), name
        positional = [p for p in before if p[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert all(p[2] is not None or "VAR" in p[1] for p in now if p not in before), name


def test_every_public_name_has_an_example():
    assert [name for name, item in public() if ">>>" not in (item.__doc__ or "")] == []


def test_the_reference_is_that_of_the_docstrings():
    assert PAGE.read_text("utf-8") == page(), "Run `python docs/make_reference.py`."


def test_imports_run_one_way():
    for path in SOURCES:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        allowed = ORDER[: ORDER.index(own) + 1] if own[0] != "_" else []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("keras_rnnbook"):
                for part in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert part[0] == "_" or part in allowed, f"{path} imports {part}"


def test_private_keras_and_tensorflow_are_used_in_one_place():
    texts = {path: path.read_text() for path in SOURCES if path.parent.name != "_compat"}
    everything = "\n".join(texts.values())
    ours = set(re.findall(r"(?:def |self\.|^ +)(_[a-z]\w*)(?:\(|[:,]| =)", everything, re.M))
    ours |= {path.stem for path in PACKAGE.glob("_*")} | {"_fields", "_replace"}
    for path, text in texts.items():
        assert not re.search(r"keras\.src|(from|import) tensorflow\.|__internal__", text), path
        assert set(re.findall(r"\.(_[a-z]\w*)", text)) <= ours, path
    # The linter refuses any other use of another object's private member.
    assert everything.count("noqa: SLF001") < 10


@pytest.mark.slow
def test_the_host_process_is_left_alone(tmp_path):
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
    result = python(script, TF_CPP_MIN_LOG_LEVEL="1")
    assert result.returncode == 0, result.stderr


def python(code, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_onnx_and_matplotlib_are_imported_only_on_use():
    blocked = "onnx", "onnxruntime", "tf2onnx", "matplotlib", "pandas"
    result = python(
        f"import sys; sys.modules.update(dict.fromkeys({blocked})); import keras_rnnbook"
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "openvino"])
def test_another_back_end_gets_one_clear_error(backend):
    last = python("import keras_rnnbook", KERAS_BACKEND=backend).stderr.splitlines()[-1]
    assert last.startswith("ImportError: keras-rnnbook needs Keras's TensorFlow back end")
    assert backend in last
