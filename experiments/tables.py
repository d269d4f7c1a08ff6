"""Markdown tables that are printed a row at a time."""


def print_row(*cells: object) -> None:
    print(
        "| "
        + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
        + " |",
        flush=True,
    )


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))
