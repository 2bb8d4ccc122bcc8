"""The errors that a store raises."""

from ..effects.outcomes import SagaError


class StoreError(SagaError):
    """The journal's database cannot be used. `transient` says whether trying again may help."""

    def __init__(self, message: str, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


class Torn(StoreError):
    """A saga has lost rows of its history, and waits for a person to close it."""


class Unreadable(StoreError):
    """One saga cannot be read by this process, and is left for one that can."""


class LaterEvent(Unreadable):
    """A later release has written an event that this one would misread."""


class LaterSchema(StoreError):
    """A later release has migrated the journal."""


class LostTables(StoreError):
    """There was a journal here, and some or all of its tables have been dropped."""
