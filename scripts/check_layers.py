"""Checks that each layer of src/ includes only those below it, and that back ends stay behind their interface."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = ["base", "format", "backend", "model", "text", "convert", "hub", "engine", "chat", "server", "cli"]
INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
DEVICE_CODE = re.compile(r"backend/(cpu|cuda|metal|reference)/")
DEVICE_SWITCH = re.compile(r"\s*#.*\bWN_WITH_")


def fault_in(line: str, layer: str) -> str | None:
    if layer != "backend" and DEVICE_SWITCH.match(line):
        return "only backend/ may ask which back ends are built"
    include = INCLUDE.match(line)
    if not include:
        return None
    header = include[1]
    if ".." in header:
        return "name headers from src/"
    if layer != "backend" and DEVICE_CODE.match(header):
        return f"{header} is private to backend/"
    if header.split("/")[0] in LAYERS[LAYERS.index(layer) + 1 :]:
        return f"{header} is above {layer}/"
    return None


def faults(source: Path) -> Iterator[str]:
    for path in sorted(source.rglob("*")):
        if path.suffix not in {".c", ".h", ".cu", ".cuh", ".inc", ".metal"}:
            continue
        layer = path.relative_to(source).parts[0]
        if layer not in LAYERS:
            yield f"{path}: {layer} is not a layer"
            continue
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if fault := fault_in(line, layer):
                yield f"{path}:{number}: {fault}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or 0)
