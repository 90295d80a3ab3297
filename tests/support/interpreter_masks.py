"""Triton's interpreter spreads a comparison of scalars as integers, and 3.9 refuses that mask."""

import numpy as np
from triton.language import int1
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def mend():
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def create_masked_load(self, pointers, mask, *others, **options):
        return load(self, pointers, _boolean(mask), *others, **options)

    def create_masked_store(self, pointers, values, mask, *others):
        return store(self, pointers, values, _boolean(mask), *others)

    InterpreterBuilder.create_masked_load = create_masked_load
    InterpreterBuilder.create_masked_store = create_masked_store


def _boolean(mask):
    return TensorHandle(np.asarray(mask.data, bool), int1)
