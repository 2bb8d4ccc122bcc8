"""The stored format: every kind of event that a journal can hold. Each is a plain dict, stored as JSON.

`fold.py` says what each kind changes, and `fields.py` says which fields can hold a user's data. No stored name or
string here may change, so a few keep a spelling that the code no longer uses.

The rule for later releases: a reader ignores a field that it does not know. So whatever a reader must obey comes as a
new kind, or as a new value of a `Literal` field, and either makes its saga unreadable to earlier releases.

Times are seconds since the epoch on the database's clock. A `Value` is in the form that `effects/values.py` gives it.
Unless it says otherwise, an event is written by the saga's owner. One that is *posted* goes to the inbox first.
"""

from collections.abc import Sequence
from typing import Any, Final, Literal, NotRequired, TypedDict

from .stamps import AboutLeg as AboutLeg
from .stamps import Signed as Signed
from .stamps import Stamp as Stamp
from .stamps import Verdict as Verdict
from .transitions import FailureKind, OutcomeKind, SagaPhase

Value = Any
NOT_RECORDED: Final = "its effect does not record it"  # a `cut` that is stored and then compared: never reword it


# Beginning a saga, and owning it.


class Checks(TypedDict, total=False):
    checks: Sequence[str]  # names that a worker must have registered to decide the saga
    confined: Sequence[str]  # labels that no open-world effect may get without approval


class SagaOptions(TypedDict, total=False):
    """What a caller can choose."""

    scope: str | None
    actor: str | None
    context: Value
    resume_within: float
    touches: Sequence[str]  # resources that are locked from the start
    profile: Sequence[str]
    backout: Literal["physical"]
    enqueued: bool  # it is one call, which was written in the application's own transaction
    not_before: float  # it was enqueued, and nothing is done for it until then
    shown: Sequence[str]  # labels that the model met in the conversation's other sagas
    alone: bool  # it is one write of a turn, which is not all-or-nothing
    prompts: str  # in a chat that was given no id: a digest of all that its user had said
    numbered_from: int  # the number by which a model knows its first call, if another saga's calls have the lower ones


class Begun(Stamp, SagaOptions, Checks):
    """The first event."""

    e: Literal["begun"]
    brief: NotRequired[bool]  # as in `Attended`
    trace: NotRequired[str]  # a W3C traceparent
    destination: NotRequired[dict[str, Any]]  # that of a workflow's transactional calls, whichever process makes them


class Claimed(Stamp):
    """A new owner took the lease. What the last one had in flight ended with no reply."""

    e: Literal["claimed"]
    epoch: int
    lapsed: NotRequired[float]  # when the last owner's lease ran out, unless it was released


class Attended(Stamp, Checks):
    """A caller entered the saga again."""

    e: Literal["attended"]
    resume_within: NotRequired[float]
    brief: NotRequired[
        bool
    ]  # its owner is a turn, and will write again at once: to release it, or to attend for longer


class Wanted(Stamp):
    """Posted: a caller waits for a turn's saga, so its owner is to release it after each call."""

    e: Literal["wanted"]


class Unattended(Stamp):
    """No caller waits on this owner, so one who comes may take the saga from it."""

    e: Literal["unattended"]


class Released(Stamp):
    """The owner gave up its lease with work left."""

    e: Literal["released"]
    suspend: NotRequired[float]  # seconds for which the saga waits to be resumed


class Parked(Stamp):
    """The saga waits for a worker that has an effect, a check or a workflow registered; with None, no longer."""

    e: Literal["parked"]
    needs: str | None
    why: NotRequired[str]  # in our own words: it was registered, and did not fit what is journaled


class Announced(Stamp):
    """`on_event` has been told so many of the saga's items of news."""

    e: Literal["announced"]
    count: int


class Marks(TypedDict, total=False):
    """Which of an operation's values are sensitive."""

    args: list[str]
    result: bool
    names: list[str]  # resources and business keys that are made from them
    new_names: bool  # so are the resources that its result names


# A workflow.


class Planned(Stamp):
    """The saga's plan is a workflow's function, and its first run begins."""

    e: Literal["planned"]
    workflow: str
    arguments: NotRequired[dict[str, Value]]  # absent once erased
    sensitive: NotRequired[Marks]


