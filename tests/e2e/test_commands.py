"""The command line as a whole, and `info`, `logits`, `perplexity` and `bench`."""

import hashlib
import json
import re
import signal
import struct
import subprocess

import numpy as np
import pytest

TINY = "synth:qwen3.8-tiny:q2_0"
COMMANDS = ["run", "pull", "convert", "info", "logits", "tokenize", "perplexity", "synth", "bench", "doctor"]
IDS = [(i * i + 7 * i) % 500 for i in range(150)]


def info(winnow, *flags, model=TINY, status=0):
    return json.loads(winnow("info", "-m", model, "--device", "cpu", "--json", *flags, status=status).stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_with_an_example(winnow, command):
    assert re.search(rf"Example:\n .*winnow {command}", winnow(command, "--help").stdout)
    assert winnow(command, "-v", "--help").stdout == winnow(command, "-h").stdout
    assert f"\n  {command} " in winnow("--help").stdout


def test_version(winnow):
    assert re.fullmatch(r"winnow \d+\.\d+\.\d+\n", winnow("--version").stdout)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fly"], "no command 'fly'"),
        (["info"], "name a model with -m"),
        (["info", "-m"], "-m needs a value"),
        (["info", "-m", TINY, "--colour"], "no flag --colour"),
        (["info", "-m", TINY, "extra"], "unexpected argument 'extra'"),
        (["info", "-m", TINY, "--ctx", "8k"], "--ctx takes a whole number from 1 to 16777216, not '8k'"),
        (["info", "-m", TINY, "--kv=q4"], "--kv takes f16|int8, not 'q4'"),
        (["info", "-m", TINY, "--ram", "lots"], "--ram takes a size"),
        (["info", "-m", TINY, "--disable", "gravity"], "no switch 'gravity'"),
        (["info", "-m", TINY, "--precise", "--kv", "int8"], "does not go with --kv int8"),
        (["bench", "-m", TINY, "--prompt", "8,,9"], "--prompt takes"),
        (["logits", "-m", TINY, "--out", "x.npy"], "--ids is missing"),
    ],
)
def test_a_wrong_call_exits_with_2(winnow, arguments, cause):
    assert cause in winnow.fails(*arguments, status=2)


def test_info_gives_the_real_geometry_even_where_it_does_not_fit(winnow):
    facts = info(winnow, "--ram", "1G", model="synth:qwen3.8:q4_k_xl", status=1)
    assert not facts["fits"]
    assert [facts["geometry"][key] for key in ("layers", "experts", "vocabulary")] == [48, 512, 248320]
    assert facts["decode_bytes"] == pytest.approx(6.33e9, rel=0.005)
    assert facts["memory_bytes"]["fixed_state"] == 113246208 + 4423680 + 368640 + 12 * 3 * 128 * 4
    assert facts["memory_bytes"]["context_pages"] == facts["context"] * (24576 + 768)


def test_the_default_context_is_the_most_that_fits(winnow):
    whole = info(winnow)
    assert whole["context"] == whole["geometry"]["trained_context"]
    budget = whole["memory_bytes"]["device_total"] // 2
    plan = info(winnow, "--ram", budget)
    assert 32768 <= plan["context"] < whole["context"]
    assert plan["chunk"] >= whole["chunk"] / 4
    assert plan["memory_bytes"]["device_total"] + plan["memory_bytes"]["host"] <= budget
    longer = ["--ctx", plan["context"] + 256, "--chunk", plan["chunk"]]
    line = winnow.fails("bench", "-m", TINY, "--device", "cpu", "--ram", budget, *longer)
    assert re.search(rf"qwen3.8-tiny.*needs .* of RAM .* raise --ram to \d+M, or .*use --ctx {plan['context']}$", line)


