"""`python -m tests.support.amd_model.tune TARGET OPTIONS` is `fp8kit tune` on the CPU model."""

import sys
import tempfile

from fp8kit import cli
from fp8kit.bench.harness import timing
from fp8kit.check.stand_in import pretend_to_be
from fp8kit.devices import known_gpu
from tests.support.amd_model.host import Card

_, target, *options = sys.argv
timing.ROUNDS, sys.argv[1:] = 1, ["tune", "--device", "cpu", *options]
cli.tune.describe_device = lambda _: {"name": f"a model of {target}"}
with tempfile.TemporaryDirectory() as folder:
    pretend_to_be(known_gpu(target), Card(target, folder).run)
    cli.main()
