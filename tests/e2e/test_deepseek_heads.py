"""DeepSeek's draft heads agree with NumPy in every layout, and a file that is no sound head of the model is refused."""

from functools import cache

import deepseek_heads as twin
import numpy as np
import published
import pytest
from deepseek_heads import BLOCK, LAYERS, STAGES, WINDOW
from editable_gguf import Model, Packed, Type
from model_checks import PRECISE, assert_within, head_logits
from standin_hub import Hub
from test_deepseek_files import info
from test_deepseek_logits import FAST, ROUNDED
from tiny_deepseek import IDS, VOCABULARY, WIDTH
from tiny_models import row_errors

HEADS = {"mtp": twin.mtp_file, "dspark": twin.dspark_file}
PLAIN = "disable=trained-rounding"
LENGTH = 40  # the rings have wrapped

# For CUDA: 1.5 times the worse head's errors on the reference ops, when they round both sides of each product to bf16.
BF16_FAST = (2.4e-2, 4.7e-2)
BF16_ROUNDED = (3.1e-2, 4.1e-2)

both_heads = pytest.mark.parametrize("kind", HEADS)


def text(length):
    """The ids, and the tokens to draft from."""
    return IDS[:length], IDS[length : length + BLOCK]


@cache
def trunk_after(length, rounded):
    return twin.Trunk(twin.trunk_file(), IDS[:length], rounded)


def expected(kind, length=LENGTH, head=None, rounded=False, **liberties):
    return getattr(twin, kind)(head or HEADS[kind](), trunk_after(length, rounded), text(length)[1], **liberties)


def as_llama_cpp(kind):
    return getattr(twin, f"{kind}_as_llama_cpp")(HEADS[kind]())


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    return twin.trunk_file().write(tmp_path_factory.mktemp("heads") / "trunk.gguf")


@pytest.fixture
def drafts(winnow, trunk, tmp_path):
    def run(head, *settings, lengths=(LENGTH,)):
        return head_logits(winnow, trunk, head.write(tmp_path / "head.gguf"), map(text, lengths), *settings)

    return run


def assert_precise(logits, wanted):
    assert row_errors(logits, wanted).max() <= PRECISE


# ---- The passes ----


@both_heads
@pytest.mark.parametrize("pieces", ["chunk=64", "chunk=16", "decode=25"])
def test_heads_follow_their_definitions(drafts, kind, pieces):
    """Texts of different lengths are drafted together. At the first, DSpark's block has just come into its own view."""
    lengths = [WINDOW + BLOCK - 1, LENGTH, 71]
    logits = drafts(HEADS[kind](), "precise", PLAIN, pieces, lengths=lengths)
    assert_precise(logits, np.array([expected(kind, length) for length in lengths]))


@pytest.mark.parametrize(("kind", "liberty"), [("mtp", "first_cell"), ("dspark", "causal")])
@pytest.mark.parametrize("length", [1, WINDOW - 1])
def test_the_first_window_differs_as_documented(drafts, kind, liberty, length):
    logits = drafts(HEADS[kind](), "precise", PLAIN, lengths=[length])[0]
    assert_precise(logits, expected(kind, length, **{liberty: True}))


@pytest.mark.parametrize("targets", [(3,), (0, 2), (0, 1, 2, 3)])
def test_dspark_reads_the_layers_that_it_names(drafts, targets):
    head = twin.dspark_file(targets)
    assert_precise(drafts(head, "precise", PLAIN)[0], expected("dspark", head=head))


@both_heads
def test_fewer_candidates_keep_their_logits(drafts, kind):
    logits = drafts(HEADS[kind](), "precise", PLAIN, "abridged", lengths=[LENGTH, 71])
    assert logits.shape[-1] == 256 < VOCABULARY
    assert_precise(logits, np.array([expected(kind), expected(kind, 71)])[..., :256])