def test_logits_print_their_hash_and_name_the_device(winnow, tmp_path):
    ids, out = tmp_path / "ids.json", tmp_path / "out.npy"
    ids.write_text(json.dumps(IDS), encoding="utf-16")
    run = winnow("logits", "-m", TINY, "--ids", ids, "--out", out, "--last", 70, "--decode", 3, "--device", "cpu")
    assert np.load(out).shape[0] == 70
    assert run.stdout.strip() == hashlib.sha256(np.load(out).tobytes()).hexdigest()
    assert "(synthetic weights) on " in run.stderr


def test_the_same_bytes_whatever_the_threads_the_context_or_the_rows_asked_for(winnow):
    pieces = ["--chunk", 64, "--decode", 5]
    want = winnow.logits(TINY, IDS, *pieces, "--threads", 1, last=100)
    assert np.array_equal(want, winnow.logits(TINY, IDS, *pieces, "--threads", 3, "--ctx", 150, last=100))
    assert np.array_equal(want[-6:], winnow.logits(TINY, IDS, *pieces, last=6))


@pytest.mark.parametrize(
    ("text", "flags", "status", "cause"),
    [
        ("1 2 x3", [], 1, "item 3, 'x3', is not a token id"),
        ("1 -2", [], 1, "item 2, '-2', is not a token id"),
        (" \n", [], 1, "holds no token ids"),
        ("1 999999", [], 2, "token id 999999 is outside the model's vocabulary"),
        ("1 2", ["--last", 3], 2, "holds 2 ids, fewer than --last 3"),
        ("1 " * 65, ["--ctx", 64], 1, "65 tokens do not fit in the context of 64; shorten the prompt or raise --ctx"),
    ],
)
def test_bad_ids_leave_an_earlier_output_alone(winnow, tmp_path, text, flags, status, cause):
    ids, out = tmp_path / "ids.txt", tmp_path / "out.npy"
    ids.write_text(text)
    out.write_text("earlier")
    assert f"{ids}: {cause}" in winnow.fails("logits", "-m", TINY, "--ids", ids, "--out", out, *flags, status=status)
    assert out.read_text() == "earlier"
    assert sorted(tmp_path.iterdir()) == [ids, out]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_weights_that_give_nan_are_an_error(request, winnow, tmp_path, device):
    if device == "cuda":
        request.getfixturevalue("cuda")
    model, ids = tmp_path / "model.gguf", tmp_path / "ids.txt"
    winnow("synth", TINY, model)
    data = bytearray(model.read_bytes())
    half = len(data) // 64 * 32
    data[half:] = struct.pack("<I", 0x7FFF7FFF) * ((len(data) - half) // 4)
    model.write_bytes(data)
    ids.write_text(" ".join(map(str, IDS)))
    for decoded in (0, len(IDS)):
        flags = ["--device", device, "--decode", decoded]
        line = winnow.fails("logits", "-m", model, "--ids", ids, "--out", tmp_path / "out.npy", *flags)
        assert f"{model}: the logits are not finite" in line


def test_perplexity_follows_from_the_logits(winnow, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Winnowing parts the grain from the chaff. " * 4)
    ids = [int(word) for word in winnow("tokenize", "-m", TINY, "-f", text).stdout.split()]
    logits = winnow.logits(TINY, ids[:-1], last=len(ids) - 1).astype(np.float64)
    surprise = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(ids) - 1), ids[1:]]
    result = json.loads(winnow("perplexity", "-m", TINY, "-f", text, "--json").stdout)
    assert result["tokens"] == len(ids)
    assert result["perplexity"] == pytest.approx(np.exp(surprise.mean()), rel=1e-5)


def bench(winnow, *flags, model=TINY):
    lines = winnow("bench", "-m", model, "--gen", 4, "--json", *flags).stdout.splitlines()
    return [json.loads(line) for line in lines]


