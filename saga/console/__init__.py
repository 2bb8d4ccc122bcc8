"""The operators' console, as an ASGI application. It needs the `console` extra."""

from ._app import application

__all__ = ["application"]
