"""What `winnow convert` writes, and what it refuses. test_recorded_logits.py checks the numbers."""

import dataclasses
import functools
import json

import numpy as np
import pytest
import tiny_models
from editable_gguf import Model, Packed, Type
from tiny_models import END_OF_TEXT, IM_END, IM_START, QWEN35_PATTERN, VOCABULARY, byte_level, split_steps

LAYER = "model.language_model.layers"


@pytest.fixture
def llama():
    return tiny_models.checkpoint("llama")


@pytest.fixture
def qwen():
    return tiny_models.checkpoint("qwen4exp")


@pytest.fixture
def save(tmp_path_factory):
    return lambda checkpoint: checkpoint.write(tmp_path_factory.mktemp("convert") / "tiny")


@pytest.fixture
def convert(winnow, save):
    """Converts a folder or a checkpoint, and returns the file."""

    def run(source, *flags):
        folder = save(source) if isinstance(source, tiny_models.Checkpoint) else source
        winnow("convert", folder, folder / "out.gguf", *flags)
        return folder / "out.gguf"

    return run


@pytest.fixture
def refused(winnow, save):
    """Checks that the message has all of `words`, and that no file is left."""

    def run(source, *words):
        folder = save(source) if isinstance(source, tiny_models.Checkpoint) else source
        line = winnow.fails("convert", folder, folder / "out.gguf")
        assert str(folder) in line and all(word in line for word in words), line
        assert not list(folder.glob("out.gguf*"))

    return run


# ---- What is written ----


def test_keys(convert, qwen):
    keys = {key: np.asarray(value).tolist() for key, value in Model.read(convert(qwen)).keys.items()}
    expected = {
        "general.architecture": "qwen4exp",
        "general.name": "tiny",
        "general.file_type": 7,
        "general.sampling.temp": 0.75,
        "general.sampling.top_k": 20,
        "general.sampling.top_p": 0.5,
        "winnow.converter_version": 1,
        "qwen4exp.full_attention_interval": 3,
        "qwen4exp.attention.compress_ratios": [0, 0, 4, 0, 0, 4],
        "qwen4exp.rope.dimension_sections": [6, 5, 5, 0],
        "qwen4exp.ple.layers": [1],
        "qwen4exp.ple.eos_token_id": END_OF_TEXT,
        "qwen4exp.ple.head_vocab_sizes": [211, 223, 227, 229],
        "tokenizer.ggml.eos_token_id": IM_END,
        "tokenizer.ggml.eot_token_id": END_OF_TEXT,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": tiny_models.TEMPLATE,
    }
    assert {key: keys.get(key) for key in expected} == expected


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])  # merges as strings, and as pairs
def test_vocabulary(convert, architecture):
    keys = Model.read(convert(tiny_models.checkpoint(architecture))).keys
    padding = [f"[PAD{index}]" for index in range(265, VOCABULARY)]
    assert keys["tokenizer.ggml.tokens"][256:] == ["Ġt", "he", "Ġthe", "in", *tiny_models.ADDED, *padding]
    assert keys["tokenizer.ggml.token_type"].tolist() == [1] * 260 + [3, 3, 3, 3, 4] + [5] * len(padding)
    assert keys["tokenizer.ggml.merges"] == ["Ġ t", "h e", "Ġt he", "i n"]


QWEN2_PATTERN = QWEN35_PATTERN.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")


@pytest.mark.parametrize(
    ("name", "normalizer", "steps"),
    [
        ("qwen35", {"type": "NFC"}, split_steps(QWEN35_PATTERN)),
        ("qwen2", {"type": "Sequence", "normalizers": [{"type": "NFC"}]}, split_steps(QWEN2_PATTERN)),
        ("llama-bpe", None, split_steps(QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))),
        ("smollm", None, [{"type": "Digits", "individual_digits": True}, byte_level(True)]),
        ("gpt-2", None, [{"type": "ByteLevel", "add_prefix_space": False}]),
    ],
)
def test_pre_tokenizers(convert, llama, name, normalizer, steps):
    stage = steps[0] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}
    llama.tokenizer |= {"normalizer": normalizer, "pre_tokenizer": stage}
    llama.tokenizer["model"]["ignore_merges"] = name == "llama-bpe"
    assert Model.read(convert(llama)).keys["tokenizer.ggml.pre"] == name


