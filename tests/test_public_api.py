import pytest

from tests.public_api import PINNED, UPDATE, compare, flat, pinned, surface


@pytest.fixture(scope="module")
def changes():
    return compare(pinned(), flat(surface()))


def test_no_program_written_against_the_released_api_breaks(changes):
    if breaks := changes[0]:
        heading = "Users rely on these. Keep them working:"
        pytest.fail("\n  ".join([heading, *breaks]), pytrace=False)


def test_every_addition_to_the_api_is_pinned(changes):
    if additions := changes[1]:
        heading = f"{PINNED.name} lacks these. If they are meant to be public, run `{UPDATE}`:"
        pytest.fail("\n  ".join([heading, *additions]), pytrace=False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a, b)", "(a, b, c=1)"),
        ("(a, b)", "(a, b=None)"),
        ("(a, *, b=(1, 2), c=2)", "(a, *, c=2, d=0, b=(1, 2))"),
        ("(a, *, b=1)", "(a, b=1, **more)"),
    ],
)
def test_a_change_that_keeps_old_calls_working_is_an_addition(old, new):
    breaks, additions = compare({"f": old}, {"f": new})
    assert (len(breaks), len(additions)) == (0, 1)


@pytest.mark.parametrize(
    "new",
    [
        {},
        {"f": "(b, a, c=(1, 2), *, d=0)"},
        {"f": "(a, renamed, c=(1, 2), *, d=0)"},
        {"f": "(a, b, c=(1, 3), *, d=0)"},
        {"f": "(a, b, c, *, d=0)"},
        {"f": "(a, b, e=0, c=(1, 2), *, d=0)"},
        {"f": "(a, b, *, c=(1, 2), d=0)"},
        {"f": "(a, b, c=(1, 2))"},
        {"f": "(a, b, c=(1, 2), *, d=0, e)"},
        {"f": "(a, b, c=(1, 2), *, d=0)", "f --flag": " = required (int)"},
    ],
)
def test_any_other_change_is_a_break(new):
    breaks, additions = compare({"f": "(a, b, c=(1, 2), *, d=0)"}, new)
    assert (len(breaks), len(additions)) == (1, 0)
