"""Build a classifier, store it, change its labels and run it."""

from prefer_fast.classifier.api import Classifier
from prefer_fast.classifier.prediction import Prediction

__all__ = ["Classifier", "Prediction"]
