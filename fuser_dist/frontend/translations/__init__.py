"""ATen's ops in terms of the IR's. Importing a module registers its translations."""

from fuser_dist.frontend.translations import (  # noqa: F401
    activations,
    arithmetic,
    bands,
    generators,
    images,
    indexing,
    layers,
    losses,
    pooling,
    products,
    reductions,
    resampling,
    shapes,
)
from fuser_dist.frontend.translations.table import TRANSLATIONS, translate, translation_of

__all__ = ["TRANSLATIONS", "translate", "translation_of"]
