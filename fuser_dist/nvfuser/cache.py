"""Lets definitions that are alike share their compilations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fuser_dist.nvfuser.definition import FusionDefinition
from fuser_dist.nvfuser.enums import CommunicatorBackend
from fuser_dist.nvfuser.executor import FusionExecutorCache
from fuser_dist.nvfuser.fusion import Fusion
from fuser_dist.nvfuser.printer import format_fusion


@dataclass(frozen=True)
class _Key:
    program: str
    backend: CommunicatorBackend
    fusion: Fusion = field(compare=False)


class LRUCache:
    """Two fusions are alike if they print alike."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self._cached = functools.lru_cache(max_fusions)(lambda key: FusionExecutorCache(key.fusion))

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        return self._cached(_Key(format_fusion(fusion), fusion.backend, fusion))

    def num_fusions(self) -> int:
        return self._cached.cache_info().currsize

    def stats(self) -> str:
        hits, misses, most, count = self._cached.cache_info()
        return f"{count} of at most {most} fusions, {hits} hits in {hits + misses} lookups"


class LruFusionCache:
    """Decorates a function that returns a definition."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, define: Callable[..., FusionDefinition]) -> Callable[..., FusionDefinition]:
        @functools.wraps(define)
        def cached(*arguments: Any, **keywords: Any) -> FusionDefinition:
            definition = define(*arguments, **keywords)
            if not hasattr(definition, "fec"):
                definition.fec = self.cache.cache_compile(definition.fusion)
            return definition

        vars(cached).update(stats=self.cache.stats, num_fusions=self.cache.num_fusions)
        return cached
