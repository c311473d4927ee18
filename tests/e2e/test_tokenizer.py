"""The tokenizer against the `tokenizers` package, and the `tokenize` command."""

import json
import os

import pytest
from tokenizers import Tokenizer, pre_tokenizers
from vocabularies import (
    MARKERS,
    PRE_TOKENIZERS,
    assert_same_ids,
    drive,
    hard_texts,
    hub_file,
    metadata,
    oracle,
    plain_ids,
    write_gguf,
)

TEXT = "Gr\u00fc\u00dfe, the cat said.\r\n你好 🙂\n"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("qwen") / "qwen.gguf", metadata(oracle("qwen35"), "qwen35"))


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_ids_are_exact(winnow, tmp_path, pre):
    model = write_gguf(tmp_path / "model.gguf", metadata(oracle(pre), pre))
    assert_same_ids(winnow, model, oracle(pre), hard_texts(2500))


@pytest.mark.parametrize(
    ("repository", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_real_vocabularies_are_exact(winnow, tmp_path, repository, pre):
    tokenizer = Tokenizer.from_file(hub_file(repository, "tokenizer.json"))
    assert_same_ids(winnow, write_gguf(tmp_path / "model.gguf", metadata(tokenizer, pre)), tokenizer, hard_texts(1000))


def test_qwens_own_vocabulary_gives_the_recorded_ids(winnow, shared):
    model = os.environ.get("WINNOW_QWEN")
    if not model:
        pytest.skip("$WINNOW_QWEN names no GGUF file of Qwen3.5, 3.6 or 3.8")
    entries = json.loads((shared / "models/qwen3.8-flash-next/tokenizer-qwen36-encodings.json").read_text())["entries"]
    replies = drive(winnow, model, [{"text": entry["text"], "control": True} for entry in entries])
    assert [reply["ids"] for reply in replies] == [entry["ids"] for entry in entries]


def test_without_control_markers_stay_text(winnow, qwen):
    text = " and ".join(MARKERS)
    ids = [int(word) for word in winnow("tokenize", "-m", qwen, "-p", text, "--plain").stdout.split()]
    assert ids == plain_ids(oracle("qwen35"), text)
    assert not set(ids) & set(oracle("qwen35").get_added_tokens_decoder())


def test_long_runs_take_no_quadratic_time(winnow, qwen):
    units = ["a", " ", "\n", " \n", "=", "7", "<", "\u3000", "你", "\u0301\u0323", "\udcff"]
    for unit, reply in zip(
        units, drive(winnow, qwen, [{"text": u * 100_000, "control": True} for u in units]), strict=True
    ):
        assert "error" not in reply and reply["ids"] and reply["seconds"] < 3, ascii(unit)


def test_bytes_that_are_not_utf8_are_encoded_as_they_are(winnow, qwen):
    tokenizer = oracle("qwen35")
    (reply,) = drive(winnow, qwen, [{"text": "the\udcff\udce4\udcbd cat\udcf0"}])
    stray = [tokenizer.token_to_id(chr(byte)) for byte in b"\xff\xe4\xbd\xf0"]
    assert reply["ids"] == tokenizer.encode("the").ids + stray[:3] + tokenizer.encode(" cat").ids + stray[3:]


def small_vocabulary(**changes):
    keys = {"model": "gpt2", "tokens": ["a", "b", "ab", "<s>"], "token_type": [1, 1, 1, 3], "merges": ["a b"]}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items()}


@pytest.mark.parametrize(
    ("changes", "text", "ids"),
    [
        ({}, "axb", "2"),  # a byte with no token is dropped before the merges, as `tokenizers` does
        ({"token_type": [1, 1, 3, 3], "tokens": ["a", "b", "ab", "ab"]}, "axb", "0 1"),  # text never becomes a marker
        ({"add_bos_token": True, "bos_token_id": 3}, "ab", "3 2"),
        ({"add_bos_token": True, "bos_token_id": 3}, "<s>ab", "3 2"),
        ({"token_type": None}, "ab", "2"),
    ],
)
def test_unusual_vocabularies(winnow, tmp_path, changes, text, ids):
    model = write_gguf(tmp_path / "model.gguf", small_vocabulary(**changes))
    assert winnow("tokenize", "-m", model, "-p", text).stdout == ids + "\n"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": None}, "has no tokenizer"),
        ({"model": "llama"}, "tokenizer 'llama' is not supported"),
        ({"pre": "tekken"}, "pre-tokenizer 'tekken' is not supported"),
        ({"tokens": None}, "tokenizer.ggml.tokens is missing"),
        ({"tokens": [1, 2, 3, 4]}, "no list of strings"),
        ({"tokens": ["a", "b", "ab", "x" * 300]}, "token 3 has 300 bytes; the limit is 256"),
        ({"tokens": ["a", "b", "x" * 3000, "<s>"]}, "token 2 has 3000 bytes"),
        ({"token_type": [1, 1]}, "2 entries for 4 tokens"),
        ({"token_type": [1, 1, 1, 99]}, "token 3 no known type"),
        ({"merges": None}, "tokenizer.ggml.merges is missing"),
        ({"merges": ["ab"]}, "merge 0 ('ab') is not two tokens"),
        ({"merges": ["a " + "b" * 5000]}, "is not two tokens"),
        ({"merges": ["a b", "b a"]}, "merge 1 ('b a') needs a token"),
        ({"merges": [" ab"]}, "needs a token"),
        ({"eos_token_id": 4}, "eos_token_id is 4, but there are 4 tokens"),
    ],
)
def test_broken_vocabularies_are_refused(winnow, tmp_path, changes, words):
    line = winnow.fails("tokenize", "-m", write_gguf(tmp_path / "broken.gguf", small_vocabulary(**changes)), "-p", "ab")
    assert "broken.gguf" in line and words in line