def test_leading_token_template_file_and_configured_tokens(convert, save, llama):
    single = [{"SpecialToken": {"id": "<|im_start|>"}}, {"Sequence": {"id": "A"}}]
    processors = [byte_level(True), {"type": "TemplateProcessing", "single": single}]
    llama.tokenizer["post_processor"] = {"type": "Sequence", "processors": processors}
    llama.tokenizer_config["added_tokens_decoder"] = {"266": {"content": "<tts>", "special": True}}
    folder = save(llama)
    (folder / "chat_template.jinja").write_text("é {{ messages }}", "utf-8-sig")
    keys = Model.read(convert(folder)).keys
    assert keys["tokenizer.ggml.add_bos_token"] and keys["tokenizer.ggml.bos_token_id"] == IM_START
    assert keys["tokenizer.chat_template"] == "é {{ messages }}"
    assert keys["tokenizer.ggml.tokens"][265:267] == ["[PAD265]", "<tts>"]


def test_optional_files_may_be_absent(convert, save, llama):
    folder = save(llama)
    (folder / "tokenizer_config.json").unlink()
    (folder / "generation_config.json").unlink()
    keys = Model.read(convert(folder)).keys
    assert keys["tokenizer.ggml.eos_token_id"] == END_OF_TEXT and "general.sampling.temp" not in keys


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0, Type.BF16, Type.F16], ids=lambda kind: kind.name)
def test_types(convert, save, qwen, kind):
    folder = save(qwen)
    exact = Model.read(convert(folder, "--type", "f32")).tensors
    tensors = Model.read(convert(folder, "--type", kind.name.lower())).tensors
    fine = Type.Q8_0 if kind == Type.Q4_0 else kind
    types = {name: getattr(tensor, "type", Type.F32) for name, tensor in tensors.items()}
    assert types["blk.0.ffn_up_exps.weight"] == types["blk.0.ssm_out.weight"] == kind
    assert types["output.weight"] == types["blk.0.hc_ffn_up.weight"] == fine
    assert types["blk.0.ffn_gate_inp.weight"] == types["blk.2.indexer.k_proj.weight"] == Type.F32
    for name, values in exact.items():
        stored = tensors[name].values() if isinstance(tensors[name], Packed) else tensors[name]
        most = {Type.Q8_0: 0.01, Type.Q4_0: 0.12}.get(types[name], 0)
        assert np.linalg.norm(stored - values) <= most * np.linalg.norm(values), name


def test_long_and_odd_rows(convert, llama):
    llama.config["intermediate_size"] = width = 2100  # more than is made at a time, and no whole number of blocks
    for name in [name for name in llama.tensors if ".mlp." in name]:
        llama.tensors[name] = np.resize(llama.tensors[name], (96, width) if "down" in name else (width, 96))
    down = Model.read(convert(llama)).tensors["blk.0.ffn_down.weight"]
    assert down.type == Type.F16
    np.testing.assert_array_equal(down.values(), llama.tensors["model.layers.0.mlp.down_proj.weight"])


def test_a_tied_head_is_stored_only_if_it_differs(convert, llama):
    llama.tensors["lm_head.weight"] = llama.tensors["model.embed_tokens.weight"]
    assert "output.weight" not in Model.read(convert(llama)).tensors
    llama.tensors["lm_head.weight"] = -llama.tensors["lm_head.weight"]
    assert "output.weight" in Model.read(convert(llama)).tensors


