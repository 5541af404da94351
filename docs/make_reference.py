"""Writes `reference.md` from the docstrings: `python docs/make_reference.py`."""

import inspect
import re
import textwrap
from pathlib import Path

import keras

import keras_rnnbook as rb
from keras_rnnbook.data.intervals import PredictionInterval
from keras_rnnbook.online.scores import RunningError
from keras_rnnbook.ops import Weights
from keras_rnnbook.sysid.linearization import Linearization
from keras_rnnbook.training.flow import GradientFlow

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

`python docs/make_reference.py` writes this page from the docstrings, where `help()` also shows an
example of each name. What the classes of a section share is listed at its first."""

MODULES = {
    "rb": rb,
    "rb.layers": rb.layers,
    "rb.cells": rb.cells,
    "rb.models": rb.models,
    "rb.ctc": rb.ctc,
    "rb.export": rb.export,
    "rb.testing": rb.testing,
}
# Each opens its section, so that the methods which the section shares are listed under it.
FIRST = (rb.Model, rb.layers.RNN, rb.cells.Cell, rb.models.NARX)
# Users are handed these, and never make one. The first group has no name within `rb`.
HANDED = (GradientFlow, Linearization, PredictionInterval, RunningError, Weights)
RESULTS = (*HANDED, rb.export.Report, rb.models.Diagnosis)
# Members of public classes that only the parts of the package, or Keras, use.
INTERNAL = (
    "activations",
    "from_config",
    "get_config",
    "make_influence",
    "name",
    "period",
    "product",
    "respond",
    "taps",
)

LIST_SECTIONS = ("Args", "Attributes", "Call arguments", "Raises")  # of `name: meaning` entries
TEXT_SECTIONS = ("Returns", "Yields")
# A title on a line of its own, and the indented or blank lines that follow it.
_SECTION = re.compile(rf"^({'|'.join(LIST_SECTIONS + TEXT_SECTIONS)}):\n((?: .*\n|\n)+)", re.M)
# A doctest runs up to the next blank line.
_EXAMPLE = re.compile(r"^(?:Examples?:\n\s*)? *>>> .*\n(?:.+\n)*", re.M)


def public():
    """Yield the full name and the object of each public class and function."""
    for module_name, module in MODULES.items():
        for name in sorted(module.__all__, key=str.lower):
            item = getattr(module, name)
            if not inspect.ismodule(item):
                yield f"{module_name}.{name}", item


def members(cls):
    """Return the public methods and properties that this package gives a class, by name.

    Overrides of Keras's methods are left out, except for `compile`, which takes more arguments.
    """
    hidden = set(INTERNAL)
    if issubclass(cls, keras.Layer):
        hidden |= set(dir(keras.Model)) - {"compile"}
    result = {}
    for base in filter(is_from_package, cls.__mro__):
        for name in vars(base):
            if name in hidden or (name.startswith("_") and name != "__call__"):
                continue
            member = inspect.getattr_static(cls, name)
            member = getattr(member, "__func__", member)  # of a class method or a static one
            if isinstance(member, property) or inspect.isfunction(member):
                result[name] = member
    return result


def is_from_package(cls):
    return cls.__module__.startswith("keras_rnnbook") and "._compat." not in cls.__module__


def constructor(cls):
    """Return the `__init__` that users call, or None if they call none from this package."""
    for base in filter(is_from_package, cls.__mro__):
        if "__init__" in vars(base) and cls not in RESULTS:
            return vars(base)["__init__"]
    return None


def parameters(function):
    """Return the parameters that a caller passes."""
    declared = inspect.signature(function).parameters.values()
    return [parameter for parameter in declared if parameter.name not in ("self", "cls")]


def split_docstring(docstring):
    """Yield the title and the text of each part of a docstring, leaving out the examples.

    The title is None for the text outside the Google-style sections.
    """
    text = _EXAMPLE.sub("", inspect.cleandoc(docstring or "") + "\n")
    position = 0
    for section in _SECTION.finditer(text):
        yield None, text[position : section.start()]
        yield section[1], textwrap.dedent(section[2]).strip()
        position = section.end()
    yield None, text[position:]


def split_entries(text):
    """Yield the names and the meaning of each `name, name: meaning` entry of a section."""
    for entry in re.split(r"\n(?=\S)", text):
        names, _, meaning = one_line(entry).partition(": ")
        yield names.split(", "), meaning


def one_line(text):
    return " ".join(text.split())


def markdown(docstring):
    """Yield the docstring as blocks of Markdown."""
    for title, text in split_docstring(docstring):
        if title is None:
            yield from paragraphs(text)
        elif title in TEXT_SECTIONS:
            first, *rest = paragraphs(text)
            yield f"**{title}:** {first}"
            yield from rest
        else:
            yield f"**{'Arguments' if title == 'Args' else title}:**"
            yield "\n".join(list_item(names, meaning) for names, meaning in split_entries(text))


def paragraphs(text):
    """Yield each paragraph on one line. Indented text and lists keep their layout."""
    for paragraph in re.split(r"\n\n+", text.strip("\n")):
        if paragraph.startswith(" "):
            yield paragraph
        elif paragraph:
            yield "\n".join(map(one_line, re.split(r"\n(?=- )", paragraph)))


def list_item(names, meaning):
    label = ", ".join(f"`{name.strip('`')}`" for name in names)
    return f"- {label}: {meaning}"


def format_call(name, function):
    """Return the call as a user writes it, without `self` or annotations."""
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters(function)]
    return f"`{name}{inspect.Signature(bare)}`"


def describe(name, item, shown):
    """Yield the blocks for a class or a function.

    Members in `shown` are left out, and those that are written are added to it.
    """
    is_class = inspect.isclass(item)
    called = constructor(item) if is_class else item
    yield f"### {format_call(name, called)}" if called else f"### `{name}`"
    yield from markdown(item.__doc__)
    if not is_class:
        return
    if called:
        yield from markdown(called.__doc__)
    for member_name, member in members(item).items():
        if member.__doc__ is None or member in shown:
            continue
        shown.add(member)
        if isinstance(member, property):
            yield f"#### `.{member_name}`"
        else:
            yield f"#### {format_call(f'.{member_name}', member)}"
        yield from markdown(member.__doc__)


def page():
    """Return the text of the reference."""
    blocks = [INTRODUCTION]
    shown = set()
    entries = sorted(public(), key=lambda entry: entry[1] not in FIRST)
    for module_name in MODULES:
        blocks.append(f"## {module_name}")
        for name, item in entries:
            if name.rpartition(".")[0] == module_name:
                blocks += describe(name, item, shown)
    blocks.append("## What you are handed")
    for cls in HANDED:
        blocks += describe(cls.__name__, cls, shown)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
