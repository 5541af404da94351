"""Judges a call by its TensorFlow operations: which of them mix time steps or batch elements?

The call is traced with a free batch size and a free length, and the trace is read operation by
operation (`interpreter.py`). Each tensor gets a layout, which says where the batch and time lie in
its axes (`layouts.py`). No value of the data is looked at, so the verdict holds for rare ones too.

To judge one more operation, enter it in `routes.py`, or in `resizing.py` if it takes a shape as an
argument. `sizes.py` follows the small integer tensors from which such shapes are computed.
`windows.py` follows the operations that read a fixed window along time. `static_lengths.py` finds
the Python branches that a free length hides, and `pieces.py` takes a `call` apart into several.
"""

from keras_rnnbook.graph.axes.interpreter import RANDOM, Interpreter
from keras_rnnbook.graph.axes.layouts import (
    BATCH,
    TIME,
    Axis,
    AxisError,
    Layout,
    MixingError,
    Size,
    Value,
    Window,
    fixed_layout,
    free_factors,
    regroup,
    size_of,
    static_shape,
)
