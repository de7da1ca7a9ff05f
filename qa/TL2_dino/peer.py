"""DINO's views as its paper describes them, with torchvision and Pillow."""

import random

from PIL import ImageFilter
from torchvision import transforms as T


def _blurred(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


def _view(size, area, blur, solarize=0.0):
    steps = [T.RandomResizedCrop(size, area, interpolation=T.InterpolationMode.BICUBIC), T.RandomHorizontalFlip()]
    steps += [T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), T.RandomGrayscale(0.2)]
    steps += [T.RandomApply([_blurred], blur), T.RandomSolarize(128, solarize)]
    return T.Compose([*steps, T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])


class Views:
    def __init__(self, global_size=224, local_size=96):
        self.views = [_view(global_size, (0.4, 1), 1.0), _view(global_size, (0.4, 1), 0.1, 0.2)]
        self.views += [_view(local_size, (0.05, 0.4), 0.5)] * 8

    def __call__(self, image):
        return [view(image) for view in self.views]