class Started(Stamp):
    """Another run of the function begins."""

    e: Literal["started"]


class Returned(AboutLeg):
    """An async workflow was given the outcome of a call that it awaited. A replay gives them in this order."""

    e: Literal["returned"]


class Stopped(Stamp):
    """A run stopped before the function's end. The next begins once no call is open."""

    e: Literal["stopped"]
    later: NotRequired[bool]  # and after a pause
    needs: NotRequired[str]  # and in a process that serves this effect
    why: NotRequired[str]  # in our own words: it diverged, so this process's code cannot finish it


# Recording a call.


class CallDetails(TypedDict, total=False):
    staged: bool  # it waits for the commit
    gated: bool  # it needs admission: it is neither sent nor staged before its `admitted`
    approval: bool
    uses: Sequence[int]  # the operations that its arguments hold refs to
    filled: dict[str, Value]  # the arguments, with those refs filled in
    writes: Sequence[str]
    reads: Sequence[str]
    commutes: str
    mutex: bool  # its resources only keep other calls from running beside it: see `isolation.is_out_of_the_way`
    destination: dict[str, Any]  # which service it is for, where effects of one name can reach several
    business_key: str
    branch: int
    ahead_of: Sequence[int]  # recorded reads that a run from the top had not come to when it made this write
    built_on: Sequence[int]  # the latest writes that it found in resources which branches had written
    peeked: Sequence[int]  # other branches' writes whose values its scope has read since its last write
    labels: Sequence[str]
    sensitive: Marks
    again: bool  # it repeats a read whose result was not recorded
    call_id: str | None  # present if a model made the call
    subject: Sequence[str]  # the arguments that say what a model's write is about
    added: Sequence[str]  # those whose values that model did not give, and must not be shown
    filters: Sequence[str]  # the names of what its agent has that could filter the result
    title: str
    task: str  # which task of an async workflow made the call


class Called(Stamp, CallDetails):
    """A new operation. Its number is the count of those before it."""

    e: Literal["called"]
    effect: str
    args: dict[str, Value]
    traits: str  # letters: `r`ead-only, `u`ndoable, `o`pen-world, `h`old, `p`hysical backout
    after: list[int]  # its edges in the DAG


class Admitted(AboutLeg):
    """An operation has its business key, its locks and its preview."""

    e: Literal["admitted"]
    joined: NotRequired[str]  # the key of another saga's operation, whose result it shares
    preview: NotRequired[Value]
    shown: NotRequired[list[str]]  # labels that the preview gave its caller
    reading: NotRequired[dict[str, list[str]]]  # for each resource that it reads: `isolation.progress` of its writers
    isolated: NotRequired[bool]  # those reads cannot see an unsettled write


class Filled(AboutLeg):
    """The results that a staged operation's refs stand for have come, before the decision. Its preview is made anew."""

    e: Literal["filled"]
    filled: dict[str, Value]
    preview: NotRequired[Value]


class Discarded(AboutLeg):
    """An operation will never be sent."""

    e: Literal["discarded"]
    reason: str
    withdrawn: NotRequired[bool]  # its caller took it back


class Numbered(AboutLeg):
    """A deterministic caller's call with this number is this operation."""

    e: Literal["numbered"]
    number: int
    request: str  # a digest of the effect and its arguments


class Redelivered(Stamp):
    """A later attempt at a group of numbered calls has begun, so earlier ones must stop."""

    e: Literal["redelivered"]
    delivery: str
    attempt: int


class CallerNote(AboutLeg):
    """The caller `left` without the final outcome, was `told` it, or `unpaused` a call that had asked a person."""

    e: Literal["left", "told", "unpaused"]


# Sending a call, and learning what became of it.


class Inputs(TypedDict, total=False):
    """They are stored with the intent, or with the outcome of a transactional attempt."""

    filled: dict[str, Value]
    before: Value  # the snapshot


