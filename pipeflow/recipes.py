"""Ready pipelines for image classification."""

from pipeflow_operators.recipes import IMAGENET_MEAN, IMAGENET_STD, evaluation, training

__all__ = ["IMAGENET_MEAN", "IMAGENET_STD", "evaluation", "training"]
