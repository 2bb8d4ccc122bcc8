"""Signatures keep their types. Strict mypy reports an ignore that is not needed, so each one asserts an error."""

import subprocess
import sys
from pathlib import Path

import saga

PROGRAM = """
from datetime import timedelta
from typing import assert_type

from saga import Absent, Call, Coordinator, Operation, Partial, Pending, Result, Saga, effect

@effect
def bare(item: str, count: int = 1) -> bytes: raise NotImplementedError

@effect(idempotent=timedelta(days=1), writes="account:{account}")
def charge(call: Call, account: str, cents: int) -> int: raise NotImplementedError

@effect(open_world=True)
def send(call: Call, to: str) -> str | Pending: raise NotImplementedError

@effect
def batch(items: list[str]) -> int | Partial[int]: raise NotImplementedError

@effect
async def fetch(call: Call, page: int) -> list[str]: raise NotImplementedError

@effect(stageable=False)
async def queue(job: str) -> float | Pending: raise NotImplementedError

@charge.compensate(idempotent=True)
def refund(call: Call, result: int) -> None: ...

@refund.probe
def find_refund(call: Call) -> None | Absent: ...

@send.probe(settles_within=120)
def find(call: Call) -> str | Absent: raise NotImplementedError

async def main(call: Call) -> None:
    async with Coordinator(effects=[bare, charge, send, batch, fetch, queue]).saga() as s:
        assert_type(s, Saga)
        assert_type(bare("a"), Operation[bytes])
        assert_type(charge("a", cents=9).value, int)
        assert_type(send("a"), Operation[str])
        assert_type(batch([]), Operation[int])
        assert_type(await fetch(1), Operation[list[str]])
        assert_type(await queue("a"), Operation[float])
        assert_type(s.call(fetch, 1), Operation[list[str]])
        assert_type(await s.acall(charge, "a", 9), Operation[int])
        assert_type(s.start(send, "a"), Operation[str])
        assert_type(s.invoke("send", {}), Result)
        assert_type(find(call), str | Absent)
        charge("a", send("a").ref("cents"))

        charge("a", "nine")  # type: ignore[arg-type]
        charge("a")  # type: ignore[call-arg]
        charge(call, "a", 9)  # type: ignore[call-arg, arg-type]
        s.call(bare, 1)  # type: ignore[arg-type]
        fetch(1)  # type: ignore[unused-coroutine]
        refund(call, "nine")  # type: ignore[arg-type]
        print(bare("a").state == "done")  # type: ignore[comparison-overlap]
        effect(idempotant=True)  # type: ignore[call-overload]
"""


def test_mypy_sees_arguments_and_results(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    root = Path(saga.__file__).parent.parent
    command = [sys.executable, "-m", "mypy", "--strict", str(program)]
    checked = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
