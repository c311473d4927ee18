"""A tiny DeepSeek V4 with llama.cpp's keys, made from a seed, and the logits that transformers gave for it."""

import numpy as np
from editable_gguf import Model, Packed, Type
from tiny_models import FOLDER, seeded, tokenizer

RECORDING = FOLDER / "deepseek4.npz"  # by record_deepseek.py
RECORDED_TOKENS = 64  # the first ones of each row, to keep the file small
IDS = np.random.RandomState(1).randint(0, 262, 300)  # two long blocks, and more short ones than the indexer keeps

VOCABULARY, WIDTH, STREAMS = 262, 256, 4
BLOCKS, HASH_LAYERS = [0, 4, 128, 4], 2
HEADS, HEAD_SIZE, QUERY_RANK, GROUPS, GROUP_RANK = 4, 256, 64, 2, 128
INDEX_HEADS, INDEX_SIZE = 16, 128
EXPERTS, EXPERTS_USED, EXPERT_WIDTH = 8, 3, 32

COUNTS = {
    "block_count": len(BLOCKS),
    "context_length": 1048576,
    "embedding_length": WIDTH,
    "embedding_length_out": STREAMS * WIDTH,
    "hash_layer_count": HASH_LAYERS,
    "attention.head_count": HEADS,
    "attention.head_count_kv": 1,
    "attention.key_length": HEAD_SIZE,
    "attention.value_length": HEAD_SIZE,
    "attention.sliding_window": 16,
    "attention.q_lora_rank": QUERY_RANK,
    "attention.output_lora_rank": GROUP_RANK,
    "attention.output_group_count": GROUPS,
    "attention.indexer.head_count": INDEX_HEADS,
    "attention.indexer.key_length": INDEX_SIZE,
    "attention.indexer.top_k": 24,
    "rope.dimension_count": 64,
    "rope.scaling.original_context_length": 65536,
    "expert_count": EXPERTS,
    "expert_used_count": EXPERTS_USED,
    "expert_shared_count": 1,
    "expert_feed_forward_length": EXPERT_WIDTH,
    "expert_gating_func": 4,
    "hyper_connection.count": STREAMS,
    "hyper_connection.sinkhorn_iterations": 20,
}
FLOATS = {
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.compress_rope_freq_base": 160000,
    "rope.freq_base": 10000,
    "rope.scaling.factor": 16,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "expert_weights_scale": 1.5,
    "hyper_connection.epsilon": 1e-6,
    "swiglu_clamp_exp": [1.5] * len(BLOCKS),  # low, so that the clamps act
    "swiglu_clamp_shexp": [1.5] * len(BLOCKS),
}


def keys(counts=COUNTS, floats=FLOATS, blocks=BLOCKS):
    own = {name: np.uint32(value) for name, value in counts.items()}
    own |= {name: np.array(value, np.float32) for name, value in floats.items()}
    own |= {
        "attention.compress_ratios": np.array(blocks, np.int32),
        "rope.scaling.type": "yarn",
        "expert_weights_norm": np.bool_(True),
    }
    return {"general.architecture": "deepseek4"} | {f"deepseek4.{name}": value for name, value in own.items()}


def tokenizer_keys():
    bpe, marks = tokenizer(qwen=False)["model"], ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
    values = {"model": "gpt2", "pre": "joyai-llm", "tokens": marks + list(bpe["vocab"]), "merges": bpe["merges"]}
    values |= {"bos_token_id": np.uint32(0), "eos_token_id": np.uint32(1)}
    values["token_type"] = np.int32([3] * len(marks) + [1] * len(bpe["vocab"]))  # control, and normal
    return {f"tokenizer.ggml.{name}": value for name, value in values.items()}


def hyper_connection_shapes(stem, rows, scales):
    return {f"{stem}_fn": (rows, STREAMS * WIDTH), f"{stem}_base": (rows,), f"{stem}_scale": (scales,)}


def compressor_shapes(stem, size, block):
    channels = 2 * size if block == 4 else size
    shapes = {"kv": (channels, WIDTH), "gate": (channels, WIDTH), "ape": (block, channels), "norm": (size,)}
    return {f"{stem}_compressor_{part}": shape for part, shape in shapes.items()}


def layer_shapes(block):
    shapes = {
        **hyper_connection_shapes("hc_attn", STREAMS * (2 + STREAMS), 3),
        **hyper_connection_shapes("hc_ffn", STREAMS * (2 + STREAMS), 3),
        "attn_norm": (WIDTH,),
        "attn_q_a": (QUERY_RANK, WIDTH),
        "attn_q_a_norm": (QUERY_RANK,),
        "attn_q_b": (HEADS * HEAD_SIZE, QUERY_RANK),
        "attn_kv": (HEAD_SIZE, WIDTH),
        "attn_kv_a_norm": (HEAD_SIZE,),
        "attn_sinks": (HEADS,),
        "attn_output_a": (GROUPS * GROUP_RANK, HEADS * HEAD_SIZE // GROUPS),
        "attn_output_b": (WIDTH, GROUPS * GROUP_RANK),
        "ffn_norm": (WIDTH,),
        "ffn_gate_inp": (EXPERTS, WIDTH),
    }
    for part in ["gate", "up", "down"]:
        shape = (WIDTH, EXPERT_WIDTH) if part == "down" else (EXPERT_WIDTH, WIDTH)
        shapes |= {f"ffn_{part}_shexp": shape, f"ffn_{part}_exps": (EXPERTS, *shape)}
    if block:
        shapes |= compressor_shapes("attn", HEAD_SIZE, block)
    if block == 4:
        shapes |= compressor_shapes("indexer", INDEX_SIZE, block)
        shapes |= {"indexer.attn_q_b": (INDEX_HEADS * INDEX_SIZE, QUERY_RANK), "indexer.proj": (INDEX_HEADS, WIDTH)}
    return shapes


def weight(stem, shape):
    """BF16 and F16 both hold it exactly."""
    values = seeded(stem, shape, int(stem.endswith(("norm", "scale"))))
    if stem.endswith("scale") and len(values) == 3:
        return values * np.float32([1, 1, 4])  # so sharp a mixing that Sinkhorn does not converge, and its order shows
    return values * 16 if stem.endswith(("embd", "ape")) else values


def hash_table(layer):
    """Drawn with replacement: a third of the rows repeat an expert, as those of pruned models do."""
    ids = np.random.RandomState(layer).randint(0, EXPERTS, (VOCABULARY, EXPERTS_USED)).astype(np.int32)
    return Packed(Type.I32, ids.view(np.uint8))


def model():
    shapes = {"token_embd": (VOCABULARY, WIDTH), "output": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
    shapes |= hyper_connection_shapes("output_hc", STREAMS, 1)
    routing = {}
    for layer, block in enumerate(BLOCKS):
        shapes |= {f"blk.{layer}.{stem}": shape for stem, shape in layer_shapes(block).items()}
        if layer < HASH_LAYERS:
            routing[f"blk.{layer}.ffn_gate_tid2eid.weight"] = hash_table(layer)
        else:
            routing[f"blk.{layer}.exp_probs_b.bias"] = weight(f"bias {layer}", (EXPERTS,))
    tensors = {f"{stem}.weight": weight(stem, shape) for stem, shape in shapes.items()}
    return Model(keys() | tokenizer_keys(), tensors | routing)


def recording():
    """The last rows of logits: "plain", "rounded", and a few rows for each mistake that record_deepseek.py makes."""
    with np.load(RECORDING) as stored:
        return dict(stored)
