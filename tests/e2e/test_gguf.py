"""Model files: those that must open, and the one line that each unsound one gets."""

import gzip
import struct

import gguf
import numpy as np
import pytest
from gguf_bytes import (
    ARRAY,
    I32,
    Q2_0,
    Q4_K,
    Q8_0,
    STRING,
    U32,
    Tensor,
    dump,
    gguf_file,
    key,
    split_keys,
    tensor_list,
    tensor_values,
    write_parts,
)

A, B, C = (Tensor(name, (3,), data=np.float32([n, n + 1, n + 2]).tobytes()) for n, name in enumerate("abc"))
NAME = key("general.name", STRING, "test")


def assert_holds(winnow, path, *tensors):
    assert list(tensor_list(winnow, path)) == [tensor.name for tensor in tensors]
    for tensor in tensors:
        assert tensor_values(winnow, path, tensor.name).tobytes() == tensor.data


def assert_refused(winnow, path, *words, blamed=None):
    line = winnow.fails("info", "-m", path)
    for word in (str(blamed or path), *words):
        assert word in line
    return line


def nested(depth):
    return struct.pack("<IQ", ARRAY, 1) * (depth - 1) + struct.pack("<IQI", U32, 1, 7)


def at_offset(tensor, offset):
    return Tensor(tensor.name, tensor.shape, tensor.type, tensor.data, offset)


SOUND = {
    "version 3": gguf_file([A, B], [NAME]),
    "version 2": gguf_file([A, B], version=2),
    "alignment 256": gguf_file([A, B], [key("general.alignment", U32, 256)], alignment=256),
    "nested arrays": gguf_file([A, B], [key("deep", ARRAY, nested(3)), NAME]),
    "bytes after the end": gguf_file([A, B]) + bytes(100),
    "merged from parts": gguf_file([A, B], split_keys(0, 0, 2)),
    "last tensor on a 64 KiB boundary": gguf_file([A, at_offset(B, 65536 - 96)])[:-12].ljust(65536, b"\0") + B.data,
    "listed out of order": gguf_file([Tensor("a", (3,), 0, B.data, 32), Tensor("b", (3,), 0, A.data, 0)]),
}


@pytest.mark.parametrize("case", SOUND)
def test_sound_files_open_and_copy(winnow, tmp_path, case):
    path, copy = tmp_path / "my modèl-00001-of-00003.gguf", tmp_path / "copy.gguf"
    path.write_bytes(SOUND[case])
    assert_holds(winnow, path, A, B)
    dump(winnow, path, "write", copy)
    assert_holds(winnow, copy, A, B)


