"""The streaming rules. Each says how one call of a model's graph runs chunk by chunk.

`table.py` chooses the rule for a call, and says how to add one. `base.py` has the interface.
"""

from keras_rnnbook.graph.rules.base import StreamRule
from keras_rnnbook.graph.rules.layers import LayerRule
from keras_rnnbook.graph.rules.table import find_rule
from keras_rnnbook.graph.rules.traced import TracedRule
from keras_rnnbook.graph.rules.training_mode import NoiseRule, NormalizationRule
