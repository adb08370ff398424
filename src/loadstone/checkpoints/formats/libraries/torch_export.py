"""The .pt2 archives of `torch.export.save`: raw storages, described in JSON, beside the program."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from loadstone.checkpoints.formats.base import Code, Container, Unread, flat_view
from loadstone.checkpoints.formats.libraries.archives import CheckpointArchive
from loadstone.checkpoints.formats.opener import Opener
from loadstone.checkpoints.formats.torch_zip import is_record
from loadstone.checkpoints.formats.zip_archive import ZipArchive
from loadstone.errors import FormatError, LoadstoneError
from loadstone.io.text import parse_json
from loadstone.pickles.builders.torch_tensors import view
from loadstone.pickles.context import Context
from loadstone.tensors.dtypes import BY_NAME, number_width
from loadstone.tensors.tensor import Tensor, c_strides, checked_shape

_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16",
    29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip
_STRIDED = 7
# torch evaluates shape expressions and guards as Python. Its own hold only arithmetic on sizes.
_EVALUATED = ("expr_str", "guards_code")
_ESCAPE = re.compile(r"__\w{1,40}__|\b(eval|exec|open|compile|getattr|import|lambda|system)\b")


class _Integer(msgspec.Struct):
    as_int: int


class _Device(msgspec.Struct):
    type: str
    index: int | None = None


class _TensorMeta(msgspec.Struct):
    dtype: int
    sizes: list[_Integer]
    strides: list[_Integer]
    storage_offset: _Integer
    requires_grad: bool = False
    device: _Device | None = None
    layout: int = _STRIDED


class _Payload(msgspec.Struct):
    path_name: str
    is_param: bool = False
    use_pickle: bool = False
    tensor_meta: _TensorMeta | None = None


class _Config(msgspec.Struct):
    config: dict[str, _Payload]


class TorchExport(CheckpointArchive):
    format = "torch-export"

    def __init__(self, archive: ZipArchive, opener: Opener, prefix: str) -> None:
        super().__init__(archive, opener)
        self._prefix = prefix
        program = re.compile(re.escape(prefix) + r"models/(.+)\.json")
        self._programs = {found[1]: name for name in archive.names if (found := program.fullmatch(name))}
        self.used |= {*self._programs.values(), f"{prefix}archive_format", f"{prefix}archive_version"}
        self.used |= {name for name in archive.names if is_record(archive, prefix, name)}
        what = "an exported program, which torch.export.load would evaluate"
        self.unread = [Unread(what, name) for name in self._programs.values()]

    def read_members(self, context: Context) -> Any:
        if not self._programs:
            raise FormatError(
                f"{self.archive.name}: this .pt2 archive holds no exported program, as when AOTInductor "
                "compiled its weights into a library. Open the checkpoint that it was made from."
            )
        programs = {name: self._read_program(context, name) for name in self._programs}
        return programs if len(programs) > 1 else next(iter(programs.values()))

    def _read_program(self, context: Context, model: str) -> dict[str, Any]:
        program = {
            "state_dict": self._read_payloads(context, model, "weights"),
            "constants": self._read_payloads(context, model, "constants"),
        }
        inputs = f"{self._prefix}data/sample_inputs/{model}.pt"
        if inputs in self.archive.names and self.archive.storage(inputs).nbytes:
            program["sample_inputs"] = self.read_checkpoint(context, inputs)
        if len(self._programs) == 1:
            self.weights_path = "state_dict"
        return program

    def _read_payloads(self, context: Context, model: str, kind: str) -> Any:
        folder = f"{self._prefix}data/{kind}/"
        if f"{folder}{model}.pt" in self.archive.names:  # torch 2.8 saved them all in one file
            return self.read_checkpoint(context, f"{folder}{model}.pt")
        name = f"{folder}{model}_{kind}_config.json"
        try:
            config = msgspec.json.decode(self.read_bytes(context, name), type=_Config).config
            return {
                key: self._read_payload(context, folder + each.path_name, each)
                for key, each in config.items()
            }
        except LoadstoneError:
            raise
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise FormatError(
                f"{self.archive.name}: {name} is damaged ({error}). Download or export the model again."
            ) from error

    def _read_payload(self, context: Context, name: str, payload: _Payload) -> Any:
        context.spend(10)
        meta = payload.tensor_meta
        # torch goes by the name of a constant, whatever its entry says.
        if payload.use_pickle or meta is None or payload.path_name.startswith(("custom_obj_", "opaque_obj_")):
            return self.read_checkpoint(context, name)
        if meta.dtype not in _DTYPES or meta.layout != _STRIDED:
            raise ValueError(f"{payload.path_name} has a dtype or layout that is not known")
        element = BY_NAME[_DTYPES[meta.dtype]]
        shape = checked_shape([size.as_int for size in meta.sizes])
        strides = tuple(stride.as_int for stride in meta.strides)
        if name not in self.storages:
            storage = self.storages[name] = self.archive.storage(name)
            self.used.add(name)
            if device := meta.device:
                storage.location = device.type if device.index is None else f"{device.type}:{device.index}"
            order = f"{self._prefix}byteorder"
            if order in self.archive.names and self.archive.head(order, 16).strip() == b"big":
                storage.swap = number_width(element.numpy)
        storage = self.storages[name]
        if not storage.nbytes and all(shape):  # a meta or fake tensor, which torch would fill with zeros
            return context.make_tensor(Tensor(None, element, shape, c_strides(shape), 0))
        flat = flat_view(storage, element, storage.nbytes // element.itemsize)
        tensor = context.make_tensor(view(context, flat, meta.storage_offset.as_int, shape, strides))
        takes_gradients = meta.requires_grad and "float" in element.name
        return context.factory.parameter(tensor, takes_gradients) if payload.is_param else tensor

    def code(self) -> Iterator[Code]:
        for name in self._programs.values():
            blob = self.archive.blob(name)
            pending = [("", parse_json(blob.read(0, blob.size), f"{self.archive.name}: {name}"))]
            for key, value in pending:
                if isinstance(value, dict):
                    pending += value.items()
                elif isinstance(value, list):
                    pending += [(key, item) for item in value]
                elif key in _EVALUATED and isinstance(value, str) and _ESCAPE.search(value):
                    yield Code(
                        key, f"is evaluated as Python, and holds {value[:200]!r}", name, is_harmful=True
                    )
                    break
        yield from super().code()


def open_archive(archive: ZipArchive, opener: Opener) -> Container | None:
    mark = next((name for name in archive.names if re.fullmatch(r"([^/]*/)?archive_format", name)), None)
    if mark is None or archive.head(mark, 16) != b"pt2":
        return None
    return TorchExport(archive, opener, mark.removesuffix("archive_format"))