class Sent(AboutLeg, Inputs):
    """The intent. It is durable before an attempt at a write leaves."""

    e: Literal["sent"]
    key_life: NotRequired[float | Literal[True]]  # how long the service honours the key. True is for ever
    settles_within: NotRequired[float]
    atomic: NotRequired[bool]  # transactional: it leaves its outcome in the inbox, or does nothing
    group: NotRequired[list[int]]  # the operations that share its database transaction


_Is = TypedDict("_Is", {"is": OutcomeKind})  # `is` is a keyword


class Reply(_Is, Inputs, total=False):
    """What a tool, a probe or a person said."""

    reason: str
    raw: bool  # it is our reading of a reply or an error, not the application's word: no end user sees its reason
    value: Value
    cut: str  # why `value` is not the whole result
    for_model: Value  # the part of the result that a model may see, if that is not all of it
    handle: Value
    writes: list[str]  # resources that only the result could name
    retry_after: float
    still_running: bool | float  # the tool has not returned. For so many seconds, that stands without being said again
    paused: bool  # the tool stopped to ask a person
    settles_within: float | None  # of the probe that said `absent`. With no reply, None: no bound covers this attempt
    final: bool  # the joined operation's saga has settled


class Origin(Stamp, total=False):
    via: Literal["probe", "report", "verdict", "owner"]  # absent for a reply. `owner` is the joined operation
    attempt: int  # which one a reply answers, from 1
    epoch: int  # of the former owner that made it
    began: float  # when the probe was sent


class Outcome(AboutLeg, Origin, Reply, Verdict):
    """Evidence about a leg. Reports, verdicts, transactional outcomes and replies to a former owner are posted."""

    e: Literal["outcome"]


class GivenUp(AboutLeg):
    """A leg had no effect, and gets no more attempts."""

    e: Literal["given_up"]
    reason: NotRequired[str]
    failure: NotRequired[FailureKind]
    raw: NotRequired[bool]  # as in `Reply`


class Flagged(AboutLeg):
    """A leg needs a person, for a reason in our own words; with None, no longer."""

    e: Literal["flagged"]
    why: str | None


# Deciding.


class CommitRequested(Stamp):
    """The plan is closed to new calls."""

    e: Literal["commit_requested"]
    deadline: float


class Moved(Stamp):
    """The saga's state changed."""

    e: Literal["moved"]
    to: SagaPhase
    reason: NotRequired[str]  # why it aborts


class RolledBack(Stamp):
    """With physical backout: the saga's transaction ended without a commit, so the saga aborts."""

    e: Literal["rolled_back"]
    reason: str


class Checked(Stamp):
    """The plan passed its checks, and is in no write skew."""

    e: Literal["checked"]
    assumed: NotRequired[list[int]]  # the operations whose previews a check read, though they were made from refs


class Milestone(Stamp):
    """One of three facts that have no fields.

    `queued`: the saga may have lock rows. `sealing`: its one transaction is about to commit. `doubted`: the reply to a
    database commit was lost.
    """

    e: Literal["queued", "sealing", "doubted"]


# Resources and branches.


class Named(AboutLeg):
    """More resources that an operation writes, which could be named only once its refs were filled in."""

    e: Literal["named"]
    writes: list[str]


class ReadEnded(AboutLeg):
    e: Literal["read"]
    seen: dict[str, dict[str, str]]  # by resource: the keys of writes that it may have seen, with their sagas' ids


class Overwritten(Stamp):
    """Posted to a resource's readers by a saga that unlocks it, with the keys of that saga's writes."""

    e: Literal["overwritten"]
    resource: str
    by: str  # its id
    standing: list[str]
    aborted: list[str]
    failed: list[str]


class Branched(Stamp):
    """A new branch. Its number is the count of those before it."""

    e: Literal["branched"]
    name: str
    parent: int | None


class BranchEnded(Stamp):
    e: Literal["kept", "lost"]  # `lost` is discarded
    branch: int


class Retraced(Stamp):
    """A run from the top has been through these discarded branches, and must discard each again."""

    e: Literal["retraced"]
    branches: Sequence[int]
    again: NotRequired[Sequence[int]]  # those that it has now discarded again, or is no longer held to


class Shared(AboutLeg):
    """Another branch, or with None the saga's own block, joined this operation by its business key."""

    e: Literal["shared"]
    branch: int | None


