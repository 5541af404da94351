"""Records PyTorch's own results in `pytorch.npz`, so that the tests need no PyTorch.

Run it where PyTorch is installed. The recording is from version 2.13.0.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

torch.manual_seed(0)
DEEP = {"num_layers": 2, "bidirectional": True}
model = nn.ModuleDict(
    {
        "rnn": nn.RNN(2, 3),
        "rnn_relu": nn.RNN(2, 3, nonlinearity="relu", **DEEP),
        "gru": nn.GRU(2, 3),
        "gru_deep": nn.GRU(2, 3, **DEEP),
        "gru_no_bias": nn.GRU(2, 3, num_layers=3, bias=False),
        "lstm": nn.LSTM(2, 3),
        "lstm_bidirectional": nn.LSTM(2, 3, bidirectional=True),
        "lstm_projected": nn.LSTM(2, 4, proj_size=3, **DEEP),
        "lstm_projected_no_bias": nn.LSTM(2, 3, proj_size=1, bias=False),
        "head": nn.Linear(3, 1),
    }
).double()
x, lengths = torch.randn(3, 5, 2, dtype=torch.float64), torch.tensor([3, 5, 1])
arrays = {"x": x, "lengths": lengths} | model.state_dict()

for name, module in model.items():
    if not isinstance(module, nn.RNNBase):
        continue
    output, final = module(x.transpose(0, 1))
    arrays[f"{name}/output"] = output.transpose(0, 1)

    # The second run is on packed sequences, from a random state.
    is_lstm = isinstance(module, nn.LSTM)
    initial = [torch.randn_like(tensor) for tensor in (final if is_lstm else [final])]
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    output, final = module(packed, tuple(initial) if is_lstm else initial[0])
    arrays[f"{name}/packed_output"] = pad_packed_sequence(output, batch_first=True)[0]
    for letter, first, last in zip("hc", initial, final if is_lstm else [final], strict=False):
        arrays |= {f"{name}/{letter}_0": first, f"{name}/{letter}_n": last}

arrays = {name: tensor.detach().numpy() for name, tensor in arrays.items()}
np.savez_compressed(Path(__file__).with_name("pytorch.npz"), **arrays)
