"""One file an operator, each on the same path: check the arguments, get a plan, launch it.

The public function checks, and what it calls trusts its arguments. An operator with one kernel on
each backend has only the backend to choose, which `dispatch.backend_for` does. Under
`torch.compile` planning and launching are one custom op; eager calls skip the dispatcher.
"""

from fp8kit.ops.gemm import joined as joined_gemm  # noqa: F401 (only Inductor's code calls it, by its name)
