"""A language model of Shakespeare, by character, which goes on learning from the text it scores.

The first 90% is for training, and the rest is scored as one stream. Each character is scored before
it is learned from. The settings were chosen under `--validate`.
"""

import json
import time

import common
import datasets
import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_rnnbook as rb

PIECE = 1024  # The characters over which the state is carried in training.
WINDOW = 64  # The characters through which the gradient flows.

flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=14, help="passes over the text (default: 14)")
flags.add_argument("--validate", action="store_true", help="score the end of the training text")
args = flags.parse_args()
keras.utils.set_random_seed(args.seed)

text = datasets.fetch("tinyshakespeare", "input.txt").read_text("utf-8")
alphabet, ids = np.unique(list(text[:40_000] if args.quick else text), return_inverse=True)
train, scored = np.split(ids, [int(0.9 * len(ids))])
if args.validate:
    train, scored = np.split(train, [int(0.95 * len(train))])
print(f"{len(train):,} training characters, {len(scored):,} to score")

# One matrix both embeds a character and scores it.
width, units, batch_size = (16, 64, 4) if args.quick else (64, 384, 32)
start = keras.initializers.RandomNormal(stddev=0.4)
embedding = keras.layers.ReversibleEmbedding(len(alphabet), width, embeddings_initializer=start)
dropouts = keras.layers.Dropout(0.05), keras.layers.Dropout(0.3)
characters = keras.Input((None,), dtype="int32", name="characters")
lstm = rb.layers.LSTM(units, return_sequences=True)
states = dropouts[1](lstm(dropouts[0](embedding(characters))))
model = rb.Model(characters, embedding(keras.layers.Dense(width)(states), reverse=True))

batches = (len(train) - 1) // (PIECE * batch_size)
length = batches * batch_size * PIECE
x, y = train[-length - 1 : -1].reshape(-1, PIECE), train[-length:].reshape(-1, PIECE)
updates = args.epochs * batches * PIECE // WINDOW
rate = keras.optimizers.schedules.CosineDecay(
    0.0, updates - updates // 50, warmup_target=0.006, warmup_steps=updates // 50
)
optimizer = keras.optimizers.AdamW(rate, weight_decay=0.25, beta_2=0.99, global_clipnorm=1.0)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(optimizer, loss, gradient=rb.BPTT(truncate=WINDOW))
started = time.perf_counter()
model.fit(x, y, batch_size=batch_size, epochs=args.epochs, verbose=2)
minutes = (time.perf_counter() - started) / 60
print(f"Trained {model.count_params():,} weights in {minutes:.1f} minutes")

prompt = scored[None, :40]
sample = rb.Stream(model).generate(prompt, 400, temperature=0.8, top_p=0.95, seed=args.seed)
print("", "".join(alphabet[np.hstack([prompt, sample])[0]]), "", sep="\n")

args.output.mkdir(parents=True, exist_ok=True)
rb.export.to_onnx(model, args.output / "shakespeare.onnx", streaming=True)
(args.output / "shakespeare.json").write_text(json.dumps(alphabet.tolist()))
print(f"Saved shakespeare.onnx and shakespeare.json in {args.output}, for export/onnx_generate.py")

# The baseline counts what follows each pair of characters.
counts = np.full([len(alphabet)] * 3, 0.01)
np.add.at(counts, (train[:-2], train[1:-1], train[2:]), 1)
context = np.concatenate([train[-2:], scored])
before_last, last = context[None, :-2], context[None, 1:-1]
logits = {"Trigram counts": np.log(counts[before_last, last]), "LSTM": rb.Stream(model)(last)}

# Dynamic evaluation scores each character first, and then learns from it.
for dropout in dropouts:
    dropout.rate = 0.0  # A learner predicts in training mode.
model.compile(keras.optimizers.Adam(3e-4, beta_1=0.0), loss, gradient=rb.BPTT(truncate=32))
logits["LSTM with dynamic evaluation"] = rb.OnlineLearner(model).learn(last, scored[None])

figure, axes = plt.subplots()
for method, predicted in logits.items():
    nats = np.array(keras.ops.sparse_categorical_crossentropy(scored, predicted[0], True), float)
    print(f"{method}: {nats.mean():.3f} nats a character")
    parts = np.array_split(nats, 20)
    axes.plot(np.cumsum(list(map(len, parts))), list(map(np.mean, parts)), "o-", label=method)
axes.set(xlabel="Characters scored", ylabel="Nats a character", title="Tiny Shakespeare")
axes.legend()
common.save(figure, args.output / "shakespeare.png")