def test_a_copy_keeps_what_the_gguf_package_wrote(winnow, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    for kind in [
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float32",
        "float64",
        "bool",
    ]:
        getattr(writer, f"add_{kind}")(kind, 1)
    writer.add_array("words", ["é", "", "b c"])
    writer.add_tensor("cube", np.arange(30, dtype=np.float16).reshape(2, 3, 5))
    writer.add_tensor("vector", np.arange(7, dtype=np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    dump(winnow, tmp_path / "theirs.gguf", "write", tmp_path / "ours.gguf")

    def contents(name):
        reader = gguf.GGUFReader(tmp_path / name)
        fields = {field.name: (field.types, field.contents()) for field in reader.fields.values()}
        return fields, [(tensor.name, tensor.tensor_type, tensor.data.tolist()) for tensor in reader.tensors]

    assert contents("ours.gguf") == contents("theirs.gguf")


def test_any_part_opens_a_split_model(winnow, tmp_path):
    paths = write_parts(tmp_path, [[], [A, B], [C]])
    assert paths[0].stat().st_size % 32
    for path in paths:
        assert_holds(winnow, path, A, B, C)
    dump(winnow, paths[1], "write", tmp_path / "whole.gguf")
    assert_holds(winnow, tmp_path / "whole.gguf", A, B, C)


def test_parts_may_be_links_as_in_the_hub_cache(winnow, tmp_path):
    paths = write_parts(tmp_path, [[A], [B]])
    for index, path in enumerate(paths):
        path.symlink_to(path.rename(tmp_path / f"blob{index}"))
    assert_holds(winnow, paths[0], A, B)


def test_reference_files_open(winnow, shared):
    paths = list((shared / "golden").glob("*.gguf"))
    assert paths
    for path in paths:
        assert "token_embd.weight" in tensor_list(winnow, path)


FOREIGN_Q2 = Tensor("w", (256, 64), Q2_0, bytes(128 * 34))
HUGE = 2**64 - 1

UNSOUND = {
    "empty": (b"", "is empty"),
    "web page": (b"<!DOCTYPE html><title>404</title>", "HTML", "winnow pull"),
    "web page after a mark and blank lines": (b"\xef\xbb\xbf\r\n  <html>", "HTML"),
    "error in JSON": (b'{"error": "Invalid credentials"}', "JSON"),
    "LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS", "git lfs pull"),
    "safetensors": (struct.pack("<Q", 60) + b"{}".ljust(60), "safetensors", "winnow convert"),
    "zip": (b"PK\3\4" + bytes(30), "zip"),
    "gzip": (gzip.compress(gguf_file([A])), "gzip"),
    "before GGUF": (b"tjgg" + bytes(30), "older than GGUF"),
    "preallocated": (bytes(4096), "zeros", "unfinished download"),
    "text": (b"Entry not found", "not a GGUF file"),
    "big-endian": (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
    "version 1": (gguf_file([A], version=1), "version 1", "newer file"),
    "version 4": (gguf_file([A], version=4), "version 4", "update winnow"),
    "cut in the magic number": (b"GG", "truncated", "after 2 bytes"),
    "cut in the header": (gguf_file([A], [NAME])[:58], "truncated", "after 58 bytes", "at least 2 more"),
    "cut in the weights": (gguf_file([A, B])[:-40], "truncated", "100 of 140 bytes", "40 (40 B) are missing"),
    "cut by one byte": (gguf_file([A, B])[:-1], "truncated", "139 of 140 bytes"),
    "cut before the weights": (gguf_file([A, B])[:90], "truncated", "90 of 140 bytes"),
    "unknown type": (gguf_file([Tensor("w", type=99)]), "'w'", "unknown type 99", "another quantization"),
    "retired type": (gguf_file([Tensor("w", type=4)]), "'w'", "unknown type 4"),
    "rows not whole blocks": (gguf_file([Tensor("w", (640, 2), Q4_K)]), "'w'", "rows of 640", "Q4_K blocks of 256"),
    "duplicate tensor": (gguf_file([A, B, A]), "tensor 'a' appears twice"),
    "duplicate key": (gguf_file([A], [NAME, NAME]), "key 'general.name' appears twice"),
    "same offset": (gguf_file([A, at_offset(B, 0)]), "'a' takes 12 bytes", "overlaps 'b'"),
    "larger than its room": (
        gguf_file([Tensor("w", (32,), Q8_0), A]),
        "'w' takes 34 bytes",
        "overlaps 'a'",
        "32 bytes",
    ),
    "smaller than its room": (gguf_file([Tensor("w", data=bytes(96)), A]), "'w' takes 32 bytes", "short of 'a'", "96"),
    "another type 42": (gguf_file([FOREIGN_Q2, A]), "'w' has 4352 bytes", "needs 4608", "128 values in 34 bytes"),
    "another type 42, last": (gguf_file([A, FOREIGN_Q2]), "'w' has 4352 bytes", "128 values in 34 bytes"),
    "misaligned": (gguf_file([at_offset(A, 4)]), "offset 4", "multiple of 32"),
    "alignment 0": (gguf_file([A], [key("general.alignment", U32, 0)]), "general.alignment", "power of two"),
    "alignment 48": (gguf_file([A], [key("general.alignment", U32, 48)]), "general.alignment", "power of two"),
    "too many tensors": (b"GGUF" + struct.pack("<IQQ", 3, HUGE, 0), "number of tensors", str(HUGE), "262144"),
    "too many keys": (b"GGUF" + struct.pack("<IQQ", 3, 0, 65537), "number of keys", "65537", "65536"),
    "long array": (gguf_file([], [key("k", ARRAY, struct.pack("<IQ", I32, 2**62))]), "array", str(2**62), "limit"),
    "long string": (gguf_file([], [key("k", STRING, struct.pack("<Q", HUGE))]), "string", str(HUGE), "limit"),
    "deep array": (gguf_file([], [key("k", ARRAY, nested(100_000))]), "'k'", "limit of 8"),
    "unknown value type": (gguf_file([], [key("k\n", 13, b"")]), "'k?'", "value type 13"),
    "long name": (gguf_file([Tensor("w" * 256)]), "name", "256", "255"),
    "NUL in a name": (gguf_file([Tensor("w\0x")]), "NUL"),
    "five axes": (gguf_file([Tensor("w", (8, 1, 1, 1, 1))]), "5 axes"),
    "empty axis": (gguf_file([Tensor("w", (8, 0))]), "axis of 0"),
    "negative axis": (gguf_file([Tensor("w", (HUGE,))]), f"axis of {HUGE}"),
    "size that wraps to 0": (gguf_file([Tensor("w", (2**16,) * 4)]), "more values than the limit"),
    "offset that wraps": (gguf_file([at_offset(A, 2**64 - 32)]), "offset", "limit"),
    "too many parts": (gguf_file([A], split_keys(0, 5000, 1)), "5000", "1024"),
    "part beyond the last": (gguf_file([A], split_keys(2, 2, 1)), "split.no is 2"),
    "renamed part": (gguf_file([A], split_keys(1, 3, 1)), "part 2 of 3", "-00002-of-00003.gguf"),
}


@pytest.mark.parametrize("case", UNSOUND)
def test_unsound_files_get_one_line(winnow, tmp_path, case):
    contents, *words = UNSOUND[case]
    (tmp_path / "m.gguf").write_bytes(contents)
    line = assert_refused(winnow, tmp_path / "m.gguf").replace(str(tmp_path), "")
    assert [word for word in words if word not in line] == []


def test_no_such_file(winnow, tmp_path):
    assert_refused(winnow, tmp_path / "absent.gguf", "No such file")


@pytest.mark.parametrize("named", [0, 2])
def test_all_missing_parts_are_listed(winnow, tmp_path, named):
    paths = write_parts(tmp_path, [[], [A], [B], [C], []])
    missing = [paths[0], paths[3], paths[4]]
    for path in missing:
        path.unlink()
    assert_refused(
        winnow, paths[named], "3 of the model's 5 parts are missing: " + ", ".join(p.name for p in missing) + ";"
    )


def test_many_missing_parts_are_listed_by_number(winnow, tmp_path):
    paths = write_parts(tmp_path, [[]] * 60)
    for path in [paths[1], *paths[4:]]:
        path.unlink()
    assert_refused(winnow, paths[0], "57 of the model's 60 parts", "numbers 2, 5-60;")


WRONG_SECOND_PART = {
    "truncated": (gguf_file([B], split_keys(1, 2, 2))[:-5], "truncated", "5 (5 B) are missing"),
    "web page": (b"<html>", "HTML"),
    "a whole model": (gguf_file([B]), "not a part", "different models"),
    "the first again": (gguf_file([A], split_keys(0, 2, 2)), "is part 1 of 2"),
    "of a larger model": (gguf_file([B], split_keys(1, 2, 9)), "9 tensors", "different models"),
    "of another name": (gguf_file([B], [*split_keys(1, 2, 2), key("general.name", STRING, "x")]), "'x'", "'test'"),
}


@pytest.mark.parametrize("case", WRONG_SECOND_PART)
def test_the_unsound_part_is_named(winnow, tmp_path, case):
    contents, *words = WRONG_SECOND_PART[case]
    first, second = write_parts(tmp_path, [[A], [B]])
    first.write_bytes(gguf_file([A], [NAME, *split_keys(0, 2, 2)]))
    second.write_bytes(contents)
    assert_refused(winnow, first, *words, blamed=second)


@pytest.mark.parametrize(("tensors", "cause"), [([A], "'a' appears twice"), ([B, C], "2 tensors and its parts hold 3")])
def test_parts_that_were_cut_differently(winnow, tmp_path, tensors, cause):
    first, second = write_parts(tmp_path, [[A], [B]])
    second.write_bytes(gguf_file(tensors, split_keys(1, 2, 2)))
    assert_refused(winnow, first, cause, "different models or uploads")
