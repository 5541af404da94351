"""Spelling to sound: an encoder-decoder with attention pronounces unseen words of CMUdict.

The dictionary has no split, so a hash of each word assigns it. Stress is dropped, and a word is
right if it matches any of its variants. The sizes were set by running time, after one trial on the
dev words.
"""

import re
import time
import zlib
from collections import Counter, defaultdict
from itertools import groupby

import common
import datasets
import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_rnnbook as rb

END = 2  # Id 0 is padding, and EncoderDecoder takes 1 for the start and 2 for the end.

flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=5, help="passes over the data (default: 5)")
flags.add_argument("--validate", action="store_true", help="score dev words, not test words")
flags.add_argument("--no-attention", action="store_true", help="decode from the last state alone")
args = flags.parse_args()
keras.utils.set_random_seed(args.seed)

# A line reads "tomato(2) T AH0 M AA1 T OW2 # remark", where the digits mark stress.
variants = defaultdict(set)
for line in datasets.fetch("cmudict", "cmudict.dict").read_text("utf-8").splitlines():
    word, *sounds = re.sub(r"\(\d+\)|#.*", "", line).split()
    variants[word].add(tuple(sound.rstrip("012") for sound in sounds))

# The split goes by a hash of the word, so its variants stay together whatever the seed.
train, dev, test = [], [], []
for word in variants:
    bucket = zlib.crc32(word.encode()) % 100
    (test if bucket < 10 else dev if bucket < 12 else train).append(word)
name, scored = ("dev", dev) if args.validate else ("test", test)
if args.quick:
    train, scored = (words[:: 1 + len(words) // 2000] for words in (train, scored))
print(f"{len(train):,} training words, {len(scored):,} {name} words")

letters = {letter: i for i, letter in enumerate(sorted(set("".join(variants))), 1)}
phones = ["", "<start>", "<end>", *sorted({p for v in variants.values() for s in v for p in s})]
pairs = [(word, sounds) for word in train for sounds in sorted(variants[word])]
sources = [[letters[letter] for letter in word] for word, _ in pairs]
targets = [[*map(phones.index, sounds), END] for _, sounds in pairs]
data = rb.batches(sources, targets, batch_size=32 if args.quick else 128, seed=args.seed)

units = 32 if args.quick else 96
model = rb.models.EncoderDecoder(
    rb.layers.Bidirectional(rb.layers.LSTM(units)),
    rb.layers.LSTM(2 * units),
    source_vocabulary_size=len(letters) + 1,
    target_vocabulary_size=len(phones),
    embedding_dim=48,
    attention=not args.no_attention,
)
rate = keras.optimizers.schedules.CosineDecay(0.008, args.epochs * len(data))
model.compile(keras.optimizers.Adam(rate, global_clipnorm=1.0), "sparse_categorical_crossentropy")
started = time.perf_counter()
model.fit(data, epochs=args.epochs, verbose=2)
print(f"Trained in {(time.perf_counter() - started) / 60:.1f} minutes")


def pronounce(words, beam_width):
    for start in range(0, len(words), 512):
        source = rb.pad([[letters[c] for c in word] for word in words[start : start + 512]])
        for row in model.generate(source, max_length=32, beam_width=beam_width):
            yield tuple(phones[i] for i in row if i > END)


# The baseline learns each letter's commonest sound from words with as many sounds as letters.
counts = Counter(x for w, s in pairs if len(w) == len(s) for x in zip(w, s, strict=True))
commonest = dict(sorted(counts, key=counts.get))
guesses = {
    "Letter by letter": [
        tuple(commonest[c] for c, _ in groupby(word) if c in commonest) for word in scored
    ],
    "Greedy": list(pronounce(scored, 1)),
    "Beam of 4": list(pronounce(scored, 4)),
}

figure, axes = plt.subplots()
lengths = np.clip([len(word) for word in scored], 3, 14)
for method, spoken in guesses.items():
    wrong = np.array([s not in variants[w] for w, s in zip(scored, spoken, strict=True)])
    print(f"{method}: {wrong.mean():.2%} word error")
    errors = {n: 100 * wrong[lengths == n].mean() for n in np.unique(lengths)}
    axes.plot(list(errors), list(errors.values()), "o-", label=method)
for i in range(0, len(scored), 1 + len(scored) // 5):
    said, known = guesses["Beam of 4"][i], sorted(variants[scored[i]])
    print(f"  {scored[i]} -> {' '.join(said)}  (listed: {' / '.join(map(' '.join, known))})")
axes.set(xlabel="Letters in the word (clipped to 3–14)", ylabel="Word error (%)", ylim=(0, 102))
axes.set_title(f"CMUdict, {name} words")
axes.legend(loc="lower right")
common.save(figure, args.output / "cmudict.png")

word = max(scored[:50], key=len)
source = [letters[letter] for letter in word]
found = model.beam_search([source], max_length=32)
for tokens, log_probability in zip(found.tokens[0], found.log_probabilities[0], strict=True):
    said = " ".join(phones[i] for i in tokens if i > END)
    print(f"  {word} -> {said}  (probability {np.exp(log_probability):.2f})")
if not args.no_attention:
    best = found.tokens[0, 0]
    figure = model.plot_alignment(source, best, word, [phones[i] for i in best if i])
    common.save(figure, args.output / "cmudict_alignment.png")
