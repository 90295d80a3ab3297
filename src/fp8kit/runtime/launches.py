"""Launching a Triton kernel, or recording the native call that would."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from fp8kit.runtime.placeholders import Placeholder
from fp8kit.runtime.recording import Call, Recording, active, mapped
from fp8kit.runtime.symbols import Symbol, Unreplayable, hint

_PLAIN = frozenset((int, bool, float, str, type(None)))


class Launch(Call):
    """It takes its tensors' addresses."""


def launcher(kernel: Any, *grid: int) -> Callable[..., None]:
    """`kernel[grid]`. Every launch must go through here, or a replay would leave it out.

    With `starts_late=True`, this one launch does without the kernel's `launch_pdl=True`.
    """
    return functools.partial(_launch, kernel, grid)


def _launch(
    kernel: Any, grid: tuple[int, ...], /, *given: Any, starts_late: bool = False, **options: Any
) -> None:
    _hash_callees_first(kernel)
    names = kernel.arg_names  # those of constants, and of some sizes, are in capitals
    arguments = [
        constant(value) if name.isupper() and type(value) is not Symbol else value
        for name, value in zip(names, given, strict=False)
    ]
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that this default will change
    options = {name: constant(value) for name, value in options.items()}
    if (recording := active.get()) is None:
        with _without_pdl(starts_late and kernel.warmup(*arguments, grid=grid, **options)):
            kernel[grid](*arguments, **options)
        return
    examples = [_example(*each) for each in zip(arguments, kernel.params, strict=False)]
    compiled = kernel.warmup(*examples, grid=mapped(hint, grid), **options)
    if compiled is None:
        raise Unreplayable("a hook of Triton's has skipped the kernel")
    by_name = [options[name] for name in names[len(arguments) :]]
    with _without_pdl(starts_late and compiled):
        recording.steps.append(_native_call(recording, compiled, grid, [*arguments, *by_name]))


@contextlib.contextmanager
def _without_pdl(compiled: Any) -> Iterator[None]:
    """Triton would compile the same code again for the option. Either way gives the same result,
    so it does no harm if another thread launches the kernel meanwhile."""
    if compiled:
        compiled.run.launch_pdl = False
    try:
        yield
    finally:
        if compiled:
            compiled.run.launch_pdl = True


def _hash_callees_first(function: Any, *callers: Any) -> None:
    """Triton's key for a kernel depends on which of its callees it has hashed before. Its disk
    cache would then miss whenever a program comes to its kernels in another order."""
    if getattr(function, "hash", "") is not None or any(function is each for each in callers):
        return
    scope = function.__globals__
    for node in ast.walk(function.parse()):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            callee = getattr(scope.get(node.value.id), node.attr, None)
            _hash_callees_first(callee, function, *callers)
        elif isinstance(node, ast.Name):
            _hash_callees_first(scope.get(node.id), function, *callers)
    _ = function.cache_key


def _example(value: Any, parameter: Any) -> Any:
    """To compile for. Each trait that Triton specialises on becomes a condition of the replay."""

    def example(leaf: Any) -> Any:
        if isinstance(leaf, Symbol):
            if parameter.is_constexpr or leaf.is_fixed:
                return int(leaf)
            leaf.formulas.require(f"-2**31 <= {leaf!r} < 2**31", -(2**31) <= leaf.value < 2**31)
            _ = (parameter.do_not_specialize and leaf is value) or leaf == 1 or not leaf % 16
            return leaf.value
        if isinstance(leaf, Placeholder):
            address, span = int(bool(leaf.data_ptr() % 16)), leaf.buffer.whole.span
            return SimpleNamespace(dtype=leaf.dtype, data_ptr=lambda: address, ptr_range=span)
        if isinstance(leaf, Tensor):
            raise Unreplayable("a tensor that is no argument")
        return leaf

    return mapped(example, value)


