"""Checks what a coordinator and its sagas are given, and puts it in the form that the engine takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, timedelta
from typing import Any
from uuid import UUID

from ._engine.dispatch.call_inputs import DEPS_PARAMETERS
from ._engine.dispatch.checks import Plan
from ._rules.events import SagaOptions
from .checks import confine
from .effects import names, profiles
from .effects.contract import Contract
from .effects.declare import Effect
from .effects.durations import Duration, seconds
from .effects.outcomes import InvalidCall
from .effects.shapes import ANY
from .effects.signatures import Function
from .effects.workflow import Workflow

_MAX_ID = 255
_LONGEST_DELAY = 10 * 365 * 86400


def register(effects: Iterable[Effect[..., Any]]) -> dict[str, Contract]:
    contracts: dict[str, Contract] = {}
    for effect in effects:
        if isinstance(effect, Workflow):
            raise TypeError(f"{effect.name} is a workflow, so it goes in Coordinator(workflows=[...])")
        if not isinstance(effect, Effect):
            raise TypeError(f"{effect!r} is not an effect. Declare it with @effect; an undo comes with its effect")
        contract = effect._contract
        if contracts.setdefault(contract.name, contract) is not contract:
            raise ValueError(f"two effects are named {contract.name!r}; give one of them name=")
        contract.check()
    for contract in contracts.values():
        contract.registered = True
    return contracts


def register_workflows(workflows: Iterable[Workflow[..., Any]]) -> dict[str, Workflow[..., Any]]:
    found: dict[str, Workflow[..., Any]] = {}
    for workflow in workflows:
        if not isinstance(workflow, Workflow):
            raise TypeError(f"{workflow!r:.80} is not a workflow. Declare it with @workflow")
        if found.setdefault(workflow.name, workflow) is not workflow:
            raise ValueError(f"two workflows are named {workflow.name!r}; give one of them name=")
        workflow._parameters  # noqa: B018 (it raises for a signature that cannot be journaled)
    return found


def check(fn: Callable[[Plan], Any]) -> Function:
    if not (callable(fn) and (function := Function(fn)).takes(1)):
        raise TypeError(f"a check is a function of the plan, which raises Rejected to abort; {fn!r:.80} is not")
    if function.fn is confine:
        raise TypeError('confine makes a check, so call it: checks=[confine("secret")]')
    return function


def deps_factory(fn: Callable[..., Any] | None) -> Function | None:
    if fn is None:
        return None
    factory = Function(fn)
    required = {
        p.name for p in factory.signature.parameters.values() if p.default is p.empty and p.kind < p.VAR_KEYWORD
    }
    if not (required <= set(DEPS_PARAMETERS) or factory.takes(3)):
        raise TypeError("deps must take (scope, actor, context), or any of those three by name")
    return factory


def saga_id(id: object) -> str:
    text = str(id) if isinstance(id, UUID) or type(id) is int else id
    if not (isinstance(text, str) and text.strip() and len(text) <= _MAX_ID and text.isprintable()):
        raise InvalidCall(f"a saga's id must be 1 to {_MAX_ID} printable characters, not {str(id)[:80]!r}")
    return text


def text_option(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise InvalidCall(f"a saga's {name} must be text, not {type(value).__name__}")
    return value


def saga_options(
    scope: object, actor: object, context: object, resume_within: Duration | None, touches: object, profile: object
) -> SagaOptions:
    """A `scope`, `actor` or `context` of `...` is left out, and so matches any saga's."""
    options: SagaOptions = {}
    if scope is not ...:
        options["scope"] = None if scope is None else text_option(scope, "scope")
    if actor is not ...:
        options["actor"] = None if actor is None else text_option(actor, "actor")
    if context is None:
        options["context"] = None
    elif context is not ...:
        if not isinstance(context, Mapping):
            raise InvalidCall(f"a saga's context must be a mapping, not {type(context).__name__}")
        try:
            options["context"] = ANY.store(dict(context))
        except ValueError as error:
            raise InvalidCall(f"a saga's context cannot be journaled: {error}") from None
    if resume_within is not None:
        options["resume_within"] = seconds(resume_within, "resume_within")
    if touches:
        options["touches"] = names.literal(touches, "touches")
    if profile is not None:
        try:
            options["profile"] = profiles.parse(profile)
        except ValueError as error:
            raise InvalidCall(str(error)) from None
    return options


def start_time(not_before: datetime | Duration, now: float) -> float:
    """On the journal's clock. A time that has gone by means now."""
    if isinstance(not_before, datetime) and not_before.utcoffset() is not None:
        delay = not_before.timestamp() - now
    elif isinstance(not_before, date):
        raise InvalidCall(f"not_before needs a time with its zone, as from datetime.now(UTC). {not_before} has none")
    elif isinstance(not_before, timedelta):
        delay = not_before.total_seconds()
    else:
        delay = seconds(not_before, "not_before")
    if delay > _LONGEST_DELAY:
        raise InvalidCall(
            f"not_before is more than ten years away: {not_before}. A number is seconds from now; give a time as a"
            " datetime"
        )
    return now + max(delay, 0.0)
