import uuid

import pytest

from saga import Denied, InvalidCall, NotSent, Retry
from tests.ready_made.keyed import KeyedEc2, ec2_error
from tests.ready_made.services import LossyProxy, Server, aws_client
from tests.settling.world import recovered

pytestmark = pytest.mark.usefixtures("aws_environment")

QUICK = {"retry": Retry(backoff=0.005, max_backoff=0.05), "wait": 60, "settles_within": 0.1}
IMAGE = "ami-12345678"


def instances(url, **options):
    from saga.effects.aws import Instances

    return Instances(aws_client("ec2", url), **QUICK | options)


@pytest.fixture
def keyed(enter, tmp_path):
    return enter(KeyedEc2(tmp_path))


def test_on_moto_the_probe_alone_launches_exactly_one(make, enter, moto_url, journal):
    """One test, since each process that runs one starts moto. It ignores tokens, so the effects are told that."""
    proxy, truth = enter(LossyProxy(moto_url)), aws_client("ec2", moto_url)
    tags = [{"Key": "a", "Value": "b"}, {"Key": "Name", "Value": "unless the call gives one"}]
    fixed = {
        "UserData": "s3cr3t",
        "TagSpecifications": [{"ResourceType": "instance", "Tags": tags}],
    }
    ec2 = instances(proxy.url, idempotent=False, parameters=fixed)
    coordinator = make(ec2.effects)

    def states(name):
        filters = [{"Name": "tag:Name", "Values": [name]}, {"Name": "tag:a", "Values": ["b"]}]
        found = truth.describe_instances(Filters=filters)["Reservations"]
        return [it["State"]["Name"] for reservation in found for it in reservation["Instances"]]

    for fault in proxy.lose_reply, proxy.lose_request:
        kept, dropped = uuid.uuid4().hex, uuid.uuid4().hex
        fault("RunInstances")
        with coordinator.saga():
            launched = ec2.launch(IMAGE, "t3.micro", {"Name": kept}).value
        fault("RunInstances")
        fault("TerminateInstances")
        with pytest.raises(ZeroDivisionError), coordinator.saga():
            ec2.launch(IMAGE, "t3.micro", {"Name": dropped})
            raise ZeroDivisionError
        assert (states(kept), states(dropped)) == (["running"], ["terminated"])
        with coordinator.saga():
            ec2.terminate(launched.id)
            assert states(kept) == ["running"]
        assert states(kept) == ["terminated"]
    assert proxy.count("RunInstances") == 6
    assert b"s3cr3t" not in journal() and b"dummy-secret" not in journal()


def test_the_token_launches_one_while_reads_lag_and_the_undo_outlasts_the_lag(make, enter, keyed):
    proxy, keyed.lagging = enter(LossyProxy(keyed.url)), True
    ec2 = instances(proxy.url, settles_within=60)
    proxy.lose_reply("RunInstances")
    proxy.answer("RunInstances", ec2_error(503, "RequestLimitExceeded"))
    proxy.answer("TerminateInstances", ec2_error(400, "InvalidInstanceID.NotFound"))
    with pytest.raises(ZeroDivisionError), make(ec2.effects).saga():
        launched = ec2.launch(IMAGE, "t3.micro").value
        keyed.lagging = False
        raise ZeroDivisionError
    assert (keyed.instances, keyed.count("RunInstances")) == ({launched.id: "terminated"}, 2)


@pytest.mark.parametrize(("ending", "state"), [("running", "committed"), ("terminated", "aborted")])
def test_a_launch_is_pending_until_the_instance_runs(make, keyed, ending, state):
    ec2, keyed.first_state = instances(keyed.url), "pending"
    coordinator = make(ec2.effects)
    with coordinator.saga("s") as s:
        with pytest.raises(InvalidCall, match="saga-key"):
            ec2.launch(IMAGE, "t3.micro", {"saga-key": "mine"})
        assert s.start(ec2.launch, IMAGE, "t3.micro").state == "pending"
        s.commit_later(60)
    keyed.instances["i-00000000"] = ending
    recovered(coordinator, "s", state)
    assert len(keyed.instances) == 1


def test_the_classifier_serves_other_calls(enter, closed_port):
    from saga.effects.aws import classify

    def classified(client, **request):
        try:
            client.create_volume(AvailabilityZone="us-east-1a", **request)
        except Exception as error:
            return classify(error) and type(classify(error))
        pytest.fail("it did not raise")

    replies = []
    client = aws_client("ec2", enter(Server(lambda request: replies.pop())).url)
    for reply, expected in [
        (ec2_error(400, "InvalidParameterValue"), Denied),
        (ec2_error(403, "UnauthorizedOperation"), Denied),
        (ec2_error(503, "RequestLimitExceeded"), NotSent),
        (ec2_error(400, "IdempotentParameterMismatch"), None),
        (ec2_error(400, "IdempotentInstanceTerminated"), None),
        (ec2_error(500, "InternalError"), None),
        (None, None),
    ]:
        replies.append(reply)
        assert classified(client) is expected, reply
    assert classified(client, Size="large") is Denied
    assert classified(aws_client("ec2", f"http://127.0.0.1:{closed_port}")) is NotSent


def test_a_client_that_retries_by_itself_is_refused(make, keyed):
    from saga.effects.aws import Instances

    client = aws_client("ec2", keyed.url, config=None)
    with pytest.raises(ValueError, match="NO_RETRIES"):
        Instances(client)
    ec2 = Instances(lambda call: client)
    with pytest.raises(Denied, match="NO_RETRIES"), make(ec2.effects).saga():
        ec2.launch(IMAGE, "t3.micro")
    assert keyed.requests == []