def nearest_expected(logits, kind, length, rounded):
    """Narrow arithmetic may settle one of the head's near ties the other way, which changes the drafts after it."""
    ties = twin.Ties()
    outcomes = [expected(kind, length, rounded=rounded, ties=ties)]
    outcomes += [expected(kind, length, rounded=rounded, ties=twin.Ties(tie)) for tie in range(ties.count)]
    return min(outcomes, key=lambda outcome: row_errors(logits, outcome).sum())


def check_fast(drafts, kind, device, plain_bounds, rounded_bounds):
    lengths = [LENGTH, 71]
    for rounded, switches, bounds in [(False, [PLAIN], plain_bounds), (True, [], rounded_bounds)]:
        logits = drafts(HEADS[kind](), device, *switches, lengths=lengths)
        wanted = [nearest_expected(own, kind, length, rounded) for own, length in zip(logits, lengths, strict=True)]
        assert_within(logits, np.array(wanted), bounds)


@both_heads
def test_fast(drafts, kind):
    check_fast(drafts, kind, "device=cpu", FAST, ROUNDED)


@both_heads
def test_on_cuda(cuda, drafts, kind):
    assert_precise(drafts(HEADS[kind](), "device=cuda", "precise", PLAIN)[0], expected(kind))
    check_fast(drafts, kind, "device=cuda", BF16_FAST, BF16_ROUNDED)


@both_heads
@pytest.mark.metal
def test_on_metal(drafts, kind):
    assert_precise(drafts(HEADS[kind](), "device=metal", "precise", PLAIN)[0], expected(kind))
    check_fast(drafts, kind, "device=metal", BF16_FAST, BF16_ROUNDED)


# ---- Layouts ----


@both_heads
def test_llama_cpp_s_side_files(drafts, kind):
    assert_precise(drafts(as_llama_cpp(kind), "precise", PLAIN)[0], expected(kind))


def inside(winnow, path, keys, tensors):
    model = twin.trunk_file()
    Model(model.keys | keys, tensors | model.tensors).write(path)
    return head_logits(winnow, path, "", [text(LENGTH)], "precise", PLAIN)[0]


@both_heads
def test_ds4_s_names_inside_the_model(winnow, tmp_path, kind):
    head = HEADS[kind]()
    keys = {name: value for name, value in head.keys.items() if name.startswith("dspark.")}
    assert_precise(inside(winnow, tmp_path / "whole.gguf", keys, head.tensors), expected(kind))


def test_a_block_after_the_last_layer_shares_the_model_s_last_mixer(winnow, tmp_path):
    """llama.cpp has one name for both."""
    keys = {"deepseek4.block_count": np.uint32(LAYERS + 1), "deepseek4.nextn_predict_layers": np.uint32(1)}
    head = twin.mtp_file().copy()
    for part in ["fn", "base", "scale"]:
        head.tensors[f"mtp.0.hc_head_{part}.weight"] = twin.trunk_file().tensors[f"output_hc_{part}.weight"]
    logits = inside(winnow, tmp_path / "whole.gguf", keys, as_llama_cpp("mtp").tensors)
    assert_precise(logits, expected("mtp", head=head))


@both_heads
def test_quantized_heads(drafts, kind):
    """The joined projections are cut between their blocks."""
    head = HEADS[kind]().copy()
    head.repack(Type.Q8_0, "_proj.weight", "markov_w1.weight", "markov_w2.weight", "_kv.weight", "_shexp.weight")
    head.repack(Type.MXFP4, "_exps.weight")
    head.tensors |= {name: tensor.values() for name, tensor in head.tensors.items() if isinstance(tensor, Packed)}
    packed = getattr(twin, f"{kind}_as_llama_cpp")(head)
    packed.repack(Type.Q8_0, "eh_proj.weight", "fc.weight", "markov_w1.weight", "markov_w2.weight", "_kv.weight")
    packed.repack(Type.MXFP4, "_exps.weight")
    assert_precise(drafts(packed, "precise", PLAIN)[0], expected(kind, head=head))


