"""EC2 instances through boto3: launch exactly one, and terminate it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Unpack

from pydantic import AfterValidator, Field

from .call import Call
from .clients import client_for, extra, not_found
from .declare import ActionOptions, Effect, SyncEffect, effect
from .durations import Duration, seconds
from .outcomes import Absent, Denied, Failure, NotSent, Partial, Pending, Rejected, Unknown, describe, raw, unbounded

with extra("aws", "boto3"):
    from botocore import exceptions  # type: ignore[import-untyped]
    from botocore.config import Config  # type: ignore[import-untyped]

__all__ = ["NO_RETRIES", "Instance", "Instances", "classify"]

TAG = "saga-key"
NO_RETRIES = Config(retries={"total_max_attempts": 1})
"""For `boto3.client(config=)`. After retries of its own, boto3's last error says nothing of its first try."""

_DAY = 24 * 3600
_REMEMBERED = 45 * 60  # for how long a terminated instance is taken to be listed. EC2 says about an hour, or less
_NOT_FOUND = "InvalidInstanceID.NotFound"
_GONE = ("shutting-down", "terminated")
# State reasons. One that is in neither group shows neither that the instance ran nor that it did not.
_NEVER_CAME_UP = (
    "Server.InsufficientInstanceCapacity", "Server.InternalError", "Client.InternalError", "Client.InvalidSnapshot.",
    "Client.VolumeLimitExceeded", "Client.InvalidKMSKey.",
)  # fmt: skip
_ENDED_LATER = (
    "Client.InstanceInitiatedShutdown", "Client.UserInitiated", "Client.InstanceTerminated", "Server.SpotInstance",
    "Server.ScheduledStop",
)  # fmt: skip
_TRY_AGAIN = {
    "RequestLimitExceeded", "Throttling", "ThrottlingException", "ThrottledException", "RequestThrottled",
    "RequestThrottledException", "TooManyRequestsException", "ProvisionedThroughputExceededException", "SlowDown",
    "InsufficientInstanceCapacity", "InsufficientHostCapacity", "InsufficientReservedInstanceCapacity",
}  # fmt: skip
_UNSIGNED = exceptions.ParamValidationError, exceptions.NoCredentialsError, exceptions.PartialCredentialsError


def _not_ours(tags: dict[str, str]) -> dict[str, str]:
    if TAG in tags:
        raise ValueError(f"the tag {TAG} is how the instance is found again, and cannot be given")
    return tags


_Tags = Annotated[dict[str, str], AfterValidator(_not_ours)]
_InstanceId = Annotated[str, Field(pattern=r"^i-[0-9a-f]{8,32}$")]


@dataclass(frozen=True)
class Instance:
    id: str


_Launch = Instance | Pending | Partial[Instance]


def classify(reply: object) -> Failure | None:
    """For an effect that makes one request, on a client with `NO_RETRIES`."""
    if isinstance(reply, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError):
        return NotSent(describe(reply))
    if isinstance(reply, _UNSIGNED):
        return Denied(describe(reply))
    if not isinstance(reply, exceptions.ClientError):
        return None
    code, facts = _code(reply), reply.response.get("ResponseMetadata", {})
    status = facts.get("HTTPStatusCode", 0)
    if code.startswith("Idempoten"):  # an earlier request with this token got through, whatever reads show of it
        unbounded(reply, retry_after=_DAY if code == "IdempotentInstanceTerminated" else None)
        return None
    if facts.get("RetryAttempts") or code.startswith(("RequestTimeout", "PriorRequest")):
        return None
    if code in _TRY_AGAIN or status == 429:
        return NotSent(f"AWS answered {code}")
    if status in (408, 499) or not 400 <= status < 500:
        return None
    # AWS does not say whether it looked at the token first, so a refusal speaks for this attempt alone.
    detail = "" if status in (401, 403) else f": {reply.response.get('Error', {}).get('Message')}"
    return Denied(f"AWS answered {code}{detail}")


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


