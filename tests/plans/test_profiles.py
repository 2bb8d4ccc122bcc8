"""What a contract is said to earn, against what the coordinator does with it."""

import json
from contextlib import suppress
from itertools import product

import pytest

from saga import Aborted, Call, Conflict, InvalidCall, NotSent, Retry, Unresolved, effect
from saga.effects.profiles import PROFILES, assess
from tests.settling.world import Dropped, on_sqlite, raises, until

from .policies import both_callers, play

KEY, UNBOUNDED = {"idempotent": True}, {"every": 0.01}
SOUND = {**KEY, "undo": KEY, "writes": "it"}
ONE_SECOND = {"idempotent": 1, "timeout": 1}


def gaps(tool, **options):
    return {anomaly: gap.fix for anomaly, gap in assess(tool._contract, **options).gaps().items()}


def each(anomalies, fix):
    return dict.fromkeys(anomalies.split(), fix)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({}, each("A1 A2", "idempotent=") | {"A7": "writes="}),
        ({"read_only": True}, {"A6": "reads="}),
        ({"read_only": True, "reads": "it"}, {}),
        ({"read_only": True, "isolated": True}, {}),
        (SOUND, {}),
        ({"transactional": True, "undo": True, "writes": "it"}, {}),
        (SOUND | {"idempotent": False, "probe": True}, {}),
        (SOUND | {"idempotent": False}, each("A1 A2 A3", "idempotent=")),
        (SOUND | ONE_SECOND, each("A1 A2 A3", "a shorter timeout=")),
        (SOUND | {"idempotent": False, "probe": UNBOUNDED}, each("A1 A2 A3", "settles_within= on its probe")),
        (SOUND | {"verify": True, "probe": UNBOUNDED}, {"A2": "settles_within= on its probe"}),
        (SOUND | {"undo": True}, {"A4": "idempotent= on its undo"}),
        (SOUND | {"undo": True, "stageable": True}, {"A4": "idempotent= on its undo"}),
        (SOUND | {"undo": True, "open_world": True}, {}),
        (SOUND | {"undo": {"probe": UNBOUNDED}}, {"A4": "settles_within= on the probe of its undo"}),
        (SOUND | {"confirm": True}, each("A1 A2", "idempotent= on its confirm")),
        (SOUND | {"writes": None}, each("A6 A7", "writes=")),
        (SOUND | {"undo": False, "stageable": False}, each("A4 A5", "stageable=True")),
        (
            SOUND | {"open_world": True, "stageable": False},
            {"A3": "a probe with settles_within="} | each("A5 A8", "stageable=True"),
        ),
    ],
)
def test_each_gap_names_what_closes_it(world, declared, expected):
    assert gaps(world.tool("it", **declared)) == expected


DECLARATIONS = {
    "idempotent=": KEY,
    "a probe with settles_within=": {"probe": True},
    "settles_within= on its probe": {"probe": True},
    "idempotent= on its undo": {"undo": KEY},
    "idempotent= on its confirm": {"confirm": KEY},
    "stageable=True": {"stageable": True},
    "writes=": {"writes": "it"},
}


def contracts(**choices):
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def test_declaring_the_fix_closes_the_gap(world):
    closed = set()
    for declared in contracts(
        idempotent=(False, True),
        probe=(False, True, UNBOUNDED),
        undo=(False, True),
        confirm=(False, True),
        open_world=(False, True),
        stageable=(None, False, True),
    ):
        for anomaly, fix in gaps(world.tool("it", **declared)).items():
            mended = declared | {k: v for part in fix.split(" and ") for k, v in DECLARATIONS[part].items()}
            assert anomaly not in gaps(world.tool("it", **mended)), (declared, fix)
            closed.add(anomaly)
    assert len(closed) == 8


def lose(world, request):
    world.before[request] = raises(TimeoutError(), times=1)


def run_unaided(coordinator, tool, *, abort, after_the_call=lambda: None):
    """The receipt, once the saga has settled or needs a person."""
    with suppress(Dropped), coordinator.saga() as s:
        with suppress(Unresolved, NotSent):
            tool()
        after_the_call()
        if abort:
            raise Dropped
        s.commit_later(600)

    def at_rest():
        coordinator.recover()
        receipt = coordinator.receipt(s.id)
        return (receipt.needs_attention or receipt.state in ("committed", "aborted")) and receipt

    return until(at_rest)


@on_sqlite
@pytest.mark.parametrize("abort", [False, True])
def test_a_lost_request_needs_a_person_exactly_where_that_is_predicted(make, world, abort):
    retry = Retry(attempts=3, backoff=0.001)
    choices = {"idempotent": (False, True), "probe": (False, True, UNBOUNDED)}
    for n, declared in enumerate(contracts(**choices, open_world=(False, True))):
        world.tool(f"t{n}", undo=KEY, stageable=False, wait=0, retry=retry, **declared)
    coordinator = make(world.effects)
    for tool in world.effects:
        world.before[tool.name] = raises(TimeoutError())  # on a slow machine, a retry is due before the call returns
        receipt = run_unaided(coordinator, tool, abort=abort, after_the_call=world.before.clear)
        assert receipt.needs_attention == (("A3" if abort else "A1") in gaps(tool)), tool
        if not receipt.needs_attention:
            ledgers = {"failed": [], "confirmed": [tool.name], "compensated": [tool.name, f"undo {tool.name}"]}
            assert world.of(receipt.id) == ledgers[receipt.operations[0].state]


