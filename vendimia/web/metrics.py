"""The server's figures for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from vendimia.serving.watcher import Watcher
from vendimia.web.admission import Admission


class Metrics(Collector):
    def __init__(self, name: str, watcher: Watcher, admission: Admission) -> None:
        self._name, self._watcher, self._admission = name, watcher, admission
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("vendimia_requests", "Inference requests", ["code"], registry=registry)
        self.predictions = Counter("vendimia_predictions", "Pictures answered", ["label", "status"], registry=registry)
        self.seconds = Histogram("vendimia_request_seconds", "Time to answer an inference request", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        state = self._watcher.state
        model = GaugeMetricFamily("vendimia_model_info", "The version being served", labels=["dataset", "version"])
        model.add_metric([self._name, state.version], 1)
        yield model
        yield GaugeMetricFamily("vendimia_drift", "1 while recent pictures have drifted", bool(self._watcher.drift))
        yield GaugeMetricFamily("vendimia_behind", "1 while it cannot load or find the champion", bool(state.problem))
        yield GaugeMetricFamily("vendimia_requests_in_progress", "Inference requests", self._admission.requests)
