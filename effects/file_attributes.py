"""What a file has besides its content: its owner, group, mode, access list and other extended attributes."""

from __future__ import annotations

import errno
import os
import stat
from typing import NamedTuple

_OF_THE_CONTENT = ("security.ima", "security.evm")  # hashes, which the kernel keeps


class _Attributes(NamedTuple):
    owner: int
    group: int
    mode: int
    extended: dict[str, bytes]  # on Linux the access list is one of these


def _read(file: int) -> _Attributes:
    try:
        names = os.listxattr(file)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        names = []
    status = os.fstat(file)
    extended = {name: os.getxattr(file, name) for name in names if name not in _OF_THE_CONTENT}
    return _Attributes(status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode), extended)


def copy(source: int, target: int) -> bool:
    """Whether `target` now has exactly those of `source`. It takes root to give a file to someone else."""
    if not hasattr(os, "listxattr"):  # as on macOS, where Python cannot see an access list
        return False
    try:
        wanted, own = _read(source), _read(target)
        if (wanted.owner, wanted.group) != (own.owner, own.group):
            os.fchown(target, wanted.owner, wanted.group)
        for name in own.extended.keys() - wanted.extended.keys():
            os.removexattr(target, name)
        for name in sorted(wanted.extended, reverse=True):  # `user.` first: the access list may forbid writing those
            if wanted.extended[name] != own.extended.get(name):
                os.setxattr(target, name, wanted.extended[name])
        os.fchmod(target, wanted.mode)
        return _read(target) == wanted  # chmod may drop a setgid bit without an error
    except OSError:
        return False
