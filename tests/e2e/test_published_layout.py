"""A file with the keys and tensors of the published UD-Q4_K_XL, at full size, whose weights are a hole in the disk."""

import json
import subprocess

import numpy as np
import pytest
from editable_gguf import Type, write_hollow
from model_checks import axes, read_table

INTEGERS = {
    "block_count": 48,
    "context_length": 262144,
    "embedding_length": 2560,
    "full_attention_interval": 4,
    "attention.head_count": 24,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "rope.dimension_count": 64,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 48,
    "ssm.inner_size": 6144,
    "expert_count": 512,
    "expert_used_count": 10,
    "expert_feed_forward_length": 640,
    "expert_shared_feed_forward_length": 640,
    "hyper_connection.count": 4,
    "hyper_connection.low_rank": 320,
    "embedding_length_per_layer_input": 160,
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 8,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": 248044,
}


@pytest.fixture(scope="module")
def vectors(shared):
    return json.loads((shared / "models/qwen3.8-flash-next/ple-hash-vectors.json").read_text())


@pytest.fixture(scope="module")
def hollow_model(shared, vectors, tmp_path_factory):
    keys = {name: np.uint32(value) for name, value in INTEGERS.items()}
    keys |= {"attention.layer_norm_rms_epsilon": np.float32(1e-6), "rope.freq_base": np.float32(1e7)}
    arrays = {
        "attention.compress_ratios": [0, 0, 0, 4] * 12,
        "ple.layers": [1],
        "ple.layer_multipliers": vectors["multipliers"],
        "ple.head_offsets": vectors["head_offsets"],
        "ple.head_vocab_sizes": vectors["head_vocab_sizes"],
    }
    keys |= {name: np.array(values, np.uint64) for name, values in arrays.items()}
    keys = {"general.architecture": "qwen4exp"} | {f"qwen4exp.{name}": value for name, value in keys.items()}
    rows = read_table(shared / "models/qwen3.8-flash-next/tensors-UD-Q4_K_XL.tsv")
    tensors = [(row["name"], axes(row["ne"]), Type[row["type"]]) for row in rows]
    path = write_hollow(tmp_path_factory.mktemp("published") / "hollow.gguf", keys, tensors)
    yield path
    path.unlink()


def test_every_published_tensor_is_bound_and_the_table_stays_on_disk(winnow, hollow_model):
    run = winnow("info", "-m", hollow_model, "--device", "cpu", "--ram", "16G", "--json", status=1)
    facts = json.loads(run.stdout)
    assert facts["geometry"]["parameters"] == 176_943_899_520
    assert sum(facts["type_bytes"].values()) == 111_323_630_080
    assert facts["memory_bytes"]["left_on_disk"] == 28_800_138_240
    assert facts["memory_bytes"]["experts"] == pytest.approx(77.02e9, rel=1e-4)
    assert "of RAM for a context of 2048 tokens" in run.stderr


def test_ngram_rows_are_those_of_transformers(winnow, hollow_model, vectors):
    command = [winnow.program.with_name("lookup_rows"), hollow_model, *map(str, vectors["tokens"])]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [[int(row) for row in line.split()] for line in lines] == vectors["rows"]
