"""The rules by which the calls of a graph stream."""
