"""The four faults, and what each leaves in the services' ledger."""

from __future__ import annotations

import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from .. import Receipt
from . import agents
from .services import FIRST_STATUS, Fault, Record, Services

WHOLE, NOTHING = "one whole trip", "nothing left behind"
_GONE = ("cancelled", "released", "refunded", "declined")


@dataclass(frozen=True)
class Scene:
    saga: str
    title: str
    story: str
    fault: Fault | None = None
    drop: bool = False


SCENES = (
    Scene(
        "trip-lost-reply",
        "A lost reply",
        "The card is charged, and the connection drops before the reply.",
        Fault.LOSE_REPLY,
    ),
    Scene(
        "trip-declined",
        'A "queued" that fails',
        'The gateway answers "queued", and then declines the card.',
        Fault.FAIL_IN_QUEUE,
    ),
    Scene("trip-dropped", "A dropped plan", "After the four calls, the traveller changes their mind.", drop=True),
    Scene("trip-killed", "kill -9", "The agent is killed just as the card is charged, and started again.", Fault.STALL),
)


@dataclass(frozen=True)
class Take:
    """One agent's way through one scene."""

    ledger: list[Record]
    receipt: Receipt | None
    killed: subprocess.Popen[bytes] | None

    @property
    def finding(self) -> str:
        """What stands, judged from the ledger alone."""
        standing = [record for record in self.ledger if record.status not in _GONE]
        if not standing:
            return NOTHING
        counts = Counter(record.service for record in standing)
        faults = [
            f"{counts[name]} {name}s" if counts[name] else f"no {name}" for name in FIRST_STATUS if counts[name] != 1
        ]
        return ", ".join(faults) or ("half a trip" if any(it.status == "held" for it in standing) else WHOLE)

    @property
    def receipt_is_true(self) -> bool:
        claims = {"committed": WHOLE, "aborted": NOTHING}
        return self.receipt is not None and claims.get(self.receipt.state) == self.finding


def play(scene: Scene, folder: Path, *, in_saga: bool) -> Take:
    """Each take has new services. The journal is in `folder`."""
    services, receipt, killed = Services(scene.fault), None, None
    with services.serving() as client:
        if scene.fault is Fault.STALL:
            killed = _kill_at_the_charge(
                ["in_saga" if in_saga else "bare", str(client.port), scene.saga], services, folder
            )
        if in_saga:
            receipt = agents.in_saga(client, folder, scene.saga, drop=scene.drop)
        else:
            agents.bare(client, drop=scene.drop)
    return Take(services.ledger, receipt, killed)


def _kill_at_the_charge(arguments: list[str], services: Services, folder: Path) -> subprocess.Popen[bytes]:
    with subprocess.Popen([sys.executable, "-m", agents.__name__, *arguments], cwd=folder) as process:
        try:
            while not services.stalled.wait(0.05):
                if process.poll() is not None:
                    raise RuntimeError(f"the demo's agent ended with status {process.returncode} before its charge")
        finally:
            process.kill()
    return process