@on_sqlite
def test_an_abort_leaves_something_exactly_where_that_is_predicted(make, world):
    for n, declared in enumerate(contracts(undo=(False, True, KEY), open_world=(False, True), stageable=(None, False))):
        world.tool(f"t{n}", **declared)
        lose(world, f"undo t{n}")
    coordinator = make(world.effects)
    for tool in world.effects:
        landed = world.of(run_unaided(coordinator, tool, abort=True).id)
        assert (landed == [tool.name]) == ("A4" in gaps(tool)), tool
        assert (bool(landed) and tool._contract.open_world) == ("A8" in gaps(tool)), tool


@on_sqlite
@both_callers
def test_a_saga_refuses_what_cannot_earn_its_profiles(make, world, caller):
    sound, bare = world.tool("sound", **SOUND), world.tool("bare", undo=KEY)
    early = world.tool("early", stageable=False, **KEY)
    coordinator = make(world.effects)

    async def plan(call):
        with pytest.raises(InvalidCall, match=r"'s': bare was not sent.* unknown-safe.* A1 .*Declare idempotent="):
            await call(bare)
        with pytest.raises(InvalidCall, match=r"compensation-safe.* A4 .*Declare stageable=True"):
            await call(early)
        await call(sound)

    play(caller, coordinator.saga("s", profile=["compensation-safe", "unknown-safe"]), plan)
    play(caller, coordinator.saga(profile="unknown-safe"), lambda call: call(early))
    assert world.requests == ["sound", "early"]


@on_sqlite
def test_a_profile_stays_with_its_saga(make, world):
    bare = world.tool("bare", undo=KEY)
    with make([bare]).resume("s", profile=" Unknown_safe, compensation-safe") as s:
        s.suspend(600)
    with pytest.raises(Conflict, match="without the profile speculation-safe"):
        make([bare]).resume("s", profile="speculation-safe").__enter__()
    with pytest.raises(Aborted), make([bare]).resume("s") as s:
        assert "unknown-safe" in s.invoke("bare", {}).text
    assert world.requests == []


@on_sqlite
def test_an_enqueued_effect_and_a_misspelt_profile_are_refused(make, world):
    coordinator = make([bare := world.tool("bare")])
    with pytest.raises(InvalidCall, match="unknown-safe"):
        coordinator.saga(profile="unknown-safe").enqueue(None, bare)
    for profile in ("safe", "", 1, ["unknown-safe", None]):
        with pytest.raises(InvalidCall, match="the profiles are unknown-safe, "):
            coordinator.saga(profile=profile)


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_physical_backout_earns_what_an_undo_would(make):
    @effect(transactional=True, stageable=False, writes="it")
    def write(call: Call) -> None: ...

    with pytest.raises(InvalidCall, match="A4"), make([write]).saga(profile=list(PROFILES)):
        write()
    with make([write]).saga(profile=list(PROFILES), backout="physical"):
        assert write().state == "confirmed"


APP = """
from saga import Coordinator, effect

print("starting")
pay = effect(lambda: None, name="pay", idempotent=True, writes="account")
offer = effect(lambda: None, name="[b]offer", idempotent=True, open_world=True, stageable=False)
coordinator = Coordinator("sqlite:///shop.db", [pay, offer])
empty = Coordinator()
"""


@pytest.fixture
def check(saga_command, tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    return lambda *words: saga_command("check", "shop:coordinator", *words)


def test_the_command_prints_the_table_and_touches_no_database(check, tmp_path):
    done = check()
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert (done.exit_code, lines[0]) == (0, "effect A1 A2 A3 A4 A5 A6 A7 A8 profiles")
    assert lines[1:3] == ["pay ok ok ok ok ok ok ok ok all", "[b]offer ok ok ok OPEN OPEN ok OPEN OPEN unknown-safe"]
    assert "declare writes=" in lines
    assert not list(tmp_path.glob("*.db"))


def test_require_fails_a_run_and_json_stays_json(check):
    assert check("--require", "unknown-safe").exit_code == 0
    done = check("--json", "--require", "unknown-safe", "--require", "speculation-safe")
    assert (done.exit_code, "[b]offer is not speculation-safe: it leaves A5 open" in done.stderr) == (1, True)
    report = json.loads(done.stdout)
    pay, offer = report["effects"]
    assert (report["failing"], offer["profiles"]) == (["[b]offer"], ["unknown-safe"])
    assert pay["anomalies"]["A2"]["rests_on"] == ["reply", "idempotent"]
    assert (offer["anomalies"]["A8"]["excluded"], offer["anomalies"]["A8"]["fix"]) == (False, "stageable=True")


def test_a_requirement_cannot_pass_by_mistake(check, saga_command):
    for done, cause in (
        (check("--require", "safe"), "there is no profile 'safe'"),
        (check("--require", ""), "there is no profile ''"),
        (saga_command("check", "shop:empty", "--require", "unknown-safe"), "has no effects"),
    ):
        assert (done.exit_code, cause in done.stderr) == (2, True)
