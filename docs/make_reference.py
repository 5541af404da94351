"""Writes `reference.md` from the docstrings: `python docs/make_reference.py`."""

import inspect
import re
from pathlib import Path

import keras

import keras_rnnbook as rb
from keras_rnnbook.online.scores import Bounded, RunningError
from keras_rnnbook.ops import Weights
from keras_rnnbook.sysid.dynamic import Forecast
from keras_rnnbook.sysid.linearization import Linearization
from keras_rnnbook.training.flow import GradientFlow

PAGE = Path(__file__).with_name("reference.md")
FOLDERS = "", "layers.", "cells.", "models.", "export.", "testing."
FIRST = rb.Model, rb.layers.RNN, rb.cells.Cell, rb.models.NARX
# Users are handed these, and never make one.
HANDED = Bounded, Forecast, GradientFlow, Linearization, RunningError, Weights
# What the parts of the package ask of a public class.
INTERNAL = "activations", "influence", "name", "period", "product", "respond", "taps"
HEAD = """# Reference

`python docs/make_reference.py` writes this page from the docstrings, where `help()` also shows an
example of each name. What the classes of a section share is listed at its first.
"""


def public():
    """Each public class and function, by its name within `rb`."""
    for prefix in FOLDERS:
        module = getattr(rb, prefix[:-1]) if prefix else rb
        for name in sorted(module.__all__, key=str.lower):
            if not inspect.ismodule(item := getattr(module, name)):
                yield prefix + name, item


def members(kind):
    """Those that this package gives a class. Overrides of Keras's that add nothing are left out."""
    keras_own = set(dir(keras.Model)) - {"compile"} if issubclass(kind, keras.Layer) else ()
    special = "__call__", "__new__" if issubclass(kind, tuple) else "__init__"
    return {
        key: getattr(member := inspect.getattr_static(kind, key), "__func__", member)
        for base in kind.__mro__
        if base.__module__.startswith("keras_rnnbook") and "._compat." not in base.__module__
        for key in vars(base)
        if (key in special and base.__name__ != "MaskedCall")
        or not (key[0] == "_" or key in INTERNAL or key in keras_own)
    }


def call(name, function):
    """As a user writes it: without `self` or annotations."""
    given = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name not in ("self", "cls")]
    return f"`{name}{inspect.Signature(bare)}`"


def markdown(docstring):
    """Without the example. Sections become lists, and what is indented stays as it is laid out."""
    text = re.split(r"^(?:Example:\n\s*)?>>>", inspect.cleandoc(docstring), flags=re.M)[0]
    for block in text.strip().split("\n\n"):
        title, _, body = block.partition(":\n")
        if title in ("Args", "Attributes"):
            yield "Attributes:" * (title == "Attributes")
            entries = re.split(r"\n(?=\S)", inspect.cleandoc("\n" + body))
            pairs = (" ".join(entry.split()).split(": ", 1) for entry in entries)
            yield "\n".join(f"- `{key}`: {meaning}" for key, meaning in pairs)
        else:
            yield block if block.startswith(" ") else " ".join(block.split())


def section(name, item, shown):
    """Adds its members to those that were `shown`, and leaves out those that are there."""
    own = members(item) if inspect.isclass(item) else {"__init__": item}
    made = "__init__" in own and item not in (*HANDED, rb.export.Report, rb.models.Diagnosis)
    yield f"### {call(name, own['__init__']) if made else f'`{name}`'}"
    yield from markdown(item.__doc__)
    for key, member in own.items():
        function = member.fget if isinstance(member, property) else member
        documented = inspect.isfunction(function) and function.__doc__
        if documented and key not in ("__init__", "__new__") and function not in shown:
            shown.add(function)
            label = f"`.{key}`" if isinstance(member, property) else call(f".{key}", function)
            first, *rest = markdown(function.__doc__)
            yield from [f"**{label}** {first}", *rest]


def page():
    blocks, shown = [HEAD.strip()], set()
    names = sorted(public(), key=lambda entry: entry[1] not in FIRST)
    for folder in FOLDERS:
        blocks.append(f"## rb.{folder}".rstrip("."))
        for name, item in names:
            if name.rpartition(".")[0] == folder[:-1]:
                blocks += section(f"rb.{name}", item, shown)
    blocks.append("## What you are handed")
    for kind in HANDED:
        blocks += section(kind.__name__, kind, shown)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