def generate(winnow, model, *flags, **options):
    command = ("run", "-m", model, "--raw", "-p", "a head drafts for a model", "-n", 24, "--seed", 1, "--device", "cpu")
    return winnow(*command, "--disable", "measured-depth", *flags, **options)


@pytest.mark.parametrize(
    ("kind", "file"),
    [("mtp", "DeepSeek-V4-Flash-MTP-Q4K-Q8_0-F32.gguf"), ("dspark", "DeepSeek-V4-Flash-DSpark-support-0731.gguf")],
)
def test_heads_come_from_the_hub(winnow, trunk, tmp_path, monkeypatch, kind, file):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        head = HEADS[kind]().write(tmp_path / "head.gguf").read_bytes()
        hub.publish({file: head, "DeepSeek-V4-Flash-Q2.gguf": b"a model", "mtp-other.gguf": b"another head"})
        winnow("pull", "--draft", f"hf:org/model:{file}")
        logits = head_logits(winnow, trunk, f"hf:org/model:{file}", [text(LENGTH)], "precise", PLAIN)
    assert_precise(logits[0], expected(kind))


@both_heads
def test_a_head_of_nans_changes_no_text(winnow, trunk, tmp_path, kind):
    head = HEADS[kind]()
    path = Model(head.keys, {name: np.nan * tensor for name, tensor in head.tensors.items()}).write(tmp_path / "h.gguf")
    assert generate(winnow, trunk, "--draft", path).stdout == generate(winnow, trunk, "--spec", 0).stdout


# ---- Refusals ----


@pytest.fixture
def refusal(winnow, trunk, tmp_path):
    def refuse(head, status=1, model=trunk):
        path = head.write(tmp_path / "head.gguf") if isinstance(head, Model) else head
        line = winnow.fails("info", "-m", model, "--device", "cpu", "--draft", path, status=status)
        assert str(path) in line and "the model again" not in line
        return line.replace(str(tmp_path), "")

    return refuse


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("mtp", "mtp.0.h_proj.weight"),
        ("mtp", "mtp.0.hc_head_fn.weight"),
        ("mtp", f"blk.{LAYERS}.nextn.shared_head_norm.weight"),
        ("dspark", "mtp.0.main_proj.weight"),
        ("dspark", "mtp.1.attn_norm.weight"),
        ("dspark", f"blk.{STAGES - 1}.attn_norm.weight"),
        ("dspark", "markov_w2.weight"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(refusal, kind, name):
    head = HEADS[kind]().copy() if name.startswith("mtp.") else as_llama_cpp(kind)
    head.tensors[name] = np.zeros((2, 32), np.float32)
    assert f"{name} has shape [32, 2]" in refusal(head)
    del head.tensors[name]
    assert f"{name} is missing" in refusal(head)


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("dspark.block_size", [0, 16]),
        ("dspark.stage_count", [0, STAGES - 1, 9]),
        ("dspark.noise_token_id", [-1, VOCABULARY]),
        ("dspark.target_layer_ids", [[], [2, 1, 3], [1, 1, 3], [1, 2, LAYERS], [0, 1, 2, 3, 4]]),
        ("dflash.block_count", [STAGES - 1]),
        ("dflash.target_layers", [[0, 1, 2], [2, 3, LAYERS + 1]]),
        ("tokenizer.ggml.mask_token_id", [VOCABULARY]),
    ],
)
def test_absurd_and_missing_keys_are_named(refusal, key, values):
    head = twin.dspark_file().copy() if key.startswith("dspark.") else as_llama_cpp("dspark")
    for value in values:
        head.keys[key] = np.array(value, np.int32)
        assert key in refusal(head)
    del head.keys[key]
    assert f"{key} is missing" in refusal(head)


