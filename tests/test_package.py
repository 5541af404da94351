"""Rules for the package as a whole."""

import ast
import re
from pathlib import Path

import keras_rnnbook as rb

PACKAGE = Path(rb.__file__).parent
SOURCES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")
# Each part imports only from those before it, and from the modules that start with `_`.
ORDER = [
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
    "ctc",
    "online",
    "conversion",
    "sysid",
    "models",
    "testing",
    "export",
    "native",
]


def imported_parts(path):
    """Yield the top-level parts of the package from which a source file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if not isinstance(node, ast.ImportFrom):
            continue
        if node.module == "keras_rnnbook":
            yield from (alias.name for alias in node.names)
        elif node.module.startswith("keras_rnnbook."):
            yield node.module.split(".")[1]


def test_imports_run_one_way():
    for path in SOURCES:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if part == "verification" and path.stem in ("chunks", "verifier"):
            part = "graph"  # This upper tier runs step functions.
        allowed = [] if part.startswith("_") else ORDER[: ORDER.index(part) + 1]
        if path.stem in ("stream", "learner"):  # They import it only for `native=True`.
            allowed.append("native")
        for imported in imported_parts(path):
            assert imported.startswith("_") or imported in allowed, f"{path} imports {imported}"


def test_private_keras_and_tensorflow_are_used_in_one_place():
    texts = {path: path.read_text() for path in SOURCES if path.parent.name != "_compat"}
    everything = "\n".join(texts.values())
    # The private names that the package itself defines, as a function or by an assignment.
    defined = set(re.findall(r"(?:def |self\.|^ +)(_[a-z]\w*)(?:\(|[:,]| =)", everything, re.M))
    defined |= {path.stem for path in PACKAGE.glob("_*")}
    defined |= {"_asdict", "_fields", "_replace"}  # These are public members of a named tuple.
    for path, text in texts.items():
        assert not re.search(r"keras\.src|(from|import) tensorflow\.|__internal__", text), path
        assert set(re.findall(r"\.(_[a-z]\w*)", text)) <= defined, path
    # The linter refuses any other use of another object's private member.
    assert everything.count("noqa: SLF001") < 10
