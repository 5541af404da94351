"""Timing and memory measurement that the benchmarks share."""

import ctypes
import gc
import os
import re
import statistics
import time
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import.

STATUS = Path("/proc/self/status")

# Batch, steps, inputs, units.
SHAPES = [(1, 1000, 4, 32), (32, 100, 8, 32), (64, 100, 64, 128), (32, 100, 256, 512)]


def shape(text):
    batch, steps, inputs, units = map(int, text.split("x"))
    return batch, steps, inputs, units


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def in_turn(timers, rounds=5, at_least=0.0):
    """The median of each timer, a function that returns seconds. Taking turns shares the noise."""
    samples, start = {name: [] for name in timers}, time.perf_counter()
    while rounds > 0 or time.perf_counter() - start < at_least:
        rounds -= 1
        for name, timer in timers.items():
            samples[name].append(timer())
    return {name: statistics.median(values) for name, values in samples.items()}


def compare(functions, rounds=5, at_least=1.0, calls=1):
    """The median seconds of one call of each function, after a first call."""

    def timer(function):
        function()
        return lambda: seconds(lambda: [function() for _ in range(calls)]) / calls

    return in_turn({name: timer(f) for name, f in functions.items()}, rounds, at_least)


def _status_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", STATUS.read_text())[1]) / 1024


def resident_megabytes(field="RssAnon"):
    """The process's memory, once all that is free has been given back. Linux with glibc only.

    By default the pages of libraries are left out, as the system drops those when it likes.
    """
    if not STATUS.exists():
        return float("nan")
    while gc.collect():  # A trace lets go of the traces that it calls only when it is collected.
        pass
    ctypes.CDLL(None).malloc_trim(0)
    return _status_megabytes(field)


def peak_megabytes(function):
    """How far the process's resident memory rises during a call."""
    if not STATUS.exists():
        return float("nan")
    before = resident_megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    function()
    return _status_megabytes("VmHWM") - before


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def header(*names):
    print("\n| " + " | ".join(names) + " |\n|" + "---|" * len(names))


def row(*cells):
    def text(cell):
        return (
            cell if not isinstance(cell, float) else f"{cell:.0f}" if cell > 100 else f"{cell:.3g}"
        )

    print("| " + " | ".join(str(text(cell)) for cell in cells) + " |", flush=True)
