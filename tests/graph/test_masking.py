"""Padding changes nothing, whatever stands between the masker and the output."""

import numpy as np
import pytest
from reference.padded import KEEPING, RESIZING, SUMMARIES, assert_padding_changes_nothing, model_of

PARTS = KEEPING | RESIZING | SUMMARIES

pytestmark = pytest.mark.filterwarnings("error:Layer .* does not support masking")


@pytest.mark.parametrize("name", PARTS)
def test_one_part(name):
    assert_padding_changes_nothing(model_of(PARTS[name]))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("seed", range(22))
def test_a_random_graph(seed):
    random = np.random.default_rng(seed)

    def pick(parts):
        return parts[random.choice(list(parts))]

    def branches(h):
        return pick(KEEPING)(h) + pick(KEEPING)(pick(KEEPING)(h))

    parts = [pick(KEEPING), pick(RESIZING), branches, pick(KEEPING)]
    parts = [parts[i] for i in random.permutation(4)] + [pick(SUMMARIES)] * (seed % 2)
    mask = random.permuted(np.arange(18) < random.integers(9, 19, (4, 1)), axis=1)
    mask[0], mask[1] = np.sort(mask[0]), np.sort(mask[1])[::-1]
    assert_padding_changes_nothing(model_of(*parts, seed=seed), mask=mask)
