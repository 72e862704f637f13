"""Without a GPU, Triton's kernels run in its interpreter. This halves the time that they take."""

import contextlib
import dataclasses
import os

import torch


def use_interpreter_without_a_gpu():
    """Call it before transformers is imported, which imports Triton."""
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
        with contextlib.suppress(ModuleNotFoundError):  # Only Linux has Triton.
            _skip_needless_work()


def _skip_needless_work():
    from triton.runtime import interpreter

    # It works out whether each integer overflows, though only a debug build asserts on that.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches `triton.language` at each call of a helper, though once a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_anew(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
