"""Reads the tensors of a `torch.save` file, and imports and calls nothing that the file names.

`torch.load(weights_only=True)` refuses a whole checkpoint for one object beside the weights, such
as a script's arguments or a NumPy number. Here each such object becomes an empty dict.
"""

import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from fastflow.common.checks import MAX_WEIGHTS_BYTES, check_bytes

STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_torch_file(path: Path) -> Any:
    """Its dicts, lists and tuples, with their tensors on the CPU."""
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # before torch 1.6: five pickles, then the storages
            file.seek(0)
            *_, found, keys = (_Reader(file, storages).load() for _ in range(5))
            for key in keys:
                file.read(8)  # its length
                _fill(storages.pop(key), file)
            if storages:
                raise EOFError("some tensors have no data")
            return found
        with zipfile.ZipFile(file) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            with _record(archive, f"{folder}/data.pkl") as record:
                found = _Reader(record, storages).load()
            for key, storage in storages.items():
                with _record(archive, f"{folder}/data/{key}") as record:
                    _fill(storage, record)
            return found


class _Inert(dict[Any, Any]):
    """Stands for any object. It keeps only its items, so an OrderedDict or an EasyDict is whole."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "_Inert":
        return _Inert()

    __setstate__ = append = extend = add = __call__


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages, self.total = storages, 0

    def find_class(self, module: str, name: str) -> Any:
        """Always something new, as a pickle may set attributes on what it gets."""
        if module.partition(".")[0] == "torch" and name in _BUILDERS:
            return lambda *arguments: _BUILDERS[name](*arguments)
        return type(name, (_Inert,), {})

    def persistent_load(self, record: Any) -> Any:
        if record[0] == "module":  # an old file's class, with its source
            return record[1]
        kind, key, _, count = record[1:5]
        if key not in self.storages:
            dtype = STORAGES.get(kind.__name__, torch.uint8)
            self.total += count * dtype.itemsize
            check_bytes("the checkpoint's tensors", self.total, MAX_WEIGHTS_BYTES)
            self.storages[key] = torch.empty(count, dtype=dtype, device="cpu")
        return self.storages[key]


def _tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *_: object) -> Tensor:
    return Tensor.as_strided(storage, shape, strides, offset)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "_rebuild_tensor": _tensor,
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_parameter": lambda data, *_: data,
    "_rebuild_parameter_with_state": lambda data, *_: data,
    "_rebuild_from_type_v2": lambda build, _kind, arguments, _state: build(*arguments),
}


def _record(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    check_bytes(name, archive.getinfo(name).file_size, MAX_WEIGHTS_BYTES)
    return archive.open(name)


def _fill(storage: Tensor, file: Any) -> None:
    if len(storage) and file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
        raise EOFError("a tensor's data is cut short")
