"""Results with a part for the model and a part for the application, as the real frameworks make them."""

import base64
import logging
import sqlite3
from contextlib import closing

import pytest

from saga import Absent, Pending, Rejected, Retry, SagaError, Unresolved, effect
from saga._rules import masking
from saga.effects import envelopes

pytest.importorskip("pydantic_ai")
pytest.importorskip("langgraph")
pytest.importorskip("agents")

from agents import ToolOutputFileContent, ToolOutputImage, ToolOutputText
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.types import Command, Send
from pydantic_ai import BinaryContent, ImageUrl, ToolReturn

MARGIN = "only-for-the-app"
APP = {"margin": MARGIN, "error": "the application's own"}
PNG = b"\x89PNG\xff" * 20
B64 = base64.b64encode(PNG).decode()
IMAGE = BinaryContent(PNG, media_type="image/png")


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path / 'saga.db'}"


def message(text, **fields):
    return ToolMessage(text, tool_call_id="c1", artifact=APP, **fields)


def blocks(text):
    return [{"type": "text", "text": text, "id": "lc_1"}, {"type": "image", "base64": B64, "mime_type": "image/png"}]


def first_of_pair(result):
    return result[0] if isinstance(result, tuple) else result


EARLIER = [
    message("Error: an earlier call's", status="error"),
    AIMessage("", tool_calls=[{"name": "f", "args": {}, "id": "c1"}]),
]
# Each wraps a text. Then come its annotation, and what the model is shown after the text.
WRAPPERS = {
    "ToolReturn": (lambda text: ToolReturn(text, metadata=APP), ToolReturn, ""),
    "its content": (
        lambda text: ToolReturn(None, content=[text, IMAGE], metadata=APP),
        ToolReturn,
        "\n[image: image/png]",
    ),
    "list": (lambda text: [text, ImageUrl(f"data:image/png;base64,{B64}")], list, "\n[image]"),
    "ToolMessage": (message, ToolMessage, ""),
    "Command": (lambda text: Command(update={"messages": [*EARLIER, message(text)], **APP}), Command, ""),
    "Send": (
        lambda text: Command(goto=Send("next", APP), update={"messages": [{"role": "tool", "content": text}]}),
        Command,
        "",
    ),
    "unstorable": (lambda text: ToolReturn(text, metadata=[MARGIN, object()]), ToolReturn, ""),
    "blocks": (blocks, list[dict], "\n[image: image/png]"),
    "pair": (lambda text: (blocks(text), APP), tuple[list, dict], "\n[image: image/png]"),
    "outputs": (
        lambda text: [
            ToolOutputText(text=text),
            ToolOutputImage(image_url=f"data:image/png;base64,{B64}"),
            ToolOutputFileContent(file_data=B64, filename="a.pdf"),
        ],
        list[ToolOutputText | ToolOutputImage | ToolOutputFileContent],
        "\n[image]\n[file: a.pdf]",
    ),
}
each_wrapper = pytest.mark.parametrize("kind", WRAPPERS)


def returning(result, annotation=None, **options):
    def quote(order: str):
        return result

    if annotation:
        quote.__annotations__["return"] = annotation
    declared = effect(quote, **{"stageable": False, "wait": 0, "retry": Retry(attempts=1), **options})
    declared._contract.do.envelope = first_of_pair if isinstance(result, tuple) else None
    return declared


def run(coordinator, declared, id="s"):
    with coordinator.saga(id) as saga:
        return saga.call(declared, "A")


def read_back(make, declared, **options):
    """The call as another process has it. A business key makes it join the first, so the tool does not run again."""
    return run(make([declared], **options), declared, "joiner")


def doubted(coordinator, declared, error=Unresolved):
    with pytest.raises(error) as raised:
        run(coordinator, declared)
    said = f"{raised.value} {coordinator.receipt('s').operations[0].reason}"
    assert MARGIN not in said and B64 not in said
    return raised.value


