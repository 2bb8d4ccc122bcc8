"""An insurance payout waits up to a day for a bank's webhook and a manager's approval, with no process alive.

python examples/payout.py [DATABASE_URL]

Each step runs in a process of its own, which ends before the next begins. Without a URL, the journal is a temporary
SQLite file. The bank is a stand-in that keeps its records in a folder.
"""

import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from saga import Call, Coordinator, Pending, Rejected, effect


@effect(idempotent=True, stageable=False)
def verify_account(call: Call, account: str) -> bool | Pending:
    (call.deps / f"{account}.verification").write_text(call.key)  # the bank's webhook brings this reference back
    return Pending()


@effect(idempotent=True, approval=lambda call: call.args["amount"] > 1000, key="payout:{claim}")
def pay(call: Call, claim: str, account: str, amount: int) -> None:
    (call.deps / f"{call.key}.payment").write_text(f"{amount} to {account}")


def agent(url: str, bank: Path, claim: str) -> None:
    with Coordinator(url, [verify_account, pay], deps=lambda: bank, background=False).saga(claim) as s:
        s.start(verify_account, f"account-of-{claim}")
        pay(claim, f"account-of-{claim}", 5000)
        s.commit_later(timedelta(days=1))
    print(s.receipt)


def manager(url: str, bank: Path) -> None:
    with Coordinator(url, background=False) as desk:
        for request in desk.approvals():
            desk.approve(request.key, by="claims manager")
            print(f"approved: {request.args['amount']} for {request.saga_id}")


def webhook(url: str, bank: Path, claim: str, verified: bool) -> None:
    reference = (bank / f"account-of-{claim}.verification").read_text()
    with Coordinator(url, background=False) as desk:
        desk.report(reference, True if verified else Rejected("the account is in another name"))


def worker(url: str, bank: Path) -> None:
    with Coordinator(url, [verify_account, pay], deps=lambda: bank, background=False) as coordinator:
        coordinator.recover()
        states = [coordinator.receipt(claim).state for claim in ("claim-1", "claim-2")]
    print(f"claims: {states}, the bank paid: {[file.read_text() for file in bank.glob('*.payment')]}")


STEPS = [
    (agent, "claim-1"),
    (agent, "claim-2"),
    (manager,),
    (worker,),
    (webhook, "claim-1", True),
    (webhook, "claim-2", False),
    (worker,),
]


def main(url: str, bank: Path) -> None:
    for step, *args in STEPS:
        process = multiprocessing.Process(target=step, args=(url, bank, *args))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"the step {step.__name__} failed")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else f"sqlite:///{folder}/saga.db", Path(folder))
