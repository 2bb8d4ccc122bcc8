"""Ready-made checks, for `Coordinator(checks=[...])`."""

from __future__ import annotations

from collections.abc import Callable

from ._engine.dispatch.checks import Plan
from ._engine.dispatch.operation_handle import Handle
from .effects.outcomes import Rejected

__all__ = ["confine"]


def confine(label: str = "secret") -> Callable[[Plan], None]:
    """What derives from a result with this label reaches no open-world effect without approval.

    Checks run at commit, so with this one such an effect is also refused if it would run at once, and gets no preview
    until it is approved. If no effect has the label, open-world calls are refused.
    """
    if not (isinstance(label, str) and label):
        raise TypeError(f'confine takes one label, such as "secret", not {label!r:.80}')

    def check(plan: Plan) -> None:
        for op in plan.operations:
            assert isinstance(op, Handle)
            if op.execution is not plan._execution:
                continue  # an earlier write of its turn, which may still wait for approval, and is checked by itself
            if op.open_world and label in op.op.inherited and not (op.approved_by or op.op.joined):
                raise Rejected(f"{op.effect} is open-world, comes after a result labelled {label}, and is not approved")

    check.__name__ = f"confine({label!r})"
    check.confines = label  # type: ignore[attr-defined]
    return check
