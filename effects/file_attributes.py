"""What a file has besides its content: its owner, group, mode, access list and other extended attributes."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from pathlib import Path
from typing import NamedTuple

_DEFAULT_LIST = "system.posix_acl_default"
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


def stop_inheritance(folder: Path) -> None:
    """Make a folder private. What is then made in it shows only its maker's user, group and umask."""
    if hasattr(os, "removexattr"):
        with contextlib.suppress(OSError):  # it has none
            os.removexattr(folder, _DEFAULT_LIST)
    with contextlib.suppress(PermissionError):  # a file system without modes
        folder.chmod(0o700)


def make_as(maker: os.stat_result, new: int, folder: int) -> None:
    """Leave a file or folder, just made in `folder`, as it would be had the maker of a plain folder made it."""
    status = os.fstat(new)
    if _acts_for(maker):
        os.fchown(new, maker.st_uid, -1 if os.fstat(folder).st_mode & stat.S_ISGID else maker.st_gid)
    mode = (status.st_mode & stat.S_ISGID) | (maker.st_mode & (0o777 if stat.S_ISDIR(status.st_mode) else 0o666))
    if mode != stat.S_IMODE(status.st_mode) and not _has_default_list(folder):  # which takes the place of the umask
        os.fchmod(new, mode)


def write_as(writer: os.stat_result, file: int) -> None:
    """Clear the bits that another user's write would, and that root's does not."""
    mode = stat.S_IMODE(os.fstat(file).st_mode)
    if _acts_for(writer):
        os.fchmod(file, mode & ~(stat.S_ISUID | (stat.S_ISGID if mode & stat.S_IXGRP else 0)))


def _acts_for(user: os.stat_result) -> bool:
    return os.geteuid() == 0 and user.st_uid != 0


def _has_default_list(folder: int) -> bool:
    if not hasattr(os, "listxattr"):
        return False
    try:
        return _DEFAULT_LIST in os.listxattr(f"/proc/self/fd/{folder}")  # an O_PATH handle cannot be asked directly
    except OSError as error:
        return error.errno != errno.ENOTSUP  # in doubt, the mode that the kernel gave stays
