"""The state-passing form of a causal model, and the stream that runs it."""
