"""Figures as people read them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping


def format_bytes(count: float) -> str:
    power = next((power for power in range(4) if count < 999.5 * 1000**power), 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def format_tiles(count: int, tile: int) -> str:
    return f"{format_bytes(count)} ({count / tile:.2f} tiles)"


def format_fields(fields: Mapping[str, str], indent: str = "") -> str:
    width = max([12, *map(len, fields)]) + 1
    return "\n".join(f"{indent}{name:<{width}}{text}" for name, text in fields.items())


def format_seconds(seconds: float) -> str:
    if seconds >= 99.95:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def format_mesh(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))
