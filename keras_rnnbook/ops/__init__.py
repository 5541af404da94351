"""Tensor operations that know nothing of layers: the time loop, masks and delay lines."""
