"""Time zones as JSON, by name and with their rules: those of `datetime`, `zoneinfo`, dateutil, pytz and pydantic."""

from __future__ import annotations

from datetime import datetime, time, timedelta, timezone, tzinfo
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

from pydantic import TypeAdapter
from pydantic_core import TzInfo

from . import classes

Moment = TypeVar("Moment", datetime, time)

_DATEUTIL = {"tzutc": (), "tzlocal": (), "tzstr": ("_s",), "tzoffset": ("_name", "_offset")}


def describe(zone: Any) -> list[Any]:
    """What `build` makes the zone from. For a zone of an unknown class this is a guess, which the caller checks."""
    kind = type(zone)
    library = kind.__module__.partition(".")[0]
    if zone is None:
        return ["naive"]
    if kind is timezone:
        offset, *name = zone.__getinitargs__()
        return ["fixed", offset.total_seconds(), *name]
    if kind is TzInfo:
        return ["pydantic", time(tzinfo=zone).isoformat()]
    if isinstance(zone, ZoneInfo):
        return ["zoneinfo", zone.key] if kind is ZoneInfo else ["class", classes.name_of(kind), zone.key]
    if library == "pytz":
        return ["pytz", zone.zone, repr(zone)] if zone.zone else ["pytz", zone._minutes]
    if library == "dateutil" and kind.__name__ in _DATEUTIL:
        parts = (getattr(zone, name) for name in _DATEUTIL[kind.__name__])
        return ["dateutil", kind.__name__, *(it.total_seconds() if isinstance(it, timedelta) else it for it in parts)]
    if library == "dateutil" and kind.__name__ == "tzfile":
        return ["dateutil", "gettz", zone._filename.rpartition("zoneinfo/")[2]]
    arguments = zone.__getinitargs__() if hasattr(zone, "__getinitargs__") else ()
    return ["class", classes.name_of(kind), *(it for it in arguments if isinstance(it, str | int | None))]


def build(described: list[Any]) -> Any:
    """`__import__`, unlike `import_module`, gives a workflow in Temporal's sandbox the library that the worker has."""
    match described:
        case ["naive"]:
            return None
        case ["fixed", seconds, *name]:
            return timezone(timedelta(seconds=seconds), *name)
        case ["pydantic", text]:
            return TypeAdapter(time).validate_python(text).tzinfo
        case ["zoneinfo", str(key)]:
            return ZoneInfo(key)
        case ["pytz", int(minutes)]:
            return __import__("pytz").FixedOffset(minutes)
        case ["pytz", str(key), variant]:  # pytz has an object for each offset that a zone has had
            zone = __import__("pytz").timezone(key)
            return next((it for it in getattr(zone, "_tzinfos", {}).values() if repr(it) == variant), zone)
        case ["dateutil", maker, *arguments] if maker == "gettz" or maker in _DATEUTIL:
            if (zone := getattr(__import__("dateutil.tz").tz, maker)(*arguments)) is not None:
                return zone
        case ["class", name, *arguments] if issubclass(kind := classes.find(name), tzinfo):
            return kind(*arguments)
    raise ValueError(f"the time zone {described} is not known here")


def in_zone(moment: Moment, zone: tzinfo | None) -> Moment:
    """The same reading of the clock, in `zone`. If its rules now give another offset, the same instant."""
    if not isinstance(moment, datetime) or zone is None or moment.tzinfo is None:
        return moment.replace(tzinfo=zone)
    for fold in (0, 1):
        if (local := moment.replace(tzinfo=zone, fold=fold)).utcoffset() == moment.utcoffset():
            return local
    return moment.astimezone(zone)
