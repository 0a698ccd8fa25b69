"""The sampler's graph, against its definition in NumPy."""

import numpy as np
import onnxruntime
import pytest

from ortserve.workers.runners.generation.sampler_graph import (
    Choice,
    SamplingRule,
    Stages,
    TokenTable,
    sampler_graph,
)

TABLE = TokenTable(23)
LOGITS = np.random.default_rng(0).normal(size=23).astype(np.float32)


def chosen(stages, logits, rules, **feed):
    session = onnxruntime.InferenceSession(sampler_graph(TABLE, stages))
    feed |= {"logits": np.float32(logits)[:, None], "rules": np.float32(rules)}
    return Choice(*session.run(["choices"], feed)[0].T)


@pytest.mark.parametrize(
    "rule",
    [
        SamplingRule(1.0),
        SamplingRule(0.5, 0.8),
        SamplingRule(2.0, 0.3),
        SamplingRule(1.0, 0.0),
        SamplingRule(1.0, top_k=1),
        SamplingRule(2.0, top_k=5),
        SamplingRule(2.0, 0.6, top_k=5),
        SamplingRule(1.0, min_p=0.3),
        SamplingRule(1.0, min_p=1.0),
        SamplingRule(1.5, 0.7, top_k=12, min_p=0.4),
    ],
)
def test_tokens_are_drawn_with_their_exact_probabilities(rule):
    draws, shares = 4000, np.exp(LOGITS / rule.temperature)
    shares *= shares >= np.sort(shares)[-rule.top_k]
    shares /= shares.sum()
    shares *= np.array([shares[shares > own].sum() <= rule.top_p for own in shares])
    shares *= shares >= rule.min_p * shares.max()
    noise = 1 / np.random.default_rng(1).standard_exponential((draws, 23, 2, TABLE.side), "f")
    found = chosen(Stages(23, top_k=64), [LOGITS] * draws, [rule] * draws, noise=noise)
    counts = np.bincount(found.token.astype(int), minlength=23)
    expected = draws * shares / shares.sum()
    assert not found.floor.any() and (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_the_checksum_is_finite_where_all_logits_are():
    logits = np.tile(LOGITS, (5, 1))
    logits[1:, 7] = np.finfo("f").min, np.nan, np.inf, -np.inf
    logits[1, 8] = logits[1, 7]
    checksums = chosen(Stages(), logits, [SamplingRule()] * 5).checksum
    assert np.isfinite(checksums).tolist() == [True, True, False, False, False]
