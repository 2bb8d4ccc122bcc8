"""The examples of checks, approvals and profiles, run as a reader runs them."""

import subprocess
import sys
from pathlib import Path

from examples import budget, negotiation
from tests.settling.world import on_sqlite


@on_sqlite
def test_a_trip_over_budget_aborts_before_any_ticket_is_bought(url, capsys):
    budget.sold.clear()
    budget.main(url)
    assert capsys.readouterr().out.splitlines() == [
        "aborted: the check within_budget refused the plan: it costs 1600, and the budget is 1500",
        "sold: []",
        "sold: ['flight to Lisbon', 'guest house']",
    ]


@on_sqlite
def test_the_receipt_of_a_failed_negotiation_names_the_exposure(url, capsys):
    negotiation.supplier_heard.clear()
    negotiation.main(url)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "- send_offer: undone, but others may already have seen it",
        "exposed: ['send_offer']",
        "the supplier heard: ['we offer 800', 'we retract our offer']",
    ]


@on_sqlite
def test_a_payout_needs_both_the_webhook_and_the_manager(url):
    script = Path(budget.__file__).with_name("payout.py")
    done = subprocess.run([sys.executable, script, url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-4:] == [
        "approved: 5000 for claim-1",
        "approved: 5000 for claim-2",
        "claims: ['open', 'open'], the bank paid: []",
        "claims: ['committed', 'aborted'], the bank paid: ['5000 to account-of-claim-1']",
    ]
