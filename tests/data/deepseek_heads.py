"""DeepSeek V4's draft heads in float64 NumPy, from their definitions, and tiny ones for a tiny trunk.

The trunk's layers have the window alone, as a head's do, so one function serves for both. Residuals are
[tokens][streams][width], and tensors have ds4's names."""

from functools import cache

import numpy as np
import tiny_deepseek as tiny
from editable_gguf import Model
from tiny_deepseek import EXPERTS, STREAMS, VOCABULARY, WIDTH
from trained_rounding import ROTATED, q8

LAYERS, WINDOW = 4, tiny.COUNTS["attention.sliding_window"]
STAGES, BLOCK, TARGETS, NOISE, RANK = 3, 5, (1, 2, 3), 259, 32
EPSILON, LIMIT, EXPERT_SCALE = 1e-6, tiny.FLOATS["swiglu_clamp_exp"][0], tiny.FLOATS["expert_weights_scale"]

# ---- Files, which are shared: copy one to change it ----


def weights(prefix, shapes):
    return {f"{prefix}{stem}.weight": tiny.weight(prefix + stem, shape) for stem, shape in shapes.items()}


def layer_tensors(prefix):
    bias = {f"{prefix}exp_probs_b.bias": tiny.weight(f"{prefix}bias", (EXPERTS,))}
    return weights(prefix, tiny.layer_shapes(0)) | bias


def end_tensors(prefix):
    return weights(prefix, tiny.hyper_connection_shapes("hc_head", STREAMS, 1) | {"norm": (WIDTH,)})


@cache
def trunk_file():
    tensors = {name: tensor for name, tensor in tiny.model().tensors.items() if not name.startswith("blk.")}
    for index in range(LAYERS):
        tensors |= layer_tensors(f"blk.{index}.")
    keys = tiny.keys(tiny.COUNTS | {"block_count": LAYERS, "hash_layer_count": 0}, blocks=[0] * LAYERS)
    return Model(keys | tiny.tokenizer_keys(), tensors)


@cache
def mtp_file():
    inputs = {"e_proj": (WIDTH, WIDTH), "h_proj": (WIDTH, WIDTH), "enorm": (WIDTH,), "hnorm": (WIDTH,)}
    tensors = weights("mtp.0.", inputs) | layer_tensors("mtp.0.") | end_tensors("mtp.0.")
    return Model({"general.architecture": "deepseek4_mtp_support"}, tensors)


@cache
def dspark_file(targets=TARGETS):
    last = f"mtp.{STAGES - 1}."
    tensors = weights("mtp.0.", {"main_proj": (WIDTH, len(targets) * WIDTH), "main_norm": (WIDTH,)}) | end_tensors(last)
    for stage in range(STAGES):
        tensors |= layer_tensors(f"mtp.{stage}.")
    tensors |= weights(last, {f"markov_head.markov_w{i}": (VOCABULARY, RANK) for i in (1, 2)})
    tensors |= weights(last, {"confidence_head.proj": (1, WIDTH + RANK)})
    counts = {"block_size": BLOCK, "markov_rank": RANK, "noise_token_id": NOISE, "target_layer_ids": targets}
    counts |= {"stage_count": STAGES, "n_layers": STAGES}
    keys = {f"dspark.{name}": np.uint32(count) for name, count in counts.items()}
    return Model({"general.architecture": "deepseek4-dspark"} | keys, tensors)


# ---- A layer ----


class Ties:
    """Counts the router's near ties, and lets the one of number `flipped` go the other way."""

    NEAR = 0.02  # of scores that are about 1

    def __init__(self, flipped=None):
        self.flipped, self.count = flipped, 0

    def choose(self, scores):
        order, used = np.argsort(-scores), tiny.EXPERTS_USED
        for row, ranked in zip(scores, order, strict=True):
            if row[ranked[used - 1]] - row[ranked[used]] < self.NEAR:
                if self.count == self.flipped:
                    ranked[[used - 1, used]] = ranked[[used, used - 1]]
                self.count += 1
        return np.argsort(order) < used


class Part:
    """The tensors under one prefix, as attributes."""

    def __init__(self, model, prefix, rounded=False, ties=None):
        self.tensors, self.prefix, self.rounded, self.ties = model.tensors, prefix, rounded, ties or Ties()

    def __getattr__(self, stem):
        name = self.prefix + stem
        return self.tensors.get(f"{name}.weight", self.tensors.get(f"{name}.bias")).astype(np.float64)