class Instances:
    """The effects `launch` and `terminate`, both of which are in `effects`. An abort terminates what was launched.

    `client` is an EC2 client with `NO_RETRIES`, or a function from a call to one. `parameters` are added to each
    RunInstances request, and are not journaled. `options` apply to every call.
    """

    def __init__(
        self,
        client: Any,
        *,
        prefix: str = "",
        settles_within: Duration = 15 * 60,
        parameters: Mapping[str, Any] | None = None,
        approval: bool | Callable[[Call], Any] = False,
        **options: Unpack[ActionOptions],
    ) -> None:
        if not callable(client) and (problem := _unfit(client)):
            raise ValueError(problem)
        self._client, self._parameters = client, dict(parameters or {})
        self._lag = seconds(settles_within, "settles_within")
        spot = self._parameters.get("InstanceMarketOptions", {}).get("SpotOptions", {})
        if spot.get("SpotInstanceType") == "persistent":
            raise ValueError(
                "a persistent Spot request launches another instance when one is terminated, so an abort could not"
                ' undo it. Use SpotInstanceType="one-time"'
            )
        terms: Any = {"idempotent": _DAY, "wait": 300, "classify": classify, **options}
        ending: Any = terms | {"idempotent": True}
        self.launch: SyncEffect[..., Instance] = effect(
            self._launch, name=f"{prefix}launch_instance", writes="ec2:{result.id}", approval=approval, **terms
        )
        self.launch.probe(settles_within=settles_within)(self._find)
        self.launch.compensate(**ending)(self._undo)
        self.terminate: SyncEffect[..., Instance] = effect(
            self._terminate, name=f"{prefix}terminate_instance", writes="ec2:{instance}", approval=approval, **ending
        )
        self.effects: list[Effect[..., Any]] = [self.launch, self.terminate]

    def _ec2(self, call: Call) -> Any:
        if problem := _unfit(client := client_for(call, self._client)):
            raise Denied(problem)
        return client

    def _launch(self, call: Call, image: str, instance_type: str, tags: _Tags | None = None) -> _Launch:
        """Launch one EC2 instance from an AMI, and wait until it is running."""
        given = self._parameters.get("TagSpecifications", [])
        listed = [tag for it in given if it.get("ResourceType") == "instance" for tag in it.get("Tags", ())]
        fixed = {tag["Key"]: tag.get("Value", "") for tag in listed}
        every = [{"Key": k, "Value": v} for k, v in sorted({**fixed, **(tags or {}), TAG: call.key}.items())]
        others = [it for it in given if it.get("ResourceType") != "instance"]
        request = self._parameters | {
            "ImageId": image,
            "InstanceType": instance_type,
            "MinCount": 1,
            "MaxCount": 1,
            "ClientToken": call.key,
            "TagSpecifications": [{"ResourceType": "instance", "Tags": every}, *others],
        }
        outcome = _launched(self._ec2(call).run_instances(**request)["Instances"])
        # A replayed reply can have the state of an instance that has ended without the reason, which a read has.
        return Pending(outcome.value.id) if isinstance(outcome, Partial) else outcome

    def _find(self, call: Call) -> _Launch | Absent:
        found = self._describe(call, Filters=[{"Name": f"tag:{TAG}", "Values": [call.key]}])
        if not found and (id := call.handle or (call.result and call.result.id)):  # its tag may have been removed
            found = self._describe(call, InstanceIds=[id])
        if call.result and any(it["InstanceId"] == call.result.id for it in found):
            return Instance(call.result.id)  # an audit: how it ended since does not change that it was launched
        if found:
            return _launched(found)
        if call.handle and not call.result:  # it was launched, and may have ended and been forgotten
            return Partial(Instance(call.handle)) if self._reads_caught_up(call) else Pending(call.handle)
        if call._earlier.first_sent > _REMEMBERED:
            raise Unknown("EC2 lists no such instance, but by now one could have run, ended and been forgotten")
        return not_found(call)

    def _describe(self, call: Call, **query: Any) -> list[Any]:
        pages = self._ec2(call).get_paginator("describe_instances").paginate(**query)
        try:
            return list(pages.search("Reservations[].Instances[]"))
        except exceptions.ClientError as error:
            if _code(error) != _NOT_FOUND:
                raise
            return []

    def _reads_caught_up(self, call: Call) -> bool:
        return call._earlier.last_landed >= self._lag

    def _terminate(self, call: Call, instance: _InstanceId) -> Instance:
        """Terminate an EC2 instance for good."""
        # Nothing shows that an id from a caller ever named an instance here, unless an attempt of ours went unanswered.
        if not self._end(call, instance) and not call._earlier.in_doubt:
            why = "it ended long ago, or the id, the region or the account is wrong"
            raise raw(Rejected(f"EC2 does not know {instance}: {why}"))
        return Instance(instance)

    def _undo(self, call: Call, result: Instance) -> Instance:
        self._end(call, result.id)
        return result

    def _end(self, call: Call, id: str) -> bool:
        """Terminate an instance. False if EC2 has none with this id."""
        try:
            (change,) = self._ec2(call).terminate_instances(InstanceIds=[id])["TerminatingInstances"]
        except exceptions.ClientError as error:
            if _code(error) != _NOT_FOUND:
                raise
            if not self._reads_caught_up(call):
                raise NotSent(f"EC2 does not know {id}, which may be too new to be known everywhere") from error
            return False
        if change["CurrentState"]["Name"] not in _GONE:
            raise Unknown(f"EC2 took the request, and {id} is still {change['CurrentState']['Name']}")
        return True


def _unfit(client: Any) -> str | None:
    if not hasattr(client, "run_instances"):
        return f'it needs a boto3.client("ec2"), not a {type(client).__name__}'
    if (client.meta.config.retries or {}).get("total_max_attempts") != 1:
        return "its boto3 client retries by itself; make it with config=saga.effects.aws.NO_RETRIES"
    return None


def _launched(instances: list[Any]) -> _Launch:
    """`Partial` is an instance that was made and is not known to have run: it blocks the commit, and is undone."""
    alive = [it for it in instances if it["State"]["Name"] not in _GONE]
    if len(alive) > 1:
        raise Unknown(f"{', '.join(it['InstanceId'] for it in alive)} all have its tag; terminate all but one")
    instance = (alive or [it for it in instances if not _reason(it).startswith(_NEVER_CAME_UP)] or instances)[0]
    id, state, reason = instance["InstanceId"], instance["State"]["Name"], _reason(instance)
    never_came_up = reason.startswith(_NEVER_CAME_UP)
    if state == "pending":
        return Pending(id)
    if (
        state == "running"
        or reason.startswith(_ENDED_LATER)
        or (state in ("stopping", "stopped") and not never_came_up)
    ):
        return Instance(id)
    if state in _GONE and never_came_up:
        raise raw(Rejected(f"{id} never came up: {reason}"))
    return Partial(Instance(id))


def _reason(instance: Any) -> str:
    """Its code, and then any words. A message usually starts with the code."""
    code, message = (str(instance.get("StateReason", {}).get(name, "")) for name in ("Code", "Message"))
    return message if message.startswith(code) else f"{code}: {message}"
