"""Parameter groups: which settings each variable gets."""

from .grouping import Grouping, Placement

__all__ = ["Grouping", "Placement"]
