"""Built-in models. Importing the modules registers them."""

from easyfl_ext.easyfl.models import BaseModel
from easyfl_ext.models import xception
from easyfl_ext.models.backbones import Backbone
from easyfl_ext.models.classifiers import Classifier
from easyfl_ext.models.hf import HuggingFaceModel
from easyfl_ext.models.multitask import MultiTaskModel
from easyfl_ext.models.narrowing import hidden_layers, narrowed

__all__ = [
    "Backbone",
    "BaseModel",
    "Classifier",
    "HuggingFaceModel",
    "MultiTaskModel",
    "hidden_layers",
    "narrowed",
    "xception",
]
