"""Every state change, as data."""

SAGA: dict[str, tuple[str, ...]] = {
    "open": ("committing", "aborting"),
    "committing": ("committed", "aborting"),
    "committed": (),
    "aborting": ("aborted",),
    "aborted": ("aborting",),  # a late success must be undone
}

# An outside call (the effect, its undo or its confirm): state -> what was learned -> next state.
#
#   sent       an attempt is about to leave
#   done       it happened                      partial    some of it happened
#   accepted   the service took it, or claims it under `verify`
#   lost       an attempt ended with no answer
#   void       no attempt so far had any effect
#   rejected   the service's final word: no effect
#   dropped    absent after a reply under `verify`: a false success
#   vanished   absent after `Pending`
#   given_up   it had no effect, and will not be tried again
#   retried    a person asked for another try
#
# What a row does not list leaves the state as it is.
CALL: dict[str, dict[str, str]] = {
    "staged": {"sent": "running", "given_up": "failed"},
    "running": {
        "sent": "running",
        "done": "confirmed",
        "partial": "partial",
        "accepted": "pending",
        "lost": "unknown",
        "rejected": "failed",
        "given_up": "failed",
    },
    "unknown": {
        "sent": "unknown",
        "done": "confirmed",
        "partial": "partial",
        "accepted": "pending",
        "void": "running",
        "rejected": "failed",
    },
    "pending": {
        "done": "confirmed",
        "partial": "partial",
        "rejected": "failed",
        "dropped": "failed",
        "vanished": "unknown",
    },
    "partial": {"done": "confirmed", "retried": "running"},
    "confirmed": {},
    "failed": {"done": "confirmed", "partial": "partial", "accepted": "pending", "retried": "running"},
}

# Late evidence that goes against what was already concluded. It flags the saga.
CONTRADICTIONS: dict[tuple[str, str], str] = {
    ("staged", "done"): "it is reported done, but was never sent",
    ("staged", "partial"): "it is reported partly done, but was never sent",
    ("failed", "done"): "it took effect after it had been recorded as failed",
    ("failed", "partial"): "it partly took effect after it had been recorded as failed",
    ("failed", "accepted"): "the service accepted it after it had been recorded as failed",
    ("confirmed", "rejected"): "it is reported to have no effect, after it had been confirmed",
    ("partial", "rejected"): "it is reported to have no effect, after part of it had happened",
}

OPEN = frozenset({"running", "pending", "unknown"})
LANDED = frozenset({"confirmed", "partial"})
SETTLED = frozenset({"committed", "aborted"})
