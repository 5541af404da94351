"""Each public name is described, typed, and on a page of the reference."""

import inspect
import pkgutil
import re
from typing import Any

import keras
import pytest
from reference.manual import ROOT
from reference.public import PUBLIC

import keras_rnnbook as rb

# Each name that mkdocstrings renders, with its options. That includes the classes of results.
PAGES = "\n".join(page.read_text("utf-8") for page in sorted(ROOT.glob("docs/reference/*.md")))
ENTRIES = dict(re.findall(r"^::: (\S+)\n((?: .*\n)*)", PAGES, re.M))
# Users are handed these, and never make one.
RESULTS = {pkgutil.resolve_name(name) for name in ENTRIES.keys() - PUBLIC.keys()}
RESULTS |= {rb.export.Report, rb.models.Diagnosis}
# Members of public classes that only the parts of the package, or Keras, use.
INTERNAL = {"activations", "from_config", "get_config", "make_influence", "name", "period"}
INTERNAL |= {"product", "respond", "taps"}


def own_bases(cls):
    bases = [base for base in cls.__mro__ if base.__module__.startswith("keras_rnnbook")]
    return [base for base in bases if "._compat." not in base.__module__]


def members(cls):
    """Return the public methods and properties that this package gives a class, by name.

    Overrides of Keras's methods are left out, except for `compile`, which takes more arguments.
    """
    hidden = INTERNAL | (
        set(dir(keras.Model)) - {"compile"} if issubclass(cls, keras.Layer) else set()
    )
    names = {name for base in own_bases(cls) for name in vars(base)} - hidden
    found = {
        name: inspect.getattr_static(cls, name)
        for name in names
        if name == "__call__" or not name.startswith("_")
    }
    found = {name: getattr(member, "__func__", member) for name, member in found.items()}
    return {
        name: x for name, x in found.items() if isinstance(x, property) or inspect.isfunction(x)
    }


def documented_functions(name):
    """Yield a label, the function and the documentation for each way to call a name.

    A constructor's arguments may be described by its class or by a base class. A method may rely
    on the docstring of the one that it overrides.
    """
    item = pkgutil.resolve_name(name)
    if not inspect.isclass(item):
        yield name, item, item.__doc__
        return
    bases = own_bases(item)
    constructors = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    if constructors and item not in RESULTS:
        yield name, constructors[0], joined([constructors[0], *bases])
    for member_name, member in members(item).items():
        versions = [getattr(base, member_name) for base in bases if member_name in vars(base)]
        if isinstance(member, property) and is_listed(member_name, item.__doc__):
            versions.append(item)
        yield f"{name}.{member_name}", member, joined(versions)


def joined(items):
    return "\n".join(item.__doc__ for item in items if item.__doc__)


def is_listed(name, docstring):
    return re.search(rf"^ +\**{name}: ", docstring, re.M)


def parameters(function):
    declared = inspect.signature(function).parameters.values()
    return [parameter for parameter in declared if parameter.name not in ("self", "cls")]


def result_type(function):
    if function.__name__ == "__init__":
        return None
    return inspect.signature(function).return_annotation


def documentation_faults(function, docstring):
    if not docstring:
        yield "has no docstring"
    elif not isinstance(function, property):  # Its summary says what it is.
        for parameter in parameters(function):
            if not is_listed(parameter.name, docstring):
                yield f"does not describe `{parameter.name}`"
        if result_type(function) not in (None, "None") and "Returns:" not in docstring:
            yield "does not describe its result"


def typing_faults(function):
    """Everything has a type, and only `*args` and `**kwargs` may be a bare `Any`.

    Where anything is accepted, `object` says so. A result whose type follows the caller's data,
    an array or a frame of some library, has a named alias for `Any` that says that.
    """
    function = function.fget if isinstance(function, property) else function
    # For each annotation: what it is for, the text before it in the source, and its value.
    annotations = [("its result", "->", result_type(function))]
    for parameter in parameters(function):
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


@pytest.mark.parametrize("name", ENTRIES)
def test_arguments_and_results_are_described_and_typed(name):
    faults = []
    for label, function, docstring in documented_functions(name):
        for fault in [*documentation_faults(function, docstring), *typing_faults(function)]:
            faults.append(f"{label} {fault}")
    assert not faults, "\n".join(faults)


def test_every_public_name_has_an_example():
    assert [name for name, item in PUBLIC.items() if ">>>" not in (item.__doc__ or "")] == []


def test_every_public_name_and_member_is_in_the_reference():
    assert PUBLIC.keys() - ENTRIES.keys() == set()
    classes = {name: x for name in ENTRIES if inspect.isclass(x := pkgutil.resolve_name(name))}
    shown, wanted = set(), {}
    for name, cls in classes.items():
        listed = re.findall(r"\w+", ENTRIES[name])
        for member_name, member in members(cls).items():
            # A member that several classes share is shown once, and so is one that they override.
            first = [x for x in own_bases(cls) if member_name in vars(x)][-1]
            if member.__doc__:
                wanted[first, member_name] = f"{name}.{member_name}"
            if member_name in listed or (not listed and member_name in vars(cls)):
                shown.add((first, member_name))
    assert sorted(wanted[key] for key in wanted.keys() - shown) == []
