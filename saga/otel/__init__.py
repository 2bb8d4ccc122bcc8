"""OpenTelemetry spans and metrics: `Coordinator(telemetry=OpenTelemetry())`. Needs the `otel` extra.

They carry ids, keys, effects and states, and never a value, a reason or the text of an error.
"""

from ._telemetry import OpenTelemetry

__all__ = ["OpenTelemetry"]