@each_wrapper
@pytest.mark.parametrize("annotated", [True, False])
def test_the_caller_gets_the_very_object_and_the_model_only_its_part(make, caplog, kind, annotated):
    wrap, annotation, after = WRAPPERS[kind]
    result = wrap("40 euros")
    quote = returning(result, annotation if annotated else None, key="{order}")
    with caplog.at_level(logging.WARNING):
        handle = run(make([quote]), quote)
    assert handle.value is result and not caplog.records
    assert handle.for_model == read_back(make, quote).for_model == f"40 euros{after}"


def test_an_annotation_that_names_only_the_models_part_is_no_fault(make):
    result = ToolReturn("40 euros", metadata=APP)
    quote = returning(result, str)
    assert run(make([quote]), quote).value is result


@each_wrapper
def test_an_error_inside_never_confirms(make, kind):
    quote = returning(WRAPPERS[kind][0]("Error: no such order"))
    error = doubted(make([quote]), quote)
    assert error.operation.state == "unknown" and "no such order" in str(error)
    with pytest.raises(Unresolved):
        _ = error.operation.for_model


@each_wrapper
@pytest.mark.parametrize("refuses", ["Sold out", lambda reply: reply.endswith("today")])
def test_refuses_sees_the_models_part(make, kind, refuses):
    quote = returning(WRAPPERS[kind][0]("Sold out today"), refuses=refuses)
    assert doubted(make([quote]), quote, Rejected).reason == "Sold out today"


def test_a_refusal_that_is_no_text_quotes_only_the_models_part(make):
    quote = returning(ToolReturn({"left": 0, "photo": IMAGE}, metadata=APP), refuses=lambda reply: not reply["left"])
    assert doubted(make([quote]), quote, Rejected).reason == "it replied {'left': 0, 'photo': '[image: image/png]'}"


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: [it], lambda it: Command(update={"messages": [it]})])
@pytest.mark.parametrize("text", ["Sold out", ""])
def test_a_message_marked_as_an_error_never_confirms(make, wrap, text):
    quote = returning(wrap(message(text, status="error")))
    assert doubted(make([quote]), quote).operation.state == "unknown"


def test_a_hand_off_is_not_judged_by_the_history_that_it_passes_on(make):
    quote = returning(Command(goto="billing", graph=Command.PARENT, update={"messages": EARLIER}))
    assert run(make([quote]), quote).for_model is None


def test_an_envelope_that_raises_confirms_nothing(make):
    quote = returning(MARGIN)
    quote._contract.do.envelope = float
    assert doubted(make([quote]), quote).operation.state == "unknown"


@pytest.mark.parametrize("kind", [it for it in WRAPPERS if it not in ("unstorable", "Send")])
@pytest.mark.parametrize("annotated", [True, False])
def test_an_undo_in_another_process_gets_the_result_as_it_was_returned(make, kind, annotated):
    wrap, annotation, _ = WRAPPERS[kind]
    result, undone = wrap("40 euros"), []
    quote = returning(result, annotation if annotated else None)
    quote.compensate(lambda call, result: undone.append(result))
    with make([quote]).saga("s") as saga:
        saga.call(quote, "A")
        saga.suspend(60)
    assert make([quote]).abort("s").state == "aborted"
    assert undone == [result] and undone[0] is not result


def test_a_ref_reaches_the_applications_part(make):
    quote, booked = returning(ToolReturn("40 euros", metadata=APP)), []

    @effect
    def book(margin: str):
        booked.append(margin)

    with make([quote, book]).saga("s") as saga:
        saga.call(book, saga.call(quote, "A").ref("metadata", "margin"))
    assert booked == [MARGIN]


def test_a_probe_gets_an_unfinished_reply_whole_and_its_answer_is_opened_too(make):
    queued, handles = ToolReturn({"status": "queued"}, metadata=APP), []
    answers = [ToolReturn([], metadata=APP), Pending(), ToolReturn("40 euros", metadata=APP)]
    quote = returning(queued, wait=30, key="{order}")

    @quote.probe(every=0.001)
    def look(call):
        handles.append(call.handle)
        return answers.pop(0) if answers else Absent()

    assert run(make([quote]), quote).for_model == read_back(make, quote).for_model == "40 euros"
    assert handles == [queued] * 3


