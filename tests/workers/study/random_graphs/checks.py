"""Serves one random graph as a worker would, and compares every answer with the lone run's."""

import contextlib
import os
from dataclasses import dataclass
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.inference.plans import key_for, make_plan
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.process import loading
from ortserve.workers.runner import run
from ortserve.workers.study import experiments, limits
from ortserve.workers.study.probe import take_rows
from tests.workers.models import CPU
from tests.workers.study.random_graphs.graphs import random_model, random_requests

# ONNX Runtime's kernels for these keep or drop a NaN according to the tensor's shape.
_ORDERING = {"ArgMax", "ArgMin", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "TopK"}


@dataclass
class Outcome:
    merged: bool
    padded: bool
    # How an answer was wrong, if one was.
    fault: str | None
    # A difference was put down to the request's own NaN, or to a tie within rounding.
    undefined: bool


class Case:
    """Raises ValueError for a graph that ONNX Runtime cannot load, or runs on no request."""

    def __init__(self, seed, folder):
        self.seed, self.path = seed, str(folder / "model.onnx")
        model = random_model(seed)
        onnx.save(model, self.path)
        session = _attempt(_session, self.path)
        self._undefined = self._pads = False
        self._counts_tokens = any(node.op_type == "CumSum" for node in model.graph.node)
        self.wanted = [model.graph.output[0].name]
        self.requests = random_requests(seed, [value.name for value in model.graph.input])
        results = (session and _attempt(session.run, None, feed) for feed in self.requests)
        # None where the request fails.
        self.expected = [result and result[0] for result in results]
        if all(answer is None for answer in self.expected):
            raise ValueError(f"graph {seed} does not run")

    def check(self, *, rehearse_gpu=False, proof_only=False):
        """With `proof_only`, no experiment makes up for a rule that is wrong."""
        with contextlib.ExitStack() as patches:
            patches.enter_context(
                mock.patch.dict(os.environ, ORTSERVE_REHEARSE_GPU=str(int(rehearse_gpu)))
            )
            # These would take most of the time, and bear on no answer.
            patches.enter_context(mock.patch.object(loading, "time_batches", lambda *_, **__: []))
            patches.enter_context(mock.patch.object(loading, "return_freed_memory", lambda: None))
            # Room for every batch here, in few buckets.
            patches.enter_context(mock.patch.object(limits, "max_units", lambda *_: 512))
            if proof_only:
                agreeing = {
                    "compare_rows": lambda *_: None,
                    "compare_padded": lambda _, __, padding, *___: (padding, None),
                }
                patches.enter_context(mock.patch.multiple(experiments, **agreeing))
            load_spec = LoadSpec(name="m", path=self.path)
            runner, traits, _ = loading.load(load_spec, None, CPU)
        entry = ModelEntry(name="m", folder="", load_spec=load_spec)
        served = ServedModel(load_id=1, entry=entry, traits=traits, signature=None)
        self._pads = bool(traits.padding)
        with contextlib.closing(runner):
            fault = next(filter(None, self._faults(runner, served)), None)
        return Outcome(traits.independent_rows, bool(traits.padding), fault, self._undefined)

    def _faults(self, runner, served):
        traits, lanes = served.traits, {}
        for index, request in enumerate(self.requests):
            try:
                plan = make_plan(served, request, tuple(self.wanted), halvings=1)
                key = key_for(plan, traits, request)
            except Invalid:
                # Where only real tokens take a position, the limit on length still counts them all.
                yield None if self._counts_tokens else self._judge(index, None, "at the door")
                continue
            yield self._compare(runner, [index], "alone")
            if plan.divisible:
                lanes.setdefault(key, []).append(index)
                yield self._compare_split(runner, traits, index, plan)
                yield self._compare_shape(traits, index)
        for lane in lanes.values():
            good = [index for index in lane if self.expected[index] is not None]
            bad = [index for index in lane if index not in good]
            batches = [good, good[::-1], good[:2], *([index, *good] for index in bad)]
            batches += [[index, index] for index in lane] + [bad[:2], bad]
            yield from (self._compare(runner, batch, "merged") for batch in batches if batch[1:])

    def _compare(self, runner, batch, how):
        answers = _attempt(run, runner, [self.requests[index] for index in batch], self.wanted)
        if answers is None:
            # A worker then runs each request of the batch alone.
            fine = len(batch) > 1 and any(self.expected[index] is None for index in batch)
            return None if fine else self._judge(batch[0], None, f"{how} in {batch}")
        pairs = zip(batch, answers, strict=True)
        faults = (
            self._judge(n, answer[self.wanted[0]], f"{how} in {batch}") for n, answer in pairs
        )
        return next(filter(None, faults), None)

    def _compare_split(self, runner, traits, index, plan):
        rows = (range(cut.start, cut.start + cut.rows) for cut in plan.cuts)
        parts = [take_rows(traits, self.requests[index], list(part)) for part in rows]
        answers = [_attempt(run, runner, [part], self.wanted) for part in parts]
        if None in answers:
            return self._judge(index, None, "split")
        joined = _attempt(np.concatenate, [answer[self.wanted[0]] for [answer] in answers])
        return self._judge(index, joined, "split")

    def _compare_shape(self, traits, index):
        rule, request = traits.output_shapes.get(self.wanted[0]), self.requests[index]
        if rule is None or self.expected[index] is None:
            return None
        shape = tuple(n if isinstance(n, int) else request[n[0]].shape[n[1]] for n in rule)
        return None if shape == self.expected[index].shape else f"request {index} is not {shape}"

    def _judge(self, index, answer, how):
        expected = self.expected[index]
        if expected is None or answer is None:
            fault = None if answer is expected else "fails" if answer is None else "does not fail"
        elif answer.shape != expected.shape:
            fault = f"has shape {answer.shape}, not {expected.shape}"
        elif answer.tobytes() == expected.tobytes():
            fault = None
        else:
            close = np.isclose(answer, expected, rtol=2e-3, atol=2e-3, equal_nan=True)
            if close.all() or self._has_no_order(index):
                return None
            fault = f"gives {answer[~close][:3]}, not {expected[~close][:3]}"
        return fault and f"request {index}, {how}, {fault}"

    def _has_no_order(self, index):
        """Whether the lone run takes the largest of values that hold NaN, or that tie."""
        model = onnx.load(self.path)
        nodes = [node for node in model.graph.node if node.op_type in _ORDERING]
        names = [node.input[0] for node in nodes]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, set(names)))
        operands = names and _session(model.SerializeToString()).run(names, self.requests[index])
        # A tie with padding is the proof's to foresee, so none is excused in a model that pads.
        found = any(
            np.isnan(operand).any() or (not self._pads and _ties(node, operand))
            for node, operand in zip(nodes, operands, strict=True)
        )
        self._undefined |= found
        return found


def _ties(node, scores):
    """Equal tokens have equal scores, between which rounding chooses."""
    if node.op_type != "ArgMax":
        return False
    axis = next(attribute.i for attribute in node.attribute if attribute.name == "axis")
    best = scores.max(axis, keepdims=True)
    rounded = np.isfinite(best) & (best != np.round(best))
    return bool(((np.isclose(scores, best, rtol=1e-6, atol=0) & rounded).sum(axis) > 1).any())


def _session(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def _attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        return None


def cases(first, count, folder):
    """That many graphs that run, from this seed on."""
    while count:
        with contextlib.suppress(ValueError):
            case = Case(first, folder)
            count -= 1
            yield case
        first += 1
