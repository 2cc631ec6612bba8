"""Every picture, and the only package that imports matplotlib.

Figures are made without pyplot: they hold no global state, and each shows itself once as a cell's last value.
"""

from .charts import confusion, confusions, curves, memberships, scaling, schedules
from .comparisons import estimates, intervals, learning, seeds
from .decisions import explanation
from .diagrams import architecture, relu_rules
from .embeddings import embeddings, highlighted
from .images import overlay, panels, photos, recorded, sheet

__all__ = [
    "architecture",
    "confusion",
    "confusions",
    "curves",
    "embeddings",
    "estimates",
    "explanation",
    "highlighted",
    "intervals",
    "learning",
    "memberships",
    "overlay",
    "panels",
    "photos",
    "recorded",
    "relu_rules",
    "scaling",
    "schedules",
    "seeds",
    "sheet",
]
