"""Calls from compiled code on a CPU to Python, through XLA's foreign function interface.

JAX 0.10 keeps any program with one of its own callbacks out of the persistent compilation cache. These calls
name their target, as a C library's would. The structures are the leading fields of those in XLA's `c_api.h`.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

Report = Callable[[float, str], str | None]  # from a number and a text, to the message of an error if any

_API_VERSION = 0, 3
_METADATA = 1  # the type of extension by which XLA asks a handler for that version
_FAILED_PRECONDITION = 9


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


_HEAD = {"struct_size": c_size_t, "extension_start": c_void_p}
_Version = _structure(**_HEAD, major=c_int, minor=c_int)
_Metadata = _structure(struct_size=c_size_t, version=_Version)
_Extension = _structure(struct_size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_NewError = _structure(**_HEAD, message=c_char_p, code=c_int)
_Api = _structure(
    **_HEAD, version=_Version, internal=c_void_p, new_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_NewError))
)
_Buffer = _structure(**_HEAD, dtype=c_int, data=c_void_p)
_Buffers = _structure(**_HEAD, size=c_int64, types=c_void_p, buffers=POINTER(POINTER(_Buffer)))
_Text = _structure(start=c_void_p, length=c_size_t)
_Attributes = _structure(**_HEAD, size=c_int64, types=c_void_p, names=c_void_p, texts=POINTER(POINTER(_Text)))
_Frame = _structure(
    struct_size=c_size_t,
    extension=POINTER(_Extension),
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    arguments=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)


def call_host(report: Report, number: Float[Array, ""], text: str) -> Bool[Array, ""]:
    """False, once `report(number, text)` has run. It runs only if that result is used."""
    call = jax.ffi.ffi_call(_registered(report)[0], jax.ShapeDtypeStruct((), bool))
    return call(number.astype(np.float32), text=text)  # pyright: ignore[reportReturnType]


@functools.cache
def _registered(report: Report) -> tuple[str, Any]:
    """The target's name, and its handler, which the cache keeps alive."""

    @ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
    def handler(pointer: Any) -> int | None:
        frame = pointer[0]
        if frame.extension and frame.extension[0].type == _METADATA:
            frame.extension[0].metadata[0].version = _Version(ctypes.sizeof(_Version), None, *_API_VERSION)
            return None
        number = ctypes.c_float.from_address(frame.arguments.buffers[0][0].data).value
        text = frame.attributes.texts[0][0]
        ctypes.c_bool.from_address(frame.results.buffers[0][0].data).value = False
        if (message := report(number, ctypes.string_at(text.start, text.length).decode())) is None:
            return None
        error = _NewError(ctypes.sizeof(_NewError), None, message.encode(), _FAILED_PRECONDITION)
        return frame.api[0].new_error(error)

    name = f"{report.__module__}.{report.__name__}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name, handler
