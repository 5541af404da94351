"""Part-of-speech tagging: a bidirectional LSTM labels each word of air-travel queries (UD ATIS).

The settings were fixed before any run. A tag that training lacks counts as an error.
"""

from collections import Counter

import common
import datasets
import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_rnnbook as rb

UNKNOWN = 1  # Id 0 is padding.


def read(split):
    """The sentences of a CoNLL-U file, each a list of (word, tag)."""
    text = datasets.fetch("ud_english_atis", f"en_atis-ud-{split}.conllu").read_text("utf-8")
    blocks = [[line.split("\t") for line in b.splitlines()] for b in text.strip().split("\n\n")]
    return [[(row[1], row[3]) for row in block if row[0].isdigit()] for block in blocks]


flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=10, help="passes over the data (default: 10)")
flags.add_argument("--validate", action="store_true", help="score dev words, not test words")
args = flags.parse_args()
keras.utils.set_random_seed(args.seed)

name = "dev" if args.validate else "test"
train, scored = read("train")[: 320 if args.quick else None], read(name)
pairs = Counter(pair for sentence in train for pair in sentence)
frequency = Counter(word for word, _ in pairs.elements())
ids = {word: i for i, word in enumerate(sorted(frequency), UNKNOWN + 1)}
tags = sorted({tag for _, tag in pairs})

# Rare words are sometimes hidden in training, so the model learns to tag a word it does not know.
random = np.random.default_rng(args.seed)
hidden = [
    [UNKNOWN if random.random() < 0.5 / (0.5 + frequency[w]) else ids[w] for w, _ in sentence]
    for sentence in train * args.epochs
]
labels = [[tags.index(tag) for _, tag in sentence] for sentence in train] * args.epochs
data = rb.batches(hidden, labels, seed=args.seed)  # Each copy of a sentence hides other words.

model = rb.models.SequenceTagger(
    rb.layers.Bidirectional(rb.layers.LSTM(64)),
    len(tags),
    vocabulary_size=len(ids) + 2,
    dropout=0.3,
)
rate = keras.optimizers.schedules.CosineDecay(0.01, len(data))
model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
model.fit(data, verbose=2)

x = rb.pad([[ids.get(word, UNKNOWN) for word, _ in sentence] for sentence in scored])
# Tags are compared by name, so one that training lacks counts as an error.
words, truth = np.array([pair for sentence in scored for pair in sentence]).T
unknown = x[x > 0] == UNKNOWN
commonest = dict(sorted(pairs, key=pairs.get))
fallback = Counter(tag for _, tag in pairs.elements()).most_common(1)[0][0]
guesses = {
    "Most frequent tag": np.array([commonest.get(word, fallback) for word in words]),
    "Bidirectional LSTM": np.array(tags)[model.predict(x, verbose=0).argmax(-1)[x > 0]],
}

figure, axes = plt.subplots()
shown = [tag for tag, _ in Counter(truth).most_common()]
for offset, (method, guess) in zip((-0.2, 0.2), guesses.items(), strict=True):
    right = guess == truth
    print(
        f"{method}: {right.mean():.2%} of {len(right):,} {name} words, "
        f"{right[unknown].sum()} of {unknown.sum()} unknown ones"
    )
    errors = [np.sum(~right[truth == tag]) for tag in shown]
    axes.barh(np.arange(len(shown)) + offset, errors, 0.4, label=method)
axes.set_yticks(range(len(shown)), shown)
axes.invert_yaxis()
axes.set(xlabel="Words tagged wrongly", ylabel="True tag", title=f"UD English ATIS, {name} words")
axes.legend()
common.save(figure, args.output / "atis.png")
