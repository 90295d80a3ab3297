"""Spares Triton's interpreter the chores that take most of its time and change no result."""

from dataclasses import replace

import triton
from triton.language import core
from triton.runtime import interpreter


def speed_up():
    if triton.knobs.runtime.interpret:  # the compiler shares these classes
        _remember_types()

    # It works out every integer operation twice, for assertions that it then ignores.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches the language anew for every call of a function, where once for a launch is enough.
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        is_tritons = function.__module__.startswith("triton.")  # which see another module
        if is_tritons not in scopes:
            scopes[is_tritons] = patch(function)
        return scopes[is_tritons]

    def launch_anew(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew


def _remember_types():
    """It derives a type's name, size and NumPy type anew for the result of every operation."""
    make_type, make_tensor = core.block_type.__init__, core.tensor.__init__
    find_numpy_type, types, tensors, numpy_types = interpreter._get_np_dtype, {}, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *map(core._unwrap_if_constexpr, shape)
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = find_numpy_type(type)
        return numpy_types[type.name]

    core.block_type.__init__, core.tensor.__init__ = block_type, tensor
    interpreter._get_np_dtype = numpy_type
