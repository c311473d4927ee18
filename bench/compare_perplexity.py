"""Holds winnow's perplexity on a text against float32 transformers'.

    python bench/compare_perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct /usr/share/common-licenses/GPL-3

It converts the checkpoint itself, and exits with status 1 if a figure is out of bounds. Needs torch and transformers.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

# Tensor type, flags, and the largest relative difference.
CASES = [("f32", ["--precise"], 1e-4), ("q8_0", [], 1e-2)]
ROWS = 256  # of logits at a time


@torch.no_grad()
def reference(folder: Path, text: str, limit: int) -> tuple[int, float]:
    """One window of the text's first tokens, all but the first of them scored."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    ids = torch.tensor(tokenizer.encode(text)[:limit])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    hidden = model.model(ids[None], use_cache=False).last_hidden_state[0, :-1]
    loss = sum(
        torch.nn.functional.cross_entropy(model.lm_head(rows).double(), targets, reduction="sum").item()
        for rows, targets in zip(hidden.split(ROWS), ids[1:].split(ROWS), strict=True)
    )
    return len(ids), math.exp(loss / len(hidden))


def measure(arguments: argparse.Namespace, folder: Path, kind: str, flags: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model.gguf"
        subprocess.run([arguments.winnow, "convert", folder, model, "--type", kind], check=True)
        command = [arguments.winnow, "perplexity", "-m", model, "-f", arguments.text, "--json", *flags]
        command += ["--tokens", str(arguments.tokens), "--device", arguments.device]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder, or a repository on the hub")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--winnow", type=Path, default=Path(__file__).resolve().parents[1] / "build" / "winnow")
    arguments = parser.parse_args()

    folder = Path(arguments.checkpoint)
    if not folder.is_dir():
        folder = Path(snapshot_download(arguments.checkpoint, allow_patterns=["*.json", "model*.safetensors"]))
    tokens, expected = reference(folder, arguments.text.read_bytes().decode("utf-8-sig"), arguments.tokens)
    print(f"{'transformers float32':24} {expected:10.6f}  over {tokens} tokens", flush=True)

    passed = True
    for kind, flags, bound in CASES:
        result = measure(arguments, folder, kind, flags)
        difference = result["perplexity"] / expected - 1
        ok = abs(difference) <= bound and result["tokens"] == tokens
        passed &= ok
        verdict = f"{difference:+.5%}, {'within' if ok else 'FAILS'} {bound:.2%}"
        label = " ".join(["winnow", kind, *flags])
        print(f"{label:24} {result['perplexity']:10.6f}  over {result['tokens']} tokens: {verdict}", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
