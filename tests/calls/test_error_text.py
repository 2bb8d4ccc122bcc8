"""Who may read an error's words: the model and the journal get no credential, and an end user no raw error."""

import pytest
from sqlalchemy import create_engine, text

from saga import Call, Coordinator, Rejected, effect
from saga.effects.outcomes import describe

from .service import both_stores

TOKEN = "T01/B02/x7Qd2LmN8pRs4TvW9yZa1bCe"


@pytest.mark.parametrize(
    ("cause", "said"),
    [
        (OSError("502 for url 'https://h.example/hooks/abc'"), "OSError: 502 for url 'https://h.example/***'"),
        (
            OSError("404 for url: https://me:pw@h.example:81/a?sig=b"),
            "OSError: 404 for url: https://***@h.example:81/***",
        ),
        (OSError("Max retries with url: /hooks/abc (refused)"), "OSError: Max retries with url: /*** (refused)"),
        (OSError("(no table)\n[SQL: INSERT ...]\n[parameters: ('fraud',)]"), "OSError: (no table)"),
        (OSError("Illegal header value b'abc\\n'"), "OSError: Illegal header value b'***'"),
        (OSError("sent Authorization: Bearer a:b"), "OSError: sent Authorization: Bearer ***"),
        (Rejected(f"it got 404 from https://h.example/{TOKEN}"), "it got 404 from https://h.example/***"),
        (Rejected("see https://shop.example/help/returns"), "see https://shop.example/help/returns"),
    ],
)
def test_what_is_kept_of_an_error(cause, said):
    assert describe(cause) == said


@both_stores
@pytest.mark.parametrize(
    ("cents", "shown", "told"),
    [
        (900, "", "small"),
        (-1, "", "a bug"),
        (0, " (Nothing to refund)", "Nothing to refund"),
        (7, " (Too late)", "late"),
    ],
)
def test_an_end_user_sees_only_words_that_the_application_chose(url, cents, shown, told):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE refunds (cents int CONSTRAINT small CHECK (cents < 100), note text)"))

    @effect(transactional=True, refuses=ValueError)
    def refund(call: Call, cents: int) -> None:
        if cents < 100:
            raise {-1: RuntimeError("a bug"), 0: Rejected("Nothing to refund"), 7: ValueError("Too late")}[cents]
        call.connection.execute(text("INSERT INTO refunds VALUES (:c, :n)"), {"c": cents, "n": "suspected fraud"})

    with Coordinator(engine, effects=[refund], background=False) as coordinator, coordinator.turn("chat") as turn:
        turn.invoke("refund", {"cents": cents}, "1")
        assert told in turn.finish("Refunded.").feedback
        assert turn.finish("Refunded.").text == f"This did not go through:\n- refund: not done{shown}"
    engine.dispose()
