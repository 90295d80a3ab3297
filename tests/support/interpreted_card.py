"""Lets replays run without a GPU: their launches go, by address, to Triton's interpreter."""

import ctypes
import functools
import inspect
from types import SimpleNamespace

import torch
from triton.language import constexpr
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8kit.devices import architecture_of
from fp8kit.plans.selection import current_preference
from fp8kit.runtime import operators


class HostCard:
    """Its memory comes poisoned, and scratch is poisoned again when it is released."""

    device = torch.device("cpu")
    reinterpret = staticmethod(torch._C._dynamo.guards._reinterpret_tensor)

    def __init__(self):
        self.reserved = {}

    def allocate(self, shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    def reserve(self, size, stream):
        scratch = self.allocate((size,), (1,), torch.uint8)
        self.reserved[scratch.data_ptr()] = scratch
        return scratch.data_ptr()

    def release(self, address):
        self.reserved.pop(address).fill_(0xFF)

    def stream(self, is_current=False):
        return 0

    def is_capturing(self):
        return False


class CompiledKernel:
    """As Triton's, it has no function until it is indexed."""

    packed_metadata = None

    def __init__(self, run):
        self.run = run

    def __getitem__(self, grid):
        self.function = None


def _compiled(kernel, *examples, grid, **options):
    def launch(x, y, z, stream, function, metadata, _, before, after, *arguments):
        kernel[(x, y, z)](*map(_argument, examples, arguments), **options)

    return CompiledKernel(launch)


def _argument(example, value):
    if isinstance(example, SimpleNamespace):
        assert example.data_ptr() or value % 16 == 0
        if not value:
            return torch.empty(1, dtype=example.dtype)
        memory = (ctypes.c_char * example.dtype.itemsize).from_address(value)
        return torch.frombuffer(memory, dtype=example.dtype)
    if isinstance(example, TensorDescriptor):
        start = SimpleNamespace(dtype=example.base.dtype, data_ptr=lambda: 0)
        base = _argument(start, value.address)
        return TensorDescriptor(base, value.shape, value.strides, value.block_shape)
    if isinstance(example, tuple):
        items = list(map(_argument, example, value))
        return type(example)(*items) if hasattr(example, "_fields") else tuple(items)
    return value


def _parameters(kernel):
    general = kernel.kwargs.get("do_not_specialize") or ()
    return [
        SimpleNamespace(
            do_not_specialize=name in general, is_constexpr=each.annotation is constexpr
        )
        for name, each in inspect.signature(kernel.fn).parameters.items()
    ]


def _card_of(device):
    backend = current_preference().backend
    has_kernels = backend == "portable" or (backend != "reference" and architecture_of(device).gpu)
    return _CARD if device.type == "cpu" and has_kernels else None


def install():
    InterpretedFunction.warmup, InterpretedFunction.params = _compiled, property(_parameters)
    operators.card_of, operators._GPU = _card_of, "cpu"
    operators.is_autocast_enabled = functools.partial(torch.is_autocast_enabled, "cpu")


_CARD = HostCard()
