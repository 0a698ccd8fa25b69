"""`ortserve bench`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from ortserve.app.cli.options import Device, PrecisionOption
from ortserve.app.settings import Settings


def bench(
    target: Annotated[
        str,
        Argument(metavar="MODEL|URL", help="A model to serve for the test, or a running server."),
    ],
    model: Annotated[str | None, Option(help="Which model, where there are several.")] = None,
    input: Annotated[
        Path | None, Option(help="An .npz file of one request's inputs, or a file of JSON bodies.")
    ] = None,
    route: Annotated[
        str | None, Option(help="Where to post the bodies, such as /v1/embeddings.")
    ] = None,
    rows: Annotated[int, Option(min=1, help="The size of a free first dimension.")] = 1,
    length: Annotated[int, Option(min=1, help="The size of the other free dimensions.")] = 32,
    json: Annotated[bool, Option("--json", help="Send JSON instead of binary tensors.")] = False,
    connections: Annotated[int, Option(min=1, max=4000, help="For the throughput test.")] = 64,
    rate: Annotated[
        float | None,
        Option(min=0.1, help="Arrivals a second for the latency test; else 70% of the throughput."),
    ] = None,
    seconds: Annotated[float, Option(min=0.1, help="For each of the two tests.")] = 5,
    api_key: Annotated[str | None, Option(envvar="ORTSERVE_API_KEY", help="With a URL.")] = None,
    device: Device = "auto",
    workers: Annotated[int | None, Option(min=1, help="Worker processes in total.")] = None,
    precision: PrecisionOption = "fp32",
) -> None:
    """Load-test a model or a server, and say where the time went."""
    from ortserve.app.bench import run
    from ortserve.app.machine.limits import raise_descriptor_limit

    if not math.isfinite(seconds + (rate or 0)):
        raise BadParameter("--rate and --seconds must be finite.")
    raise_descriptor_limit()
    plan = run.BenchPlan(
        target=target,
        model=model,
        input=input,
        route=route,
        rows=rows,
        length=length,
        binary=not json,
        connections=connections,
        rate=rate,
        seconds=seconds,
        api_key=api_key,
        server=Settings(device=device, workers=workers, precision=precision),
    )
    run.bench(plan)