def norm(x, gain=1):
    return gain * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + EPSILON)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rotate(x, positions):
    angles = np.outer(positions, 10000.0 ** (-np.arange(0, ROTATED, 2) / ROTATED))
    pairs = np.ascontiguousarray(x[..., -ROTATED:]).view(np.complex128)
    turned = pairs * np.exp(1j * angles).reshape(len(x), *[1] * (x.ndim - 2), -1)
    return np.concatenate([x[..., :-ROTATED], turned.view(np.float64)], axis=-1)


def mixes(part, stem, residual):
    scale = getattr(part, f"{stem}_scale")
    scales = np.repeat(scale, [STREAMS, STREAMS, STREAMS**2][: len(scale)])
    products = norm(residual.reshape(len(residual), -1)) @ getattr(part, f"{stem}_fn").T
    return scales * products + getattr(part, f"{stem}_base")


def collapse(residual, pre):
    return np.einsum("ts,tsw->tw", sigmoid(pre) + EPSILON, residual)


def around(part, name, residual, sublayer):
    pre, post, mixing = np.split(mixes(part, f"hc_{name}", residual), [STREAMS, 2 * STREAMS], axis=1)
    mixing = np.exp(mixing.reshape(-1, STREAMS, STREAMS))
    mixing = mixing / mixing.sum(2, keepdims=True) + EPSILON
    for axis in [1] + [2, 1] * 19:
        mixing /= mixing.sum(axis, keepdims=True) + EPSILON
    y = sublayer(norm(collapse(residual, pre), getattr(part, f"{name}_norm")))
    return 2 * sigmoid(post)[..., None] * y[:, None] + np.einsum("tij,tiw->tjw", mixing, residual)


def latents(part, x, positions):
    rows = rotate(norm(x @ part.attn_kv.T, part.attn_kv_a_norm), positions)
    return q8(rows.astype(np.float32)) if part.rounded else rows


def attend(part, x, positions, rows, seen):
    queries = norm(x @ part.attn_q_a.T, part.attn_q_a_norm) @ part.attn_q_b.T
    queries = rotate(norm(queries.reshape(len(x), tiny.HEADS, -1)), positions)
    shares = np.exp(queries @ rows.T / np.sqrt(tiny.HEAD_SIZE)) * seen[:, None]
    heads = shares @ rows / (shares.sum(-1) + np.exp(part.attn_sinks))[..., None]
    groups = rotate(heads, -positions).reshape(len(x), tiny.GROUPS, -1)
    low = np.einsum("tgc,grc->tgr", groups, part.attn_output_a.reshape(tiny.GROUPS, tiny.GROUP_RANK, -1))
    return low.reshape(len(x), -1) @ part.attn_output_b.T


def expert(x, gate, up, down):
    gated = np.minimum(x @ gate.T, LIMIT)
    return (gated * sigmoid(gated) * np.clip(x @ up.T, -LIMIT, LIMIT)) @ down.T


def experts(part, x):
    scores = np.sqrt(np.logaddexp(0, x @ part.ffn_gate_inp.T))
    shares = scores * part.ties.choose(scores + part.exp_probs_b)
    shares *= EXPERT_SCALE / shares.sum(1, keepdims=True)
    routed = zip(shares.T, part.ffn_gate_exps, part.ffn_up_exps, part.ffn_down_exps, strict=True)
    shared = expert(x, part.ffn_gate_shexp, part.ffn_up_shexp, part.ffn_down_shexp)
    return shared + sum(share[:, None] * expert(x, *matrices) for share, *matrices in routed)


def layer(part, residual, positions, seen=None, earlier=None):
    """`seen` is over the `earlier` rows and then the tokens' own. Without it, each token sees its window."""
    if seen is None:
        distances = positions[:, None] - positions
        seen, earlier = (distances >= 0) & (distances < WINDOW), np.empty((0, tiny.HEAD_SIZE))

    def attention(x):
        return attend(part, x, positions, np.concatenate([earlier, latents(part, x, positions)]), seen)

    return around(part, "ffn", around(part, "attn", residual, attention), lambda x: experts(part, x))


# ---- The trunk and its heads ----


class Trunk:
    def __init__(self, model, ids, rounded):
        self.ends, self.ids, self.rounded = Part(model, ""), list(ids), rounded
        self.residuals, residual = [], self.embed(ids)
        for index in range(LAYERS):
            residual = layer(Part(model, f"blk.{index}.", rounded), residual, np.arange(len(ids)))
            self.residuals.append(residual)

    def embed(self, ids):
        return np.repeat(self.ends.token_embd[ids][:, None], STREAMS, axis=1)

    def read_out(self, part, residual):
        return norm(collapse(residual, mixes(part, "hc_head", residual)), part.norm) @ self.ends.output.T


