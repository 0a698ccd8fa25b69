"""The ledger's histograms in the form of Prometheus's client."""

from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from ortserve.app.metrics.histogram import Histogram


def add_histogram(family: HistogramMetricFamily, labels: list[str], parts: list[Histogram]) -> None:
    whole = Histogram.merged(parts)
    bounds = [*map(floatToGoString, whole.bounds), "+Inf"]
    family.add_metric(labels, list(zip(bounds, accumulate(whole.counts), strict=True)), whole.sum)
