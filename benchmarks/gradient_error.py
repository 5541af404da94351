"""Each method's gradient against the exact one, on a small model in float64.

An error is `‖g - exact‖ / ‖exact‖` over the recurrent layer's weights. The head's gradient is
exact under every method.
"""

import argparse

import keras
import numpy as np

import keras_rnnbook as rb

BATCH, STEPS, INPUTS, UNITS, DELAY = 4, 64, 2, 8, 5
METHODS = {
    "RTRL()": rb.RTRL(),
    "SnAp1()": rb.SnAp1(),
    **{f"BPTT(truncate={k})": rb.BPTT(truncate=k) for k in (1, 4, 16)},
}


class Recorder(keras.optimizers.SGD):
    """Adds the gradients up and moves no weight, so every window sees the same model."""

    def build(self, variables):
        super().build(variables)
        self.sums = {v.path: self.add_variable_from_reference(v) for v in variables}

    def apply(self, gradients, variables):
        if not self.built:
            self.build(variables)
        for gradient, variable in zip(gradients, variables, strict=True):
            self.sums[variable.path].assign_add(gradient)


def make_model():
    lstm = rb.layers.LSTM(UNITS, return_sequences=True)
    return rb.Sequential([keras.Input((None, INPUTS)), lstm, keras.layers.Dense(1)])


def make_batch(seed, rows=BATCH):
    """The task is to repeat the first input `DELAY` steps later."""
    x = np.random.default_rng(seed).normal(size=(rows, DELAY + STEPS, INPUTS))
    return x[:, DELAY:], x[:, :STEPS, :1]


def gradients(method, cases):
    """One row for each case, which is a set of weights and a batch."""
    model, recorder, rows = make_model(), Recorder(), []
    recorder.build(model.weights)
    model.compile(recorder, keras.losses.MeanSquaredError(reduction="sum"), gradient=method)
    sums = [recorder.sums[v.path] for v in model.layers[0].weights]
    for weights, batch in cases:
        model.set_weights(weights)
        for total in sums:
            total.assign(np.zeros(total.shape))
        model.train_on_batch(*batch)
        rows.append(np.concatenate([total.numpy().ravel() for total in sums]))
    return np.array(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="how many (default: 5)")
    seeds = parser.parse_args().seeds
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")

    fresh, trained, model = [], [], make_model()
    model.compile(keras.optimizers.SGD(0.5), "mse")
    for seed in range(seeds):
        keras.utils.set_random_seed(seed)
        model.set_weights(make_model().get_weights())
        fresh.append((model.get_weights(), make_batch(seed)))
        model.fit(*make_batch(seeds + seed, 300 * BATCH), batch_size=BATCH, verbose=0)
        trained.append((model.get_weights(), make_batch(seed)))

    exact = gradients(rb.BPTT(), fresh + trained)
    print(f"Medians over {seeds} seeds\n")
    print("| Method | Error, untrained | Cosine | Error, after 300 updates | Cosine |")
    print("|---|---|---|---|---|")
    for name, method in METHODS.items():
        found = gradients(method, fresh + trained)
        size, exact_size = (np.linalg.norm(g, axis=1) for g in (found, exact))
        errors = np.linalg.norm(found - exact, axis=1) / exact_size
        cosines = (found * exact).sum(axis=1) / (size * exact_size)
        medians = np.median(np.reshape([errors, cosines], (2, 2, seeds)), axis=2).T
        print(f"| `{name}` |", *(f"{error:.2g} | {cosine:.2f} |" for error, cosine in medians))


if __name__ == "__main__":
    main()
