"""The memory plan at the models' real sizes, on the machines that users have. The GPU is a stand-in: see plan_for.c."""

import itertools
import json
import re
import subprocess
import sys

import published
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the machine's RAM is faked through Linux's /proc")

MIB, GIB = 1 << 20, 1 << 30

# MiB that are free: of RAM, and on the device. macOS lets the GPU wire three quarters; the PC runs a desktop.
MAC = ("mac", 48 * 1024, 48 * 1024)
PC = ("pc", 59 * 1024, 11 * 1024)

# The writer, its argument, and the n-gram table's bytes.
FILES = {
    "qwen-q4_k_xl": (published.write_qwen, None, 28_800_138_240),
    "qwen-bf16-table": (published.write_qwen, "BF16", 102_400_491_520),
    "deepseek-q2": (published.write_deepseek, "ds4_q2", 0),
    "deepseek-mxfp4": (published.write_deepseek, "ds4_mxfp4", 0),
}
QWEN, DEEPSEEK = "synth:qwen3.8:q2_0", "synth:deepseek-v4:q2"


@pytest.fixture
def plan(winnow):
    def plan_for(model, machine, context=0, vram=0, slots=0, drafts=0):
        command = [winnow.program.with_name("plan_for"), model, *map(str, [*machine, context, vram, slots, drafts])]
        return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    return plan_for


def assert_fits_with_room_for_the_desktop(found, machine):
    kind, ram, device = machine
    assert found["refusal"] == ""
    assert found["context"] >= 131072
    assert found["device"] <= device * MIB - 256 * MIB
    assert found["ram"] <= (48 if kind == "mac" else ram / 1024 - 6) * GIB
    if kind == "mac":
        assert found["largest_buffer"] <= 36 * GIB
    if found["slots"]:
        assert found["mapped_buffers"] == 0, "the system could evict dense weights while experts stream"
        in_ram = found["ram_experts"] if kind == "pc" else found["slots"] * found["slot_bytes"]
        assert in_ram >= min(found["all_experts"], 28 * GIB)


@pytest.mark.parametrize("machine", [MAC, PC], ids=["mac", "pc"])
@pytest.mark.parametrize("name", FILES)
def test_the_published_files_run(plan, shared, tmp_path, name, machine):
    write, argument, table_bytes = FILES[name]
    path = write(shared, tmp_path / "hollow.gguf", argument)
    found = plan(path, machine)
    path.unlink()
    assert_fits_with_room_for_the_desktop(found, machine)
    assert found["slots"] > 0
    assert found["on_disk"] == table_bytes


@pytest.mark.parametrize("machine", [MAC, PC], ids=["mac", "pc"])
@pytest.mark.parametrize("model", [QWEN, DEEPSEEK])
def test_synthetic_models_of_full_size_run(plan, model, machine):
    assert_fits_with_room_for_the_desktop(plan(model, machine), machine)


def test_scratch_hardly_grows_with_the_context(plan):
    """Index scores for a whole context of 512K at once would take 127 GiB."""
    roomy = ("pc", 128 * 1024, 140 * 1024)
    short, long = (plan(DEEPSEEK, roomy, context=context) for context in (32768, 524288))
    assert short["chunk"] == long["chunk"] == 8192
    assert long["scratch"] < short["scratch"] + GIB


def test_a_little_less_memory_costs_only_a_little_of_the_chunk(plan):
    """Where experts stream, a prompt's rate is in proportion to it."""
    chunks = [plan(DEEPSEEK, ("pc", 128 * 1024, mib), context=32768)["chunk"] for mib in range(10752, 13825, 256)]
    assert chunks[-1] >= 2 * chunks[0]
    assert all(smaller <= larger <= 1.3 * smaller for smaller, larger in itertools.pairwise(chunks)), chunks


def test_a_mac_is_held_to_its_working_set_and_refuses_before_loading(plan):
    assert plan(DEEPSEEK, ("mac", 48 * 1024, 24 * 1024))["device"] <= 24 * GIB
    small = ("mac", 48 * 1024, 11 * 1024)
    refusal = plan(DEEPSEEK, small, context=1 << 20)["refusal"]
    context = int(re.fullmatch(r"needs .* of GPU memory .*use --ctx (\d+)", refusal)[1])
    assert plan(DEEPSEEK, small, context=context)["refusal"] == ""
    assert plan(DEEPSEEK, small, context=context + 256)["refusal"] != ""


def test_sizes_that_are_asked_for_are_checked_against_what_is_free(plan):
    assert plan(QWEN, PC, vram=24 * 1024)["device"] <= 11 * GIB
    assert "lower --expert-cache" in plan(QWEN, PC, slots=12000)["refusal"]
    assert plan(QWEN, PC, slots=3000)["slots"] == 3000


@pytest.mark.parametrize("model", [QWEN, DEEPSEEK])
def test_a_refusal_names_the_smallest_budget(plan, model):
    least = int(re.search(r"raise --vram to (\d+)M", plan(model, PC, context=8192, vram=2048)["refusal"])[1])
    assert plan(model, PC, context=8192, vram=least)["refusal"] == ""
    assert plan(model, PC, context=8192, vram=least - 2)["refusal"] != ""


def test_a_few_wide_layers_do_not_widen_every_slot_in_ram(plan):
    found = plan("synth:qwen3.8:q4_k_xl", PC)
    average = found["all_experts"] / (48 * 512)
    assert found["slot_bytes"] > 1.25 * average
    assert average <= found["ram_experts"] / found["ram_slots"] < 1.03 * average


def test_unused_context_costs_no_slots(plan):
    short, long = (plan(QWEN, PC, context=context)["slots"] for context in (32768, 262144))
    assert long >= short * 0.99


@pytest.mark.parametrize("model", [QWEN, DEEPSEEK])
def test_a_draft_head_takes_a_small_card_s_slots_only_when_asked(plan, model):
    card = ("pc", 59 * 1024, 11 * 1024 if model == QWEN else 23 * 1024)
    usual, asked = plan(model, card), plan(model, card, context=32768, drafts=2)
    assert usual == plan(f"{model}:head=none", card)
    assert plan(model, card, drafts=2)["context"] == usual["context"]
    assert asked["head_layers"] > 0 and asked["slots"] < usual["slots"] * 15 / 16
    assert plan(model, ("pc", 128 * 1024, 140 * 1024))["head_layers"] > 0


def test_a_draft_head_never_turns_resident_experts_into_a_cache(plan):
    for mebibytes in range(42 * 1024, 48 * 1024, 512):
        card = ("pc", 128 * 1024, mebibytes)
        assert (plan(QWEN, card)["slots"] == 0) == (plan(f"{QWEN}:head=none", card)["slots"] == 0)