def test_a_read_with_an_artifact_does_not_stand_in_for_a_lost_reply(make):
    @effect(stageable=False, retry=Retry(backoff=0.001))
    def quote(order: str):
        raise TimeoutError

    quote.probe_by(lambda order: ("quoted", {"margin": MARGIN}), done=lambda found, call: found[0] == "quoted")
    handle = run(make([quote]), quote)
    assert handle.state == "confirmed"
    with pytest.raises(SagaError, match="its reply was lost"):
        _ = handle.for_model


@pytest.mark.parametrize("kind", ["ToolReturn", "unstorable"])
def test_the_models_part_is_masked_and_erased_as_a_result_is(make, tmp_path, kind):
    quote = returning(WRAPPERS[kind][0]("born 1970-03-04"), key="{order}", sensitive=["result"])
    coordinator = make([quote])
    saga = run(coordinator, quote).execution.saga
    event = {"e": "outcome", "op": 0, "leg": "do", "for_model": saga.ops[0].do.for_model[0]}
    assert "1970" in str(event) and "1970" not in str(masking.event(saga, event))
    assert "1970" not in masking.text(saga, "born 1970-03-04")
    assert read_back(make, quote).for_model == "born 1970-03-04"
    coordinator.erase("s")
    with closing(sqlite3.connect(tmp_path / "saga.db")) as journal:
        assert "1970" not in "".join(journal.iterdump())
    with pytest.raises(SagaError, match="erased"):
        _ = run(make([quote]), quote, "later").for_model


def test_the_models_part_is_encrypted(make, tmp_path):
    fernet = pytest.importorskip("cryptography.fernet").Fernet
    quote, codec = returning(ToolReturn("forty euros"), key="{order}"), fernet(fernet.generate_key())
    run(make([quote], codec=codec), quote)
    assert read_back(make, quote, codec=codec).for_model == "forty euros"
    assert not any(b"forty euros" in file.read_bytes() for file in tmp_path.iterdir())


def test_a_read_that_is_not_recorded_leaves_no_part_in_the_journal(make, tmp_path):
    quote = returning(("forty euros", APP), read_only=True, record=False, sensitive=["result"])
    assert run(make([quote]), quote).for_model == "forty euros"
    assert not any(b"forty euros" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize(("update", "is_lost"), [({"messages": [message("ok")]}, False), ({"tier": "gold"}, True)])
def test_a_release_says_that_its_command_was_not_applied(make, caplog, update, is_lost):
    quote = returning(Command(update=update), stageable=True, wait=30)
    coordinator = make([quote])
    run(coordinator, quote)
    assert ("stageable=False" in caplog.text) == is_lost
    assert ("did not reach its graph" in (coordinator.receipt("s").operations[0].reason or "")) == is_lost


@pytest.mark.parametrize(
    "record",
    [
        ("a", {"b": 1}),
        ["a", "b"],
        [{"type": "text", "text": "Hello", "id": "msg_7"}],
        {"type": "text", "text": "Hello", "author": "Ann"},
        [{"type": "file", "name": "a.txt", "data": "abc"}],
        {"type": "image", "url": "https://example.com/a.png", "id": "img_1"},
        {"type": ["text"], "content": [{"type": "text", "text": "Hello"}]},
    ],
)
def test_a_record_that_looks_like_content_is_left_as_it_is(record):
    assert envelopes.for_model(record) is record


def test_shared_parts_and_cycles_are_walked_once():
    shared = [IMAGE]
    for _ in range(15):
        shared = [shared] * 20
    shared.append(shared)
    part = envelopes.for_model({"all": shared})["all"]
    while isinstance(part, list):
        part = part[0]
    assert part == "[image: image/png]"
