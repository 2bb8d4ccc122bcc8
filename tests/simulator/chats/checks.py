"""What turns promise, judged by the ledger against what the model and its user were told."""

import re

from saga._engine.core.loading import view

from .. import isolation
from ..callers import Notes
from ..policies import checks
from . import model

_LONGEST_POLL = 60.0  # seconds for which a worker may hold a saga that it is probing


class Checks(checks.Checks):
    def __init__(self, world):
        super().__init__(world)
        self.counted_on = {}  # by key: the asks that the model was told are done or staged, and has not taken back
        self.refused = {}  # by key: those that it was told had failed
        self.withdrawn = set()
        self.given_up = set()  # (chat, effect), where the model said to go on without it
        self.said_not_done = set()  # tags
        self._owned_since = {}  # by saga and epoch

    def _landed(self, tag):
        return [it for it in self.ledger.values() if it.kind == "do" and it.landings and it.tag == tag]

    def stands(self, tag):
        return any(record.tag == tag for record in self.service.standing())

    def _whole(self, record):
        return record.fate == "done" and (not record.spec.confirm or self.service.landed(f"{record.key}-confirm"))

    def _in_place(self, tag):
        return any(record.tag == tag and self._whole(record) for record in self.service.standing())

    # As the model is told things.

    def on_result(self, ask, result):
        key = result.operation and result.operation.key
        if result.state == "confirmed":
            self.on_value(ask.tag, result.value)
        if key and result.state in ("confirmed", "staged"):
            self.counted_on[key] = ask
        elif key and result.state in ("failed", "discarded"):
            self.on_failure(key)
            self.refused[key] = ask
        self.world.tally["repeat answered from its first call"] += "repeats an earlier call" in result.text

    def on_news(self, effect, tag, words):
        self.world.tally["news"] += 1
        self._true(f"{tag} is {words!r}", words, self._landed(tag))
        if model.meaning(words) == "not done":
            self.said_not_done.add(tag)
        if "Result: " in words:
            self.on_value(tag, re.search(r"result of \S+", words)[0])

    def _true(self, said, words, landed):
        meant = model.meaning(words)
        if words.startswith("done"):
            self.require(any(it.fate == "done" for it in landed), "told", f"{said}, and has not happened")
        elif meant == "undone":
            undone = any(self.service.landed(f"{it.key}-undo") or it.key in self.waived for it in landed)
            self.require(undone, "told", f"{said}, and was not")

    def on_withdrawn(self, key):
        self.world.tally["call withdrawn"] += 1
        self.withdrawn.add(key)
        self.require(key not in self.sent, "withdrawn", f"{key} is said to be withdrawn, and was sent", always=True)

    def on_reworded(self, ask, result):
        """One that the service has since queued is no longer unknown."""
        went = result.operation is not None and result.state != "failed"
        self.world.tally["reworded call refused"] += not went
        for record in self._landed(ask.tag) if went else ():
            doubled = self.stands(ask.tag) and not record.queued
            self.require(not doubled, "reworded", f"{record.key} was said to be unknown, and went again in other words")

    # As the user is shown things.

    def on_streamed(self, memory):
        self.world.tally["text streamed"] += 1
        for tag in (tag for tag in memory.asked if memory.told[tag] in ("staged", "unknown", "open")):
            self.require(self._landed(tag), "gate", f"text was streamed while {tag} had not happened")

    def on_answer(self, chat, answer, claims):
        kind = "sent back" if answer.feedback else "withheld" if answer.withheld else "released"
        self.world.tally[f"answer {kind}{' with a statement' if kind == 'released' and answer.statement else ''}"] += 1
        for effect, words in model.stated_in(answer.statement):
            landed = [it for it in self.ledger.values() if it.spec.name == effect and it.kind == "do" and it.landings]
            self._true(f"{effect} is stated as {words!r}", words, landed)
        if kind != "released":
            return
        for tag in chat.memory.asked:
            if answer.statement is None or chat.memory.told[tag] == "done":
                self.require(self._in_place(tag), "gate", f"an answer passed, and {tag} is not in place")
        for effect in claims:
            self.world.tally["claim that passed"] += 1
            standing = (it for it in self.service.standing() if it.spec.name == effect and self._whole(it))
            true = any(it.spec.keyed or self.world.callers[it.saga] is chat for it in standing)
            self.require(true, "gate", f"an answer passed that claims {effect}, which is not done")

    # As the service and the journal see things.

    def on_send(self, record, call):
        self.require(record.key not in self.withdrawn, "withdrawn", f"{record.key} was sent", always=True)
        super().on_send(record, call)

    def on_write(self, write):
        """A model may not know of a call that was cut off, so the journal is asked what else its plan holds."""
        self._owned_since.setdefault((write.id, write.epoch), self.world.clock.now)
        if write.id not in self.wanted and '"e":"commit_requested"' in (write.events or ""):
            ops = view(self.world.store.load(write.id)).ops
            kept = (op for op in ops if op.key in self.counted_on or not (op.read_only or op.void))
            self.wanted[write.id] = {op.args["tag"]: self.world.specs[op.effect] for op in kept}
            self.notes[write.id] = Notes()
        super().on_write(write)

    def at_rest(self, sagas, receipts):
        for receipt in (it for it in receipts if it.state == "committed"):
            self._not_half_a_plan(receipt)
        never = {it.args["tag"] for r in receipts for it in r.operations if not self.service.landed(it.key)}
        for tag in sorted(self.said_not_done - never):
            self.require(False, "told", f"{tag} was said not to be done, and was")
        for chat in self.world.chats:
            self.require(chat.over, "progress", f"a turn of {chat.id} never ends", always=True)
        now = self.world.clock.now
        for process in self.world.processes:
            for saga in (execution.saga for execution in process.live.values()):
                held = now - self._owned_since.get((saga.id, saga.epoch), now)
                self.require(held < _LONGEST_POLL, "lease", f"{process.name} keeps {saga.id}", always=True)
        super().at_rest(sagas, receipts)

    def _not_half_a_plan(self, receipt):
        """A plan commits without a call that failed only if the model called that effect again, or gave it up."""
        chat = self.world.callers[receipt.id]
        for n, entry in enumerate(receipt.operations):
            given_up = (chat.id, entry.effect) in self.given_up or entry.key in self.waived
            if entry.key in self.refused and entry.state == "failed" and not given_up:
                again = (it for it in receipt.operations[n:] if it.effect == entry.effect)
                made_up = any(it.state != "failed" or it.key in self.waived for it in again)  # waived: by a person
                self.require(made_up, "half a plan", f"{receipt.id} is committed, though {entry.key} failed")


class Isolation(isolation.Isolation):
    def _open_world_is_last(self, *_):
        """That needs a plan that is known beforehand. Plain schedules judge it."""
