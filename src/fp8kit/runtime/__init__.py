"""How a call reaches the device. It knows no operator.

A call takes one of three routes, on its tensors' GPU:

- The custom op `fp8kit::name`, under `torch.compile` or a dispatch mode such as `FlopCounterMode`,
  and for tensors whose memory does not hold their values, such as subclasses. The op's body takes
  the other two routes. Only `decode`, `check_plain` and `check_layout`, which launch nothing of
  ours, are custom ops written by hand.
- A replay, on a GPU.
- The function itself: on the CPU, for the first call of a kind, and while a profiler hooks Triton's
  launches.

A kind is all but sizes, strides and addresses: types, alignment, settings, autocast, the mode of
gradients and the chosen backend. Its second call is recorded on placeholders with symbolic sizes.
Each decision on a size becomes a condition, as does each plan and each trait that Triton
specialises on. The recording serves every size at which its conditions hold, so a layer needs about
ten for all row counts.

Code that is recorded keeps to these rules:

- An operator's arguments are tensors, QTensors, numbers, strings, types and tuples of those.
  Numbers are settings, so each new value is a new kind.
- It launches through `launcher`, asks a cached planner through `planned`, and hands other work,
  such as the vendor's GEMM, to `step`.
- `len(x)` and `int(size)` tie a recording to that size. `x.shape[0]` does not.
- A placeholder can be viewed, copied and allocated from. After anything else, such as PyTorch's
  arithmetic, the function runs directly, and the operators that it calls are replayed one by one.
  That is so for `reference`, a trained `weight_only` layer, and `gemm` with both `out` and `bias`.

A wrong replay would be silently wrong, so `tests/runtime` compares each operator's replays with
direct calls bit for bit, at other addresses and row counts.
"""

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
