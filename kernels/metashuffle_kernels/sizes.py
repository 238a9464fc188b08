"""Rounding of sizes."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def most_tiles(rows: int, groups: int, height: int) -> int:
    """However the rows fall into groups: one opens a group's first tile, and `height` the next."""
    opened = min(rows, groups)
    return opened + (rows - opened) // height
