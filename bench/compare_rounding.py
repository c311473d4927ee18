"""Holds a DeepSeek V4 file's logits against float32 transformers', without and with the rounding of its training.

    python bench/compare_rounding.py MODEL.gguf PROMPT.ids [--last N] [FLAG...]

transformers lacks that rounding, so it is patched to apply NumPy's (tests/data/deepseek_transformers.py). The weights
are held in float32, so the model must be a small one. Other flags go to winnow. Exits with status 1 if a figure is out
of bounds. Needs torch and transformers 5.17 or later, and the test tools that `make test` builds.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests/data"))

import deepseek_transformers  # noqa: E402
from tiny_models import row_errors  # noqa: E402

# winnow's flags, and the bounds on the median and the 90th percentile of the rows' relative L2 error, if there are any.
PIECES = ["--chunk", "97", "--decode", "120"]
PLAIN_RUNS = [(["--precise", "--disable", "trained-rounding"], (1e-3, 5e-3))]
ROUNDED_RUNS = [
    (["--precise"], (5e-3, 1.5e-2)),
    (["--precise", *PIECES], (5e-3, 1.5e-2)),
    ([], None),
    (["--disable", "packed-cache"], None),
]


class KeyReader(gguf.GGUFReader):
    """Leaves the tensors alone, since the package does not know every type."""

    def _build_tensors(self, *_: object) -> None:
        pass


def read_tensors(arguments: argparse.Namespace) -> dict[str, np.ndarray]:
    def dump(*action: str) -> bytes:
        return subprocess.check_output([arguments.winnow.with_name("gguf_dump"), arguments.model, *action])

    tensors = {}
    for name, shape, *_ in map(str.split, dump("list").decode().splitlines()):
        axes = [int(length) for length in reversed(shape.split(",")) if length != "1"]
        tensors[name] = np.frombuffer(dump("values", name), np.float32).reshape(axes or 1)
    return tensors


def winnow_logits(arguments: argparse.Namespace, flags: list[str]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "logits.npy"
        files = ["-m", arguments.model, "--ids", arguments.ids, "--out", out]
        command = [arguments.winnow, "logits", *files, "--last", str(arguments.last), *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return np.load(out)


def report(label: str, logits: np.ndarray, expected: np.ndarray, bounds: tuple[float, float] | None) -> bool:
    figures = np.percentile(row_errors(logits, expected), [50, 90])
    held = bounds is None or bool(np.all(figures <= bounds))
    verdict = f"  {'within' if held else 'OUT OF'} {bounds[0]:.1e}, {bounds[1]:.1e}" if bounds else ""
    print(f"{label:48} median {figures[0]:.1e}, p90 {figures[1]:.1e}{verdict}", flush=True)
    return held


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("ids", type=Path, help="token ids, between white space")
    parser.add_argument("--last", type=int, default=200, help="how many rows of logits to compare")
    parser.add_argument("--winnow", type=Path, default=ROOT / "build/winnow")
    arguments, other_flags = parser.parse_known_args()

    keys = {name: field.contents() for name, field in KeyReader(arguments.model).fields.items()}
    model = deepseek_transformers.load(keys, read_tensors(arguments))
    ids = [int(word) for word in arguments.ids.read_text().split()]
    plain, rounded = (
        deepseek_transformers.logits(model, ids, rounding)[-arguments.last :]
        for rounding in [deepseek_transformers.Rounding(), deepseek_transformers.TRAINED]
    )
    report("the rounding's own effect, in transformers", plain, rounded, None)
    held = [
        report(" ".join(flags) or "no flags", winnow_logits(arguments, flags + other_flags), expected, bounds)
        for runs, expected in [(PLAIN_RUNS, plain), (ROUNDED_RUNS, rounded)]
        for flags, bounds in runs
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
