"""Which processes take up a parked saga."""

from .world import recovered


def test_two_that_each_lack_an_effect_do_not_hand_it_to_and_fro(make, world):
    mail, fax = world.tool("mail"), world.tool("fax")
    with make([mail, fax]).saga("s") as s:
        mail()
        fax()
        s.commit_later(600)
    halves = make([mail]), make([fax])
    passes = [half.recover() for _ in range(4) for half in halves]
    assert (passes[-4:], world.requests, halves[0].receipt("s").needs_attention) == ([0] * 4, [], True)
    recovered(make([mail, fax]), "s", "committed")
    assert world.ledger == ["mail", "fax"]
