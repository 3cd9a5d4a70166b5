"""Attention masks, seen block by block."""

from __future__ import annotations

from dataclasses import dataclass

SKIPPED, PARTIAL, WHOLE = 0, 1, 2  # as Splash Attention numbers them


@dataclass(frozen=True, slots=True)
class Mask:
    """A query sees the keys from `left` before it to `right` after it, inside its chunk. None is no limit."""

    left: int | None = None
    right: int | None = 0
    chunk: int | None = None

    def __str__(self) -> str:
        if self.chunk:
            return f"causal within chunks of {self.chunk:,}"
        if self.left is None and self.right in (0, None):
            return "causal" if self.right == 0 else "full"
        before = "all" if self.left is None else f"{self.left:,}"
        after = {0: "", None: " and all after it"}.get(self.right, f" and {self.right} after it")
        return f"a window of {before} keys before each query{after}"

    def keys(self, query: int, length: int) -> tuple[int, int]:
        """The first and the last."""
        first = 0 if self.left is None else query - self.left
        if self.chunk:
            first = query - query % self.chunk
        return first, length if self.right is None else query + self.right


@dataclass(frozen=True, slots=True)
class Blocking:
    queries: int
    keys: int
    query_block: int
    key_block: int

    @property
    def rows(self) -> int:
        return -(-self.queries // self.query_block)

    @property
    def columns(self) -> int:
        return -(-self.keys // self.key_block)

    def first_query(self, row: int) -> int:
        """Where queries are sharded, each device's blocks are taken to be spread over the sequence."""
        if self.keys <= self.queries:
            return row * self.query_block
        return int((row + 0.5) * self.keys / self.queries) * self.query_block

    def blocks(self, mask: Mask) -> dict[tuple[int, int], int]:
        """The kind of each block that isn't skipped, by row and then column."""
        kinds = {}
        for row in range(self.rows):
            query = self.first_query(row)
            first, last_of_all = mask.keys(query, self.keys)
            first_of_all, last = mask.keys(query + self.query_block - 1, self.keys)
            for column in range(
                max(first, 0) // self.key_block, min(last // self.key_block + 1, self.columns)
            ):
                start = column * self.key_block
                whole = first_of_all <= start and start + self.key_block - 1 <= last_of_all
                kinds[row, column] = WHOLE if whole else PARTIAL
        return kinds

    def unmasked(self, mask: Mask) -> float:
        """Of the scores in the blocks that aren't skipped, the share that the mask keeps."""
        kept = 0
        for row in range(self.rows):
            for query in range(self.first_query(row), self.first_query(row) + self.query_block):
                first, last = mask.keys(query, self.keys)
                kept += max(min(last, self.keys - 1) - max(first, 0) + 1, 0)
        return kept / (len(self.blocks(mask)) * self.query_block * self.key_block) if kept else 1.0

    def pattern(self, row: int, column: int) -> int:
        """Partial blocks look the same when they are equally far from the diagonal."""
        return self.first_query(row) - column * self.key_block
