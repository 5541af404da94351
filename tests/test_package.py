"""Rules for the package as a whole."""

import ast
import re
from pathlib import Path

from make_reference import PAGE, page, public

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
