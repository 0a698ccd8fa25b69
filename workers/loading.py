"""From a recipe to a warm runner."""

import numpy as np
import onnx
from msgspec.structs import replace

from workers.findings import Findings, Timing
from workers.plain import PlainRunner
from workers.recipe import Recipe
from workers.runner import Device, Runner
from workers.sessions import open_session, placement
from workers.study.samples import free_axes, make_inputs
from workers.study.signature import read_signature
from workers.study.timing import time_batches


def load(
    recipe: Recipe, findings: Findings | None, device: Device
) -> tuple[Runner, Findings, list[Timing]]:
    session = open_session(recipe.path, recipe, device)
    if findings is None:
        found = read_signature(session, onnx.load(recipe.path, load_external_data=False).graph, {})
        findings = replace(
            found,
            independent_rows=bool(recipe.declared.independent_rows),
            shared_inputs=tuple(s.name for s in found.inputs if 0 not in free_axes(s)),
            report=(placement(session, device),),
        )
    runner, known, rng = PlainRunner(session, findings), findings, np.random.default_rng(0)
    return runner, known, time_batches(runner, known, lambda n: make_inputs(known, 1, n, rng))
