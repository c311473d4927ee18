"""Float32 transformers on the keys and tensors of a deepseek4 GGUF, with the trained rounding that it lacks.

It needs torch and transformers 5.17 or later.
"""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import trained_rounding
import transformers
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

QUERIES_AT_ONCE = 128

SETTINGS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_hash_layers": "hash_layer_count",
    "num_attention_heads": "attention.head_count",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "q_lora_rank": "attention.q_lora_rank",
    "o_lora_rank": "attention.output_lora_rank",
    "o_groups": "attention.output_group_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "qk_rope_head_dim": "rope.dimension_count",
    "rope_theta": "rope.freq_base",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "routed_scaling_factor": "expert_weights_scale",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
}
YARN = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}

COMPRESSOR = {"kv": "kv_proj.weight", "gate": "gate_proj.weight", "ape": "position_bias", "norm": "kv_norm.weight"}
NAMES = {
    "token_embd": "model.embed_tokens.weight",
    "output": "lm_head.weight",
    "output_norm": "model.norm.weight",
    **{f"output_hc_{part}": f"model.hc_head.hc_{part}" for part in ["fn", "base", "scale"]},
    **{f"hc_{at}_{part}": f"{at}_hc.{part}" for at in ["attn", "ffn"] for part in ["fn", "base", "scale"]},
    "attn_norm": "input_layernorm.weight",
    "attn_q_a": "self_attn.q_a_proj.weight",
    "attn_q_a_norm": "self_attn.q_a_norm.weight",
    "attn_q_b": "self_attn.q_b_proj.weight",
    "attn_kv": "self_attn.kv_proj.weight",
    "attn_kv_a_norm": "self_attn.kv_norm.weight",
    "attn_sinks": "self_attn.sinks",
    "attn_output_a": "self_attn.o_a_proj.weight",
    "attn_output_b": "self_attn.o_b_proj.weight",
    **{f"attn_compressor_{part}": f"self_attn.compressor.{name}" for part, name in COMPRESSOR.items()},
    **{f"indexer_compressor_{part}": f"self_attn.compressor.indexer.{name}" for part, name in COMPRESSOR.items()},
    "indexer.attn_q_b": "self_attn.compressor.indexer.q_b_proj.weight",
    "indexer.proj": "self_attn.compressor.indexer.scorer.weights_proj.weight",
    "ffn_norm": "post_attention_layernorm.weight",
    "ffn_gate_inp": "mlp.gate.weight",
    "ffn_gate_tid2eid": "mlp.gate.tid2eid",
    "exp_probs_b": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj.weight" for part in ["gate", "up", "down"]},
    "ffn_gate_exps": "mlp.experts.gate_up_proj",  # joined with ffn_up_exps
    "ffn_down_exps": "mlp.experts.down_proj",
}


def parameter_name(name):
    stem = name.rsplit(".", 1)[0]
    if not stem.startswith("blk."):
        return NAMES[stem]
    _, layer, stem = stem.split(".", 2)
    return f"model.layers.{layer}.{NAMES[stem]}"


def load(keys, tensors):
    """`tensors` are NumPy arrays by GGUF name."""

    def read(names):
        return {name: np.array(keys[f"deepseek4.{key}"]).tolist() for name, key in names.items()}

    config = transformers.DeepseekV4Config(
        **read(SETTINGS),
        vocab_size=len(tensors["token_embd.weight"]),
        swiglu_limit=float(keys["deepseek4.swiglu_clamp_exp"][0]),
        rope_parameters={"rope_type": "yarn"} | read(YARN),
    )
    state = {}
    for name, values in tensors.items():
        up = [tensors[name.replace("_gate_", "_up_")]] if "ffn_gate_exps" in name else []
        if "ffn_up_exps" not in name:
            state[parameter_name(name)] = torch.tensor(np.concatenate([values, *up], axis=1) if up else values)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    model.load_state_dict(state)
    return model.eval()


@dataclass(frozen=True)
class Rounding:
    """The NumPy functions that rows go through, after RoPE."""

    latents: tuple = ()  # the window's rows and the compressed ones
    indexer: tuple = ()  # its queries and keys


TRAINED = Rounding((trained_rounding.q8,), (trained_rounding.hadamard, trained_rounding.q4))


def through(functions, rows):
    for function in functions:
        rows = torch.stack([torch.from_numpy(function(part.numpy())) for part in rows[0]])[None]
    return rows


@torch.no_grad()
def logits(model, ids, rounding):
    attend, score = modeling.eager_attention_forward, modeling.DeepseekV4IndexerScorer.forward

    def attend_rounded(module, queries, rows, _values, mask, **options):
        """A few queries at a time, with only the rows that they see, or a long input would need tens of GB."""
        rows, results = through(rounding.latents, rows), []
        for some, their_mask in zip(queries.split(QUERIES_AT_ONCE, 2), mask.split(QUERIES_AT_ONCE, 2), strict=True):
            seen = (their_mask[0, 0] == 0).any(dim=0)
            results.append(
                attend(module, some, rows[:, :, seen], rows[:, :, seen], their_mask[..., seen], **options)[0]
            )
        return torch.cat(results, dim=1), None

    def score_rounded(module, queries, keys, x):
        return score(module, through(rounding.indexer, queries), through(rounding.indexer, keys), x)

    with (
        mock.patch.object(modeling, "eager_attention_forward", attend_rounded),
        mock.patch.object(modeling.DeepseekV4IndexerScorer, "forward", score_rounded),
    ):
        return model(torch.tensor(ids)[None], use_cache=False).logits[0].numpy()
