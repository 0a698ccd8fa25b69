"""The graph that processes each row's logits and chooses its next token, where the logits lie.

The order is transformers': biases and bans, penalties, temperature, `top_k`, `top_p`, `min_p`.
A stage leaves a row that does not ask for it exactly as it was.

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
from ortserve.workers.ipc.sequence import MOST_LIKELIEST
from ortserve.workers.ipc.tensors import Array, Shape
from ortserve.workers.runners.generation.export import LOGITS

RULES, NOISE, BIASES, PENALTIES = "rules", "noise", "biases", "penalties"
CHOICES, LIKELIEST = "choices", "likeliest"
# Far below any logit, yet finite at the lowest temperature.
BANNED = -1e30
_LOWEST_TEMPERATURE = 1e-5
# Times this, a probability lies just below itself.
_JUST_BELOW = 1 - 2.0**-22


class SamplingRule(NamedTuple):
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
    # 0 keeps all.
    top_k: int = 0
    min_p: float = 0.0
    # Report the model's own log-probabilities, before any processor.
    scored: bool = False
    # From 0 up: the token is this one, and is only scored.
    given: int = -1
    # Tokens no likelier than this were rejected.
    floor: float = 0.0


class Choice(NamedTuple):
    token: int
    # Where the rule is `scored`. For a model that watches a token: always, and after the bans.
    log_probability: float
    watched_probability: float
    # It is finite if all the logits are.
    checksum: float = 0.0
    # Above 0, the token was rejected, and this is the rule's new floor.
    floor: float = 0.0


class Stages(NamedTuple):
    """What a graph does beyond taking the likeliest token."""

    races: int = 0
    biases: bool = False
    penalties: bool = False
    # The largest `top_k` that it can apply. With any, it applies `min_p` too.
    top_k: int = 0
    scores: bool = False


class TokenTable(NamedTuple):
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

    def shapes(self, races: int) -> dict[str, Shape]:
        """Of one row of each input and output, but for the logits. All are float32."""
        return {
            RULES: (len(SamplingRule._fields),),
            NOISE: (races, 2, self.side),
            BIASES: (self.size,),
            # A repetition penalty less 1, and then what is subtracted.
            PENALTIES: (2, self.size),
            CHOICES: (len(Choice._fields),),
            # Tokens, and their log-probabilities.
            LIKELIEST: (2, min(MOST_LIKELIEST, self.size)),
        }


def noise_for(seed: int, position: int, race: int, side: int) -> Array:
    """The same whichever worker asks, and whatever else it is running."""
    waits = np.random.default_rng((seed, position, race)).standard_exponential((2, side), "f")
    return 1 / np.maximum(waits, np.float32(1e-20))


def sampler_graph(table: TokenTable, stages: Stages) -> bytes:
    node = Builder("sampler")
    columns = node.several("Split", (RULES,), [""] * len(SamplingRule._fields), axis=1)
    rule = dict(zip(SamplingRule._fields, columns, strict=True))
    logits = node("Reshape", LOGITS, [0, -1])
    scores = node("Add", logits, BIASES) if stages.biases else logits
    scores = _allowed(node, table, rule, _penalised(node, scores) if stages.penalties else scores)
    token = _as_float(node, node("ArgMax", scores, axis=1))
    floor = own = watched = zero = node("Mul", rule["floor"], 0.0)
    if stages.races:
        token, floor = _sampled(node, table, rule, scores, token, zero, stages)
    if stages.scores:
        token = node("Where", node("Less", rule["given"], 0.0), token, rule["given"])
        raw = node("LogSoftmax", logits, axis=1)
        own = _at(node, raw, token, table.size)
        values, tokens = _top(node, raw, min(MOST_LIKELIEST, table.size))
        pairs = node("Concat", _as_float(node, tokens), values, axis=1)
        node("Reshape", pairs, [0, 2, -1], into=LIKELIEST)
    if table.watched is not None:
        own = _at(node, node("LogSoftmax", scores, axis=1), token, table.size)
        watched = node("Gather", node("Softmax", logits, axis=1), [table.watched], axis=1)
    # Scaled, so that finite logits cannot overflow it.
    checksum = node("Gemm", np.full((1, table.size), 2.0**-24, np.float32), logits, transB=1)
    checksum = node("Reshape", checksum, [-1, 1])
    node("Concat", token, own, watched, checksum, floor, axis=1, into=CHOICES)
    return _serialised(node, {LOGITS: (1, table.size), **table.shapes(stages.races)})


def _serialised(node: Builder, shapes: dict[str, Shape]) -> bytes:
    """Its ports are those of the tensors that its nodes read and write."""
    nodes = node.take()
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", *shape])
            for name, shape in shapes.items()
            if any(name in getattr(each, side) for each in nodes)
        ]
        for side in ("input", "output")
    )
    graph = helper.make_graph(nodes, "sampler", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return model.SerializeToString()


def _penalised(node: Builder, scores: str) -> str:
    """A repetition penalty divides a positive logit, and multiplies a negative one."""
    excess, subtracted = (node("Gather", PENALTIES, plane, axis=1) for plane in range(2))
    penalty, positive = node("Add", excess, 1.0), node("Relu", scores)
    negative = node("Mul", node("Sub", scores, positive), penalty)
    return node("Sub", node("Add", node("Div", positive, penalty), negative), subtracted)


def _allowed(node: Builder, table: TokenTable, rule: dict[str, str], scores: str) -> str:
    first = table.first_timestamp
    if table.bans is not None:
        kinds = node("Cast", node("Reshape", rule["bans"], [-1]), to=TensorProto.INT64)
        scores = node("Add", scores, node("Gather", table.bans, kinds))
    if first is None:
        return scores
    sizes = [first, table.size - first]
    times = np.arange(sizes[1], dtype=np.float32)
    text, stamps = node.several("Split", (scores, sizes), ["", ""], axis=1)
    outside = node("Or", node("Less", times, rule["earliest"]), node("Less", rule["latest"], times))
    scores = node("Concat", text, node("Where", outside, BANNED, stamps), axis=1)
    text, stamps = node.several("Split", (node("Softmax", scores, axis=1), sizes), ["", ""], axis=1)
    together = node("Mul", node("ReduceSum", stamps, [1]), rule["prefers_timestamps"])
    due = _as_float(node, node("Greater", together, node("ReduceMax", text, axes=[1])))
    without_text = np.where(np.arange(table.size) < first, np.float32(BANNED), np.float32(0))
    return node("Add", scores, node("Mul", due, without_text))


def _sampled(
    node: Builder,
    table: TokenTable,
    rule: dict[str, str],
    scores: str,
    token: str,
    zero: str,
    stages: Stages,
) -> tuple[str, str]:
    side, floor, top_p = table.side, rule["floor"], rule["top_p"]
    scaled = node("Div", scores, node("Max", rule["temperature"], _LOWEST_TEMPERATURE))
    shares = node("Pad", node("Softmax", scaled, axis=1), [0, 0, 0, side**2 - table.size])

    def above(limit: str) -> str:
        return node("Mul", shares, _as_float(node, node("Greater", shares, limit)))

    if stages.top_k:
        most = min(stages.top_k, table.size)
        likeliest = node("Mul", _top(node, shares, most)[0], _JUST_BELOW)
        limited = node("Greater", rule["top_k"], 0.0)
        kth = _at(node, likeliest, node("Sub", rule["top_k"], 1.0), most)
        kth = node("Where", limited, kth, zero)
        # The nucleus is a part of what `top_k` leaves.
        kept = node("ReduceSum", above(kth), [1])
        top_p = node("Where", limited, node("Mul", top_p, kept), top_p)
        least = node("Mul", node("Gather", likeliest, [0], axis=1), rule["min_p"])
        floor = node("Max", floor, kth, least)
    undecided = node("Greater", rule["temperature"], 0.0)
    for race in range(stages.races):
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
        outside = node("And", node("Greater", likelier, top_p), node("Less", rule["top_p"], 1.0))
        undecided = node("And", undecided, outside)
    return token, node("Where", undecided, floor, zero)


def _top(node: Builder, values: str, count: int) -> list[str]:
    return node.several("TopK", (values, [count]), ["", ""], axis=1)


def _at(node: Builder, values: str, place: str, size: int) -> str:
    """Logits that are NaN may choose any number, so the place is kept within the row."""
    within = node("Max", node("Min", place, size - 1.0), 0.0)
    return node("GatherElements", values, node("Cast", within, to=TensorProto.INT64), axis=1)


def _as_float(node: Builder, name: str) -> str:
    return node("Cast", name, to=TensorProto.FLOAT)
