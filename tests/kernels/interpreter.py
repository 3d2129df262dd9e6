"""Runs the real Triton kernel on a CPU, in Triton's interpreter, from inside a compiled program."""

import functools
import importlib
import threading

import jax
import numpy as np

_ONE_AT_A_TIME = threading.Lock()  # the interpreter patches Triton's language while it runs


class _Tensor:
    """As much of a PyTorch tensor as the interpreter asks for."""

    def __init__(self, array):
        self.array = np.array(array, order="C")
        self.dtype = self.array.dtype

    def data_ptr(self):
        return self.array.ctypes.data


@functools.cache
def _kernel():
    import triton
    from triton.runtime import interpreter

    # The arrays are on the host already.
    interpreter.GridExecutor._init_args_hst = lambda self, arguments, keywords: (arguments, keywords)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    assert triton.knobs.runtime.interpret, "TRITON_INTERPRET must be set before Triton is imported"
    return importlib.import_module("sbridge_jax._kernels.gaussian.triton_kernel").log_sums


def call(*arguments, out_shape, grid, **constants):
    """In place of `fused._call`."""
    kernel = _kernel()
    arrays = [each for each in arguments if not isinstance(each, int)]
    counts = arguments[len(arrays) :]

    def run(*arrays):
        results = [_Tensor(np.full(each.shape, np.nan, each.dtype)) for each in out_shape]
        with _ONE_AT_A_TIME, np.errstate(all="ignore"):
            kernel[grid](*map(_Tensor, arrays), *counts, *results, **constants)
        return [each.array for each in results]

    return jax.pure_callback(run, out_shape, *arrays)
