"""Compiling every kernel that a model's prompts and steps can need, so that none stalls later."""

from __future__ import annotations

import contextvars
import os
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

import torch
from transformers.utils.logging import tqdm

from fp8kit.integrations.transformers.generation.session import Session
from fp8kit.integrations.transformers.generation.steps import run_prompt, run_step

# A product's plan changes with its rows, and attention's kernels with few of the sizes. Threads
# that start together get different plans, so they seldom compile the same.
_ROWS = sorted({64 * round(2 ** (step / 4)) for step in range(29)})
_SHAPES = (
    (1, 200, True),
    *((1, rows, False) for start in range(4) for rows in (1, 2, 16, 32, *_ROWS)[start::4]),
    (1, 1, True),
    (1, 2048, True),
    *((batch, 4, True) for batch in (2, 4, 8, 16, 32)),
)  # the batch, the prompt's length, and whether attention and a step run too
_MOST_THREADS = 8


def warm_up(session: Session) -> None:
    """Triton compiles outside Python's lock, so threads shorten the wait."""
    layers = session.new_layers()
    kinds = {
        (each.sliding_window is None, *map(type, layer.modules())): number
        for number, (layer, each) in enumerate(zip(session.decoder.layers, layers, strict=True))
    }
    numbers = [*kinds.values(), len(layers) - 1]  # a first layer has no residual to add
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        runs = [
            pool.submit(contextvars.copy_context().run, partial(_run, session, numbers, *each))
            for each in _SHAPES
        ]
        for run in tqdm(as_completed(runs), desc="Compiling kernels", total=len(runs)):
            run.result()


@torch.no_grad()
def _run(session: Session, numbers: list[int], batch: int, count: int, attends: bool) -> None:
    decoder, layers, device = session.decoder, session.new_layers(), session.module.device
    tokens = torch.zeros(batch, count, dtype=torch.int64, device=device)
    starts, states = tokens.new_zeros(batch), decoder.embed(tokens)
    if not attends:
        decoder.run(states, decoder.angles(tokens), lambda _, q, *rest: q.contiguous(), numbers)
        return
    for layer in layers:
        layer.room = 1
    run_prompt(decoder, layers, states, tokens, starts, numbers)
    stores = {number: layers[number].extend(1) for number in numbers}
    one = tokens[:, :1].contiguous()
    run_step(decoder, stores, starts + 1, one, one, starts, numbers=numbers)
