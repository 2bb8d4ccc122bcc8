"""What turns promise, judged by the ledger against what the model and its user were told."""

import re
from collections import Counter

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
        self.botched = []  # (saga, ask), for the calls that it got wrong
        self.unwanted, self.withdrawn = set(), set()  # keys that it asked to withdraw, and was told it had
        self.given_up = []  # (turn, effect), where the model said to go on without it
        self.said_not_done = set()  # tags
        self.changes_of_mind = Counter()  # by tag: how often it was asked for again, with another write staged between
        self.to_be_last = []  # for each of those: its key, and that of the write between
        self.rewordings = []  # for each that went through: its key, and those of the calls that it may repeat
        self.called_off = set()  # sagas in which a sub-agent raised
        self.told_alone = set()  # keys of writes that stand alone, and were said to be done
        self.answered, self.answered_before = set(), set()  # keys that a call was answered by, and more than one
        self.resolved = set()  # keys of which a person has said what the ledger has
        self._owned_since = {}  # by saga and epoch

    def _writes(self, **fields):
        sent = (it for it in self.ledger.values() if it.kind == "do")
        return [it for it in sent if all(getattr(it, name) == value for name, value in fields.items())]

    def _landed(self, tag):
        return [it for it in self._writes(tag=tag) if it.landings]

    def stands(self, tag):
        return any(record.tag == tag for record in self.service.standing())

    def _whole(self, record):
        return record.fate == "done" and (not record.spec.confirm or self.service.landed(f"{record.key}-confirm"))

    def _in_place(self, tag):
        return any(record.tag == tag and self._whole(record) for record in self.service.standing())

    def open_plans(self, chat):
        """The sagas of its turn that nobody has asked to commit."""
        ours = (id for id, state in self.world.states.items() if id.startswith(chat.prefix) and state == "open")
        return [id for id in ours if id not in self.wanted]

    # As the model calls, and is told things.

    def on_call(self, chat, ask, *, is_a_replay):
        """If it is a change of mind, the keys of its staged twin and of the same effect's call that came between."""
        memory = chat.memory
        if is_a_replay or ask.spec.keyed or memory.told.get(ask.tag) not in ("staged", "lost"):
            return None
        since = memory.order[memory.order.index(ask.tag) :] if ask.tag in memory.order else memory.order
        self.changes_of_mind[ask.tag] += chat.atomic and any(tag != ask.tag for tag in since)
        last = memory.asked.get(since[-1]) if since else None
        if not (last and last.tag != ask.tag and (last.spec, last.resources) == (ask.spec, ask.resources)):
            return None
        both_staged = all(memory.told[it.tag] == "staged" and it.tag in memory.staged for it in (ask, last))
        if not both_staged or ask.spec.commutes or not chat.is_seen_to_know(ask):
            return None
        keys = memory.keys[ask.tag], memory.keys[last.tag]
        is_open = any(all(key.startswith(f"{self._uids[id]}-") for key in keys) for id in self.open_plans(chat))
        twin, between = (int(key.rpartition("-")[2]) for key in keys)
        return keys if is_open and twin < between else None  # a plan that is made again may have it last already

    def on_result(self, chat, ask, result, change_of_mind):
        key = result.operation and result.operation.key
        if key in self.answered:
            self.answered_before.add(key)
        self.answered.add(key)
        if result.state == "confirmed":
            self.on_value(ask.tag, result.value)
        if key and result.state in ("confirmed", "staged"):
            self.counted_on[key] = ask
        elif key and result.state in ("failed", "discarded"):
            self.on_failure(key)
            self.refused[key] = ask
        if change_of_mind and result.state == "staged":
            self.world.tally["staged A, B, A"] += 1
            self.to_be_last.append((key, change_of_mind[1]))
            is_a_second = key != change_of_mind[0] and key.split("-")[0] == change_of_mind[0].split("-")[0]
            says_so = "second, separate call" in result.text or "repeats an earlier call" in result.text
            self.require(says_so or not is_a_second, "second call", f"{key} is not said to be a second call")
        if not chat.atomic and key:
            self._stands_alone(ask, key, result)
        self.world.tally["repeat answered from its first call"] += "repeats an earlier call" in result.text

    def _stands_alone(self, ask, key, result):
        if result.state == "confirmed" and "This is reserved" not in result.text:
            self.told_alone.add(key)
        policy = self.world.policy
        may_wait = ask.spec.approval or policy.checks or ask.spec.name in policy.predicates or ask.spec.keyed
        waits = result.state == "staged" and not (may_wait or self.service.readings or self.world.faults.may_lapse)
        self.require(not waits, "alone", f"{key} stands alone, and was staged")

    def on_botched(self, chat, ask):
        self.botched += [(id, ask) for id in self.open_plans(chat)]

    def on_giving_up(self, chat, ask):
        self.given_up.append((chat.prefix, ask.spec.name))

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

    def on_withdrawing(self, key):
        self.counted_on.pop(key, None)
        self.unwanted.add(key)

    def on_withdrawn(self, key):
        self.world.tally["call withdrawn"] += 1
        self.withdrawn.add(key)
        self.require(key not in self.sent, "withdrawn", f"{key} is said to be withdrawn, and was sent", always=True)

    def originals(self, chat, ask, when):
        """The keys that a rewording must not double. In its own turn, one that is queued is no longer unknown."""
        keys = {it.key for it in self._writes(tag=ask.tag) if not (it.queued and when == "at once")}
        staged = (key for key, it in self.counted_on.items() if it.tag == ask.tag and key not in self.ledger)
        return keys.union(staged)

    def on_reworded(self, originals, result, when):
        went = result.operation is not None and result.state != "failed"
        self.world.tally[f"call reworded {when}, and refused"] += bool(originals) and not went
        if not went or result.operation.key in self.answered_before:
            return
        self.rewordings.append((result.operation.key, originals, when))
        for record in self.service.standing() if when == "at once" else ():
            doubled = record.key in originals and not record.queued
            self.require(not doubled, "reworded", f"{record.key} was said to be unknown, and went again in other words")

    # As a sub-agent ends.

    def on_sub_answer(self, plans, results, answer):
        self.world.tally["answer of a sub-agent"] += 1
        self.require(answer.feedback is None, "sub-agent", "its answer was sent back")
        for id in plans:
            self.require(id not in self.wanted, "sub-agent", f"its answer committed {id}")
        stated = {effect for effect, _ in model.stated_in(answer.text)}
        for ask, result in results:
            is_hidden = result.state not in ("confirmed", "staged") and ask.spec.name not in stated
            self.require(not is_hidden, "sub-agent", f"{ask.tag} is {result.state}, and its answer does not say so")

    def on_sub_agent_raised(self, plans):
        self.world.tally["sub-agent that raised"] += 1
        self.world.tally["sub-agent that raised after a write"] += bool(plans)
        self.called_off.update(plans)

    # As the user is shown things.

    def on_streamed(self, memory):
        self.world.tally["text streamed"] += 1
        for tag in (tag for tag in memory.asked if memory.told[tag] in ("staged", "unknown", "open", "not done")):
            self.require(self._landed(tag), "gate", f"text was streamed while {tag} had not happened")

    def on_answer(self, chat, answer, claims):
        kind = "sent back" if answer.feedback else "withheld" if answer.withheld else "released"
        self.world.tally[f"answer {kind}{' with a statement' if kind == 'released' and answer.statement else ''}"] += 1
        for effect, words in model.stated_in(answer.statement):
            landed = [it for it in self._writes() if it.spec.name == effect and it.landings]
            self._true(f"{effect} is stated as {words!r}", words, landed)
        for fact in (it for it in answer.facts if it.state == "confirmed"):
            self.require(
                self._landed(fact.args["tag"]), "told", f"{fact.key} is a confirmed fact, and has not happened"
            )
        if kind == "released":
            self._may_pass(chat, answer, claims)
        elif kind == "sent back" and not chat.atomic:
            for _, tag, words in model.news_in(answer.feedback):
                knew = chat.memory.keys.get(tag) in self.told_alone and tag in chat.memory.asked
                is_idle = knew and chat.memory.told[tag] == "done" == model.meaning(words) and not self._faulted
                self.require(not is_idle, "alone", f"the model was asked again, to be told of {tag} once more")

    @property
    def _faulted(self):
        return any(
            self.world.tally[name]
            for name in (*self.world.faults.left, "turn run again from a checkpoint", "sub-agent that raised")
        )

    def _may_pass(self, chat, answer, claims):
        memory = chat.memory
        for tag, ask in memory.asked.items():
            if answer.statement is None or memory.told[tag] == "done":
                self.require(self._in_place(tag), "gate", f"an answer passed, and {tag} is not in place")
            elif not self._in_place(tag):
                self.require(self._made_up_for(chat, ask), "gate", f"an answer passed, with nothing in place of {tag}")
        for ask in memory.withdrew if answer.statement is None else ():
            replaced = any(it.spec is ask.spec and self._in_place(it.tag) for it in self._others_of(chat))
            self.require(replaced, "gate", f"an answer passed as it was, though {ask.tag} was withdrawn")
        for effect in claims:
            self.world.tally["claim that passed"] += 1
            standing = (it for it in self.service.standing() if it.spec.name == effect and self._whole(it))
            true = any(it.spec.keyed or self.world.callers[it.saga] is chat for it in standing)
            self.require(true, "gate", f"an answer passed that claims {effect}, which is not done")

    def _others_of(self, chat):
        """The asks that were made in its turn, in this run or one that it has forgotten."""
        sent = (it for it in self._writes() if it.saga.startswith(chat.prefix))
        specs = self.world.specs
        return [
            *chat.memory.asked.values(),
            *(model.Ask(specs[it.spec.name], it.tag, it.args["resources"]) for it in sent),
        ]

    def _made_up_for(self, chat, ask):
        """Beside its statement, an answer can stand on another call of the effect. Alone, that must be a correction."""
        done = [it for it in self._others_of(chat) if it.spec is ask.spec and self._in_place(it.tag)]
        return any(chat.atomic or ask.is_about(it.tag, it.resources) or ask.tag in chat.memory.unsure for it in done)

    # As the service and the journal see things.

    def on_send(self, record, call):
        self.require(record.key not in self.withdrawn, "withdrawn", f"{record.key} was sent", always=True)
        undoes_a_done = record.key.removesuffix("-undo") in self.told_alone and record.kind == "undo"
        self.require(not undoes_a_done, "alone", f"{record.key} undoes a write that stood alone")
        if record.kind == "do" and not self.world.callers[record.saga].atomic:
            self.require(not self._others(record), "alone", f"{record.key} shares its saga with another write")
            checked = record.released or not self._binding(record.saga)
            self.require(checked, "checks", f"{record.key} stands alone, and went out before its checks")
        if record.released and record.open_world and call.attempt == 1:
            for refused in (it for it in self._refused_for_good(record.saga) if not it.open_world):
                self.world.tally["release sent after a refusal was given up"] += 1
                chat = f"turn:{self.world.callers[record.saga].id}/"
                given_up = any(turn.startswith(chat) and it == refused.spec.name for turn, it in self.given_up)
                text = f"{record.key} was seen, though {refused.key} was refused"
                self.require(given_up or refused.key in self.waived, "refused for good", text)
        super().on_send(record, call)

    def _refused_for_good(self, id):
        if not self.world.isolation._past_return(id):
            return []
        return [
            it for it in self._writes(saga=id, released=True, fate="rejected") if it.decided <= self.world.clock.now
        ]

    def on_write(self, write):
        """A model may not know of a call that was cut off, so the journal is asked what else its plan holds."""
        self._owned_since.setdefault((write.id, write.epoch), self.world.clock.now)
        if write.id not in self.wanted and '"e":"commit_requested"' in (write.events or ""):
            ops = view(self.world.store.load(write.id)).ops
            kept = (op for op in ops if op.key in self.counted_on or not (op.read_only or op.void))
            self.wanted[write.id] = {op.args["tag"]: self.world.specs[op.effect] for op in kept}
            self.notes[write.id] = Notes()
        super().on_write(write)

    # Once nothing moves any more.

    def at_rest(self, sagas, receipts):
        for receipt in (it for it in receipts if it.state == "committed"):
            self.require(receipt.id not in self.called_off, "sub-agent", f"{receipt.id} is committed, though it raised")
            self._not_half_a_plan(receipt)
            self._let_go(receipt)
        for saga in sagas:
            self._needs_no_person(saga)
        never = {it.args["tag"] for r in receipts for it in r.operations if not self.service.landed(it.key)}
        for tag in sorted(self.said_not_done - never):
            self.require(False, "told", f"{tag} was said not to be done, and was")
        standing = [it.key for it in self.world.isolation.landings if it in self.service.standing()]
        for key, originals, when in self.rewordings:
            doubled = key in standing and originals.intersection(standing)
            self.require(not doubled, "reworded", f"{key} was reworded {when}, and did again what {doubled} did")
        for key, between in self.to_be_last:
            if key in standing and between in standing and key.split("-")[0] == between.split("-")[0]:
                is_last = standing.index(key) > standing.index(between)
                self.require(is_last, "change of mind", f"{between} landed after {key}, which was asked for last")
        for chat in self.world.chats:
            self.require(chat.over, "progress", f"a turn of {chat.id} never ends", always=True)
        now = self.world.clock.now
        for process in self.world.processes:
            for saga in (execution.saga for execution in process.live.values()):
                held = now - self._owned_since.get((saga.id, saga.epoch), now)
                self.require(held < _LONGEST_POLL, "lease", f"{process.name} keeps {saga.id}", always=True)
        super().at_rest(sagas, receipts)

    def _lost_for_good(self, receipt):
        """The keys of its refused releases, and of those that a probe or a person found the service not to have."""
        if not self.world.isolation._past_return(receipt.id):
            return set()
        dropped = {it.key for it in self._writes(saga=receipt.id, released=True, fate="dropped")}
        known = dropped | self.resolved | {it.key for it in self._refused_for_good(receipt.id)}
        return {it.key for it in receipt.operations if it.key in known and not self.service.landed(it.key)}

    def _let_go(self, receipt):
        """A plan commits without what was withdrawn, or was refused past the point of no return, or waited on that."""
        refused = self._lost_for_good(receipt)
        self.world.tally["saga committed without a refused release"] += bool(refused - self.waived)
        for entry in receipt.operations:
            dropped = entry.state == "discarded" and (entry.key in self.unwanted or refused)
            has_a_twin = any(it.landings for it in self._writes(saga=receipt.id, tag=entry.args["tag"]))
            if (dropped or entry.key in refused) and not has_a_twin:
                self.wanted[receipt.id].pop(entry.args["tag"], None)

    def _needs_no_person(self, saga):
        """Unless a hold, or a call that was tried, is left waiting behind the refusal."""
        refused = {it.key for it in self._refused_for_good(saga.id)}
        flagged = [
            leg for leg in saga.flags if leg.key in refused and (leg.state, leg.failure) == ("failed", "rejected")
        ]
        begun = [op for op in saga.ops if (op.do.attempts or op.joined) and not (op.read_only or op.key in refused)]
        if all(self._in_place(op.args["tag"]) for op in begun) and not saga.disputes:
            for leg in flagged:
                self.require(False, "refused for good", f"{leg.key} was refused for good, and waits for a person")

    def _not_half_a_plan(self, receipt):
        """A plan commits without a call that failed only if a later call corrects it, or the model gave it up."""
        writes = [it for it in receipt.operations if not it.read_only]
        for_good = self._lost_for_good(receipt)
        missing = [(ask, writes) for id, ask in self.botched if id == receipt.id]
        for n, entry in enumerate(writes):
            if entry.key in self.refused and entry.state == "failed" and entry.key not in for_good | self.waived:
                missing.append((self.refused[entry.key], writes[n + 1 :]))
        plan = [it for it in writes if it.state == "confirmed"]
        for ask, later in missing if plan else ():
            spec = ask.spec
            again = [it for it in later if it.effect == spec.name and it.key not in self.withdrawn]
            again = [it for it in again if it.state != "failed" or it.key in self.waived | for_good]
            corrected = any(ask.is_about(it.args["tag"], it.args["resources"]) for it in again)
            replaced = not (spec.writes or spec.keyed) and all(it in again for it in plan)
            given_up = any(receipt.id.startswith(turn) and it == spec.name for turn, it in self.given_up)
            self.world.tally["plan committed with a correction"] += corrected
            text = f"{receipt.id} is committed, though {ask.tag} failed"
            self.require(corrected or replaced or given_up, "half a plan", text)


class Isolation(isolation.Isolation):
    def _open_world_is_last(self, *_):
        """That needs a plan that is known beforehand. Plain schedules judge it."""
