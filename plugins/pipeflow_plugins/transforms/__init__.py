"""torchvision's and timm's transforms as pipeflow operators."""

from pipeflow_plugins.transforms.convert import convert_transform

__all__ = ["convert_transform"]
