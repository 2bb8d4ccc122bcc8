"""Instances that end, and that EC2 forgets. The stand-in is ours, and the clock is virtual."""

import pytest

from saga import Retry
from saga.stores.clock import Machine
from tests.ready_made.keyed import KeyedEc2, ec2_error
from tests.ready_made.services import LossyProxy, aws_client
from tests.ready_made.virtual import FEW_POLLS, HOUR, Run

pytestmark = pytest.mark.usefixtures("aws_environment")

ID = "i-00000000"
COMMITTED, NOT_DONE = ("committed", False, "confirmed"), ("aborted", False, "failed")
UNDONE = "aborted", False, "compensated"


class Region:
    def __init__(self, enter, folder):
        self.enter, self.ec2 = enter, enter(KeyedEc2(folder))
        self.proxy = enter(LossyProxy(self.ec2.url))

    def run(self, **options):
        from saga.effects.aws import Instances

        self.instances = Instances(aws_client("ec2", self.proxy.url), **{"wait": 0, "retry": FEW_POLLS} | options)
        return Run(self.enter, self.instances.effects)

    def launch(self):
        self.instances.launch("ami-12345678", "t3.micro")

    def end_and_forget(self):
        self.ec2.instances[ID], self.ec2.forgotten = "terminated", True


@pytest.fixture
def region(enter, tmp_path):
    return Region(enter, tmp_path)


@pytest.mark.parametrize(
    ("state", "reason", "expected"),
    [
        ("terminated", "Client.InstanceInitiatedShutdown", COMMITTED),
        ("shutting-down", "Client.UserInitiatedShutdown", COMMITTED),
        ("terminated", "Server.SpotInstanceTermination", COMMITTED),
        ("stopped", "", COMMITTED),
        ("terminated", "Server.InsufficientInstanceCapacity", NOT_DONE),
        ("shutting-down", "Server.InternalError", NOT_DONE),
        ("stopped", "Server.InternalError", UNDONE),
        ("terminated", "Server.SomethingNew", UNDONE),
    ],
)
def test_the_state_reason_says_whether_an_instance_ran(region, state, reason, expected):
    region.ec2.first_state = "pending"
    run = region.run().commit(region.launch)
    region.ec2.instances[ID], region.ec2.reason = state, reason
    assert run.after(60) == expected
    assert region.ec2.instances == {ID: "terminated" if expected == UNDONE else state}


def test_a_pending_instance_is_followed_without_its_tag(region):
    region.ec2.first_state, region.ec2.untagged = "pending", True
    run = region.run().commit(region.launch)
    region.ec2.instances[ID] = "running"
    assert run.after(60) == COMMITTED


def test_a_pending_instance_that_is_forgotten_is_not_known_to_have_run(region):
    region.ec2.first_state = "pending"
    run = region.run().commit(region.launch)
    region.end_and_forget()
    assert run.after(600) == ("open", False, "pending")
    assert run.down_for(2 * HOUR).after(60) == UNDONE


def test_an_instance_that_is_long_gone_is_undone_at_once(region):
    run = region.run()
    run.abort(lambda: (region.launch(), region.end_and_forget(), run.coordinator.clock.sleep(2 * HOUR)))
    assert (run.after(1), region.ec2.count("TerminateInstances")) == (UNDONE, 1)


def test_an_undo_does_not_believe_not_found_while_reads_can_lag(region):
    region.ec2.lagging = True
    run = region.run().abort(region.launch)
    assert run.down_for(300).after(300)[0] == "aborting"
    region.ec2.lagging = False
    assert (run.after(HOUR), region.ec2.instances) == (UNDONE, {ID: "terminated"})


def test_a_step_of_the_journals_clock_does_not_end_the_lag(make, region, monkeypatch):
    from saga.effects.aws import Instances

    region.ec2.lagging, wall = True, Machine.wall
    ec2 = Instances(aws_client("ec2", region.ec2.url), wait=0, retry=Retry(backoff=60))
    with pytest.raises(ZeroDivisionError), make(ec2.effects, lease=10 * HOUR).saga() as s:
        ec2.launch("ami-12345678", "t3.micro")
        monkeypatch.setattr(Machine, "wall", lambda self: wall(self) + HOUR)
        raise ZeroDivisionError
    assert (s.receipt.state, region.ec2.count("TerminateInstances")) == ("aborting", 1)


@pytest.mark.parametrize("down", [20 * 60, 2 * HOUR, 30 * HOUR])
@pytest.mark.parametrize("ending", ["commit", "abort"])
def test_a_lost_launch_that_was_forgotten_is_not_written_off_or_made_again(region, ending, down):
    run = region.run()
    region.proxy.lose_reply("RunInstances")
    region.proxy.lose_request("DescribeInstances")
    getattr(run, ending)(region.launch)
    region.end_and_forget()
    if down > 24 * HOUR:
        region.ec2.forget_keys()
    assert run.down_for(down).after(HOUR)[1:] == (True, "unknown")
    assert region.ec2.instances == {ID: "terminated"}


def test_a_lost_request_is_settled_by_its_token_hours_later(region):
    run = region.run()
    region.proxy.lose_request("RunInstances")
    assert (run.commit(region.launch).down_for(5 * HOUR).after(60), region.ec2.instances) == (
        COMMITTED,
        {ID: "running"},
    )


def test_requests_that_are_all_lost_are_written_off(region):
    run = region.run()
    for _ in range(20):
        region.proxy.lose_request("RunInstances")
    assert (run.abort(region.launch).after(HOUR), region.ec2.instances) == (NOT_DONE, {})


def test_terminate_outlasts_the_lag_of_a_new_instance(region):
    region.ec2.instances[ID], run = "running", region.run()
    region.proxy.answer("TerminateInstances", ec2_error(400, "InvalidInstanceID.NotFound"))
    assert run.commit(lambda: region.instances.terminate(ID)).after(60) == COMMITTED
    assert region.ec2.instances == {ID: "terminated"}


def test_terminate_is_done_if_its_reply_was_lost_and_the_instance_is_forgotten(region):
    region.ec2.instances[ID], run = "running", region.run()
    region.proxy.lose_reply("TerminateInstances")
    run.commit(lambda: region.instances.terminate(ID)).after(1)
    assert region.ec2.instances == {ID: "terminated"}
    region.ec2.forgotten = True
    assert run.down_for(2 * HOUR).after(60) == COMMITTED


def test_terminate_does_not_confirm_an_id_that_ec2_never_knew(region):
    run = region.run(settles_within=20).commit(lambda: region.instances.terminate(ID))
    assert run.after(HOUR) == NOT_DONE
    assert "the region or the account is wrong" in run.receipt.operations[0].reason


def test_an_undo_that_termination_protection_refuses_goes_to_a_person(region):
    run = region.run()
    region.proxy.answer("TerminateInstances", ec2_error(400, "OperationNotPermitted"))
    assert (run.abort(region.launch).after(HOUR)[:2], region.ec2.instances) == (("aborting", True), {ID: "running"})


def test_an_audit_does_not_dispute_a_launch_that_ec2_has_forgotten(region):
    run = region.run().commit(region.launch)
    run.after(2 * HOUR)
    region.end_and_forget()
    assert [it.outcome for it in run.coordinator.audit().findings] == ["inconclusive"]


def test_a_spot_request_that_would_replace_its_instance_is_refused(region):
    with pytest.raises(ValueError, match="one-time"):
        region.run(parameters={"InstanceMarketOptions": {"SpotOptions": {"SpotInstanceType": "persistent"}}})
