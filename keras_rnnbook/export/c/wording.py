"""The comments of a generated header. A user's name in one stays text."""

import json
import textwrap

from keras_rnnbook.export.c.generator import Argument

LINE_WIDTH = 96


def describe_argument(
    name: str, argument: Argument, is_sequence: bool, note: str, batch_element: str = "stream"
) -> str:
    """Return the line that says what one argument of the step holds."""
    axes = [f"{size}" for size in argument.shape]
    if axes:
        axes[0] = counted(argument.shape[0], batch_element)
    if is_sequence:
        axes[1] = counted(argument.shape[1], "time step")
    return f"{argument.location}: {quoted(name)}, of shape ({', '.join(axes)}). {note}".rstrip()


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, such as "2 streams"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def quoted(name: str) -> str:
    """Return a name as a JSON string that can neither end a comment nor hold a trigraph."""
    return json.dumps(name).replace("*", r"\u002a").replace("?", r"\u003f")


def comment(*paragraphs: str) -> list[str]:
    """Return the lines of a block comment."""
    lines = [
        line
        for text in paragraphs
        for line in textwrap.wrap(text, LINE_WIDTH, break_on_hyphens=False) or [""]
    ]
    return [f"/* {lines[0]}", *(f" * {line}".rstrip() for line in lines[1:]), " */"]


def if_cplusplus(line: str) -> list[str]:
    """Return a line that only a C++ compiler reads."""
    return ["#ifdef __cplusplus", line, "#endif"]
