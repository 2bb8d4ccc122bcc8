"""Opens issues in Gitea, over a network that loses requests and replies. Every second saga aborts.

    python examples/gitea_issues.py [SAGAS] [SHARE_LOST]

Gitea ignores idempotency keys, so a repeated request would open a second issue. Each issue carries its call's key
instead, and a probe looks for that. gitea_harness.py starts Gitea and the proxy, and says how to install Gitea.
"""

import sys
from collections import Counter
from contextlib import suppress
from tempfile import TemporaryDirectory

from gitea_harness import LossyProxy, at_random, gitea

from saga import Absent, Call, Coordinator, Retry, effect
from saga.effects.http import Service

api = Service(lambda call: call.deps, key=None)
PATIENT = {"retry": Retry(attempts=50, max_backoff=0.5), "wait": 120}


def mark(call):
    return f"<!-- {call.key} -->"


@effect(**PATIENT)
def open_issue(call: Call, owner: str, repo: str, title: str) -> dict:
    return api.send(call, "POST", "/repos/{owner}/{repo}/issues", json={"title": title, "body": mark(call)})


# This reads the list, which comes from the database. A search, with `q=`, goes by an index that lags.
# One second is enough on loopback. Elsewhere, allow for the longest that a request can be held up on its way.
@open_issue.probe(settles_within=1, every=0.5)
def find_issue(call: Call) -> dict | Absent:
    query = {"state": "all", "type": "issues", "limit": 50}
    return api.find(call, "/repos/{owner}/{repo}/issues", params=query, where=lambda it: mark(call) in it["body"])


# Gitea does not reuse an issue's number, so this is safe to repeat without a key. A 404 to a repeat counts as done.
@open_issue.compensate(idempotent=True, **PATIENT)
def delete_issue(call: Call, result: dict) -> None:
    api.send(call, "DELETE", "/repos/{owner}/{repo}/issues/{result.number}")


class ChangedMind(Exception):
    pass


def main(sagas=12, share_lost=0.3):
    with (
        gitea() as server,
        LossyProxy(server.url, at_random(share_lost)) as proxy,
        server.client(through=proxy.url) as client,
        TemporaryDirectory() as folder,
        Coordinator(f"sqlite:///{folder}/saga.db", [open_issue], deps=lambda: client) as coordinator,
    ):
        server.create_repository("tracker")
        states = {}
        for n in range(sagas):
            with suppress(ChangedMind), coordinator.saga() as s:
                open_issue("agent", "tracker", f"Task {n}")
                if n % 2:
                    raise ChangedMind
            states[f"Task {n}"] = s.receipt.state
        listed = Counter(server.titles("tracker"))

    for method in "POST", "GET", "DELETE":
        answered, requests, replies = (proxy.seen[method, lost] for lost in (None, "request", "reply"))
        print(f"{method}: {answered} answered, {requests} requests lost, {replies} replies lost")
    committed = Counter(title for title, state in states.items() if state == "committed")
    print("sagas:", ", ".join(f"{count} {state}" for state, count in Counter(states.values()).items()))
    missing, extra = (committed - listed).total(), (listed - committed).total()
    print(f"Gitea lists {listed.total()} issues: {missing} missing, {extra} repeated or left behind")
    return 1 if missing or extra else 0


if __name__ == "__main__":
    sys.exit(main(*(kind(text) for kind, text in zip((int, float), sys.argv[1:], strict=False))))
