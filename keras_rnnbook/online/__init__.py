"""Learning from a stream that never ends."""
