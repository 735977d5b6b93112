"""The pass over all pairs of many columns, a tile at a time, so that nothing is d x d."""

from collections.abc import Iterator

from robhuber._runtime.progress import Reporter, silent

TILE = 1024  # columns a side: enough for BLAS to reach full speed, and 4 MB in float32


def sides(size: int) -> list[slice]:
    return [slice(first, min(first + TILE, size)) for first in range(0, size, TILE)]


def lower_tiles(
    size: int, report: Reporter = silent, task: str = ""
) -> Iterator[tuple[slice, slice]]:
    """The rows and the columns of each tile on or below the diagonal."""
    parts = sides(size)
    tiles = [(down, across) for i, down in enumerate(parts) for across in parts[: i + 1]]
    report(task, 0, max(len(tiles), 1))
    for done, tile in enumerate(tiles, 1):
        yield tile
        report(task, done, len(tiles))
