"""`native=True`: a stream or a learner whose step runs as generated C, in this process.

`Stream` and `OnlineLearner` keep their checks and their state, and hand only the arithmetic to the
classes here. Those need the exporters, which come later in the package, so they are imported when
they are asked for.
"""
