"""Placeholders and symbols, against PyTorch's tensors and Python's integers."""

import operator
import random

import pytest
import torch

from fp8kit.runtime.placeholders import Buffer, placeholder
from fp8kit.runtime.symbols import Formulas, Symbol, Unreplayable


def random_view(rng, shape):
    """A function that views a tensor of this shape."""
    order, axis = rng.sample(range(len(shape)), len(shape)), rng.randrange(len(shape) or 1)
    factors = [n for size in shape for n in {4: [2, 2], 6: [2, 3]}.get(size, [size])] + [1]
    cuts = sorted(rng.choices(range(len(factors) + 1), k=rng.randrange(3)))
    regrouped = [
        torch.Size(factors[a:b]).numel() for a, b in zip([0, *cuts], [*cuts, None], strict=True)
    ]
    wider = [2] * rng.randrange(2) + [rng.choice([-1, 3 if n == 1 else n]) for n in shape]
    before, end = (slice(None),) * axis, rng.randint(1, 7)
    views = [
        lambda x: x.reshape(regrouped),
        lambda x: x.reshape(-1, *regrouped[1:]),
        lambda x: x.expand(wider),
        lambda x: x[..., None],
        lambda x: x.contiguous(),
    ]
    if shape:
        views += [
            lambda x: x.permute(order),
            lambda x: x[(*before, None)],
            lambda x: x[(*before, shape[axis] - 1)],
            lambda x: x[(*before, slice(shape[axis] // 2, None))],
            lambda x: x[..., :end],
        ]
    return rng.choice(views)


def test_views_have_the_layouts_that_pytorch_gives(monkeypatch):
    monkeypatch.setattr("fp8kit.runtime.placeholders.step", lambda *_: None)
    rng = random.Random(0)
    for _ in range(1500):
        real = torch.empty([rng.choice([1, 2, 4, 5, 6]) for _ in range(rng.randrange(4))])
        fake = placeholder(Buffer(), real.shape, real.stride(), real.dtype, real.device)
        for _ in range(4):
            view = random_view(rng, tuple(real.shape))
            real, fake = view(real), view(fake)
            assert (fake.shape, fake.stride()) == (real.shape, real.stride())
            assert fake.storage_offset() == real.storage_offset()
            assert fake.is_contiguous() == real.is_contiguous()


@pytest.mark.parametrize(
    "use",
    [torch.sum, lambda x: x + 1, lambda x: x.item(), lambda x: x.zero_(), lambda x: x[x], repr],
)
def test_anything_else_cannot_be_replayed(use):
    with pytest.raises(Unreplayable):
        use(placeholder(Buffer(), (4,), (1,), torch.float32, torch.device("cpu")))


def random_program(rng):
    operators = [operator.add, operator.sub, operator.mul, operator.or_, min, max]
    operators += [lambda a, b: a // (b or 1), lambda a, b: a % (b or 3), lambda a, b: -a]
    operators += [lambda a, b: a if a == b else 2, lambda a, b: [3, 5][a % 2] + (b > a)]
    steps = [(rng.choice(operators), rng.randrange(i), rng.randrange(i)) for i in range(5, 11)]

    def program(m, n):
        values = [m, n, 0, 1, 16]
        for apply, left, right in steps:
            values.append(apply(values[left], values[right]))
        return values

    return program


def test_formulas_are_right_wherever_their_conditions_hold():
    rng, served = random.Random(0), 0
    for _ in range(300):
        program, formulas = random_program(rng), Formulas()
        sizes = rng.randrange(20), rng.randrange(20)
        results = program(
            *(Symbol(formulas, *each, True) for each in zip("mn", sizes, strict=True))
        )
        lines = [*formulas.fixed, *formulas.statements, f"return {results}"]
        exec("def bind(m, n):\n " + "\n ".join(lines), names := {})
        assert names["bind"](*sizes) == program(*sizes)
        for other in ((rng.randrange(20), rng.choice([sizes[1], 7])) for _ in range(20)):
            served += (found := names["bind"](*other)) is not None
            assert found in (None, program(*other))
    assert served > 1500
