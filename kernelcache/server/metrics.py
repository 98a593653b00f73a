"""/metrics: the figures of `stats --prometheus`, the size of each target, and the service's own requests."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kernelcache.server.served import Served
from kernelcache.storage.summary import GAUGES, MEANINGS, summary_of
from kernelcache.support.log import printable
from kernelcache.workflows.queries import groups_of

# Uploaders choose the targets, so these bound the series that they can make.
_MAX_TARGETS = 50
_MAX_LABEL = 100
_METHODS = ("GET", "HEAD", "PUT", "POST", "DELETE")
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)


class Metrics(Collector):
    """The service's metrics, in a registry of their own."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        self._requests = Counter("kernelcache_http_requests", "Requests.", ("method", "status"), registry=registry)
        self._seconds = Histogram(
            "kernelcache_http_request_seconds", "Time to answer.", ("method",), registry=registry, buckets=_BUCKETS
        )

    def observe(self, method: str, status: int, seconds: float) -> None:
        """Counts and times one request."""
        method = method if method in _METHODS else "other"
        self._requests.labels(method, status).inc()
        self._seconds.labels(method).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """Yields the store's metrics, read now."""
        served = self._served
        for name, value in served.mending(lambda: summary_of(served.store, served.limit)).items():
            family = GaugeMetricFamily if name in GAUGES else CounterMetricFamily
            yield family(f"kernelcache_{name}", MEANINGS[name], value)
        tallies = {"entries": Tally[str](), "bytes": Tally[str]()}
        for rank, group in enumerate(groups_of(served.rows(), "target")):
            label = printable(group.name)[:_MAX_LABEL] if rank < _MAX_TARGETS else "(other)"
            tallies["entries"][label] += group.entries
            tallies["bytes"][label] += group.bytes
        for name, tally in tallies.items():
            gauge = GaugeMetricFamily(f"kernelcache_target_{name}", f"The {name} of each target.", labels=["target"])
            for label, value in tally.items():
                gauge.add_metric([label], value)
            yield gauge
