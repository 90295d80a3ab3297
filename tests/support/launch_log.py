"""Run with a target, it prints what replays and direct calls would launch there, and their cost.

Nothing is compiled or run. Triton itself works out which variant of a kernel each launch needs.
"""

import json
import math
import sys
from pathlib import Path

import torch
from triton.runtime.jit import JITFunction

import fp8kit
from fp8kit.check.stand_in import pretend_to_be
from fp8kit.devices import known_gpu
from fp8kit.runtime import operators
from tests.support.interpreted_card import CompiledKernel, HostCard
from tests.support.replay_cases import replay_cases, without_replays

ROWS = (1, 2, 17, 40, 64, 200, 700, 701, 35)
PACKAGE = str(Path(fp8kit.__file__).parent)

log, recordings = [], []


def numbers(value, example):
    if isinstance(example, tuple):
        return [numbers(*each) for each in zip(value, example, strict=True)]
    if hasattr(example, "block_shape"):
        rest = [name for name in vars(example) if name not in ("base", "shape", "strides")]
        return [*value.shape, *value.strides, *[getattr(value, name) for name in rest]]
    return value if type(example) in (int, float) else None


def run(kernel, *examples, grid, warmup, **options):
    *_, bind = next(iter(kernel.device_caches.values()), None) or kernel.device_caches[0]
    variant = repr([kernel.__name__, *bind(*examples, **options)[1:]])

    def launch(x, y, z, *rest):
        log.append([variant, x, y, z, numbers(rest[6 : 6 + len(examples)], examples)])

    if not warmup:
        launch(*(*grid, 1, 1)[:3], *[None] * 6, *examples)
    return CompiledKernel(launch)


def launches_of(call):
    log.clear()
    call()
    return log.copy()


def python_calls(call):
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
    call()
    sys.setprofile(None)
    return sum(each.co_filename.startswith((PACKAGE, "<string>")) for each in files)


def main(target):
    pretend_to_be(known_gpu(target), None)
    card, record = HostCard(), operators.record
    JITFunction.run, operators.card_of = run, lambda _: card
    operators.record = lambda *arguments: recordings.append(1) or record(*arguments)
    report, usual = {}, operators._RECORDINGS_FOR_ONE_MORE
    operators._RECORDINGS_FOR_ONE_MORE = math.inf
    with fp8kit.use_backend("hopper" if target == "sm90" else "portable"):
        for rows in ROWS:
            with without_replays():
                cases = replay_cases(rows, 256, 2048, "cpu")
            for name, call in cases.items():
                with without_replays():
                    direct = launches_of(call)
                found = report.setdefault(name, {"differ": [], "recordings": 0})
                recordings.clear()
                if not direct or any(launches_of(call) != direct for _ in range(2)):
                    found["differ"].append(rows)
                if rows == 1:
                    found["for one row"] = [each[0].split("'")[1] for each in direct]
                found["python_calls"] = python_calls(call)
                found["recordings"] = len(recordings)

        operators._RECORDINGS_FOR_ONE_MORE = usual
        operators.forget_replays()
        layer, x = fp8kit.nn.Linear.from_weight(torch.ones(64, 64)), torch.empty(6000, 64)
        recordings.clear()
        for rows in range(1, 6001):
            layer(x[:rows])
        sweep = {"recordings": len(recordings), "kept": len(operators._replays)}
        recordings.clear()
        for step in range(2000):
            fp8kit.quantize(x[:4], scale=1.0 + step // 4)
        sweep["for a changing number"] = len(recordings)
    print(json.dumps({"cases": report, "sweep": sweep}))


if __name__ == "__main__":
    main(sys.argv[1])
