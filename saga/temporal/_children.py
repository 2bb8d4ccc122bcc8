"""What a child workflow is told, in a header, so that it finds its sagas when its parent's retry starts it again.

A parent's children of one id form a pool, whose sagas share a prefix. UUIDs in the id are left out of that, since
Temporal's default id is a new one in each attempt. Within the pool, a start is known by its arguments.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.worker import StartChildWorkflowInput

from . import _names
from ._wire import Message

Handle = workflow.ChildWorkflowHandle[Any, Any]

HEADER = "staged-saga-parent"
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_DEPTH = 8  # ancestors that a saga's id names. Those above them are part of the pool's path


@dataclass(frozen=True)
class Place:
    """A workflow's place under its topmost ancestor."""

    top: Message  # that ancestor's workflow id, its run, and the attempt before
    label: str  # what the ids of its sagas start with
    path: str | None = None  # tags its pool
    starts: list[Message] = field(default_factory=list)  # from the top: each parent's run, and its `_names.Start`
    is_rerun: bool = False
    # A child that continues as new goes on counting its blocks, since another attempt may continue at another point.
    generation: int = 0
    position: int = 0
    skipped: list[str] = field(default_factory=list)  # earlier sagas before that position that no block has reached
    taken: list[str] = field(default_factory=list)  # those past it that one has

    @classmethod
    def read(cls, headers: Mapping[str, Payload]) -> Place | None:
        try:
            return cls(**json.loads(headers[HEADER].data)) if HEADER in headers else None
        except ValueError:  # a history's copy, which the application's codec has encoded
            return None

    def header(self) -> dict[str, Payload]:
        return {HEADER: Payload(metadata={"encoding": b"json/plain"}, data=json.dumps(asdict(self)).encode())}

    def has_passed(self, id: str, position: int) -> bool:
        """Whether a saga of the main code belongs to a run that has continued as new."""
        return id in self.taken or (0 <= position < self.position and id not in self.skipped)


class Children:
    """The starts that one run has made. One that follows a failed start with the same arguments is its retry."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._ids: set[str] = set()
        self._failed: dict[str, list[_names.Start]] = {}

    async def start(
        self,
        parent: Place,
        handler: str,
        input: StartChildWorkflowInput,
        next: Callable[[StartChildWorkflowInput], Awaitable[Handle]],
    ) -> Handle:
        outlives = input.parent_close_policy == workflow.ParentClosePolicy.ABANDON  # and so may run beside its repeat
        label = input.id if outlives else _UUID.sub(lambda _: input.workflow, input.id)
        above, starts = parent.starts[: 1 - _DEPTH], parent.starts[1 - _DEPTH :]
        path = _names.tag(parent.path, parent.generation, handler, label, [start["slot"] for start in above])
        arguments = [arg for arg in input.args if not isinstance(arg, Iterator)]  # converting one would use it up
        key = _names.tag(path, [payload.data for payload in workflow.payload_converter().to_payloads(arguments)])
        failed = self._failed.setdefault(key, [])
        if is_retry := bool(failed):
            start = failed.pop(0)
        else:
            self._counts[key] += 1
            first = "" if input.id in self._ids else _names.tag(input.id)
            start = _names.Start(_names.tag(key, self._counts[key]), first)
            self._ids.add(input.id)
        info = workflow.info()
        starts = [*starts, {"workflow": info.workflow_id, "run": info.run_id, **start._asdict()}]
        place = Place(parent.top, label, path, starts, parent.is_rerun or is_retry)
        input.headers = {**input.headers, **place.header()}
        try:
            child = await next(input)
        except WorkflowAlreadyStartedError:
            failed.append(start)
            raise

        def note_failure(_: object) -> None:
            if not child.cancelled() and child.exception():
                failed.append(start)

        child.add_done_callback(note_failure)  # it runs before the code that awaits the child
        return child
