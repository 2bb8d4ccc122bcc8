"""A sampler, a processor or an exporter that raises must not change the course of a saga."""

from __future__ import annotations

from .._engine.core.logs import log


class _Contained:
    def __init__(self) -> None:
        self._logged: set[type] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if type(error) not in self._logged:
            self._logged.add(type(error))
            log.warning("telemetry failed with %s, and sagas go on without it", type(error).__name__)
        return True


contained = _Contained()
