"""Reads what a language model is given to generate from: tokens, and any conditioning inputs."""

from typing import NamedTuple

import numpy as np

from keras_rnnbook._types import Arrays, Data
from keras_rnnbook.graph import reading
from keras_rnnbook.graph.calls import Signal, padding_value, vocabulary_size
from keras_rnnbook.graph.causal import CausalModel

_RANK_OF_IDS = 2
_RANK_OF_ONE_HOT = 3


class Prompt(NamedTuple):
    """The checked inputs of a language model.

    Attributes:
        inputs: One array for each input. A sequence other than the tokens goes on past those,
            with a time step for each token that is fed back.
        token_input: The index of the input that reads the tokens.
    """

    inputs: Arrays
    token_input: int


def read_prompt(model: CausalModel, prompt: Data, length: int, batch_size: int | None) -> Prompt:
    """Return the user's prompt, from which `length` tokens are to be generated.

    Raises:
        ValueError: If the model is no language model, or cannot read the inputs.
    """
    signals = model.graph.inputs
    scored = _count_scored_tokens(model)
    inputs, token_inputs = [], []
    for index, x in enumerate(model.graph.flatten_inputs(prompt)):
        signal = signals[index]
        reads_tokens = 1 < scored <= _count_readable_tokens(signal, scored)
        leading = ("batch", "time") if signal.is_sequence else ("batch",)
        x = reading.read_input(signal, _encode(signal, x) if reads_tokens else x, leading)
        if reads_tokens and (not reads_one_hot(signal) or _is_one_hot(x)):
            token_inputs.append(index)
        inputs.append(x)
    if not token_inputs:
        raise ValueError(
            "Expected a language model, which reads a sequence of ids or one-hot vectors, and "
            "gives only logits or probabilities for those ids. Received inputs "
            f"{[x.shape for x in signals]}, outputs {[y.shape for y in model.graph.outputs]} and "
            f"a prompt of dtype {inputs[0].dtype}."
        )

    # A conditioning sequence may hold ids too, but it is the longer one.
    token_input = min(
        token_inputs,
        key=lambda i: (inputs[i].shape[1], _count_readable_tokens(signals[i], scored)),
    )
    tokens = inputs[token_input]
    steps = tokens.shape[1]
    conditions = [i for i, x in enumerate(signals) if x.is_sequence and i != token_input]
    for i in conditions:
        _check_length(signals[i], inputs[i], steps, length)
    start = [x[:, :steps] if i in conditions else x for i, x in enumerate(inputs)]
    reading.read_finite_batch(model, start, None, batch_size)
    for i in conditions:
        # Each row goes on from its own last token, and not from the end of its padding.
        positions = _find_ends(signals[token_input], tokens)[:, None] + np.arange(length - 1)
        later = inputs[i][np.arange(len(tokens))[:, None], positions]
        _check_values(signals[i], later)
        inputs[i] = np.hstack([start[i], later])
    return Prompt(inputs, token_input)


def reads_one_hot(signal: Signal) -> bool:
    """Return whether an input that reads tokens takes them as one-hot vectors, and not as ids."""
    return len(signal.shape) == _RANK_OF_ONE_HOT


def _count_scored_tokens(model: CausalModel) -> int:
    """Return how many tokens the model scores, or 0 unless it does so at each step, on time."""
    scores, *others = model.graph.outputs
    is_on_time = model.clock.hop == 1 and not model.clock.tail and scores.timing.hop == 1
    if others or not is_on_time or len(scores.step_shape) != 1:
        return 0
    return scores.shape[-1] or 0


def _count_readable_tokens(signal: Signal, scored: int) -> int:
    if not signal.is_sequence:
        return 0
    if len(signal.shape) == _RANK_OF_IDS:
        return vocabulary_size(signal) or (scored if "int" in signal.dtype else 0)
    return (signal.shape[-1] or 0) if reads_one_hot(signal) else 0


def _encode(signal: Signal, tokens: Data) -> Data:
    """Return ids as one-hot vectors if the input reads those, and else the tokens themselves."""
    if not reads_one_hot(signal):
        return tokens
    ids = np.asarray(tokens)
    if ids.ndim != _RANK_OF_IDS or ids.dtype.kind not in "iu":
        return tokens
    one_hot = ids[..., None] == np.arange(signal.shape[-1])
    if not one_hot.any(axis=-1).all():
        raise ValueError(f"Expected ids in [0, {signal.shape[-1]}). Received: prompt={tokens}")
    return one_hot


def _is_one_hot(x: np.ndarray) -> bool:
    return bool(np.isin(x, (0, 1)).all() and x.sum(axis=2).max(initial=0) == 1)


def _find_ends(signal: Signal, tokens: np.ndarray) -> np.ndarray:
    """Return the position after each row's last token that is not padding, `(batch,)`."""
    is_token = (tokens != padding_value(signal)).reshape(*tokens.shape[:2], -1).any(axis=2)
    return (is_token * np.arange(1, tokens.shape[1] + 1)).max(axis=1)


def _check_length(signal: Signal, x: np.ndarray, prompt_steps: int, length: int) -> None:
    """Refuse a conditioning sequence that lacks a value for a token that is fed back."""
    needed = prompt_steps + length - 1
    if x.shape[1] < needed:
        raise ValueError(
            f"Expected at least {needed} steps of input '{signal.name}': {prompt_steps} beside the "
            f"prompt, and one for each of the {length - 1} tokens that are fed back. Received "
            f"{x.shape[1]}."
        )


def _check_values(signal: Signal, later: np.ndarray) -> None:
    reading.check_ids(signal, later)
    if later.dtype.kind == "f" and not np.isfinite(later).all():
        raise ValueError(
            f"Expected input '{signal.name}' to be finite after the prompt. Received NaN or "
            "infinity. Fill those steps, or generate fewer tokens."
        )
