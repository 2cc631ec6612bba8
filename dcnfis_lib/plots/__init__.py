"""Every picture, and the only package that imports matplotlib.

Figures are made without pyplot: they hold no global state, and each shows itself once as a cell's last value.
"""

from .charts import confusion, curves, memberships, scaling, schedules
from .comparisons import intervals, learning, seeds
from .diagrams import architecture, relu_rules
from .images import panels, photos

__all__ = [
    "architecture",
    "confusion",
    "curves",
    "intervals",
    "learning",
    "memberships",
    "panels",
    "photos",
    "relu_rules",
    "scaling",
    "schedules",
    "seeds",
]
