"""GGUF files made byte by byte, unsound ones too, and the gguf_dump tool that reads them back."""

import struct
import subprocess
from dataclasses import dataclass

import numpy as np

U16, U32, I32, STRING, ARRAY = 2, 4, 5, 8, 9
F32, Q8_0, Q4_K, Q2_0 = 0, 8, 12, 42


def text(value):
    data = value.encode()
    return struct.pack("<Q", len(data)) + data


def key(name, kind, value):
    """One record. `value` is a string, an integer, or bytes already encoded."""
    if not isinstance(value, bytes):
        value = text(value) if kind == STRING else struct.pack({U16: "<H", U32: "<I", I32: "<i"}[kind], value)
    return text(name) + struct.pack("<I", kind) + value


@dataclass
class Tensor:
    name: str
    shape: tuple = (8,)
    type: int = F32
    data: bytes = bytes(32)
    offset: int | None = None  # by default, after the one before


def padded(data, alignment):
    return data + bytes(-len(data) % alignment)


def gguf_file(tensors=(), keys=(), version=3, alignment=32):
    """Nothing is padded at the end: not the last tensor, nor a header without tensors."""
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join(keys)
    data = b""
    for tensor in tensors:
        data = padded(data, alignment)
        offset = len(data) if tensor.offset is None else tensor.offset
        axes = len(tensor.shape)
        header += text(tensor.name) + struct.pack(f"<I{axes}QIQ", axes, *tensor.shape, tensor.type, offset)
        data += tensor.data
    return padded(header, alignment) + data if tensors else header


def split_keys(index, count, tensor_count):
    return [key("split.no", U16, index), key("split.count", U16, count), key("split.tensors.count", I32, tensor_count)]


def write_parts(folder, parts, stem="model"):
    """Writes each list of tensors as one part, and returns the paths."""
    paths = [folder / f"{stem}-{index + 1:05}-of-{len(parts):05}.gguf" for index in range(len(parts))]
    for index, (path, tensors) in enumerate(zip(paths, parts, strict=True)):
        path.write_bytes(gguf_file(tensors, split_keys(index, len(parts), sum(map(len, parts)))))
    return paths


def dump(winnow, model, *action):
    command = [winnow.program.with_name("gguf_dump"), model, *action]
    run = subprocess.run(command, capture_output=True, timeout=60, check=False)
    assert run.returncode == 0, run.stderr
    return run.stdout


def tensor_list(winnow, model):
    """Name to (shape, type, bytes), with four axes."""
    rows = (line.split("\t") for line in dump(winnow, model, "list").decode().splitlines())
    return {name: (tuple(map(int, shape.split(","))), kind, int(size)) for name, shape, kind, size in rows}


def tensor_values(winnow, model, name):
    return np.frombuffer(dump(winnow, model, "values", name), np.float32)