def mtp(head, trunk, tokens, first_cell=False, ties=None):
    """The logits after each of `tokens`, which follow the trunk's. Cell t has the residual at t and token t + 1.

    `first_cell` is no part of the definition: it adds a cell before the others, with token 0 and zeros."""
    part, residuals, ids, logits = Part(head, "mtp.0.", trunk.rounded, ties), trunk.residuals[-1], trunk.ids[1:], []
    if first_cell:
        residuals, ids = np.concatenate([0 * residuals[:1], residuals]), trunk.ids
    for count in range(1, len(tokens) + 1):
        embedded = trunk.embed([*ids, *tokens[:count]])
        cells = norm(embedded, part.enorm) @ part.e_proj.T + norm(residuals, part.hnorm) @ part.h_proj.T
        newest = layer(part, cells[-WINDOW:], np.arange(len(cells))[-WINDOW:])[-1:]
        residuals = np.concatenate([residuals, newest])
        logits.append(trunk.read_out(part, newest)[0])
    return np.array(logits)


def dspark(head, trunk, tokens, causal=False, ties=None):
    """The same. Only the first of `tokens` enters the stages. `causal` is no part of the definition."""
    stages, length = [Part(head, f"mtp.{stage}.", trunk.rounded, ties) for stage in range(STAGES)], len(trunk.ids)
    means = np.hstack([trunk.residuals[target].mean(axis=1) for target in head.keys["dspark.target_layer_ids"]])
    window = np.arange(length)[-WINDOW:]
    given = norm(means @ stages[0].main_proj.T, stages[0].main_norm)[window]
    seen = np.hstack([np.ones((BLOCK, len(window))), np.tri(BLOCK) if causal else np.ones((BLOCK, BLOCK))])
    residual = trunk.embed([tokens[0]] + [NOISE] * (BLOCK - 1))
    for stage in stages:
        residual = layer(stage, residual, length + np.arange(BLOCK), seen, latents(stage, given, window))
    into, out_of = (getattr(stages[-1], f"markov_head.markov_w{i}") for i in (1, 2))
    return trunk.read_out(stages[-1], residual) + into[tokens] @ out_of.T


# ---- llama.cpp's names ----


def renamed(head, names):
    """`names` maps the beginnings of names, and the first that fits is taken."""

    def rename(name):
        return next(new + name.removeprefix(old) for old, new in names.items() if name.startswith(old))

    return {rename(name): tensor for name, tensor in head.tensors.items()}


def mtp_as_llama_cpp(head):
    head, block = head.copy(), f"blk.{LAYERS}."
    halves = [head.tensors.pop(f"mtp.0.{half}_proj.weight") for half in "eh"]
    names = {f"mtp.0.{stem}": f"{block}nextn.{stem}" for stem in ["enorm", "hnorm"]}
    names |= {"mtp.0.norm": f"{block}nextn.shared_head_norm", "mtp.0.hc_head": "output_hc", "mtp.0.": block}
    keys = tiny.keys(tiny.COUNTS | {"block_count": LAYERS + 1, "nextn_predict_layers": 1}) | tiny.tokenizer_keys()
    ends = {
        f"{stem}.weight": trunk_file().tensors[f"{stem}.weight"] for stem in ["token_embd", "output_norm", "output"]
    }
    return Model(keys, ends | renamed(head, names) | {f"{block}nextn.eh_proj.weight": np.hstack(halves)})


def dspark_as_llama_cpp(head):
    last = f"mtp.{STAGES - 1}."
    names = {"mtp.0.main_proj": "fc", "mtp.0.main_norm": "enc.output_norm", f"{last}norm": "output_norm"}
    names |= {f"{last}hc_head": "output_hc", f"{last}markov_head.": "", f"{last}confidence_head.proj": "conf_proj"}
    keys = {name.replace("deepseek4.", "dflash."): value for name, value in tiny.keys().items()} | tiny.tokenizer_keys()
    keys |= {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": np.uint32(NOISE)}
    keys |= {"dflash.block_count": np.uint32(STAGES), "dflash.block_size": np.uint32(BLOCK)}
    keys["dflash.target_layers"] = np.int32(head.keys["dspark.target_layer_ids"]) + 1
    return Model(keys, renamed(head, names | {"mtp.": "blk."}))
