"""Prometheus's families, each made whole from a table of its samples."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from prometheus_client import core
from prometheus_client.utils import floatToGoString

from ortserve.app.metrics.histogram import Histogram


def _family(
    kind: Any, name: str, meaning: str, labels: Sequence[str], samples: Mapping[Any, Any]
) -> core.Metric:
    """`samples` are by the labels' values, or by the only label's. None is left out."""
    family: core.Metric = (made := kind(name, meaning, labels=labels))
    for key, value in samples.items():
        values = list(map(str, key if isinstance(key, tuple) else [key]))
        if kind is core.HistogramMetricFamily:
            whole = Histogram.merged(value)
            bounds = [*map(floatToGoString, whole.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(whole.counts), strict=True))
            made.add_metric(values, buckets, whole.sum)
        elif value is not None:
            made.add_metric(values, value)
    return family


counter = partial(_family, core.CounterMetricFamily)
gauge = partial(_family, core.GaugeMetricFamily)
# Each sample is a list of histograms, which are merged.
histogram = partial(_family, core.HistogramMetricFamily)
# A counter whose name must not be made to end in `_total`.
untyped = partial(_family, core.UnknownMetricFamily)
