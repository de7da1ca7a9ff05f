"""An augmentation is an operator with one strength, chosen from evenly spaced bins."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

import numpy as np

from pipeflow.custom import DataNode, derive_key
from pipeflow.types import INT32, Constant
from pipeflow_operators.random.distributions import coin_flip, uniform
from pipeflow_operators.tensor.choose import switch


class SignedBin(NamedTuple):
    bin: Any
    negative: Any


def signed_bin(magnitude_bin: Any, random_sign: Any = None, seed: int | None = None) -> SignedBin:
    """A bin with a sign for each sample, which several augmentations can share. `random_sign` is 1 for minus."""
    return SignedBin(magnitude_bin, coin_flip(seed=seed) if random_sign is None else random_sign)


@dataclass(frozen=True)
class Augmentation:
    """`op(data, parameter, **options)`, and how a bin becomes its parameter. Make one with `@augmentation`."""

    op: Callable[..., DataNode]
    name: str
    mag_range: Any = None  # (first, last), an array with a magnitude for each bin, or None if it takes none
    randomly_negate: bool = False
    mag_to_param: Callable[[float], Any] = np.float32
    param_device: str = "cpu"

    def augmentation(self, **changes: Any) -> "Augmentation":
        """A copy with other settings."""
        return replace(self, **{name: value for name, value in changes.items() if value is not None})

    def takes(self, option: str) -> bool:
        parameters = list(inspect.signature(self.op).parameters.values())[2:]
        return any(parameter.name == option or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    def __call__(
        self, data: DataNode, *, magnitude_bin: Any = None, num_magnitude_bins: int | None = None, **options: Any
    ) -> DataNode:
        """Options that `op` does not take are left out, so that a policy can give all its members the same."""
        parameter = None if self.mag_range is None else self._parameter(magnitude_bin, num_magnitude_bins)
        if isinstance(parameter, DataNode) and self.param_device != "cpu":
            parameter = parameter.gpu() if self.param_device == "gpu" or data.device == "gpu" else parameter
        return self.op(data, parameter, **{name: value for name, value in options.items() if self.takes(name)})

    def _parameter(self, chosen: Any, bins: int | None) -> Any:
        if chosen is None or (bins is None and not isinstance(self.mag_range, np.ndarray)):
            raise ValueError(f"{self.name} needs magnitude_bin and num_magnitude_bins")
        magnitudes = self.mag_range
        if not isinstance(magnitudes, np.ndarray):
            magnitudes = np.linspace(magnitudes[0], magnitudes[1], bins or 0, dtype=np.float32)
        if bins not in (None, len(magnitudes)):
            raise ValueError(f"{self.name} has {len(magnitudes)} magnitudes, but num_magnitude_bins is {bins}")
        index = chosen.bin if isinstance(chosen, SignedBin) else chosen
        if not isinstance(index, DataNode) and not 0 <= index < len(magnitudes):
            raise ValueError(f"the magnitude bin must be from 0 to {len(magnitudes) - 1}, not {index}")
        if self.randomly_negate:
            index = 2 * index + (chosen.negative if isinstance(chosen, SignedBin) else coin_flip())
            magnitudes = np.stack([magnitudes, -magnitudes], axis=1).ravel()
        parameters = np.array([self.mag_to_param(magnitude) for magnitude in magnitudes])
        return Constant(parameters)[index] if isinstance(index, DataNode) else Constant(parameters[index])


@overload
def augmentation(function: Callable[..., DataNode], /, **settings: Any) -> Augmentation: ...
@overload
def augmentation(**settings: Any) -> Callable[[Callable[..., DataNode]], Augmentation]: ...
def augmentation(function: Callable[..., DataNode] | None = None, /, **settings: Any) -> Any:
    """Make `function(data, parameter, **options)` an `Augmentation` with these settings."""
    if function is None:
        return functools.partial(augmentation, **settings)
    return Augmentation(function, function.__name__).augmentation(**settings)


def select(ops: Sequence[Callable[..., Any]], selected_op_idx: Any, *arguments: Any, **options: Any) -> Any:
    """Take each sample through one of the functions, which are all called with these arguments."""
    return switch(selected_op_idx, [functools.partial(op, *arguments, **options) for op in ops])


def draw_index(count: int, seed: int | None, *purpose: int | str) -> DataNode:
    return uniform(values=np.arange(count), dtype=INT32, seed=subseed(seed, *purpose))


def subseed(seed: int | None, *purpose: int | str) -> int | None:
    """Operators with one seed make the same draws, so each of a policy's needs its own."""
    return None if seed is None else derive_key(seed, *purpose) >> 1


def check_options(members: Sequence[Augmentation], options: dict[str, Any]) -> None:
    if not members:
        raise ValueError("there are no augmentations to choose from")
    for option in options:
        if not any(member.takes(option) for member in members):
            raise TypeError(f"none of the augmentations takes the argument {option!r}")


@dataclass(frozen=True)
class Policy:
    """Each sample takes one sub-policy: a list of (augmentation, probability, magnitude bin or None)."""

    name: str
    num_magnitude_bins: int
    sub_policies: Sequence[Sequence[tuple[Augmentation, float, int | None]]]

    def __post_init__(self) -> None:
        for member, chance, magnitude in (step for steps in self.sub_policies for step in steps):
            if not 0 <= chance <= 1:
                raise ValueError(f"the probability of {member.name} must be from 0 to 1, not {chance}")
            if member.mag_range is not None and magnitude not in range(self.num_magnitude_bins):
                raise ValueError(f"{member.name} needs a bin from 0 to {self.num_magnitude_bins - 1}, not {magnitude}")

    @property
    def augmentations(self) -> dict[str, Augmentation]:
        return {member.name: member for steps in self.sub_policies for member, _, _ in steps}
