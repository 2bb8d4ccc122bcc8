"""Each tool's contract: what its replies mean, and what the services offer."""

from saga import Absent, Call, NotSent, Partial, Pending, Rejected, Retry, effect

from .. import api
from ..api import ATTEMPTS, KEYS, PAUSE, PROBE, PUBLIC, READ, SETTLES, STOCK, TIMEOUT, TOOLS, UNDO

OPTIONS = {"idempotent": KEYS, "retry": Retry(ATTEMPTS, PAUSE, PAUSE), "wait": 3 * TIMEOUT}


def outcome(word):
    if word in ("error", "failed"):
        raise Rejected(word)
    if word == "queued" and not PROBE:
        raise api.NoAnswer("it is only queued")
    return {"queued": Pending(), "partial": Partial(word), "absent": Absent()}.get(word, word)


def send(tool, call):
    try:
        return outcome(api.send(tool, call.args["order"], key=call.key, tag=call.key))
    except api.Declined as error:
        raise Rejected(str(error)) from error
    except api.Unavailable as error:
        raise NotSent(str(error)) from error


def declare(tool):
    def do(call: Call, order: str, item: str | None) -> str:
        return send(tool, call)

    if tool == READ:
        return effect(do, name=tool, read_only=True, reads="{item}", wait=OPTIONS["wait"])
    writes = "{item}" if tool in STOCK else ()
    calls = [effect(do, name=tool, open_world=tool in PUBLIC, writes=writes, verify=PROBE, **OPTIONS)]
    if tool in UNDO:
        calls.append(calls[0].compensate(**OPTIONS)(lambda call, result: send(UNDO[tool], call)))
    for it in calls if PROBE else ():
        it.probe(settles_within=SETTLES, every=PAUSE)(lambda call: outcome(api.find(call.key)))
    return calls[0]


EFFECTS = {tool: declare(tool) for tool in TOOLS}