@both_heads
def test_heads_of_other_models_are_refused(refusal, kind):
    head = HEADS[kind]().copy()
    assert "architecture is 'deepseek4'" in refusal(head, 2, "synth:qwen3.8-tiny:q2_0")
    assert "another model: its width" in refusal(head, 2, "synth:deepseek-v4:q2")
    head.tensors["mtp.0.ffn_gate_inp.weight"] = np.zeros((6, WIDTH), np.float32)
    assert "another model: its number of experts is 6" in refusal(head, 2)
    head = as_llama_cpp(kind)
    head.keys["tokenizer.ggml.tokens"] = head.keys["tokenizer.ggml.tokens"][:-1]
    assert f"another model: its vocabulary is {VOCABULARY - 1}" in refusal(head, 2)


def test_a_block_for_a_deeper_model_is_refused(refusal):
    head = as_llama_cpp("mtp")
    assert "number of layers is 43" in refusal(Model(head.keys, twin.renamed(head, {"blk.4.": "blk.43.", "": ""})), 2)


def test_files_that_are_no_heads_are_refused(refusal, trunk, tmp_path):
    assert "holds no draft head" in refusal(trunk, 2)
    assert "No such file" in refusal(tmp_path / "absent.gguf")
    assert "folder" in refusal(tmp_path)
    head = as_llama_cpp("dspark")
    unknown = twin.renamed(head, {"markov": "head.markov", "": ""})
    assert "layout that winnow does not know" in refusal(Model(head.keys, unknown))
    assert "DFlash" in refusal(Model(head.keys, {name: t for name, t in head.tensors.items() if "hc_" not in name}))


def test_a_head_cut_short_is_refused(refusal, tmp_path):
    path = twin.mtp_file().write(tmp_path / "head.gguf")
    path.write_bytes(path.read_bytes()[:-100])
    assert "truncated" in refusal(path)


def test_a_damaged_head_inside_the_model_is_only_left_out(winnow, trunk, tmp_path):
    model = Model(twin.trunk_file().keys, twin.trunk_file().tensors | twin.mtp_file().tensors)
    del model.tensors["mtp.0.hnorm.weight"]
    run = generate(winnow, model.write(tmp_path / "whole.gguf"))
    assert "mtp.0.hnorm.weight is missing" in run.stderr and run.stdout == generate(winnow, trunk).stdout


@pytest.mark.parametrize(("kind", "warned"), [("mtp", "DeepSeek-V4-Flash-0731"), ("dspark", "DeepSeek-V4-Flash")])
def test_the_other_checkpoint_s_head_gets_a_warning(winnow, trunk, tmp_path, kind, warned):
    head = HEADS[kind]().write(tmp_path / "head.gguf")
    for name in ["DeepSeek-V4-Flash-0731", "DeepSeek-V4-Flash"]:
        (tmp_path / f"{name}.gguf").symlink_to(trunk)
        run = winnow("info", "-m", tmp_path / f"{name}.gguf", "--device", "cpu", "--draft", head)
        assert ("few drafts will be accepted" in run.stderr) == (name == warned)


# ---- At full size ----


@pytest.mark.parametrize(("kind", "rows"), [("mtp", 128), ("dspark", 3 * 133)])
def test_the_plan_has_all_of_a_published_head(winnow, shared, tmp_path, kind, rows):
    """Planning rehearses the head's largest steps. Each ring row takes 592 bytes, and MTP carries a residual."""
    path = published.write_deepseek_head(shared, tmp_path / "hollow.gguf", kind)
    without, beside = (info(winnow, "synth:deepseek-v4:q2:head=none", "--draft", head) for head in ["off", path])
    added = {name: count - without["memory_bytes"][name] for name, count in beside["memory_bytes"].items()}
    assert added["dense_weights"] == pytest.approx(path.stat().st_size, rel=0.01)
    assert added["fixed_state"] == pytest.approx(rows * 592 + (kind == "mtp") * 4 * 4096 * 4, rel=0.01)
    assert added["context_pages"] == 0
    path.unlink()
