"""The console's routes. Every request passes the guard, and every page is rendered on the server."""

from __future__ import annotations

import re
import weakref
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.resources import files
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from .._access import LOOPBACK
from .._coordinator import Coordinator
from .._engine.core.access import JournalAccess
from .._errors import NotFound
from .._internal import runtime_of
from .._rules.state import uid_of
from .._views import export, history, values
from .._views.actions import BadInput, OperatorActions
from ..effects.outcomes import SagaError, describe
from ..stores import listing
from ..stores.connect import Database, open_store
from ..stores.errors import StoreError
from ..stores.store import Store
from . import _guard, _pages
from ._rendering import templates

Form = Mapping[str, str]

_LARGEST_FORM = 1024 * 1024
_MOST_COUNTED = 1000
_STATIC = {"style.css": "text/css", "icon.svg": "image/svg+xml"}
_STATUSES = ((BadInput, 400), (NotFound, 404), (StoreError, 503), (SagaError, 409))
_ACTIONS: dict[str, Callable[[OperatorActions, str, Form], str]] = {
    "approve": lambda actions, key, form: actions.approve(key),
    "deny": lambda actions, key, form: actions.deny(key),
    "resolve": lambda actions, key, form: actions.resolve(
        key, form.get("outcome", ""), form.get("result", ""), form.get("seen")
    ),
    "retry": lambda actions, key, form: actions.retry(key, form.get("accept_risk") == "yes", form.get("seen")),
    "waive": lambda actions, key, form: actions.waive(key, form.get("seen")),
    "dispute": lambda actions, key, form: actions.dispute(key),
    "abort": lambda actions, uid, form: actions.abort(uid, by_id=False),
}


def application(
    source: Coordinator | Database,
    *,
    token: str,
    hosts: str | Iterable[str] = LOOPBACK,
    schema: str | None = None,
    operator: Callable[[Request], str] | None = None,
) -> ASGIApp:
    """The console, to be served alone or mounted under any prefix. It never creates a journal.

    `source` is a coordinator, or a database with its `schema`. `hosts` are the names by which browsers reach it.
    `operator` names the person behind a request, from your own sign-in; without it, they type their name.
    """
    guard = _guard.Guard(token, hosts)
    if isinstance(source, Coordinator):
        if schema is not None:
            raise ValueError("a coordinator has its own schema: leave out schema=")
        return Console(runtime_of(source), guard, operator)
    store = open_store(source, schema=schema, migrate=False)
    console = Console(JournalAccess(store), guard, operator)
    weakref.finalize(console, store.close)
    return console


def _root(request: Request) -> str:
    prefix = str(request.scope.get("root_path", "")).strip("/")
    return f"/{quote(prefix)}" if prefix else ""


