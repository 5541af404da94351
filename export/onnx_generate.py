"""Generates text from a language model's streaming ONNX export, with only onnxruntime and NumPy.

The vocabulary is a JSON list with the text of each id. An id with no text, such as padding, is
never chosen. The prompt is read character by character. It needs onnx_stream.py beside it.
For other tokens, or for conditioning inputs, import `generate`, which takes and yields ids.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
from onnx_stream import OnnxStream, onnxruntime

ID_DTYPES = {"tensor(int32)": "int32", "tensor(int64)": "int64", "tensor(float)": "float32"}


def choose(
    logits: np.ndarray,
    rng: np.random.Generator,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> int:
    """The likeliest id, or a sample if any setting is given, as in `rb.Stream.generate`."""
    if temperature is None and top_k is None and top_p is None:
        return int(logits.argmax())
    temperature = 1 if temperature is None else temperature
    top_p = 1 if top_p is None else top_p
    if not (0 < temperature < np.inf and 0 < top_p <= 1 and (top_k is None or top_k > 0)):
        raise ValueError(
            "Expected a positive temperature and top_k, and top_p in (0, 1]. Received: "
            f"{temperature=}, {top_k=}, {top_p=}"
        )
    ids = np.argsort(-logits, kind="stable")[:top_k]
    chances = np.exp((logits[ids] - logits.max()) / temperature)
    chances *= np.cumsum(chances) - chances <= top_p * chances.sum()
    return int(rng.choice(ids, p=chances / chances.sum()))


def generate(
    session: onnxruntime.InferenceSession,
    prompt: Sequence[int],
    banned: Sequence[int] = (),
    conditions: dict[str, np.ndarray] | None = None,
    seed: int | None = None,
    **sampling: float | None,
) -> Iterator[int]:
    """The ids that follow a prompt, without end. `conditions` are inputs with no time axis."""
    stream, rng, conditions = OnnxStream(session, 1), np.random.default_rng(seed), conditions or {}
    inputs = [x for x in session.get_inputs() if x.name in stream.inputs]
    inputs = [x for x in inputs if x.name not in conditions]
    if len(inputs) != 1 or len(inputs[0].shape) != 2 or len(prompt) == 0:
        raise ValueError(
            "Expected a prompt, and one input of ids besides the conditions. Received "
            f"{len(prompt)} ids, and the inputs { {x.name: x.shape for x in inputs} }."
        )
    unread = list(prompt)
    while True:
        for token in unread:  # One step at a time also suits a file of fixed shapes.
            chunk = {inputs[0].name: np.array([[token]], ID_DTYPES[inputs[0].type])}
            scores = stream(chunk | conditions)[stream.outputs[0]].astype(float).ravel()
        if scores.size == 0 or np.isnan(scores).any():
            raise ValueError("Expected scores without NaN, after a prompt longer than the latency.")
        are_probabilities = scores.min() >= 0 and abs(scores.sum() - 1) < 0.01
        with np.errstate(divide="ignore"):
            logits = np.log(scores) if are_probabilities else scores
        logits[list(banned)] = -np.inf
        unread = [choose(logits, rng, **sampling)]
        yield unread[0]


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("model")
    flags.add_argument("vocabulary", type=Path)
    flags.add_argument("prompt")
    flags.add_argument("--length", type=int, default=200, help="the most tokens (default: 200)")
    flags.add_argument("--temperature", type=float)
    flags.add_argument("--top-k", type=int)
    flags.add_argument("--top-p", type=float)
    flags.add_argument("--end-token", type=int, help="the id at which to stop")
    flags.add_argument("--seed", type=int)
    args = flags.parse_args()

    vocabulary = json.loads(args.vocabulary.read_bytes())
    session = onnxruntime.InferenceSession(args.model)
    num_ids = session.get_outputs()[0].shape[-1]
    if not isinstance(vocabulary, list) or len(vocabulary) != num_ids:
        flags.error(f"Expected {args.vocabulary} to list the text of each of {num_ids} ids.")
    if unknown := sorted(set(args.prompt) - set(vocabulary)):
        flags.error(f"Expected a prompt of characters in the vocabulary. Received {unknown}.")
    tokens = generate(
        session,
        [vocabulary.index(character) for character in args.prompt],
        banned=[i for i, text in enumerate(vocabulary) if not text and i != args.end_token],
        seed=args.seed,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
    )
    print(args.prompt, end="")
    for token in takewhile(lambda token: token != args.end_token, islice(tokens, args.length)):
        print(vocabulary[token], end="", flush=True)
    print()


if __name__ == "__main__":
    main()
