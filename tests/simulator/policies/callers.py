"""A plain caller, which also notes whether it knew a secret when it made each call."""

from .. import callers
from ..plans import side_by_side


class Caller(callers.Caller):
    def __init__(self, *args):
        super().__init__(*args)
        self.innocent = set()  # the tags of calls that some run of it made knowing no secret

    def _call(self, session, path, step, notes):
        if all(side_by_side(path, where) for where in _secrets(notes)):
            self.innocent.add(step.tag)
        return super()._call(session, path, step, notes)

    def _note(self, path, step, operation, notes):
        super()._note(path, step, operation, notes)
        has_result = step.spec.read_only or operation.state == "confirmed" or step.tag in notes.values
        if self.world.policy.is_secret(step.spec.name) and (has_result or operation.preview is not None):
            _secrets(notes).append(path)


def _secrets(notes):
    """The paths of the scopes that were given a secret. A discard does not make a caller forget."""
    return vars(notes).setdefault("secrets", [])
