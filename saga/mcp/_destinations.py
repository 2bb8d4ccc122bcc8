"""Which server a call was made on. Tools of one name can be on several, and any process may take a saga over."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._config import variables_in
from ._format import Server

_MARKS = "mcp_servers"  # in the context of a saga that release 0.1.0 began, whose calls have no destination
_LAUNCH = {"command", "args", "env", "cwd", "url", "headers"}
# Variables that change while the server stays the same: credentials, and the settings of a machine.
_NO_ADDRESS = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|PROXY|LOG_?LEVEL|^TMP|^(PYTHON|NODE_)?PATH$", re.I)
_LOGIN = re.compile(r"(?<=://)[^/@]*@")
_OWN_DATABASE = "Carry it on with that file, and give each file a database of its own"


def _digest(text: str | Path) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


class Destination:
    """A server is the same after its file is edited or moved, but not after both."""

    def __init__(self, name: str, server: Server, source: Path) -> None:
        self._file, self._is_remote = source.resolve(), bool(server.url)
        used = variables_in(server.model_dump_json(include=_LAUNCH - {"command"}))
        addresses = sorted(variable for variable in used if not _NO_ADDRESS.search(variable))
        self.record: dict[str, Any] = {
            "file": str(self._file),
            "server": name,
            "launch": _digest(server.model_dump_json(include=_LAUNCH)),
            "variables": {it: _digest(_LOGIN.sub("", os.environ.get(it, "").strip())) for it in addresses},
        }

    def differs(self, theirs: Mapping[str, Any] | None, context: Mapping[str, Any]) -> str | None:
        """Why a journaled call is not for this server."""
        ours = self.record
        if theirs is None:
            is_ours = _MARKS not in context or {_digest(self._file), ours["launch"]}.intersection(context[_MARKS])
            return None if is_ours else f"it is for the server of another contract file. {_OWN_DATABASE}"
        if not self._is_declared_as(theirs):
            where = "this contract file, as it was" if theirs["file"] == ours["file"] else "another contract file"
            return f"it is for the server {theirs['server']} of {where} ({theirs['file']}). {_OWN_DATABASE}"
        for name, digest in theirs["variables"].items():
            if ours["variables"].get(name, digest) != digest:
                return (
                    f"it was made with another value of ${{{name}}}, so it may be for another server. Run with that"
                    " value again or, if the server is the same, rename the variable"
                )
        return None

    def _is_declared_as(self, theirs: Mapping[str, Any]) -> bool:
        file = Path(theirs["file"])
        if theirs["launch"] != self.record["launch"]:
            return file == self._file and bool(theirs["server"] == self.record["server"])
        # A command starts in its file's folder, so a copy of the file in another folder has a server of its own.
        return self._is_remote or file.parent == self._file.parent or not os.path.exists(file)
