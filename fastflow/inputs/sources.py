"""Where an encoded image comes from: a path, bytes, a file object or a Hugging Face cell."""

import io
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any
from weakref import WeakKeyDictionary

from PIL import Image

BYTES = (bytes, bytearray, memoryview)
SHORTEST_BASE64 = 48  # characters, for an image of one pixel

# What each stream that cannot seek last gave, for as long as the stream lives.
_drained: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()


def is_source(item: Any) -> bool:
    if isinstance(item, (str, os.PathLike, *BYTES)):
        return True
    if isinstance(item, Mapping):
        return "bytes" in item or "path" in item
    return is_stream(item)


def is_stream(item: Any) -> bool:
    return hasattr(item, "read") and not isinstance(item, os.PathLike)


def contents(item: Any) -> Any:
    """A source's path or bytes."""
    if isinstance(item, Mapping):
        # pandas gives NaN for a field that is missing.
        fields = filter(is_source, (item.get("bytes"), item.get("path")))
        return contents(next(filter(None, fields), b""))
    return _read_whole(item) if is_stream(item) else item


def _read_whole(upload: Any) -> bytes:
    """From the start, and leaving the position as it was."""
    stream = getattr(upload, "file", upload)  # an asynchronous upload has a plain file inside
    if isinstance(stream, io.TextIOBase):
        raise ValueError('it is open as text: open it with "rb"')
    if isinstance(stream, io.BytesIO):
        return stream.getvalue()
    try:
        position = stream.tell()
        stream.seek(0)
    except (AttributeError, OSError):
        return _drain(stream)
    try:
        return bytes(stream.read())
    finally:
        stream.seek(position)


def _drain(stream: Any) -> bytes:
    data = bytes(stream.read())
    with suppress(TypeError):  # not every object has weak references
        data = _drained[stream] = data or _drained.get(stream, b"")
    return data


def file_name(item: Any) -> str | None:
    """A path as it was given, or the name that a cell or a file object has."""
    if isinstance(item, str | os.PathLike):
        return os.fsdecode(item)
    if isinstance(item, Mapping):
        name = item.get("path")
    elif is_stream(item):
        name = getattr(item, "filename", getattr(item, "name", None))
    else:
        return None
    return (file_name(name) or None) if isinstance(name, str | os.PathLike) else None


def describe(item: Any) -> str:
    """How an error names an image. Errors end up in logs, so this is never its contents."""
    name = getattr(item, "filename", None) if isinstance(item, Image.Image) else file_name(item)
    if name and _is_name(name := os.fsdecode(name)):
        return name
    if name:
        return f"given as {len(name):,} characters of text (decode base64 or a data URI to bytes)"
    if isinstance(item, BYTES):
        return f"given as {len(item):,} bytes"
    return f"given as {type(item).__name__}"


def _is_name(text: str) -> bool:
    """Whether text that was taken for a path is one, and not an image written out."""
    if os.path.lexists(text):
        return True
    if not text.isprintable() or text.startswith("data:") or len(text) > 1024:
        return False
    if len(text) < SHORTEST_BASE64 or re.search(r"\.\w{1,5}$", text):
        return True
    path = PurePath(text)
    top = PurePath(*path.parts[: 1 + bool(path.anchor)])
    return len(text) < 256 and os.path.lexists(top)
