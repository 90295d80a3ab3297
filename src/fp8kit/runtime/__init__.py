"""How a call reaches the device. It knows no operator."""

from fp8kit.runtime.launches import constant, launcher
from fp8kit.runtime.operators import Replan, forget_replays, operator, replayed
from fp8kit.runtime.recording import planned, step

__all__ = [
    "Replan",
    "constant",
    "forget_replays",
    "launcher",
    "operator",
    "planned",
    "replayed",
    "step",
]
