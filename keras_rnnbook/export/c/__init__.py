"""The C back end: one step function of fixed shapes as a header and a source file.

`generator` writes the arithmetic, from the step function's ONNX form. `library` puts the interface
around that, and `compiled` builds and loads the result, to verify it and for `native=True`.
"""

from keras_rnnbook.export.c.compiled import CompiledStep, StatusError
from keras_rnnbook.export.c.library import Library, generate_library
