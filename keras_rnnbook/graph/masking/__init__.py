"""How an `rb` model carries masks through its graph, so that padding changes nothing.

Each call gets a mask rule. At the valid time steps, the rule gives what the call would give on the
unpadded sequence. In the order in which a model's call meets them, the files are:

- `model_call.py`: the entry points, for a model with a graph and for one with a user's `call`.
- `masked_graph.py`: runs a graph under its rules.
- `plan.py`: works out, once for each graph, the rules and the inputs' masks.
- `table.py`: chooses the rule for a known call, and says how to add one.
- `base.py`: the interface of a rule. The rules for known calls are in `per_step.py`, `windows.py`,
  `reductions.py`, `attention.py` and `time_distributed.py`.
- `unknown_calls.py`: the rule for a user's code. It measures the call (`layout.py`,
  `inner_layers.py`), and takes the first strategy (`strategies.py`, `intercepting.py`) that is
  verified on padded examples.
- `inner_padding.py` and `integer_inputs.py`: refuse padding that no rule could leave out.
"""

from keras_rnnbook.graph.masking.model_call import (
    MaskedCall,
    assert_model_ids,
    call_graph,
    check_integer_inputs,
)
