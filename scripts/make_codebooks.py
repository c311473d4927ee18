#!/usr/bin/env python3
"""Write the initialisers of the IQ and MXFP4 tables.

The tables are constants of the GGUF format. They are read from the `gguf` Python package
(https://github.com/ggml-org/llama.cpp/tree/master/gguf-py, MIT licence, copyright Georgi Gerganov and contributors).
"""

import argparse
from pathlib import Path

import numpy as np
from gguf import quants

FOLDER = Path(__file__).resolve().parent.parent / "src/format/blocks/codebooks"
HEADER = "/* Made by scripts/make_codebooks.py from the gguf Python package (MIT licence). Do not edit. */\n"
LINE_LENGTH = 120


def grid(quant: type) -> list[str]:
    quant.init_grid()
    entries = quant.grid.astype(np.int8).reshape(quant.grid_shape)
    return ["0x" + entry[::-1].tobytes().hex() for entry in entries]


def tables() -> dict[str, list[str]]:
    return {
        "iq1_grid": grid(quants.IQ1_S),
        "iq2_xxs_grid": grid(quants.IQ2_XXS),
        "iq2_xs_grid": grid(quants.IQ2_XS),
        "iq2_s_grid": grid(quants.IQ2_S),
        "iq3_xxs_grid": grid(quants.IQ3_XXS),
        "iq3_s_grid": grid(quants.IQ3_S),
        "iq_signs": [f"0x{byte:02x}" for byte in quants.IQ2_XXS.ksigns],
        "iq4_values": [str(value) for value in quants.IQ4_NL.kvalues],
        "mxfp4_values": [str(value) for value in quants.MXFP4.kvalues],
    }


def initialiser(items: list[str]) -> str:
    per_line = LINE_LENGTH // (max(map(len, items)) + 2)
    return HEADER + "".join(", ".join(items[i : i + per_line]) + ",\n" for i in range(0, len(items), per_line))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, items in tables().items():
        (folder / f"{name}.inc").write_text(initialiser(items))


if __name__ == "__main__":
    main()
