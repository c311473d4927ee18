"""Every published layout of a qwen4exp file gives the same logits, and a file that is not a sound model is refused."""

import numpy as np
import pytest
import tiny_models
from editable_gguf import Model, Packed, Type
from model_checks import assert_close, refuse

IDS = tiny_models.token_ids()[:100]  # well past the indexer's budget
LAYERS, ATTENTION_LAYER = 6, 2
TABLE = "per_layer_token_embd.weight"


@pytest.fixture(scope="module")
def original(winnow, tmp_path_factory):
    folder = tiny_models.checkpoint("qwen4exp").write(tmp_path_factory.mktemp("dialects") / "checkpoint")
    winnow("convert", folder, folder / "model.gguf", "--type", "f32")
    return Model.read(folder / "model.gguf")


@pytest.fixture
def model(original):
    return original.copy()


@pytest.fixture(scope="module", params=["precise", "fast"])
def logits(request, winnow):
    flags = ["--precise"] if request.param == "precise" else []
    return lambda path: winnow.logits(path, IDS, "--decode", 8, *flags, last=48)


@pytest.fixture(scope="module")
def expected(original, logits, tmp_path_factory):
    return logits(original.write(tmp_path_factory.mktemp("plain") / "model.gguf"))


# ---- Dialects ----


def join(model, joined, *parts):
    for first in model.named(f".{parts[0]}.weight"):
        block = first.removesuffix(f"{parts[0]}.weight")
        matrices = [model.tensors.pop(f"{block}{part}.weight") for part in parts]
        model.tensors[f"{block}{joined}.weight"] = np.concatenate(matrices, axis=-2)


