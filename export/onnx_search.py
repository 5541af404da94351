"""Beam search through an encoder-decoder's two ONNX parts, with only onnxruntime and NumPy.

python onnx_search.py encoder.onnx decoder.onnx ID [ID ...]

For a source of vectors, another width, or other start and end tokens, import `search`.
"""

import os
import sys
from typing import NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import.

import numpy as np
import onnxruntime

onnxruntime.disable_telemetry_events()  # Your program may have imported it first.


class Hypothesis(NamedTuple):
    tokens: list[int]
    log_probability: float
    inputs: dict[str, np.ndarray]  # what the decoder takes besides the last token


def run(session: onnxruntime.InferenceSession, inputs: dict) -> dict[str, np.ndarray]:
    names = [y.name for y in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def search(
    encoder: onnxruntime.InferenceSession,
    decoder: onnxruntime.InferenceSession,
    source: np.ndarray,
    max_length: int = 100,
    beam_width: int = 4,
    length_penalty: float = 1.0,
    start_token: int = 1,
    end_token: int = 2,
) -> list[tuple[list[int], float]]:
    """The best targets of one source, `(time, ...)`, each with its score, as in `beam_search`."""

    def score(hypothesis: Hypothesis) -> float:
        return hypothesis.log_probability / len(hypothesis.tokens) ** length_penalty

    def extend(hypothesis: Hypothesis) -> list[Hypothesis]:
        tokens, log_probability, inputs = hypothesis
        if end_token in tokens[-1:]:
            return [hypothesis]
        previous = np.array(tokens[-1:] or [start_token], "int32")
        outputs = run(decoder, inputs | {"previous": previous})
        inputs = {name: outputs.get(f"next_{name}", x) for name, x in inputs.items()}
        logs = outputs["next"][0]
        return [
            Hypothesis([*tokens, int(token)], log_probability + float(logs[token]), inputs)
            for token in np.argsort(-logs)[:beam_width]
            if logs[token] != -np.inf
        ]

    dtype = encoder.get_inputs()[0].type.removeprefix("tensor(").removesuffix(")")
    source = np.asarray(source, "float32" if dtype == "float" else dtype)
    beam = [Hypothesis([], 0.0, run(encoder, {"source": source[None]}))]
    for _ in range(max_length):
        longer = [x for hypothesis in beam for x in extend(hypothesis)]
        beam = sorted(longer, key=score, reverse=True)[:beam_width]
    return [(hypothesis.tokens, score(hypothesis)) for hypothesis in beam]


def main(encoder: str, decoder: str, *ids: str) -> None:
    sessions = map(onnxruntime.InferenceSession, (encoder, decoder))
    for tokens, score in search(*sessions, np.array(ids, "int32")):
        print(f"{score:.4f}", *tokens)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