class Console:
    def __init__(
        self,
        access: JournalAccess,
        guard: _guard.Guard,
        operator: Callable[[Request], str] | None = None,
        usual_name: str = "",
    ) -> None:
        self._access, self._guard, self._operator, self._usual_name = access, guard, operator, usual_name
        self._store = access.store
        pages: dict[str, Callable[..., _pages.Page]] = {
            "/": _pages.attention,
            "/approvals": _pages.approvals,
            "/sagas": _pages.sagas,
            "/sagas/{name}": _pages.saga,
        }
        get, post = ["GET"], ["POST"]
        self._router = Router(
            [
                *(Route(path, self._guarded(partial(self._page, it)), methods=get) for path, it in pages.items()),
                Route("/sagas/{name}/trail.jsonl", self._guarded(self._export), methods=get),
                Route("/sagas/{name}/{action}", self._guarded(self._act), methods=post),
                Route("/sign-in", self._guarded(self._sign_in, public=True), methods=post),
                *(Route(f"/{name}", partial(_static, name), methods=get) for name in _STATIC),
                Route("/{rest:path}", self._guarded(_nowhere), methods=get),
            ],
            redirect_slashes=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._guard.knows_host(Request(scope)):
            text = "This console does not answer to that host name. Use localhost, or add the name to hosts=.\n"
            return await PlainTextResponse(text, 421, _guard.HEADERS)(scope, receive, send)
        await self._router(scope, receive, send)

    def _guarded(self, handle: Callable[[Request, Form], Response], *, public: bool = False) -> Callable[..., Any]:
        def respond(request: Request, form: Form) -> Response:
            try:
                return handle(request, form)
            except SagaError as error:
                status = next(status for kind, status in _STATUSES if isinstance(error, kind))
                return self._render(request, "problem.html", {"problem": describe(error)}, status)

        async def endpoint(request: Request) -> Response:
            if self._guard.is_cross_site(request):
                response = self._render(request, "cross_site.html", {}, 403)
            elif request.method == "GET" and "token" in request.query_params:
                response = self._sign_in(request, {"token": request.query_params["token"], "next": _here(request)})
            elif not (public or self._guard.is_signed_in(request)):
                response = self._ask_for_token(request, _here(request) if request.method == "GET" else "/")
            elif (form := await _form(request)) is None:
                response = self._render(request, "problem.html", {"problem": "the form is larger than 1 MiB"}, 413)
            else:
                response = await run_in_threadpool(respond, request, form)
            response.headers.update(_guard.HEADERS)
            return response

        return endpoint

    def _render(self, request: Request, template: str, variables: dict[str, Any], status: int = 200) -> Response:
        def link(**changes: object) -> str:
            return "?" + urlencode({k: v for k, v in {**request.query_params, **changes}.items() if v})

        common = {"root": _root(request), "here": _here(request), "request": request, "link": link}
        return HTMLResponse(templates.get_template(template).render({**common, **variables}), status)

    def _remember(self, request: Request, response: Response, suffix: str, value: str, seconds: int) -> None:
        response.set_cookie(
            self._guard.cookie + suffix,
            value,
            max_age=seconds,
            path=_root(request) or "/",
            secure=request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:"),
            httponly=True,
            samesite="strict",
        )

    def _keep_text(self, request: Request, response: Response, name: str, text: str, seconds: int) -> None:
        sealed = self._guard.seal(name, urlsafe_b64encode(text.encode()).decode().rstrip("="))
        self._remember(request, response, f"_{name}", sealed, seconds)

    def _kept_text(self, request: Request, name: str) -> str:
        text = self._guard.unseal(name, request.cookies.get(f"{self._guard.cookie}_{name}", ""))
        return urlsafe_b64decode(f"{text or ''}==").decode()

    def _ask_for_token(self, request: Request, then: str, *, wrong: bool = False) -> Response:
        response = self._render(request, "sign_in.html", {"then": then, "wrong": wrong}, 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _sign_in(self, request: Request, form: Form) -> Response:
        if not self._guard.is_token(form.get("token", "")):
            return self._ask_for_token(request, form.get("next", "/"), wrong=True)
        response = RedirectResponse(_within(request, form.get("next", "/")), 303)
        self._remember(request, response, "", self._guard.new_session(), _guard.SESSION)
        return response

    def _page(self, page: Callable[..., _pages.Page], request: Request, _: Form) -> Response:
        store = self._existing
        names = [request.path_params["name"]] if page is _pages.saga else []
        template, variables = page(store, request.query_params, *names)
        flagged, notice = listing.count_flagged(store, _MOST_COUNTED), self._kept_text(request, "notice")
        variables |= {
            "flagged": f"{flagged - 1}+" if flagged == _MOST_COUNTED else flagged,
            "now": values.moment(store.now()),
            "notice": notice,
            "name": self._operator(request) if self._operator else self._kept_text(request, "by") or self._usual_name,
            "name_is_fixed": self._operator is not None,
        }
        response = self._render(request, template, variables)
        if notice:
            self._remember(request, response, "_notice", "", 0)
        return response

    def _export(self, request: Request, _: Form) -> Response:
        found, only = history.find(self._existing, request.path_params["name"], by_id=False)
        lines = (f"{values.as_json(record)}\n" for record in export.records(found, only))
        saved_as = {"Content-Disposition": f'attachment; filename="{only.key if only else found.saga.uid}.jsonl"'}
        return StreamingResponse(iter(lambda: "".join(islice(lines, 500)), ""), 200, saved_as, "application/jsonl")

    def _act(self, request: Request, form: Form) -> Response:
        name, action = request.path_params["name"], _ACTIONS.get(request.path_params["action"])
        if action is None:
            return _nowhere(request, form)
        self._existing.prepare()
        actions = OperatorActions(
            self._access, self._operator(request) if self._operator else form.get("by", ""), form.get("why", "")
        )
        notice = action(actions, name, form)
        response = RedirectResponse(_within(request, form.get("next", f"/sagas/{uid_of(name)}")), 303)
        self._keep_text(request, response, "notice", values.clip(notice, 600), 60)
        self._keep_text(request, response, "by", actions.by, _guard.SESSION)
        return response

    @property
    def _existing(self) -> Store:
        if not self._store.ready and self._store.version_if_any() is None:
            raise StoreError("there is no journal at this database yet. Check its URL, or run `saga migrate`")
        return self._store


def _here(request: Request) -> str:
    """This page's address below the prefix, without any token."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", "").rstrip("/"))
    query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
    return f"/{quote(path.lstrip('/'), errors='replace')}{'?' * bool(query)}{query}"


def _within(request: Request, place: str) -> str:
    """Never an address outside the console."""
    ours = re.fullmatch(r"/(?:(?:approvals|sagas)(?:/[\w-]+)?)?(?:\?[\w%=&+.~-]*)?", place, re.ASCII)
    return _root(request) + (place if ours else "/")


async def _form(request: Request) -> Form | None:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_FORM:
            return None
    return dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))


async def _static(name: str, _: Request) -> Response:
    headers = {**_guard.HEADERS, "Cache-Control": "max-age=300"}
    return Response(files(__package__).joinpath(name).read_bytes(), 200, headers, _STATIC[name])


def _nowhere(request: Request, form: Form) -> Response:
    raise NotFound("there is no such page")
