"""Puts the figures into the docs."""

import re
from collections.abc import Callable
from pathlib import Path

from . import cpu_tables, gpu_tables, headline
from .runs import Results

ROOT = Path(__file__).resolve().parents[2]
PAGES = ("README.md", "docs/performance.md")
MARKED = re.compile(r"(<!-- bench\.figures: (\w+) -->\n)(?:.+\n)*")

BLOCKS: dict[str, Callable[[Results], str]] = {
    "headline": headline.rates,
    "headline_notes": headline.notes,
    "ceilings": gpu_tables.ceilings,
    "resident": gpu_tables.resident,
    "profile": gpu_tables.profile,
    "passes": gpu_tables.passes,
    "budgets": gpu_tables.budgets,
    "turn": gpu_tables.turn,
    "streaming": gpu_tables.streaming,
    "server": gpu_tables.server,
    "kernels": gpu_tables.single_kernels,
    "llama_cpp": cpu_tables.llama_cpp,
    "stages": cpu_tables.stages,
    "drafts": cpu_tables.drafts,
    "trace": cpu_tables.trace,
    "masks": cpu_tables.masks,
}


def with_figures(page: str, results: Results) -> str:
    """Rewrites the paragraph under each line `<!-- bench.figures: NAME -->`."""
    return MARKED.sub(lambda found: f"{found[1]}{BLOCKS[found[2]](results)}".rstrip("\n") + "\n", page)
