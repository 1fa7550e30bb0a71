"""Exports an engine's statistics as Prometheus metrics."""

import math
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from hfi import Engine

_BATCH_SIZE_BOUNDS = (*(2**power for power in range(9)), math.inf)


class EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.get_stats()
        yield GaugeMetricFamily(
            "hfi_engine_queue_images", "Submitted to the engine", stats.queue_length
        )
        counts = stats.batch_size_counts.items()
        yield HistogramMetricFamily(
            "hfi_batch_images",
            "Crops and tiles in each network call",
            buckets=[
                (floatToGoString(bound), sum(count for size, count in counts if size <= bound))  # type: ignore[no-untyped-call]
                for bound in _BATCH_SIZE_BOUNDS
            ],
            sum_value=sum(size * count for size, count in counts),
        )
        device_seconds = CounterMetricFamily(
            "hfi_device_seconds", "In network calls", labels=["device"]
        )
        for device, seconds in zip(self._engine.devices, stats.device_seconds, strict=True):
            device_seconds.add_metric([device], seconds)
        yield device_seconds
