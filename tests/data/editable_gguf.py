"""A GGUF file as two dictionaries that a test can change, and a writer that checks nothing."""

import math
import struct
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

NUMPY_TYPES = {kind: np.dtype(dtype) for kind, dtype in gguf.GGUFReader.gguf_scalar_to_np.items()}
VALUE_TYPES = {dtype: kind for kind, dtype in NUMPY_TYPES.items()}
ALIGNMENT = 32


@dataclass
class Packed:
    """A tensor of a type other than F32: its bytes, with the same leading axes as its values."""

    type: Type
    data: np.ndarray

    @classmethod
    def of(cls, values, kind):
        return cls(kind, gguf.quantize(values, kind).view(np.uint8))

    def values(self):
        return gguf.dequantize(self.data, self.type)


def text(string):
    return struct.pack("<Q", len(string.encode())) + string.encode()


def value(item):
    if isinstance(item, str):
        return struct.pack("<I", Value.STRING) + text(item)
    if isinstance(item, list):
        return struct.pack("<IIQ", Value.ARRAY, Value.STRING, len(item)) + b"".join(map(text, item))
    kind = VALUE_TYPES[item.dtype]
    return (
        struct.pack("<IIQ", Value.ARRAY, kind, len(item)) if item.ndim else struct.pack("<I", kind)
    ) + item.tobytes()


def header_start(keys, tensor_count):
    counts = struct.pack("<IQQ", 3, tensor_count, len(keys))
    return b"GGUF" + counts + b"".join(text(key) + value(item) for key, item in keys.items())


def tensor_entry(name, shape, kind):
    """All but the offset. The contiguous axis comes first."""
    return text(name) + struct.pack(f"<I{len(shape)}QI", len(shape), *shape, kind)


def write_hollow(path, keys, tensors):
    """A file of any size whose weights are a hole in the disk. `tensors` are (name, shape, type)."""
    header, size = header_start(keys, len(tensors)), 0
    for name, shape, kind in tensors:
        header += tensor_entry(name, shape, kind) + struct.pack("<Q", size)
        size += math.prod(gguf.quant_shape_to_byte_shape(shape[::-1], kind))
        size += -size % ALIGNMENT
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + -len(header) % ALIGNMENT + size)
    return path


@dataclass
class Model:
    keys: dict  # strings, lists of strings, and NumPy scalars and arrays
    tensors: dict  # float32 arrays, the contiguous axis last, or Packed

    @classmethod
    def read(cls, path):
        reader, keys, tensors = gguf.GGUFReader(path), {}, {}
        for name, field in reader.fields.items():
            if not name.startswith("GGUF."):
                dtype = NUMPY_TYPES.get(field.types[-1])
                keys[name] = field.contents() if dtype is None else np.array(field.contents(), dtype)
        for tensor in reader.tensors:
            data, kind = np.array(tensor.data), tensor.tensor_type
            tensors[tensor.name] = data if kind == Type.F32 else Packed(kind, data.view(np.uint8))
        return cls(keys, tensors)

    def copy(self):
        return Model(dict(self.keys), dict(self.tensors))

    def named(self, *endings):
        names = [name for name in self.tensors if name.endswith(endings)]
        assert names
        return names

    def repack(self, kind, *endings):
        for name in self.named(*endings):
            self.tensors[name] = Packed.of(self.tensors[name], kind)

    def write(self, path, last_alignment=ALIGNMENT):
        """The last tensor starts at a multiple of `last_alignment` in the file. With no tensors there is no padding."""
        header, entries, contents = header_start(self.keys, len(self.tensors)), [], []
        for name, tensor in self.tensors.items():
            packed = tensor if isinstance(tensor, Packed) else Packed.of(np.ascontiguousarray(tensor), Type.F32)
            shape = gguf.quant_shape_from_byte_shape(packed.data.shape, packed.type)[::-1]
            entries.append(tensor_entry(name, shape, packed.type))
            contents.append(packed.data.tobytes())
        header_bytes = len(header) + sum(len(entry) + 8 for entry in entries)
        padding, data = -header_bytes % ALIGNMENT if entries else 0, bytearray()
        for entry, content in zip(entries, contents, strict=True):
            alignment = last_alignment if entry is entries[-1] else ALIGNMENT
            data += bytes(-(header_bytes + padding + len(data)) % alignment)
            header += entry + struct.pack("<Q", len(data))
            data += content
        path.write_bytes(header + bytes(padding) + data)
        return path

    def write_parts(self, folder, parts):
        """`parts` lists each file's tensor names. Returns the files."""
        paths = []
        for index, names in enumerate(parts):
            keys = {
                "split.no": np.uint16(index),
                "split.count": np.uint16(len(parts)),
                "split.tensors.count": np.int32(len(self.tensors)),
            }
            part = Model(keys if index else self.keys | keys, {name: self.tensors[name] for name in names})
            paths.append(part.write(folder / f"model-{index + 1:05}-of-{len(parts):05}.gguf"))
        return paths
