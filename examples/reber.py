"""Learns a finite automaton, the continual embedded Reber grammar, from one unbroken stream.

Each string is `B`, then `T` or `P`, then a Reber string, then the same `T` or `P`, then `E`. The
network predicts the next symbol. To get the second `T` or `P` right it must remember the first for
at least six steps. RTRL's gradient spans that gap, and a truncated one does not.

The learning rate was chosen on streams with other seeds.
"""

import common
import keras
import numpy as np
from matplotlib.figure import Figure

import keras_rnnbook as rb

SYMBOLS = "BTPSXVE"
# For each state, its two ways out: the symbol emitted and the next state. State 5 is the end.
REBER = [
    [("T", 1), ("P", 2)],
    [("S", 1), ("X", 3)],
    [("T", 2), ("V", 4)],
    [("X", 2), ("S", 5)],
    [("P", 3), ("V", 5)],
]
WINDOW = 2
METHODS = {
    "RTRL": rb.RTRL(update_every=WINDOW),
    f"BPTT(truncate={WINDOW})": rb.BPTT(truncate=WINDOW),
}


def stream(steps, generator):
    """Symbol numbers, and the places of the symbols that only memory can predict."""
    text, recalls = [], []
    while len(text) < steps:
        outer, state = generator.choice(["T", "P"]), 0
        text += ["B", outer, "B"]
        while state != 5:
            symbol, state = REBER[state][generator.integers(2)]
            text.append(symbol)
        text += ["E", outer, "E"]
        recalls.append(len(text) - 2)
    return np.array([SYMBOLS.index(symbol) for symbol in text]), np.array(recalls)


def make_learner(method):
    model = rb.Sequential(
        [
            keras.Input((None, len(SYMBOLS))),
            rb.layers.GRU(12, return_sequences=True),
            keras.layers.Dense(len(SYMBOLS), "softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", gradient=method)
    return rb.OnlineLearner(model, guard=False)  # so that only the method differs


def recalled(learner, symbols, recalls):
    """For each string, whether its second `T` or `P` was predicted before it was seen."""
    x = np.eye(len(SYMBOLS))[symbols[None, :-1]]
    probabilities = learner.learn(x, symbols[None, 1:])
    return probabilities[0, recalls - 1].argmax(axis=1) == symbols[recalls]


def main():
    args = common.parser(__doc__).parse_args()
    steps = 3_000 if args.quick else 100_000
    symbols, recalls = stream(steps, np.random.default_rng(args.seed))
    last = len(recalls) // 10

    figure = Figure(figsize=(8, 4))
    ax = figure.subplots()
    print(f"Second T or P predicted, over the last {last} of {len(recalls)} strings")
    print(f"{'Chance':<20}{0.5:7.1%}")
    for name, method in METHODS.items():
        keras.utils.set_random_seed(args.seed)
        right = recalled(make_learner(method), symbols, recalls)
        print(f"{name:<20}{right[-last:].mean():7.1%}")
        width = last // 3
        ax.plot(
            recalls[width - 1 :], np.convolve(right, np.ones(width) / width, "valid"), label=name
        )
    ax.axhline(0.5, color="grey", linestyle=":", label="Chance")
    ax.set(xlabel="Symbols seen", ylabel="Share of second T or P predicted", ylim=(0, 1.02))
    ax.legend(loc="lower right")
    common.save(figure, args.output / "reber.png")


if __name__ == "__main__":
    main()
