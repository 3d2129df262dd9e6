"""The file: an `.npz` archive of plain arrays, one of which is a JSON document that names the others."""

import json
import os
import pathlib
import tempfile
import zipfile
from typing import Any

import jax
import numpy as np

FORMAT = "sbridge_jax"
VERSION = 1
_DOCUMENT = "metadata"


def write(path: Any, document: dict[str, Any]) -> None:
    """A reader finds the old file or the new one, and never a part."""
    arrays: dict[str, Any] = {}

    def stored(value: Any) -> dict[str, str]:
        if not isinstance(value, np.ndarray | np.generic | jax.Array):
            raise TypeError(
                f"A {type(value).__name__} cannot be saved. Labels must be text, numbers or dates."
            )
        name = f"array{len(arrays)}"
        arrays[name] = np.asarray(value)
        return {"array": name}

    text = json.dumps({"format": FORMAT, "version": VERSION, **document}, default=stored)
    arrays[_DOCUMENT] = np.frombuffer(text.encode(), np.uint8)
    path = pathlib.Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving") as folder:
        draft = pathlib.Path(folder, "draft")
        with draft.open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def read(path: Any) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            if (spoilt := zipfile.ZipFile(file).testzip()) is not None:
                raise ValueError(f"{spoilt} fails its checksum")
            file.seek(0)
            arrays = np.load(file, allow_pickle=False)
            text = arrays[_DOCUMENT].tobytes()
            header = json.loads(text)
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] <= VERSION:
                return json.loads(
                    text, object_hook=lambda each: arrays[each["array"]] if "array" in each else each
                )
        except Exception as error:  # a spoilt archive can raise nearly anything
            raise damaged(path, error) from None
    raise ValueError(
        f"{path} has format version {header['version']}, and this sbridge_jax reads up to {VERSION}. It was "
        "saved by a newer release: upgrade."
    )


def damaged(path: Any, cause: Exception) -> ValueError:
    return ValueError(f"{path} is damaged, or was not written by sb.save: {type(cause).__name__}: {cause}")
