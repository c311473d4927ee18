"""Tokenizers of the `tokenizers` package, as the oracle, and GGUF files that hold the same vocabulary."""

import functools
import json
import random
import subprocess
from pathlib import Path

import gguf
import pytest

# Now, before any test redirects the hub: the package reads its variables once, when first used.
from huggingface_hub import close_session, hf_hub_download
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
MARKERS += ["<tool_response>", "</tool_response>", "<think>ing", "｜DSML｜"]

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "qwen35": CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES,
    "qwen2": CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES,
    "llama-bpe": CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES,
}
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    + r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + SPACES,
]
SPLITS = {pre: [pattern] for pre, pattern in PATTERNS.items()} | {"joyai-llm": DEEPSEEK_PATTERNS}
PRE_TOKENIZERS = [*SPLITS, "smollm", "gpt-2"]

# Texts are strung together from these, so that each rule meets each other.
FRAGMENTS = [
    *["the", "The", "cat", "a", "I", "x_y", "camelCase", "it", "'s", "'S", "'T", "'re", "'LL", "'d", "'\u017f"],
    *["'", '"', ".", ",", "--", "==", "(", ")", "{", "};", "//", "<", "|", ">", "\\"],
    *["0", "7", "42", "2026", "3.14159", "²", "½", "٣٤", "Ⅷ"],
    *[" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\r", "\t", "\x0b", "\x0c", "\x1c", "\x00", "\x04", "\x7f"],
    *["\x85", "\xa0", "\xad", "\u1680", "\u180e", "\u2003", "\u200b", "\u200d", "\u2028", "\u3000", "\ufeff"],
    *["\u00e9", "e\u0301", "\u0301", "\u0323", "\u0307", "\u0344", "\u212b", "\u0958", "\u0f73", "\u1f82", "\ufb01"],
    *["\u1112", "\u1161", "\u11ab", "\u11a7", "\ud558", "\ud55c", "\u304b\u3099", "\uf900", "\U0001d15e"],
    *["[", "`", "~", "@", "\u30ab\u30fb", "\u9fa6"],
    *["你好", "世界。", "привет", "नमस्ते", "ภาษาไทย", "مرحبا", "🙂", "👩\u200d💻", "\U0010ffff"],
]


def random_text(rng, most=12, fragments=FRAGMENTS):
    return "".join(rng.choices(fragments, k=rng.randint(0, most)))


@functools.cache
def trained():
    """Learnt with no pre-tokenizer, so that merges span the places to split and a wrong split shows in the ids."""
    rng = random.Random(1)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=6000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([random_text(rng) for _ in range(8000)], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def pre_tokenizer(pre):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS.get(pre, [])]
    if pre == "smollm":
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    return pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre not in SPLITS)]
    )


@functools.cache
def oracle(pre):
    vocabulary, merges = trained()
    whole_pieces = pre == "llama-bpe"
    # Without its last merges, a token can be reached only as a whole piece.
    tokenizer = Tokenizer(models.BPE(vocabulary, merges[:3000] if whole_pieces else merges, ignore_merges=whole_pieces))
    tokenizer.pre_tokenizer = pre_tokenizer(pre)
    if pre.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(MARKERS)
    return tokenizer


def plain_ids(tokenizer, text):
    """The ids of a text in which markers stay text."""
    tokenizer.encode_special_tokens = True
    ids = tokenizer.encode(text).ids
    tokenizer.encode_special_tokens = False
    return ids


def metadata(tokenizer, pre):
    ids = tokenizer.get_vocab()
    added = tokenizer.get_added_tokens_decoder()
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [3 if index in added else 1 for index in range(len(ids))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
    }


def write_gguf(path, keys, architecture="llama", tensors=None):
    """A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (tensors or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def drive(winnow, model, requests):
    """The replies of tests/tools/text_driver.c."""
    lines = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)
    command = [winnow.program.with_name("text_driver"), model]
    run = subprocess.run(command, input=lines.encode(errors="surrogateescape"), capture_output=True, check=False)
    assert run.returncode == 0, run.stderr
    replies = [json.loads(line) for line in run.stdout.splitlines()]
    assert len(replies) == len(requests)
    return replies


def assert_same_ids(winnow, model, tokenizer, texts):
    replies = drive(winnow, model, [{"text": text, "control": True} for text in texts])
    for text, reply in zip(texts, replies, strict=True):
        assert reply["ids"] == tokenizer.encode(text).ids, ascii(text[:200])


def hard_texts(count, markers=MARKERS):
    rng = random.Random(2)
    fragments = [*FRAGMENTS, *markers, "<|im_", "<think"]
    source = (Path(__file__).parents[2] / "include" / "winnow.h").read_text()
    runs = [fragment * 70 + tail for fragment in FRAGMENTS for tail in ("", "a")]
    marks = "a" + "".join(rng.choices("\u0301\u0323\u0307\u0316\u0334", k=200))
    return [source, marks, *runs, random_text(rng, 20000), *(random_text(rng, 16, fragments) for _ in range(count))]


@functools.cache
def download(repository, name):
    close_session()  # its shared client may date from a test that had cleared the proxy and certificate variables
    try:
        return hf_hub_download(repository, name, etag_timeout=5)
    except Exception as error:  # its clients raise many kinds
        return error


def hub_file(repository, name):
    found = download(repository, name)
    if isinstance(found, Exception):
        pytest.skip(f"the hub does not give {repository}/{name}: {type(found).__name__}")
    return found
