"""The real OpenTelemetry SDK, with its spans kept in memory and its metrics read as Prometheus would scrape them."""


class Watcher:
    def __init__(self, **options):
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from prometheus_client import CollectorRegistry

        from saga.otel import OpenTelemetry

        self._exporter, self._registry = InMemorySpanExporter(), CollectorRegistry()
        self.traces = TracerProvider(shutdown_on_exit=False)
        self.traces.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer = self.traces.get_tracer("application")
        self.meters = MeterProvider([PrometheusMetricReader(registry=self._registry)], shutdown_on_exit=False)
        self.telemetry = OpenTelemetry(tracer_provider=self.traces, meter_provider=self.meters, **options)

    def spans(self, name=None):
        return [span for span in self._exporter.get_finished_spans() if name in (None, span.name)]

    def page(self):
        from prometheus_client import generate_latest

        return generate_latest(self._registry).decode()

    def samples(self):
        from prometheus_client.parser import text_string_to_metric_families

        return [sample for family in text_string_to_metric_families(self.page()) for sample in family.samples]

    def value(self, name, **labels):
        """The sum of the series that have these labels, each named without its `saga_`. None if there are none."""
        wanted = {f"saga_{label}": value for label, value in labels.items()}.items()
        found = [it.value for it in self.samples() if it.name == name and wanted <= it.labels.items()]
        return sum(found) if found else None
