"""The server's figures for Prometheus."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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

    def counting(self, app: ASGIApp) -> ASGIApp:
        """Middleware that counts each inference request by its answer's code, whichever layer within gave that."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["method"] != "POST" or not scope["path"].endswith(("/predict", "/infer")):
                return await app(scope, receive, send)
            started = time.perf_counter()

            async def noting(message: Message) -> None:
                if code := message.get("status"):
                    self.requests.labels(code).inc()
                if code == 200:
                    self.seconds.observe(time.perf_counter() - started)
                await send(message)

            try:
                return await app(scope, receive, noting)
            except Exception:
                self.requests.labels(500).inc()
                raise

        return counted

    def collect(self) -> Iterator[GaugeMetricFamily]:
        state = self._watcher.state
        model = GaugeMetricFamily("vendimia_model_info", "The version being served", labels=["dataset", "version"])
        model.add_metric([self._name, state.version], 1)
        yield model
        yield GaugeMetricFamily("vendimia_drift", "1 while recent pictures have drifted", bool(self._watcher.drift))
        yield GaugeMetricFamily("vendimia_behind", "1 while it cannot load or find the champion", bool(state.problem))
        yield GaugeMetricFamily("vendimia_requests_in_progress", "Inference requests", self._admission.requests)