def test_irregular_layers_are_listed(convert, qwen):
    qwen.text_config["num_hidden_layers"] = 5
    del qwen.text_config["layer_types"][3]
    kept = {name: tensor for name, tensor in qwen.tensors.items() if not name.startswith(f"{LAYER}.3.")}
    qwen.tensors = {
        name.replace("layers.4.", "layers.3.").replace("layers.5.", "layers.4."): t for name, t in kept.items()
    }
    keys = Model.read(convert(qwen)).keys
    assert keys["qwen4exp.attention.recurrent_layers"].tolist() == [True, True, False, True, False]


def test_layouts_give_the_same_file(convert, qwen):
    """A plain CausalLM in one F32 file with the table whole, against shards of BF16 beside a vision tower."""
    expected = convert(qwen).read_bytes()
    tensors = tiny_models.weights("qwen4exp", tiny_models.recording("qwen4exp")[0])
    plain = dataclasses.replace(qwen, layout=tiny_models.Layout({}, "F32"), config=qwen.text_config, tensors=tensors)
    assert convert(plain).read_bytes() == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(convert, save, qwen, encoding):
    folder = save(qwen)
    expected = convert(folder).read_bytes()
    for path in folder.glob("*.json"):
        path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
    assert convert(folder).read_bytes() == expected


# ---- What is refused ----

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
PAGE = b"\n<!DOCTYPE html>\n<html><body>403</body></html>"


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize(("contents", "cause"), [(POINTER, "Git LFS pointer"), (PAGE, "HTML page"), (b"", "empty")])
def test_failed_downloads(refused, save, llama, file, contents, cause):
    folder = save(llama)
    (folder / file).write_bytes(contents)
    refused(folder, file, cause)


@pytest.mark.parametrize("length", [5, 100, 100_000, -1])
def test_truncated_weights(refused, save, llama, length):
    path = save(llama) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    refused(path.parent, path.name, "truncated")


entry = functools.partial(dict, dtype="F32", shape=[2], data_offsets=[0, 8])


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry(dtype="F31")}, "F31"),
        ({"a": None}, "dtype"),
        ({"a": entry(shape=[-2])}, "shape [-2]"),
        ({"a": entry(shape=[2**32, 2**32], data_offsets=[0, 0])}, "limits"),
        ({"a": entry(shape=[1] * 9)}, "8 axes"),
        ({"a": entry(shape=[3])}, "make 12"),
        ({"a": entry(data_offsets=[8, 0])}, "data_offsets"),
        ({"a": entry(data_offsets=[2**70, 2**70 + 8])}, "data_offsets"),
        ({"a": entry(), "b": entry()}, "overlap"),
        ({"a" * 300: entry()}, "limit is 255"),
        ({}, "no tensors"),
        ([], "not a safetensors file"),
    ],
)
def test_bad_headers(refused, save, llama, header, cause):
    folder, text = save(llama), json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    refused(folder, cause)


@pytest.mark.parametrize("text", ['{"model_type": "llama"', '{"model_type": "llama",}', "{} {}", "[]"])
def test_bad_json(refused, save, llama, text):
    folder = save(llama)
    (folder / "config.json").write_text(text)
    refused(folder, "config.json", "bad JSON at byte")


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_files(refused, save, llama, file):
    folder = save(llama)
    (folder / file).unlink()
    refused(folder, file)


