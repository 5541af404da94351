"""The networks of `networks.py` in PyTorch, from weights in Keras's layout. Needs no TensorFlow."""

import numpy as np
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Network(nn.Module):
    def __init__(self, kind, inputs, units, weights):
        super().__init__()
        *weights, kernel, bias = (torch.tensor(np.array(w), dtype=torch.float32) for w in weights)
        self.kind, self.head = kind, nn.Linear(len(kernel), 1)
        values = [kernel.T, bias]
        if kind == "LN-LSTM":
            self.body = nn.ParameterList(weights)
            values += weights
        elif kind == "TDNN":
            self.body = nn.Conv1d(inputs, units, len(weights[0]) // inputs)
            values += [weights[0].reshape(-1, inputs, units).permute(2, 1, 0), weights[1]]
        else:
            deep = {"num_layers": 2, "bidirectional": True} if kind == "BiLSTM" else {}
            layer = {"SRN": nn.RNN, "GRU": nn.GRU}.get(kind, nn.LSTM)
            self.body = layer(inputs, units, batch_first=True, **deep)
            for i in range(0, len(weights), 3):
                w, u, b = weights[i : i + 3]
                parts = [w.T, u.T, *(b if kind == "GRU" else (b, 0 * b))]
                order = [1, 0, 2] if kind == "GRU" else range(len(w.T) // units)  # r comes first
                values += [torch.cat([p.split(units)[g] for g in order]) for p in parts]
        with torch.no_grad():
            for parameter, value in zip(self.parameters(), values, strict=True):
                parameter.copy_(value)
        self.to(DEVICE)
        self.optimizer = torch.optim.Adam(self.parameters())

    def forward(self, x):
        return self.head(self.states(x))

    def states(self, x):
        if self.kind == "TDNN":
            padded = nn.functional.pad(x.transpose(1, 2), (self.body.kernel_size[0] - 1, 0))
            return torch.tanh(self.body(padded)).transpose(1, 2)
        if self.kind == "BiLSTM":
            packed = nn.utils.rnn.pack_padded_sequence(x, x.any(2).sum(1).cpu(), True, False)
            return nn.utils.rnn.pad_packed_sequence(self.body(packed)[0], True, 0, x.shape[1])[0]
        if self.kind != "LN-LSTM":
            return self.body(x)[0]
        w, u, b, gain = self.body
        h = c = x.new_zeros(len(x), len(u))
        outputs = []
        for projected in (x @ w).unbind(1):
            z = nn.functional.layer_norm(projected + h @ u, b.shape, gain, b, 1e-3)
            i, f, g, o = z.chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            outputs.append(h := o.sigmoid() * c.tanh())
        return torch.stack(outputs, 1)

    def predict_on_batch(self, x):
        with torch.inference_mode():
            return self(torch.from_numpy(x).to(DEVICE)).cpu().numpy()

    def train_on_batch(self, x, y):
        x, y = (torch.as_tensor(a, device=DEVICE) for a in (x, y))
        self.optimizer.zero_grad()
        errors = (self(x) - y) ** 2
        loss = (errors[x.any(2)] if self.kind == "BiLSTM" else errors).mean()
        loss.backward()
        self.optimizer.step()
        return loss.item()
