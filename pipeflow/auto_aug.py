"""AutoAugment, RandAugment and TrivialAugment, under DALI's module names."""

import sys

from pipeflow_operators.auto_aug import augmentations, auto_augment, core, rand_augment, trivial_augment

__all__ = ["augmentations", "auto_augment", "core", "rand_augment", "trivial_augment"]

sys.modules.update({f"{__name__}.{name}": globals()[name] for name in __all__})  # for `from pipeflow.auto_aug.core ...`