def join_rows(model):
    join(model, "hc_attn_down_inject", "hc_attn_down", "hc_attn_inject")
    join(model, "hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject")
    join(model, "attn_qkv_gate", "attn_qkv", "attn_gate")
    join(model, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")


def join_experts(model):
    join(model, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")


def join_attention(model):
    join(model, "attn_qkv", "attn_q", "attn_k", "attn_v")


def list_recurrent_layers(model):
    model.keys["qwen4exp.attention.recurrent_layers"] = model.keys["qwen4exp.attention.compress_ratios"] == 0
    model.keys["qwen4exp.full_attention_interval"] = np.uint32(4)  # wrong, and overruled


def shape_gains_by_stream(model):
    for name in model.named("hc_norm.weight", "n_norm.weight", "_key.weight", "_query.weight", "norm_conv.weight"):
        if model.tensors[name].ndim == 1:
            model.tensors[name] = model.tensors[name].reshape(4, -1)


def widen_integers(model):
    for key, value in model.keys.items():
        if key.startswith("qwen4exp.") and value.dtype.kind in "iu":
            model.keys[key] = value.astype(np.uint64 if value.ndim else np.int64)


def drop_optional_keys_and_add_others(model):
    for key in ["qwen4exp.vocab_size", "qwen4exp.rope.dimension_sections", "general.name", "general.file_type"]:
        del model.keys[key]
    model.keys |= {"general.tags": ["a", "b"], "quantize.imatrix.chunks_count": np.int32(3), "qwen4exp.new": "x"}


def add_draft_block(model):
    block, width = f"blk.{ATTENTION_LAYER}.", int(model.keys["qwen4exp.embedding_length"])
    draft = {name.removeprefix(block): tensor for name, tensor in model.tensors.items() if name.startswith(block)}
    draft |= {
        f"nextn.hc_head_{part}.weight": model.tensors[f"output_hc_{part}.weight"] for part in ["norm", "down", "up"]
    }
    for name, shape in {"eh_proj": (width, 2 * width), "enorm": width, "hnorm": 4 * width}.items():
        draft[f"nextn.{name}.weight"] = np.ones(shape, np.float32)
    model.tensors |= {f"blk.{LAYERS}.{name}": tensor for name, tensor in draft.items()}
    model.keys |= {"qwen4exp.block_count": np.uint32(LAYERS + 1), "qwen4exp.nextn_predict_layers": np.uint32(1)}
    model.keys["qwen4exp.attention.compress_ratios"] = np.append(model.keys["qwen4exp.attention.compress_ratios"], 0)


@pytest.mark.parametrize(
    "rewrite",
    [
        join_rows,
        join_experts,
        join_attention,
        list_recurrent_layers,
        shape_gains_by_stream,
        widen_integers,
        drop_optional_keys_and_add_others,
        add_draft_block,
    ],
)
def test_layouts_give_the_same_bytes(model, rewrite, logits, expected, tmp_path):
    rewrite(model)
    np.testing.assert_array_equal(logits(model.write(tmp_path / "model.gguf")), expected)


def test_split_with_an_empty_first_part(model, logits, expected, tmp_path):
    names = list(reversed(model.tensors))
    paths = model.write_parts(tmp_path, [[], names[::2], names[1::2]])  # every layer straddles two parts
    np.testing.assert_array_equal(logits(paths[0]), expected)
    np.testing.assert_array_equal(logits(paths[2]), expected)


HYPER_CONNECTIONS = ("_down.weight", "_up.weight", "_inject.weight")


def test_gsq(winnow, model, tmp_path):
    plain = model.write(tmp_path / "plain.gguf")
    model.repack(Type.BF16, *HYPER_CONNECTIONS, "ssm_alpha.weight", "ssm_beta.weight")
    model.repack(Type.BF16, "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight")
    model.repack(Type.F16, "ple_conv1d.weight")
    assert model.tensors["blk.0.ffn_gate_inp_shexp.weight"].data.ndim == 1
    paths = model.write_parts(tmp_path, [[name for name in model.tensors if name != TABLE], [TABLE]])
    assert_close(winnow, IDS, paths[0], plain)


def random_q2_k(shape, random):
    """One block a row: 80 bytes of scales and values, then two F16 factors, chosen for a mean near 0."""
    blocks = random.randint(0, 256, (*shape, 84), np.uint8)
    blocks[..., 80:] = np.array([0.006, 0.009], np.float16).view(np.uint8)
    return Packed(Type.Q2_K, blocks)


def test_ds4(winnow, model, tmp_path):
    plain, random = model.copy(), np.random.RandomState(2)
    hidden = int(model.keys["qwen4exp.expert_feed_forward_length"])
    for name in model.named("ffn_down_exps.weight"):
        model.tensors[name] = random_q2_k(model.tensors[name].shape[:2], random)  # the padding is not zero
        plain.tensors[name] = model.tensors[name].values()[..., :hidden]
    add_draft_block(model)
    widen_integers(model)
    model.repack(Type.F16, *HYPER_CONNECTIONS)
    rows, columns = model.tensors[TABLE].shape
    model.tensors[TABLE] = Packed.of(model.tensors.pop(TABLE), Type.BF16)
    del model.keys["qwen4exp.rope.dimension_sections"]
    model.keys |= {
        "ds4.qwen4.down.logical_input": np.uint32(hidden),
        "ds4.qwen4.down.physical_input": np.uint32(256),
        "qwen4exp.ple.row_count": np.uint64(rows),
        "qwen4exp.ple.row_dimension": np.uint32(columns),
        "qwen4exp.ple.seed": np.uint64(1234),
    }
    assert_close(
        winnow, IDS, model.write(tmp_path / "ds4.gguf", last_alignment=65536), plain.write(tmp_path / "plain.gguf")
    )


# ---- Refusals ----


@pytest.fixture
def refusal(winnow, tmp_path):
    return lambda model: refuse(winnow, model.write(tmp_path / "bad.gguf"))


@pytest.mark.parametrize("kept", [(), ("token_embd.weight", "output.weight")], ids=["shared", "self-contained"])
def test_mtp_side_file(model, refusal, kept):
    add_draft_block(model)
    model.tensors = {name: t for name, t in model.tensors.items() if name.startswith((f"blk.{LAYERS}.", *kept))}
    assert "MTP" in refusal(model)


@pytest.mark.parametrize(("architecture", "advice"), [("qwen4-exp", "obsolete"), ("mamba9", "qwen4exp")])
def test_other_architectures(model, refusal, architecture, advice):
    model.keys = {key.replace("qwen4exp.", f"{architecture}."): value for key, value in model.keys.items()}
    model.keys["general.architecture"] = architecture
    line = refusal(model)
    assert architecture in line and advice in line


SOME_TENSORS = [
    "token_embd.weight",
    "output_hc_up.weight",
    TABLE,
    "blk.0.ssm_a",
    "blk.1.ple_conv1d.weight",
    "blk.2.attn_k.weight",
    "blk.2.indexer.k_norm.weight",
    "blk.5.ffn_down_exps.weight",
]


@pytest.mark.parametrize("name", SOME_TENSORS)
def test_missing_tensor(model, refusal, name):
    del model.tensors[name]
    assert f"{name} is missing" in refusal(model)


@pytest.mark.parametrize("name", SOME_TENSORS)
def test_wrong_shape(model, refusal, name):
    width = model.tensors[name].shape[-1]
    model.tensors[name] = np.tile(model.tensors[name], 2)
    line = refusal(model)
    assert name in line and f"[{2 * width}" in line and f"[{width}" in line


def test_hash_past_the_table(model, refusal):
    end = int(model.keys["qwen4exp.ple.head_offsets"][-1] + model.keys["qwen4exp.ple.head_vocab_sizes"][-1])
    model.tensors[TABLE] = model.tensors[TABLE][: end - 1]
    line = refusal(model)
    assert str(end) in line and str(end - 1) in line


SIZES = """block_count context_length embedding_length embedding_length_per_layer_input full_attention_interval
attention.head_count attention.head_count_kv attention.key_length attention.value_length attention.compress_ratios
attention.indexer.head_count attention.indexer.key_length attention.indexer.top_k rope.dimension_count
ssm.conv_kernel ssm.state_size ssm.group_count ssm.time_step_rank ssm.inner_size
expert_count expert_used_count expert_feed_forward_length expert_shared_feed_forward_length
hyper_connection.count hyper_connection.low_rank ple.ngram_size ple.heads_per_ngram ple.conv_kernel"""

ABSURD = {key: [np.int64(0), np.int64(-1), np.int64(2**32 + 32), "4"] for key in SIZES.split()} | {
    "attention.layer_norm_rms_epsilon": np.array([-1, np.nan, np.inf], np.float32),
    "rope.freq_base": np.array([0, -1, np.nan], np.float32),
    "ple.layers": np.array([-1, LAYERS]),
    "ple.eos_token_id": np.array([-1, 2**40]),
    "ple.head_vocab_sizes": np.array([0, 2**64 - 1], np.uint64),
    "ple.head_offsets": [np.int64(-1), np.uint64(2**64 - 1)],
    "nextn_predict_layers": np.array([-1, LAYERS]),
}


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_values(model, refusal, name):
    key = f"qwen4exp.{name}"
    shape = np.shape(model.keys.get(key))
    for value in ABSURD[name]:
        model.keys[key] = value if isinstance(value, str) else np.full(shape, value)
        assert name in refusal(model)


@pytest.mark.parametrize("key", ["rope.freq_base", "rope.dimension_count"])
def test_rope_is_not_guessed(model, refusal, key):
    del model.keys[f"qwen4exp.{key}"]
    assert f"qwen4exp.{key} is missing" in refusal(model)


def test_layers_past_the_block_count(model, refusal):
    model.keys["qwen4exp.block_count"] = np.uint32(LAYERS - 1)
    assert f"its keys give it only {LAYERS - 1} layers" in refusal(model)


@pytest.mark.parametrize("blocks", [LAYERS, LAYERS + 1])
def test_a_draft_block_that_is_declared_and_absent_costs_no_layer(model, logits, expected, tmp_path, blocks):
    model.keys["qwen4exp.block_count"] = np.uint32(blocks)
    model.keys["qwen4exp.nextn_predict_layers"] = np.uint32(1)
    assert np.array_equal(logits(model.write(tmp_path / "model.gguf")), expected)
