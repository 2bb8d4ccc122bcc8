"""EC2 instances through boto3: launch exactly one, and terminate it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Unpack

from pydantic import AfterValidator, Field

from .call import Call
from .clients import client_for, extra
from .declare import ActionOptions, Effect, SyncEffect, effect
from .durations import Duration
from .outcomes import Absent, Denied, Failure, NotSent, Pending, Rejected, Unknown, describe, raw

with extra("aws", "boto3"):
    from botocore import exceptions  # type: ignore[import-untyped]
    from botocore.config import Config  # type: ignore[import-untyped]

__all__ = ["NO_RETRIES", "Instance", "Instances", "classify"]

TAG = "saga-key"
NO_RETRIES = Config(retries={"total_max_attempts": 1})
"""For `boto3.client(config=)`. After retries of its own, boto3's last error says nothing of its first try."""

_GONE = ("shutting-down", "terminated")
_TRY_AGAIN = {
    "RequestLimitExceeded", "Throttling", "ThrottlingException", "ThrottledException", "RequestThrottled",
    "RequestThrottledException", "TooManyRequestsException", "ProvisionedThroughputExceededException", "SlowDown",
    "InsufficientInstanceCapacity",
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
    # The last of these means that an earlier request with this token got through.
    if facts.get("RetryAttempts") or code.startswith(("RequestTimeout", "PriorRequest", "Idempoten")):
        return None
    if code in _TRY_AGAIN or status == 429:
        return NotSent(f"AWS answered {code}")
    if status == 408 or not 400 <= status < 500:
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
        terms: Any = {"idempotent": 3600, "wait": 300, "classify": classify, **options}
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

    def _launch(self, call: Call, image: str, instance_type: str, tags: _Tags | None = None) -> Instance | Pending:
        """Launch one EC2 instance from an AMI, and wait until it is running."""
        given = self._parameters.get("TagSpecifications", [])
        fixed = {tag["Key"]: tag["Value"] for it in given if it["ResourceType"] == "instance" for tag in it["Tags"]}
        every = [{"Key": k, "Value": v} for k, v in sorted({**(tags or {}), **fixed, TAG: call.key}.items())]
        others = [it for it in given if it["ResourceType"] != "instance"]
        request = self._parameters | {
            "ImageId": image,
            "InstanceType": instance_type,
            "MinCount": 1,
            "MaxCount": 1,
            "ClientToken": call.key,
            "TagSpecifications": [{"ResourceType": "instance", "Tags": every}, *others],
        }
        return _launched(self._ec2(call).run_instances(**request)["Instances"])

    def _find(self, call: Call) -> Instance | Pending | Absent:
        paginator = self._ec2(call).get_paginator("describe_instances")
        pages = paginator.paginate(Filters=[{"Name": f"tag:{TAG}", "Values": [call.key]}])
        found = list(pages.search("Reservations[].Instances[]"))
        return _launched(found) if found else Absent()

    def _terminate(self, call: Call, instance: _InstanceId) -> Instance:
        """Terminate an EC2 instance for good."""
        (change,) = self._ec2(call).terminate_instances(InstanceIds=[instance])["TerminatingInstances"]
        if change["CurrentState"]["Name"] not in _GONE:
            raise Unknown(f"EC2 took the request, and {instance} is still {change['CurrentState']['Name']}")
        return Instance(instance)

    def _undo(self, call: Call, result: Instance) -> Instance:
        try:
            return self._terminate(call, result.id)
        except exceptions.ClientError as error:
            if _code(error) == "InvalidInstanceID.NotFound":  # it is too new to be known everywhere
                raise NotSent(f"EC2 does not know {result.id} yet") from error
            raise


def _unfit(client: Any) -> str | None:
    if not hasattr(client, "run_instances"):
        return f'it needs a boto3.client("ec2"), not a {type(client).__name__}'
    if (client.meta.config.retries or {}).get("total_max_attempts") != 1:
        return "its boto3 client retries by itself; make it with config=saga.effects.aws.NO_RETRIES"
    return None


def _launched(instances: list[Any]) -> Instance | Pending:
    alive = [it for it in instances if it["State"]["Name"] not in _GONE]
    if len(alive) > 1:
        raise Unknown(f"{', '.join(it['InstanceId'] for it in alive)} all have its tag; terminate all but one")
    if not alive:
        why = instances[0].get("StateReason", {}).get("Message") or "no reason is given"
        raise raw(Rejected(f"{instances[0]['InstanceId']} was launched, and has been terminated: {why}"))
    id = alive[0]["InstanceId"]
    return Pending(id) if alive[0]["State"]["Name"] == "pending" else Instance(id)
