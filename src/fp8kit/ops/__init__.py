"""One file an operator: check the arguments, get a plan, run it.

Under `torch.compile` each operator appears as one custom op. Eager calls skip the dispatcher.
"""

from fp8kit.ops import joined_gemm  # noqa: F401 (only Inductor's code calls it, by its name)