def test_pieces_and_count(winnow, tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    model = write_gguf(tmp_path / "model.gguf", small_vocabulary(tokens=[*alphabet, "ab"], token_type=None))
    lines = winnow("tokenize", "-m", model, "--pieces", stdin="ab\n\x1b\u00e9".encode()).stdout.splitlines()
    assert lines == ['256\t"ab"', '198\t"\\n"', '215\t"\\x1b"', '127\t"\\xc3"', '102\t"\\xa9"']
    assert winnow("tokenize", "-m", model, "-p", "abc", "--count").stdout == "2\n"


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_file_reads_the_same_in_every_encoding(winnow, qwen, tmp_path, encoding, mark):
    expected = " ".join(map(str, oracle("qwen35").encode(TEXT).ids)) + "\n"
    (tmp_path / "prompt.txt").write_bytes((mark + TEXT).encode(encoding))
    assert winnow("tokenize", "-m", qwen, "-f", tmp_path / "prompt.txt").stdout == expected
    assert winnow("tokenize", "-m", qwen, stdin=(mark + TEXT).encode(encoding)).stdout == expected


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ("one\ncaf\u00e9 au lait".encode("cp1252"), "byte 0xE9 at offset 7 (line 2)"),
        ("你好".encode()[:-1], "byte 0xE5 at offset 3"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file: it has a NUL byte at offset 8"),
        (b"some text with one \0 in it", "NUL byte at offset 19"),
        ("ab".encode("utf-16") + b"c", "UTF-16LE text at offset 6"),
        (b"\xfe\xff\0a\xd8\x3d\0b", "UTF-16BE text at offset 4"),
        (b"\xff\xfe\0\0\0\0\x11\0", "UTF-32LE text at offset 4"),
    ],
)
def test_a_file_that_is_no_text_is_refused(winnow, qwen, tmp_path, contents, words):
    (tmp_path / "prompt.txt").write_bytes(contents)
    line = winnow.fails("tokenize", "-m", qwen, "-f", tmp_path / "prompt.txt")
    assert "prompt.txt" in line and words in line


def test_a_file_past_the_limit_is_refused(winnow, qwen, tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate((64 << 20) + 1)
    assert "limit of 64" in winnow.fails("tokenize", "-m", qwen, "-f", tmp_path / "huge.txt")
