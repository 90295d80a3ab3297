"""Sizes as a recording sees them, so that one recording serves many.

Arithmetic on a `Symbol` is written down as a formula, and each decision taken on one as a
condition. It is no `int`, so nothing can read its value without leaving such a condition.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn


class Unreplayable(Exception):
    """A function has done something that a replay cannot repeat."""


class Formulas:
    """Python statements that work out a call's numbers, or return if a condition fails."""

    def __init__(self) -> None:
        self.fixed: list[str] = []  # of the given sizes; checked first, as they fail most often
        self.statements: dict[str, None] = {}
        self._known: dict[str, Symbol] = {}

    def symbol(self, formula: str, value: int) -> Symbol:
        if formula not in self._known:
            self._known[formula] = Symbol(self, self.name(formula), value)
        return self._known[formula]

    def name(self, formula: str) -> str:
        name = f"n{len(self.statements)}"
        self.statements[f"{name} = {formula}"] = None
        return name

    def require(self, condition: str, holds: bool = True) -> bool:
        self.statements[f"if {'not ' * holds}({condition}): return"] = None
        return holds


def _arithmetic(sign: str, apply: Any, neutral: int | None, swapped: bool = False) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, (int, Symbol)):
            return apply(other, int(self)) if swapped else apply(int(self), other)
        left, right = map(_folded, (other, self) if swapped else (self, other))
        value = apply(hint(left), hint(right))
        if not (isinstance(left, Symbol) or isinstance(right, Symbol)):
            return value
        if not isinstance(right, Symbol) and right == neutral:
            return left
        if not isinstance(left, Symbol) and left == neutral and sign in "+*|":
            return right
        if sign == "*" and any(type(each) is int and each == 0 for each in (left, right)):
            return 0
        operands = sorted(map(repr, (left, right))) if sign in "+*|" else (left, right)
        return self.formulas.symbol(f" {sign} ".join(map(str, operands)), value)

    return method


def _comparison(sign: str, apply: Callable[[Any, Any], bool]) -> Any:
    def method(self: Symbol, other: Any) -> bool:
        if not isinstance(other, (int, Symbol)):
            return apply(int(self), other)
        other, holds = _folded(other), apply(self.value, hint(other))
        is_open = isinstance(other, Symbol)
        if self is other or (self.is_fixed and not is_open):
            return holds
        if sign in ("==", "!=") and self.value == hint(other) and not is_open:
            int(self)
            return holds
        return self.formulas.require(f"{self!r} {sign} {other!r}", holds)

    return method


class Symbol:
    """An integer that is `value` in the recorded call."""

    __slots__ = ("formulas", "is_fixed", "is_given", "name", "value")

    def __init__(self, formulas: Formulas, name: str, value: int, is_given: bool = False) -> None:
        self.formulas, self.name, self.value = formulas, name, value
        self.is_given, self.is_fixed = is_given, False

    def __index__(self) -> int:
        """The recording then serves this value only."""
        if self.is_given and not self.is_fixed:
            self.formulas.fixed.append(f"if {self.name} != {self.value}: return")
        elif not self.is_fixed:
            self.formulas.require(f"{self.name} == {self.value}")
        self.is_fixed = True
        return self.value

    def __repr__(self) -> str:
        return str(self.value) if self.is_fixed else self.name

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __hash__(self) -> NoReturn:
        raise Unreplayable("a cache would keep a size beyond its recording")

    __add__, __radd__ = (_arithmetic("+", operator.add, 0, each) for each in (False, True))
    __sub__, __rsub__ = (_arithmetic("-", operator.sub, 0, each) for each in (False, True))
    __mul__, __rmul__ = (_arithmetic("*", operator.mul, 1, each) for each in (False, True))
    __mod__, __rmod__ = (_arithmetic("%", operator.mod, None, each) for each in (False, True))
    __or__, __ror__ = (_arithmetic("|", operator.or_, 0, each) for each in (False, True))
    __floordiv__ = _arithmetic("//", operator.floordiv, 1)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, 1, swapped=True)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)


def hint(size: Any) -> Any:
    """Its value in the recorded call, which no replay may depend on."""
    return size.value if isinstance(size, Symbol) else size


def _folded(size: Any) -> Any:
    return size.value if isinstance(size, Symbol) and size.is_fixed else size