def test_bench_starts_each_length_afresh_and_routes_a_file_like_its_spec(winnow, tmp_path):
    first, longer, again = bench(winnow, "--prompt", "40,90,40")
    assert [first["prompt"], longer["prompt"]] == [40, 90]
    assert first["prefill_tok_s"] > 0 and first["decode_tok_s"] > 0 and first["synthetic_weights"]
    assert first["sha256"] == again["sha256"] != longer["sha256"]
    winnow("synth", TINY, tmp_path / "tiny.gguf")
    (routed,) = bench(winnow, "--prompt", 40, "--synthetic-routing", model=tmp_path / "tiny.gguf")
    assert routed["sha256"] == first["sha256"]


def test_bench_against_other_flags_reports_both_arms(winnow):
    arms = {line["arm"]: line for line in bench(winnow, "--prompt", 40, "--against", "--kv int8")}
    assert set(arms) == {"base", "--kv int8"}
    assert arms["base"]["sha256"] != arms["--kv int8"]["sha256"]
    assert arms["base"]["prefill_spread"] >= 0


def test_bench_times_passes_of_each_shape(winnow):
    lines = bench(winnow, "--prompt", "40,300", "--passes", "1x1,1x4,3x2")
    shapes = [(1, 1), (1, 4), (3, 2)]
    assert [(line["prompt"], line["sequences"], line["rows"]) for line in lines] == [
        (prompt, *shape) for prompt in (40, 300) for shape in shapes
    ]
    for line in lines:
        assert line["decode_tok_s"] == pytest.approx(1000 * line["sequences"] * line["rows"] / line["pass_ms"])
    assert len({line["sha256"] for line in lines}) == len(lines)


@pytest.mark.parametrize("shapes", ["4", "0x1", "1x0", "1x17", "33x2", "1x1,", "1x1x1", "-1x-1"])
def test_bench_refuses_shapes_that_no_pass_has(winnow, shapes):
    assert f"not '{shapes}'" in winnow("bench", "-m", TINY, f"--passes={shapes}", status=2).stderr


def test_bench_profiles_by_stage_and_by_layer_without_changing_the_result(winnow):
    (plain,), (line,) = bench(winnow, "--prompt", 40), bench(winnow, "--prompt", 40, "--profile")
    assert line["sha256"] == plain["sha256"]
    assert {"delta_net", "select_blocks", "attend", "experts"} <= set(line["stages"])
    assert list(line["layers"]) == ["layer 0", "layer 1", "layer 2", "layer 3", "head"]
    for phase in ("prompt_ms", "token_ms"):
        by_stage, by_layer = (sum(times[phase] for times in line[key].values()) for key in ("stages", "layers"))
        assert by_stage == pytest.approx(by_layer)


def test_an_output_that_is_a_link_is_written_through(winnow, tmp_path):
    target, link = tmp_path / "target.gguf", tmp_path / "link.gguf"
    target.write_text("earlier")
    link.symlink_to(target)
    winnow("synth", TINY, link)
    assert link.is_symlink() and target.read_bytes().startswith(b"GGUF")


@pytest.fixture
def long_job(winnow, tmp_path):
    """A `logits` that has opened its model and has much work before it."""
    model, ids = tmp_path / "model.gguf", tmp_path / "ids.txt"
    winnow("synth", TINY, model)
    ids.write_text("1 " * 250_000)
    command = [winnow.program, "logits", "-m", model, "--ids", ids, "--out", tmp_path / "out.npy", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        assert "with a context of" in job.stderr.readline()
        yield job
        job.kill()


def test_a_model_that_shrinks_in_use_gets_a_message(long_job, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"")
    assert long_job.wait(60) == 1
    assert "model.gguf: has shrunk" in long_job.stderr.read()


def test_an_interrupted_command_leaves_no_file(long_job, tmp_path):
    while not list(tmp_path.glob("*.partial")):
        assert long_job.poll() is None
    long_job.send_signal(signal.SIGINT)
    assert long_job.wait(60) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ids.txt", "model.gguf"]