def test_missing_shards_are_all_listed(refused, save, qwen):
    folder, names = save(qwen), [f"model-0000{index}-of-00003.safetensors" for index in [1, 3]]
    for name in names:
        (folder / name).unlink()
    refused(folder, "2 of its 3 shards", *names)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["../model.safetensors"], ["not the name of a file in this folder"]),
        ([f"model-{index:05}-of-00131.safetensors" for index in range(131)], ["131 of its 131", "more"]),
        ([str(index) for index in range(4097)], ["limit of 4096"]),
    ],
)
def test_bad_index(refused, save, llama, files, words):
    folder = save(llama)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(files))}))
    refused(folder, *words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, ["gpt2", "qwen4_exp"]),
        ({"quantization_config": {"quant_method": "fp8"}}, ["quantized", "fp8"]),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, ["RoPE scaling", "llama3"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
        ({"output_gate_type": None}, ["output_gate_type", "sigmoid"]),
        ({"hidden_size": None}, ["hidden_size is missing"]),
        ({"hidden_size": 0}, ["hidden_size is 0"]),
        ({"hidden_size": 2**70}, ["hidden_size", "16777216"]),
        ({"hidden_size": 128}, ["embed_tokens", "[288, 96]", "[288, 128]"]),
        ({"rms_norm_eps": float("nan")}, ["rms_norm_eps"]),
        ({"linear_num_key_heads": 4}, ["linear_num_key_heads (4)"]),
        ({"num_experts_per_tok": 9}, ["num_experts_per_tok (9)"]),
        ({"num_hidden_layers": 5}, ["layer_types has 6"]),
        ({"ple_layer_ids": [1, 2]}, ["ple_layer_ids"]),
        ({"ngram_size": 1}, ["n-gram heads (0)"]),
    ],
)
def test_bad_config(refused, qwen, change, words):
    qwen.config = qwen.text_config | change
    refused(qwen, *words)


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("2.self_attn.k_proj.weight", None, ["k_proj.weight is missing"]),
        ("1.ple.ple_embedding.ngram_embedding.shard_10.weight", None, ["n-gram head 3", "shards missing"]),
        ("2.self_attn.k_proj.weight", np.ones((96, 128), np.float32), ["[96, 128]", "[128, 96]"]),
        ("2.self_attn.k_proj.weight", np.ones((128, 96), np.int8), ["is I8", "unquantized"]),
        ("2.self_attn.k_proj.weight", np.full((128, 96), np.nan, np.float32), ["k_proj", "not finite"]),
        ("2.self_attn.k_proj.bias", np.ones(128, np.float32), ["k_proj.bias has no place"]),
    ],
)
def test_bad_tensors(refused, qwen, name, values, words):
    qwen.tensors[f"{LAYER}.{name}"] = values
    if values is None:
        del qwen.tensors[f"{LAYER}.{name}"]
    refused(qwen, *words)


def test_the_last_value_written_is_checked_too(refused, llama):
    llama.tensors["model.layers.2.mlp.down_proj.weight"][-1, -1] = np.inf
    refused(llama, "layers.2.mlp.down_proj", "not finite")


@pytest.mark.parametrize(
    ("change", "model_change", "words"),
    [
        ({"pre_tokenizer": {"type": "Metaspace"}}, {}, ["pre-tokenizer", "Metaspace"]),
        ({"normalizer": {"type": "Lowercase"}}, {}, ["pre-tokenizer", "Lowercase"]),
        ({}, {"byte_fallback": True}, ["byte-level BPE"]),
        ({}, {"merges": ["a b c"]}, ["a b c"]),
        ({}, {"vocab": {"a": 288}}, ["id 288", "288 tokens"]),
        ({}, {"vocab": {"a": 1, "b": 1}}, ["share the id 1"]),
    ],
)
def test_bad_tokenizer(refused, llama, change, model_change, words):
    llama.tokenizer |= change
    llama.tokenizer["model"] |= model_change
    refused(llama, "tokenizer.json", *words)


def test_wrong_calls(winnow, save, llama):
    folder = save(llama)
    weights = (folder / "model.safetensors").read_bytes()
    assert "only a .gguf" in winnow.fails("convert", folder, folder / "model.safetensors", status=2)
    assert (folder / "model.safetensors").read_bytes() == weights
    assert "q8_0|bf16" in winnow.fails("convert", folder, folder / "out.gguf", "--type", "q3_k", status=2)
    assert "not a folder" in winnow.fails("convert", folder / "config.json", folder / "out.gguf")
    assert "cannot create" in winnow.fails("convert", folder, folder / "absent" / "out.gguf")
