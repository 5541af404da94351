"""Speaker recognition: a bidirectional LSTM tells which of nine men said "ae" (Japanese Vowels).

The settings made the fewest errors of eight candidates under `--validate`, over six seeds. Kudo et
al. report 94.1%.
"""

import common
import keras
import matplotlib.pyplot as plt
import numpy as np
from sktime.datasets import load_japanese_vowels

import keras_rnnbook as rb

SPEAKERS, FEATURES = 9, 12


def read(split):
    """Utterances of unequal lengths as `(count, longest, 12)`, padded with NaN, and speakers."""
    frame, speakers = load_japanese_vowels(split=split)
    return rb.pad([np.column_stack(row) for row in frame.to_numpy()]), speakers.astype(int) - 1


flags = common.parser(__doc__)
flags.add_argument(
    "--validate", action="store_true", help="hold out a third of the training set and score that"
)
args = flags.parse_args()
keras.utils.set_random_seed(args.seed)

x, y = read("train")
if args.validate:
    held = np.arange(len(y)) % 30 // 10 == args.seed % 3  # Each speaker has 30 in a row.
    name, x, y, x_scored, y_scored = "held-out", x[~held], y[~held], x[held], y[held]
else:
    name, (x_scored, y_scored) = "test", read("test")
mean, deviation = np.nanmean(x, axis=(0, 1)), np.nanstd(x, axis=(0, 1))
x, x_scored = (x - mean) / deviation, (x_scored - mean) / deviation

# There are only 30 utterances a speaker, so training sees many noisy copies of each. Each copy also
# gets one offset for all its frames, which averaging over time cannot remove. NaN stays NaN.
copies = 30 if args.quick else 60
noisy, labels = np.tile(x, (copies, 1, 1)), np.tile(y, copies)
rng = np.random.default_rng(args.seed)
noisy += rng.normal(0, 0.5, (len(noisy), 1, FEATURES)) + rng.normal(0, 0.5, noisy.shape)

model = rb.models.SequenceClassifier(
    rb.layers.Bidirectional(rb.layers.LSTM(64)),
    SPEAKERS,
    features=FEATURES,
    pooling="mean",
    dropout=0.3,
)
rate = keras.optimizers.schedules.CosineDecay(0.01, len(noisy) // 32)
model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
model.fit(noisy, labels, batch_size=32, verbose=2)

# The baseline ignores time: it picks the speaker whose mean frame is nearest to the utterance's.
centres = np.array([np.nanmean(x[y == speaker], axis=(0, 1)) for speaker in range(SPEAKERS)])
distances = np.linalg.norm(np.nanmean(x_scored, axis=1)[:, None] - centres, axis=-1)
guesses = {
    "Nearest mean frame": distances.argmin(-1),
    "Bidirectional LSTM": model.predict(x_scored, verbose=0).argmax(-1),
}

figure, panels = plt.subplots(1, 2, figsize=(9, 4.5))
for axes, (method, guess) in zip(panels, guesses.items(), strict=True):
    right = guess == y_scored
    print(f"{method}: {right.mean():.2%} ({right.sum()} of {len(right)} {name} utterances)")
    counts = np.zeros((SPEAKERS, SPEAKERS), int)
    np.add.at(counts, (y_scored, guess), 1)
    axes.imshow(counts / counts.sum(1, keepdims=True), cmap="Blues", vmin=0, vmax=2)
    for row, column in np.argwhere(counts):
        axes.text(column, row, counts[row, column], ha="center", va="center")
    axes.set_xticks(range(SPEAKERS), range(1, SPEAKERS + 1))
    axes.set_yticks(range(SPEAKERS), range(1, SPEAKERS + 1))
    axes.set(xlabel="Predicted speaker", ylabel="True speaker")
    axes.set_title(f"{method}: {right.mean():.1%}")
figure.suptitle(f"Japanese Vowels, {name} utterances")
common.save(figure, args.output / "vowels.png")
