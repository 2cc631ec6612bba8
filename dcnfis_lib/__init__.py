"""Image classifiers with a fuzzy rule base: a companion to the DCNFIS and FRNN papers."""

from .data.dataset import Data
from .data.sources import load_data
from .explaining.medoids import medoids
from .explaining.saliency import CannotGuide, guided_backprop
from .fitting import fit, train
from .model import Model, load
from .models.anchored import AnchoredHead
from .models.heads import FuzzyHead
from .models.maxmin import MaxMinConv2d
from .training.settings import Settings

__all__ = [
    "AnchoredHead",
    "CannotGuide",
    "Data",
    "FuzzyHead",
    "MaxMinConv2d",
    "Model",
    "Settings",
    "fit",
    "guided_backprop",
    "load",
    "load_data",
    "medoids",
    "train",
]
