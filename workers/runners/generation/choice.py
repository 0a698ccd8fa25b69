"""The graphs that choose each row's next token from its logits, where those lie.

Sampling is a race: each candidate's probability is divided by an exponential random number, and
the largest wins. Unlike a running sum of probabilities, that changes with rounding only in a tie.
It is run among groups of tokens and then within the winner, so few random numbers are needed.
For `top_p`, a winner outside the nucleus is rejected, with all tokens that are no likelier, and
the race is run again. That is exact, and needs no sort.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runners.generation.export import LOGITS

RULES, NOISE, CHOICES = "rules", "noise", "choices"
# Far below any logit, yet finite at the lowest temperature.
BANNED = -1e30
_LOWEST_TEMPERATURE = 1e-5


class Rule(NamedTuple):
    """How one row's next token is chosen."""

    # 0 takes the likeliest.
    temperature: float = 0.0
    top_p: float = 1.0
    # A row of the model's table of banned tokens.
    bans: int = 0
    # The timestamps that may come, counted from the first.
    earliest: float = 0.0
    latest: float = math.inf
    # A timestamp must come if all of them together are likelier than any other token.
    prefers_timestamps: bool = False
    # Tokens no likelier than this were rejected.
    floor: float = 0.0


class Choice(NamedTuple):
    token: int
    # These two only for a model that watches a token.
    log_probability: float
    watched_probability: float
    # Above 0, the token was rejected, and this is the rule's new floor.
    floor: float = 0.0


class Vocabulary(NamedTuple):
    size: int
    # [kinds, size] of 0 and BANNED; None where every token may always come.
    bans: Array | None = None
    first_timestamp: int | None = None
    # A token whose probability, before any rule, is reported at every step.
    watched: int | None = None

    @property
    def side(self) -> int:
        """The number of groups, and of tokens in each."""
        return math.isqrt(self.size - 1) + 1


def noise_for(seed: int, position: int, race: int, side: int) -> Array:
    """The same whichever worker asks, and whatever else it is running."""
    waits = np.random.default_rng((seed, position, race)).standard_exponential((2, side), "f")
    return 1 / np.maximum(waits, np.float32(1e-20))


def choice_graph(vocabulary: Vocabulary, races: int) -> bytes:
    """With no races it is greedy, and takes no noise."""
    node = Builder("choice")
    columns = node.several("Split", (RULES,), [""] * len(Rule._fields), axis=1)
    rule = dict(zip(Rule._fields, columns, strict=True))
    logits = node("Reshape", LOGITS, [0, -1])
    scores = _allowed(node, vocabulary, rule, logits)
    token = _as_float(node, node("ArgMax", scores, axis=1))
    floor = own = watched = zero = node("Mul", rule["floor"], 0.0)
    if races:
        token, floor = _sampled(node, vocabulary, rule, scores, token, zero, races)
    if vocabulary.watched is not None:
        index = node("Cast", node("Min", token, vocabulary.size - 1.0), to=TensorProto.INT64)
        own = node("GatherElements", node("LogSoftmax", scores, axis=1), index, axis=1)
        watched = node("Gather", node("Softmax", logits, axis=1), [vocabulary.watched], axis=1)
    node("Concat", token, own, watched, floor, axis=1, into=CHOICES)
    shapes = {LOGITS: [1, vocabulary.size], RULES: [len(Rule._fields)]}
    shapes |= {NOISE: [races, 2, vocabulary.side]} if races else {}
    port = helper.make_tensor_value_info
    inputs = [port(name, TensorProto.FLOAT, ["rows", *shape]) for name, shape in shapes.items()]
    graph = helper.make_graph(
        node.take(), "choice", inputs, [port(CHOICES, TensorProto.FLOAT, None)]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return model.SerializeToString()


def _allowed(node: Builder, vocabulary: Vocabulary, rule: dict[str, str], scores: str) -> str:
    first = vocabulary.first_timestamp
    if vocabulary.bans is not None:
        kinds = node("Cast", node("Reshape", rule["bans"], [-1]), to=TensorProto.INT64)
        scores = node("Add", scores, node("Gather", vocabulary.bans, kinds))
    if first is None:
        return scores
    sizes = [first, vocabulary.size - first]
    times = np.arange(sizes[1], dtype=np.float32)
    text, stamps = node.several("Split", (scores, sizes), ["", ""], axis=1)
    outside = node("Or", node("Less", times, rule["earliest"]), node("Less", rule["latest"], times))
    scores = node("Concat", text, node("Where", outside, BANNED, stamps), axis=1)
    text, stamps = node.several("Split", (node("Softmax", scores, axis=1), sizes), ["", ""], axis=1)
    together = node("Mul", node("ReduceSum", stamps, [1]), rule["prefers_timestamps"])
    due = _as_float(node, node("Greater", together, node("ReduceMax", text, axes=[1])))
    without_text = np.where(np.arange(vocabulary.size) < first, np.float32(BANNED), np.float32(0))
    return node("Add", scores, node("Mul", due, without_text))


def _sampled(
    node: Builder,
    vocabulary: Vocabulary,
    rule: dict[str, str],
    scores: str,
    token: str,
    zero: str,
    races: int,
) -> tuple[str, str]:
    side, floor = vocabulary.side, rule["floor"]
    scaled = node("Div", scores, node("Max", rule["temperature"], _LOWEST_TEMPERATURE))
    shares = node("Pad", node("Softmax", scaled, axis=1), [0, 0, 0, side**2 - vocabulary.size])

    def above(limit: str) -> str:
        return node("Mul", shares, _as_float(node, node("Greater", shares, limit)))

    undecided = node("Greater", rule["temperature"], 0.0)
    for race in range(races):
        noise = node("Gather", NOISE, race, axis=1)
        first, second = (node("Gather", noise, level, axis=1) for level in range(2))
        groups = node("Reshape", above(floor), [0, side, side])
        totals = node("ReduceSum", groups, [2], keepdims=0)
        group = node("ArgMax", node("Mul", totals, first), axis=1)
        indices = node("Add", node("Mul", group, side), np.arange(side))
        members = node("GatherElements", node("Reshape", groups, [0, -1]), indices, axis=1)
        member = node("ArgMax", node("Mul", members, second), axis=1)
        winner = _as_float(node, node("Add", node("Mul", group, side), member))
        token = node("Where", undecided, winner, token)
        floor = node("GatherElements", members, member, axis=1)
        likelier = node("ReduceSum", above(floor), [1])
        # The likeliest token is always in the nucleus, and with a top_p of 1 every token is.
        outside = node(
            "And", node("Greater", likelier, rule["top_p"]), node("Less", rule["top_p"], 1.0)
        )
        undecided = node("And", undecided, outside)
    return token, node("Where", undecided, floor, zero)


def _as_float(node: Builder, name: str) -> str:
    return node("Cast", name, to=TensorProto.FLOAT)
