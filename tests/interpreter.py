"""Spares Triton's interpreter two kinds of work that decide nothing, and take about half of its time."""

import dataclasses
import importlib.util


def speed_up():
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    # Outside debug mode it repeats each integer operation in 64 bits, to look for an overflow, and drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language again at every call of a helper. Once for each module in a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