# A model's calls.


class Repeated(AboutLeg):
    """A model asked again for the same operation."""

    e: Literal["repeated"]
    call_id: str | None


class Refused(Stamp):
    """A write was not sent, so it is missing from the plan."""

    e: Literal["refused"]
    effect: str
    reason: str
    branch: int | None
    request: NotRequired[str]  # a digest of its arguments, if they were valid
    given: NotRequired[dict[str, str]]  # a digest of each valid argument
    meant: NotRequired[list[str]]  # present if no effect has the name: those that have one like it
    title: NotRequired[str]
    call_id: NotRequired[str | None]


class Excused(Stamp):
    """The plan may be committed without a missing write."""

    e: Literal["excused"]
    effect: str
    corrected: bool  # only the last one of the effect is meant, and an earlier call may make up for it


class PassedOver(AboutLeg):
    """A chat's saga goes on without a release that was refused for good."""

    e: Literal["passed_over"]


class Heard(Stamp):
    """What the model was last told of these operations. It may be posted."""

    e: Literal["heard"]
    ops: list[tuple[int, str]]  # each one's number, and its `answer_gate.standing`
    by: NotRequired[str]  # how the ids of the sagas of the turn that heard it start
    paused: NotRequired[bool]  # whether that turn now waits for a person


class Gated(Stamp):
    """The answer gate stepped in, for a reason in our own words. It may be posted."""

    e: Literal["gated"]
    why: str


# What people say. All of it is posted, apart from `expired`.


class Approved(AboutLeg, Signed):
    e: Literal["approved"]
    until: float


class ApprovalDenied(AboutLeg, Signed):
    e: Literal["denied"]


class ApprovalExpired(AboutLeg):
    e: Literal["expired"]


class Ruled(AboutLeg, Verdict):
    """A person asks for another attempt, or lets the saga go on without the leg."""

    e: Literal["retried", "waived"]
    keeps_part: NotRequired[bool]  # the leg was `partial`, and is so again if this retry comes to nothing


class Disputed(AboutLeg, Signed):
    """A person doubts an outcome, or an audit gives a `reason` to."""

    e: Literal["disputed"]
    via: Literal["person", "audit"]
    reason: NotRequired[str]


class AbortRequested(Signed):
    e: Literal["abort_requested"]
    reason: NotRequired[str]


# Retention. These are written straight into the history of a saga that has no owner.


class Erased(Signed):
    """The payloads of the events before it are gone."""

    e: Literal["erased"]


class Closed(Signed):
    """A person closed a torn saga. With a `begun`, it stands in for the whole history."""

    e: Literal["closed"]
    state: SagaPhase
    remains: Sequence[Any]  # the events that were left, with None at each gap. They are never folded


class KeyOwner(TypedDict):
    request: str | None  # a digest of the effect and its arguments, unless they were erased
    outcome: Reply  # what a later call with its business key learns


class Pruned(Stamp):
    """It stands in for a whole history."""

    e: Literal["pruned"]
    state: SagaPhase
    scope: str | None
    actor: NotRequired[str | None]  # absent if 0.1.0 pruned it
    shown: NotRequired[list[str]]  # the labels that its caller met
    closed: NotRequired[bool]  # it was torn, so nothing is known of the operations that own its business keys
    owners: dict[str, KeyOwner]  # by key: the operations that own a business key


LegEvent = (
    Admitted | Discarded | Numbered | CallerNote | Sent | Outcome | GivenUp | Flagged | Named | ReadEnded | Shared
    | Repeated | Approved | ApprovalDenied | ApprovalExpired | Ruled | Disputed | Filled | PassedOver | Returned
)  # fmt: skip
SagaEvent = (
    Begun | Claimed | Attended | Released | Parked | Announced | Called | Redelivered | CommitRequested | Moved
    | RolledBack | Milestone | Overwritten | Branched | BranchEnded | Refused | Excused | Heard | Gated
    | AbortRequested | Checked | Unattended | Retraced | Erased | Closed | Pruned | Planned | Started | Stopped | Wanted
)  # fmt: skip
JournalEvent = LegEvent | SagaEvent
