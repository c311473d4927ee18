"""Tiny checkpoints of every architecture, made from a seed, and the logits that transformers gave for them.

Only the logits and the tensors' shapes are stored (by record_logits.py); the weights are made again wherever they are
needed. Between them the four checkpoints use each layout that transformers saves.
"""

import copy
import functools
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).resolve().parent
VOCABULARY = 288  # 256 bytes, 4 merged tokens, 5 added tokens, and padding
MERGES = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["i", "n"]]
ADDED = {"<|endoftext|>": True, "<|im_start|>": True, "<|im_end|>": True, "<|fim_pad|>": False, "<think>": False}
END_OF_TEXT, IM_START, IM_END = 260, 261, 262
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN35_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

TRUNK = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "eos_token_id": END_OF_TEXT,
}
HYBRID = TRUNK | {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5000,
        "partial_rotary_factor": 0.5,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 64,
}
QWEN4 = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    "num_hidden_layers": 6,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 32,
    # A score is 0, and ties with others, only where all 24 heads give 0.
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 11,  # so that shard_10 sorts before shard_2, and the last shard is short
}


@dataclass(frozen=True)
class Layout:
    config: dict
    dtype: str
    multimodal: bool = False  # the text model is a part, beside vision and MTP tensors
    separate_experts: bool = False
    files: int = 1


LAYOUTS = {
    "llama": Layout(
        TRUNK
        | {"model_type": "llama", "num_hidden_layers": 3, "intermediate_size": 160}
        | {"rope_theta": 5000, "rope_scaling": None, "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
        "BF16",
    ),
    "qwen35": Layout(
        HYBRID | {"model_type": "qwen3_5_text", "intermediate_size": 160, "tie_word_embeddings": True},
        "F16",
        multimodal=True,
    ),
    "qwen35moe": Layout(
        HYBRID | EXPERTS | {"model_type": "qwen3_5_moe_text", "full_attention_interval": 2},
        "F32",
        separate_experts=True,
    ),
    "qwen4exp": Layout(HYBRID | EXPERTS | QWEN4 | {"model_type": "qwen4_exp_text"}, "BF16", multimodal=True, files=3),
}


def token_ids():
    """200 ids, with the end of text at the start, alone, twice in a row and two apart: the n-gram hash's cases."""
    ids = np.random.RandomState(1).randint(0, END_OF_TEXT, 200)
    ids[[0, 37, 96, 97, 150, 152, 190]] = END_OF_TEXT
    return ids


@functools.cache
def seeded(name, shape, mean):
    """Weights that keep activations near 1, and that BF16 and F16 both hold exactly."""
    normal = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)  # NumPy has frozen this stream
    if not name.endswith(("A_log", "dt_bias", "embed_tokens.weight", "ngram_embedding.weight")):
        normal *= 0.3 if len(shape) == 1 else shape[-1] ** -0.5
    values = (normal + mean).astype(np.float16).astype(np.float32)
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def weights(architecture, listing):
    """`listing` has each tensor's shape, or for the hash's integers their values."""
    tensors = {name: np.array(values, np.int64) for name, values in listing["integers"].items()}
    for name, shape in listing["shapes"].items():
        whole_gain = name.endswith("norm.weight") and (architecture == "llama" or "linear_attn" in name)
        tensors[name] = seeded(name, tuple(shape), -2 if name.endswith("A_log") else int(whole_gain)).copy()
    return tensors


def as_saved(name, values, layout):
    """Yields the stored tensors of one of the model's."""
    if name.endswith("ngram_embedding.weight"):
        rows = -(-len(values) // layout.config["split_ngram_parts"])
        for index, first in enumerate(range(0, len(values), rows)):
            yield name.replace(".weight", f".shard_{index}.weight"), values[first : first + rows]
    elif layout.separate_experts and ".experts." in name:
        prefix, kind = name.rsplit(".", 1)
        parts = kind.removesuffix("_proj").split("_")
        for index, expert in enumerate(values):
            for part, matrix in zip(parts, np.split(expert, len(parts)), strict=True):
                yield f"{prefix}.{index}.{part}_proj.weight", matrix
    else:
        yield name, values


def encode(values, dtype):
    if values.dtype != np.float32:
        return {"int64": "I64", "int8": "I8"}[values.dtype.name], values.tobytes()
    if dtype == "BF16":
        return dtype, (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return dtype, values.astype({"F16": np.float16, "F32": np.float32}[dtype]).tobytes()


def safetensors_bytes(tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        stored_dtype, stored = encode(values, dtype)
        header[name] = {
            "dtype": stored_dtype,
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + len(stored)],
        }
        data += stored
    text = json.dumps(header).encode() + b" "  # the data is left unaligned on purpose
    return len(text).to_bytes(8, "little") + text + data


def byte_level(use_regex):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}


def split_steps(pattern):
    return [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        byte_level(False),
    ]


def tokenizer(qwen):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(code) for code in printable + list(range(256, 512 - len(printable)))] + list(map("".join, MERGES))
    steps = split_steps(QWEN35_PATTERN) if qwen else [{"type": "Digits", "individual_digits": True}, byte_level(True)]
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "added_tokens": [
            {"id": len(tokens) + index, "content": text, "special": special} | plain
            for index, (text, special) in enumerate(ADDED.items())
        ],
        "normalizer": {"type": "NFC"} if qwen else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": MERGES if qwen else list(map(" ".join, MERGES)),
        },
    }


@dataclass
class Checkpoint:
    """A checkpoint in memory, which a test may change before writing it."""

    layout: Layout
    config: dict
    tokenizer: dict
    tensors: dict
    tokenizer_config: dict = field(default_factory=lambda: {"eos_token": "<|im_end|>", "chat_template": TEMPLATE})
    generation_config: dict = field(
        default_factory=lambda: {"eos_token_id": [IM_END, END_OF_TEXT], "temperature": 0.75, "top_k": 20, "top_p": 0.5}
    )

    @property
    def text_config(self):
        return self.config.get("text_config", self.config)

    def write(self, folder):
        folder.mkdir(parents=True)
        for name in ["config", "tokenizer", "tokenizer_config", "generation_config"]:
            (folder / f"{name}.json").write_text(json.dumps(getattr(self, name), indent=1))
        count, weight_map = self.layout.files, {}
        for index in range(count):
            file = "model.safetensors" if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            part = dict(list(self.tensors.items())[index::count])
            (folder / file).write_bytes(safetensors_bytes(part, self.layout.dtype))
            weight_map |= dict.fromkeys(part, file)
        if count > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        return folder


def recording(architecture):
    """The listing of a model's tensors, and its logits for the last of token_ids()."""
    with np.load(FOLDER / f"{architecture}.npz") as stored:
        return json.loads(stored["listing"].item()), stored["logits"]


def checkpoint(architecture, listing=None):
    layout = LAYOUTS[architecture]
    config, tensors = copy.deepcopy(layout.config), {}
    for name, values in weights(architecture, listing or recording(architecture)[0]).items():
        tensors.update(as_saved(name, values, layout))
    if layout.multimodal:
        tied = config.get("tie_word_embeddings", False)
        config = {"model_type": config["model_type"].removesuffix("_text"), "text_config": config}
        config["tie_word_embeddings"] = tied
        tensors = {name.replace("model.", "model.language_model.", 1): values for name, values in tensors.items()}
        tensors |= dict.fromkeys(["model.visual.pos_embed.weight", "mtp.norm.weight"], np.ones(3, np.float32))
    return Checkpoint(layout, config, tokenizer(architecture != "llama"), tensors)


def row_errors(logits, expected):
    """Each row's relative L2 error."""
    return np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
