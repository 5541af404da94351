"""The code generator: from an ONNX model of fixed shapes to the body of one C function.

1. `importing` reads the ONNX graph into the nodes of `nodes`, by the translations in `operators`,
   `products` and `indexing`. Constants are folded, and what only moves data becomes a view.
2. `fusion` decides which nodes get an array, and in which branch or loop each is computed. The
   others are computed inside the loops that read them.
3. `lowering` has `kernels` and `matmul` write a statement for each array, and orders those.
4. `memory` lets arrays share their storage, and so updates the state in place.
5. `function` prints the result.

Nothing here knows of Keras or of TensorFlow.

Three ideas make the code small and fast:

- An operator that only moves data runs at generation, on an array of positions. Loops and strides
  are then found from those.
- Element-wise arithmetic is computed inside the loop that reads it.
- Arrays share storage as variables share registers in a compiler. A check counts as reading the
  whole state, so the state is overwritten only after the last check.
"""

from keras_rnnbook.export.c.generator.function import (
    Argument,
    Function,
    define_constant,
    generate_function,
)
from keras_rnnbook.export.c.generator.nodes import UnsupportedError
from keras_rnnbook.export.c.generator.syntax import braced, c_type
