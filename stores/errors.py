"""The one error that a store raises."""

from ..effects.outcomes import SagaError


class StoreError(SagaError):
    """The journal's database cannot be used. `transient` says whether trying again may help."""

    def __init__(self, message: str, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient
