"""Has XLA compile a loop on a CPU into one kernel, as it does by itself only for the tiniest."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla.xla_data_pb2 import FrontendAttributes
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.ops.cond_v2 import indexed_case

from keras_rnnbook._compat.tracing import inside_xla
from keras_rnnbook._types import T

_ONE_KERNEL = FrontendAttributes(map={"xla_cpu_small_call": "true", "inlineable": "false"})


def as_one_kernel(body: Callable[[], T]) -> T:
    """Return `body()`, and under XLA have it compiled into a single kernel.

    The body must hold nothing that XLA hands to a library, such as a product of two matrices.
    """
    if not inside_xla():
        return body()
    # A function call would lose the attributes. A case with one branch becomes a call with them.
    result = indexed_case(tf.constant(0), [body], lower_using_switch_merge=False)
    operations = reversed(tf.compat.v1.get_default_graph().get_operations())
    case = next(operation for operation in operations if operation.type.endswith("Case"))
    case._set_attr("_XlaFrontendAttributes", AttrValue(s=_ONE_KERNEL.SerializeToString()))
    # TensorFlow would move into the branch whatever only the branch reads, so the barrier reads
    # the inputs too.
    outputs = tf.nest.flatten(result)
    fenced = xla.optimization_barrier(*outputs, *case.inputs)
    outputs = [tf.ensure_shape(new, old.shape) for new, old in zip(fenced, outputs, strict=False)]
    return tf.nest.pack_sequence_as(result, outputs)
