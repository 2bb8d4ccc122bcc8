"""Functions that name business keys and resources."""

import enum

import pytest

from saga import effect


def forgetful(id):
    str(id)


async def awaited(id):
    return id


@pytest.mark.parametrize("option", ["key", "writes", "reads"])
@pytest.mark.parametrize(("function", "cure"), [(forgetful, "add the `return`"), (awaited, "plain function")])
def test_one_that_cannot_give_a_name_is_refused(option, function, cure):
    with pytest.raises(ValueError, match=cure):
        effect(lambda id: id, name="pay", **{option: function})


@pytest.mark.parametrize("key", [lambda id: f"k:{id}" if id else None, lambda id: id or None])
def test_one_may_give_no_name_for_some_calls(make, key):
    paid = []
    pay = effect(lambda id: paid.append(id), name="pay", key=key)
    for id in (1, 1, 0, 0):
        with make([pay]).saga():
            pay(id)
    assert paid == [1, 0, 0]


def test_equal_arguments_give_one_key_whatever_their_classes(make):
    plan, paid = enum.Enum("Plan", {"PRO": "pro"}, type=str), []
    pay = effect(lambda plan: paid.append(plan), name="pay", key="plan:{plan}")
    for value in (plan.PRO, "pro"):
        with make([pay]).saga():
            pay(value)
    assert len(paid) == 1 and paid[0] is plan.PRO
