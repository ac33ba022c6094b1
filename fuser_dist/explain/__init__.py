"""What a compilation does, for people: as text, as figures and as a page."""

from fuser_dist.explain.call import CallExplanation
from fuser_dist.explain.explanation import Explanation

__all__ = ["CallExplanation", "Explanation"]
