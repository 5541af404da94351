"""Most tests spend their time on making tiny programs, so that is made cheap.

`XLA_FLAGS= pytest` leaves TensorFlow as users have it.
"""

import gc
import os
import signal
from collections import Counter
from contextlib import nullcontext
from unittest import mock

UNOPTIMISED = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import.
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The workers have a core each.
if THRIFTY := os.environ.setdefault("XLA_FLAGS", UNOPTIMISED) == UNOPTIMISED:
    os.environ.update(TF_ENABLE_ONEDNN_OPTS="0", TF_NUM_INTRAOP_THREADS="1")

import keras
import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.util import tf_stack

if THRIFTY:  # Each operation of a trace would note all the frames above it.
    tf_stack.extract_stack = lambda stacklevel=1, one=tf_stack.extract_stack(): one


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        cases[item.function] += 1
        quick = item.get_closest_marker("slow_after")
        if item.get_closest_marker("optimised") or (quick and cases[item.function] > quick.args[0]):
            item.add_marker("slow")


def pytest_collection_finish():
    tf.random.set_seed(0)
    gc.set_threshold(100_000, 20, 20)


def pytest_runtest_logreport():
    # Traces leave millions of objects, and a full collection of those can take a minute.
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    """TensorFlow's own seed drops every kernel. A test of `tf.random` sets that itself."""
    with mock.patch.object(tf.random, "set_seed") if THRIFTY else nullcontext():
        keras.utils.set_random_seed(0)
    context.context()._rng.seed(0)  # what unseeded eager operations draw from


@pytest.fixture
def float64():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def ctrl_c():
    """Presses it. A job in the background would otherwise ignore that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
