"""How an `rb` model carries masks through its graph, so that padding changes nothing.

Each call gets a rule that gives, at the valid steps, what the call gives on the unpadded sequence.
"""

from keras_rnnbook.graph.masking.model_call import (
    MaskedCall,
    assert_model_ids,
    call_graph,
    check_integer_inputs,
)
from keras_rnnbook.graph.masking.sandboxed_call import ignore_mask_warnings
