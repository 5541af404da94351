"""Rules for the package as a whole."""

import ast
import inspect
import re
from pathlib import Path
from typing import Any

import make_reference as reference
import pytest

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
PUBLIC = dict(reference.public()) | {cls.__name__: cls for cls in reference.HANDED}


def documented_functions(name):
    """Yield a label, the function and the docstrings for each way to call a public name.

    A constructor's arguments may be described by its class or by a base class. A method may rely
    on the docstring of the one that it overrides.
    """
    item = PUBLIC[name]
    if not inspect.isclass(item):
        yield name, item, [item.__doc__]
        return
    bases = list(filter(reference.is_from_package, item.__mro__))
    if constructor := reference.constructor(item):
        yield name, constructor, [constructor.__doc__, *(base.__doc__ for base in bases)]
    for member_name, member in reference.members(item).items():
        versions = [getattr(base, member_name) for base in bases if member_name in vars(base)]
        docstrings = [version.__doc__ for version in versions]
        if isinstance(member, property) and member_name in described_names([item.__doc__]):
            docstrings.append(item.__doc__)
        yield f"{name}.{member_name}", member, docstrings


def described_names(docstrings):
    """Return the arguments and attributes that the docstrings list."""
    described = set()
    for docstring in docstrings:
        for title, text in reference.split_docstring(docstring):
            if title in ("Args", "Attributes"):
                for names, _ in reference.split_entries(text):
                    described.update(name.lstrip("*") for name in names)
    return described


def result_type(function):
    if function.__name__ == "__init__":
        return None
    return inspect.signature(function).return_annotation


def documentation_faults(function, docstrings):
    if not any(docstrings):
        yield "has no docstring"
        return
    if isinstance(function, property):  # Its summary says what it is.
        return
    described = described_names(docstrings)
    for parameter in reference.parameters(function):
        if parameter.name not in described:
            yield f"does not describe `{parameter.name}`"
    has_result = result_type(function) not in (None, "None")
    titles = {title for text in docstrings for title, _ in reference.split_docstring(text)}
    if has_result and titles.isdisjoint(reference.TEXT_SECTIONS):
        yield "does not describe its result"


def typing_faults(function):
    """Everything has a type, and only `*args` and `**kwargs` may be a bare `Any`.

    Where anything is accepted, `object` says so. A result whose type follows the caller's data,
    an array or a frame of some library, has a named alias for `Any` that says that.
    """
    function = function.fget if isinstance(function, property) else function
    # For each annotation: what it is for, the text before it in the source, and its value.
    annotations = [("its result", "->", result_type(function))]
    for parameter in reference.parameters(function):
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            annotations.append((f"`{parameter.name}`", f"{parameter.name}:", parameter.annotation))
    for what, prefix, annotation in annotations:
        is_bare = annotation in (Any, "Any") and not is_aliased(function, prefix)
        if is_bare or annotation is inspect.Parameter.empty:
            yield f"has no real type for {what}"


def is_aliased(function, prefix):
    """Return whether the source gives the annotation after `prefix` another name than `Any`."""
    try:
        return not re.search(rf'{prefix} "?Any\b', inspect.getsource(function))
    except OSError:  # A dataclass's constructor has no source.
        return False


@pytest.mark.parametrize("name", PUBLIC)
def test_arguments_and_results_are_described_and_typed(name):
    faults = []
    for label, function, docstrings in documented_functions(name):
        for fault in [*documentation_faults(function, docstrings), *typing_faults(function)]:
            faults.append(f"{label} {fault}")
    assert not faults, "\n".join(faults)


def test_every_public_name_has_an_example():
    assert [name for name, item in reference.public() if ">>>" not in (item.__doc__ or "")] == []


def test_the_sections_of_a_docstring_become_markdown():
    docstring = """Add two
    arrays.

    Args:
        a, b: Of shape
            `(batch,)`: any size.
        **kwargs: Ignored.

    >>> add(1, 2)
    3

    Returns:
        Their sum, of shape
        `(batch,)`.

    Raises:
        ValueError: If they differ.
    """
    assert list(reference.markdown(docstring)) == [
        "Add two arrays.",
        "**Arguments:**",
        "- `a`, `b`: Of shape `(batch,)`: any size.\n- `**kwargs`: Ignored.",
        "**Returns:** Their sum, of shape `(batch,)`.",
        "**Raises:**",
        "- `ValueError`: If they differ.",
    ]


def test_the_reference_is_that_of_the_docstrings():
    is_current = reference.PAGE.read_text("utf-8") == reference.page()
    assert is_current, "Run `python docs/make_reference.py`."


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
