"""Learns to hold one value for hundreds of steps, from one unbroken stream of noise.

Now and then a value is marked. Between 200 and 400 steps later it is the target, and no other step
has one. RTRL's gradient reaches back to the mark. Truncated BPTT's does not, unless its window
is so long that it takes many times the memory.

The learning rate and the size of the mark were chosen on streams with other seeds.
"""

import common
import keras
import numpy as np
from matplotlib.figure import Figure

import keras_rnnbook as rb

UNITS, MARK = 16, 4
# RTRL keeps the states of 16 steps and an influence of 96 numbers: less than those of 32 steps.
METHODS = {
    "RTRL": rb.RTRL(update_every=16),
    "BPTT(truncate=32)": rb.BPTT(truncate=32),
    "BPTT(truncate=1024)": rb.BPTT(truncate=1024),
}


def stream(questions, generator):
    """The values and the marks `(1, time, 2)`, the targets, and the steps that have one."""
    gaps = generator.integers(200, 401, questions)
    asked = np.cumsum(gaps + 1) - 1
    x = np.zeros((1, asked[-1] + 1, 2), "float32")
    x[0, :, 0], x[0, asked - gaps, 1] = generator.uniform(-1, 1, x.shape[1]), MARK
    y = np.full((1, x.shape[1], 1), np.nan, "float32")
    y[0, asked, 0] = x[0, asked - gaps, 0]
    return x, y, asked


def make_learner(method, rate=0.01):
    # The gates start nearly shut, so that a unit remembers for about e^6 = 400 steps.
    shut = keras.initializers.Constant(np.repeat([-6.0, 0.0], UNITS))
    layer = rb.layers.MinGRU(UNITS, return_sequences=True, bias_initializer=shut)
    model = rb.Sequential([keras.Input((None, 2)), layer, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(rate), "mse", gradient=method)
    return rb.OnlineLearner(model, guard=False)  # so that only the method differs


def main():
    args = common.parser(__doc__).parse_args()
    x, y, asked = stream(1500 if args.quick else 4000, np.random.default_rng(args.seed))
    last = len(asked) // 10

    figure = Figure(figsize=(8, 4))
    ax = figure.subplots()
    print(f"RMSE of the last {last} of {len(asked)} answers, in a stream of {x.shape[1]:,} steps")
    print(f"{'Always zero':<22}{np.mean(y[0, asked[-last:]] ** 2) ** 0.5:7.3f}")
    for name, method in METHODS.items():
        keras.utils.set_random_seed(args.seed)
        squares = (make_learner(method).learn(x, y) - y)[0, asked, 0] ** 2
        print(f"{name:<22}{squares[-last:].mean() ** 0.5:7.3f}")
        ax.plot(asked[49:], np.convolve(squares, np.ones(50) / 50, "valid") ** 0.5, label=name)
    ax.set(xlabel="Steps seen", ylabel="RMSE of 50 answers", ylim=(0, None))
    ax.legend()
    common.save(figure, args.output / "recall.png")


if __name__ == "__main__":
    main()
