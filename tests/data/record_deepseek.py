"""Records float32 transformers' logits for the tiny DeepSeek, as deepseek4.npz beside this file.

    python tests/data/record_deepseek.py

They are taken without and with the trained rounding, and then with each of the mistakes that engines have made in this
model, so that the tests can show that they would notice it. It needs torch and transformers 5.17 or later; the tests
need neither. Run it after changing tiny_deepseek.py.
"""

import math
from unittest import mock

import deepseek_transformers
import numpy as np
import tiny_deepseek
import torch
from deepseek_transformers import TRAINED, Rounding, modeling
from editable_gguf import Packed
from tiny_deepseek import IDS, RECORDED_TOKENS, STREAMS
from tiny_models import row_errors
from trained_rounding import ROTATED, hadamard, q4

ROWS, MISTAKEN_ROWS = 200, 32  # the last ones
YARN_MAGNITUDE = 1 + 0.1 * math.log(16)
COMPRESSORS = (modeling.DeepseekV4CSACompressor, modeling.DeepseekV4HCACompressor)


def parts(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


def setting(kind, name, change):
    def apply(model):
        for module in parts(model, kind):
            setattr(module, name, change(module))

    return apply


def changing_results(kind, change):
    def apply(model):
        for module in parts(model, kind):
            module.register_forward_hook(lambda _module, _arguments, results: change(*results))

    return apply


def moving_compressed_rows(move):
    def apply(model):
        for compressor in parts(model, COMPRESSORS):

            def hook(_module, arguments, options, block=compressor.compress_rate):
                return arguments, options | {"position_ids": move(options["position_ids"], block)}

            compressor.rotary_emb.register_forward_pre_hook(hook, with_kwargs=True)

    return apply


def pair_across_halves(_model):
    rotate, order = modeling.apply_rotary_pos_emb, torch.arange(ROTATED).view(2, -1).T.flatten()

    def reorder(rows, index):
        return torch.cat([rows[..., :-ROTATED], rows[..., -ROTATED:][..., index]], dim=-1)

    def rotate_halves(rows, cos, sin):
        return reorder(rotate(reorder(rows, order), cos, sin), order.argsort())

    mock.patch.object(modeling, "apply_rotary_pos_emb", rotate_halves).start()


transpose_mixing = changing_results(modeling.DeepseekV4HyperConnection, lambda post, mixing, x: (post, mixing.mT, x))


def normalize_columns_first(model):
    """Sinkhorn of the transposed logits, transposed back."""
    order = torch.arange(STREAMS**2).view(STREAMS, STREAMS).T.flatten()
    for connection in parts(model, modeling.DeepseekV4HyperConnection):
        for values in [connection.fn.data, connection.base.data]:
            values[2 * STREAMS :] = values[2 * STREAMS :][order]
    transpose_mixing(model)


def drop_repeats(logits, shares, experts):
    repeated = (experts[:, :, None] == experts[:, None, :]).tril(-1).any(dim=2)
    return logits, shares * ~repeated, experts


Attention, Rotary = modeling.DeepseekV4Attention, modeling.DeepseekV4RotaryEmbedding
POWERS = -torch.arange(0, ROTATED, 2) / ROTATED
MISTAKES = {
    "shared expert unclamped": setting(modeling.DeepseekV4MLP, "limit", lambda _: math.inf),
    "routed experts unclamped": setting(modeling.DeepseekV4Experts, "limit", lambda _: math.inf),
    "repeated expert counted once": changing_results(modeling.DeepseekV4HashRouter, drop_repeats),
    "window layers' RoPE everywhere": setting(Rotary, "compress_inv_freq", lambda rotary: rotary.main_inv_freq),
    "compressed layers' RoPE everywhere": setting(Rotary, "main_inv_freq", lambda rotary: rotary.compress_inv_freq),
    "no YaRN": setting(Rotary, "compress_inv_freq", lambda _: 160000**POWERS),
    "YaRN on window layers": setting(
        Rotary, "main_inv_freq", lambda rotary: rotary.main_inv_freq * rotary.compress_inv_freq / 160000**POWERS
    ),
    "YaRN's magnitude in cos and sin": setting(Rotary, "compress_attention_scaling", lambda _: YARN_MAGNITUDE),
    "YaRN's magnitude in the softmax": setting(
        Attention, "scaling", lambda attention: attention.scaling * (YARN_MAGNITUDE**2 if attention.compressor else 1)
    ),
    "compressed rows not rotated": moving_compressed_rows(lambda first, _block: 0 * first),
    "compressed rows at their last token": moving_compressed_rows(lambda first, block: first + block - 1),
    "compressed rows at their index": moving_compressed_rows(lambda first, block: first // block),
    "pairs across halves": pair_across_halves,
    "post not doubled": changing_results(modeling.DeepseekV4HyperConnection, lambda post, *rest: (post / 2, *rest)),
    "mixing transposed": transpose_mixing,
    "Sinkhorn from the columns": normalize_columns_first,
    "no selection": setting(modeling.DeepseekV4Indexer, "index_topk", lambda _: len(IDS)),
}
ROUNDING_MISTAKES = {
    "no Q8": Rounding((), TRAINED.indexer),
    "no H": Rounding(TRAINED.latents, (q4,)),
    "no Q4": Rounding(TRAINED.latents, (hadamard,)),
}


def logits(rounding, mistake=None):
    source = tiny_deepseek.model()
    tensors = {name: t.data.view(np.int32) if isinstance(t, Packed) else t for name, t in source.tensors.items()}
    model = deepseek_transformers.load(source.keys, tensors)
    if mistake:
        mistake(model)
    result = deepseek_transformers.logits(model, IDS, rounding)[-ROWS:, :RECORDED_TOKENS]
    mock.patch.stopall()
    return result


def record():
    right = {"plain": logits(Rounding()), "rounded": logits(TRAINED)}
    wrong = {f"plain, {name}": logits(Rounding(), mistake) for name, mistake in MISTAKES.items()}
    wrong |= {f"rounded, {name}": logits(rounding) for name, rounding in ROUNDING_MISTAKES.items()}
    for name, rows in wrong.items():
        print(f"{name}: moves the logits by {np.median(row_errors(rows, right[name.split(',')[0]])):.2g}")
    np.savez_compressed(
        tiny_deepseek.RECORDING, **right, **{name: rows[-MISTAKEN_ROWS:] for name, rows in wrong.items()}
    )


if __name__ == "__main__":
    record()
