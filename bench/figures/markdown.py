"""Markdown tables."""

from collections.abc import Iterable


def table(heads: list[str], rows: Iterable[list[str]]) -> str:
    """A head that ends in a colon is of numbers, which are aligned to the right."""
    lines = ["| " + " | ".join(cells) + " |" for cells in [[head.removesuffix(":") for head in heads], *rows]]
    rules = "|".join("---:" if head.endswith(":") else "---" for head in heads)
    return "\n".join([lines[0], f"|{rules}|", *lines[1:]])


def group(before: list[str], rows: Iterable[list[str]], after: Iterable[str] = ()) -> list[list[str]]:
    """Rows that share their outer cells, which only the first shows."""
    after = list(after)
    return [
        [*([""] * len(before)), *row, *([""] * len(after))] if index else [*before, *row, *after]
        for index, row in enumerate(rows)
    ]
