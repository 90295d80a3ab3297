"""Float32 that is float32, whatever the caller has told PyTorch."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Without gradients, autocast and TF32, whatever the caller has set."""
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False),
        _FULL_FLOAT32.held(device),
    ):
        yield


class _FullFloat32:
    """PyTorch's settings hold for the whole process, so the last thread out puts them back."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.changed: list[tuple[Any, str]] = []

    @contextmanager
    def held(self, device: torch.device) -> Iterator[None]:
        try:
            with self.lock:
                self.holders += 1
                self._set(device)
            yield
        finally:
            with self.lock:
                self.holders -= 1
                while self.changed and not self.holders:
                    setting, value = self.changed.pop()
                    setting.fp32_precision = value

    def _set(self, device: torch.device) -> None:
        backends: Any = torch.backends
        settings = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
        if device.type == "cuda":
            cudnn = backends.cudnn
            settings += [cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn]
        if all(each.fp32_precision in ("none", "ieee") for each in settings):
            return
        # Parents first: what then still differs is not inherited, and can be put back as it was.
        for setting in (backends, *settings):
            if (value := setting.fp32_precision) != "ieee":
                self.changed.append((setting, value))
                setting.fp32_precision = "ieee"


_FULL_FLOAT32 = _FullFloat32()
