"""What FastAPI tells the client when a saga's commit fails, by where the saga's block is."""

from typing import Annotated

import pytest
from fastapi import Depends, FastAPI
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient

from saga import Aborted, Coordinator, Rejected, Saga, effect


@pytest.fixture
def post(tmp_path):
    """Returns the response's status and body, what was charged, and the saga's state."""
    charged = []

    @effect
    def charge(card: str) -> None:  # it has no undo, so it is sent by the commit
        if card == "declined":
            raise Rejected("the card is declined")
        charged.append(card)

    coordinator = Coordinator(f"sqlite:///{tmp_path / 'saga.db'}", [charge], background=False)
    app = FastAPI(exception_handlers={Aborted: lambda request, error: JSONResponse("refused", 409)})

    async def saga():
        async with coordinator.saga("order") as s:
            yield s

    @app.post("/dependency")
    async def in_a_dependency(card: str, s: Annotated[Saga, Depends(saga)]):
        return (await s.acall(charge, card)).state

    @app.post("/function-scope")
    async def in_a_function_scoped_dependency(card: str, s: Annotated[Saga, Depends(saga, scope="function")]):
        return (await s.acall(charge, card)).state

    @app.post("/handler")
    async def in_the_handler(card: str):
        async with coordinator.saga("order") as s:
            payment = await s.acall(charge, card)
        return payment.state

    def post(path, card):
        response = TestClient(app, raise_server_exceptions=False).post(path, params={"card": card})
        return response.status_code, response.json(), charged, coordinator.receipt("order").state

    with coordinator:
        yield post


def test_a_saga_in_a_yield_dependency_answers_200_and_then_aborts(post):
    assert post("/dependency", "declined") == (200, "staged", [], "aborted")


@pytest.mark.parametrize("path", ["/handler", "/function-scope"])
def test_a_saga_that_ends_before_the_response_can_refuse(post, path):
    assert post(path, "declined") == (409, "refused", [], "aborted")


@pytest.mark.parametrize(("path", "told"), [("/handler", "confirmed"), ("/function-scope", "staged")])
def test_only_the_handler_can_answer_with_what_the_commit_did(post, path, told):
    assert post(path, "visa") == (200, told, ["visa"], "committed")
