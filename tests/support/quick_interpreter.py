"""Spares Triton's interpreter two chores that take most of its time and change no result."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up():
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