def _native_call(recording: Recording, kernel: Any, grid: Any, arguments: Sequence[Any]) -> Launch:
    """What Triton's launcher would call, or itself if it allocates scratch first."""
    kernel[1, 1, 1]  # loads it, also if another thread has only begun to
    recording.constant(kernel)  # Triton may unload one that is let go
    run, no_hooks = kernel.run, (None, None, None)
    head = *(*grid, 1, 1)[:3], recording.stream, kernel.function, kernel.packed_metadata, *no_hooks
    values = [*head, *map(_native, arguments)]
    scratch = [getattr(run, f"{kind}_scratch_size", 0) for kind in ("global", "profile")]
    if not hasattr(run, "launch") or any(scratch):
        return Launch(run, *values)
    seen: list[Any] = []
    listener = copy.copy(run)
    listener.launch = lambda *passed: seen.extend(passed)
    listener(*values)
    return _with_tensor_maps(kernel, seen)


def _with_tensor_maps(kernel: Any, values: list[Any]) -> Launch:
    """Triton 3.6 wraps its launch in Python that encodes each descriptor anew, which takes three
    times as long as the launch. Addresses recur, so a replay looks the encoded ones up."""
    driver: Any = sys.modules[type(kernel.run).__module__]
    layouts = getattr(kernel.metadata, "tensordesc_meta", None)
    if not layouts or not hasattr(driver, "make_launcher"):
        return Launch(kernel.run.launch, *values)
    encoders = (functools.partial(driver.make_tensordesc_arg, metadata=each) for each in layouts)
    expanded: list[Any] = []
    for value in values:
        if isinstance(value, _Descriptor):
            encoded = Call(_tensor_map, next(encoders), type(value), *value)
            expanded += encoded, *value.shape, *value.strides
        else:
            expanded.append(value)
    source = driver.make_launcher({}, kernel.src.signature, layouts)
    return Launch(_unwrapped_launch(driver, source), *expanded)


@functools.cache
def _unwrapped_launch(driver: Any, source: str) -> Any:
    """Triton has built this source already, so it comes from Triton's cache."""
    where = driver.library_dirs(), driver.include_dirs, driver.libraries
    return driver.compile_module_from_src(source, "__triton_launcher", *where).launch


@functools.lru_cache(maxsize=4096)
def _tensor_map(encode: Callable[[Any], Any], kind: type, *fields: Any) -> Any:
    return encode(kind(*fields))[0]


def _native(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_native, value))
    if isinstance(value, Tensor) or not hasattr(value, "block_shape"):
        return value
    rest = {
        name: x for name, x in vars(value).items() if name not in ("base", *_Descriptor._fields)
    }
    kind = type("Descriptor", (_Descriptor,), rest)
    return kind(value.base, tuple(value.shape), tuple(value.strides))


class _Descriptor(NamedTuple):
    """For TMA. Of its tensor, Triton's launcher asks only the address."""

    address: Any
    shape: Any
    strides: Any

    @property
    def base(self) -> _Descriptor:
        return self

    def data_ptr(self) -> Any:
        return self.address


class _Record(str):
    """A record's `repr`, with the record's fields in the place of a string's methods.

    If any compile hook is set, Triton writes a kernel's constants as JSON, which takes neither a
    dataclass nor one of Triton's own types inside a tuple.
    """

    _record: object

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattribute__(name)
        return getattr(self._record, name)


def constant(value: object) -> object:
    """As a kernel gets it. A tuple inside another constant needs this too, to stay one."""
    if type(value) in _PLAIN:
        return value
    return _described(mapped(lambda leaf: int(leaf) if type(leaf) is Symbol else leaf, value))


@functools.lru_cache(maxsize=4096, typed=True)
def _described(record: object) -> object:
    if not (is_dataclass(record) or isinstance(record, tuple)):  # such as NumPy's False
        return record
    # Triton's disk cache sees this text and the kernel's source, but not the code of a property.
    members = vars(type(record)).values()
    derived = [repr(each.__get__(record)) for each in members if isinstance(each, property)]
    described = _Record(" ".join([repr(record), *derived]))
    described._record = record
    return described
