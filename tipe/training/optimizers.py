"""Optimisers. These are settings only: a `Trainer` holds the moments."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tipe.errors import ArgumentError, real
from tipe.ops.tape import Tape
from tipe.support.records import conform


class Optimizer:
    """What `Trainer` takes as an `optimizer`."""

    lr: float
    weight_decay: float

    def __post_init__(self) -> None:
        conform(self)
        real("lr", self.lr)
        real("weight_decay", self.weight_decay)

    @property
    def slots(self) -> tuple[str, ...]:
        """What it remembers about each parameter."""
        raise NotImplementedError

    def record(self, tape: Tape, slots: list[np.ndarray], **common: Any) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam. `weight_decay` is added to the gradient, as in PyTorch."""

    _decoupled: ClassVar = False

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real("eps", self.eps, 1e-30)
        for beta in self.betas:
            real("each of betas", beta, 0, 1)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("first_moment", "second_moment")

    def record(self, tape: Tape, slots: list[np.ndarray], **common: Any) -> None:
        settings = {"beta1": self.betas[0], "beta2": self.betas[1], "epsilon": self.eps, "decay": self.weight_decay}
        tape.call("Adam", m=slots[0], v=slots[1], decoupled=self._decoupled, **settings, **common)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose `weight_decay` shrinks every parameter directly."""

    _decoupled: ClassVar = True

    weight_decay: float = 0.01


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with momentum as PyTorch defines it."""

    lr: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not real("momentum", self.momentum, 0, 1) and self.nesterov:
            raise ArgumentError("nesterov needs a momentum above 0")

    @property
    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def record(self, tape: Tape, slots: list[np.ndarray], **common: Any) -> None:
        settings = {"momentum": self.momentum, "decay": self.weight_decay, "nesterov": self.nesterov}
        tape.call("SGD", velocity=slots[0] if slots else None, **settings, **common)
