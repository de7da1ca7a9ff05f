"""torchvision's and timm's transforms as pipeflow operators. Their objects are only read; neither is imported."""

from pipeflow_plugins.transforms.convert import convert_transform

__all__ = ["convert_transform"]
