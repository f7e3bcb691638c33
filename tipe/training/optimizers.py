"""The optimisers: Adam, AdamW, SGD, RMSprop and Adadelta.

Unlike PyTorch's, they hold only settings. A `Trainer` holds their state, such as Adam's moments, in arrays that are
called "slots". Checkpoints store the settings under the names of these fields.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tipe.errors import ArgumentError, check_float
from tipe.ops.tape import Tape
from tipe.support.records import conform

SMALLEST_EPS = 1e-30


class Optimizer:
    """The base class of what `Trainer` takes as its `optimizer`. Each subclass is a frozen dataclass.

    Attributes:
        lr: The learning rate, before any schedule is applied.
        weight_decay: How strongly the parameters are pulled towards zero.
    """

    lr: float
    weight_decay: float

    def __post_init__(self) -> None:
        """Check every field's type, and that the learning rate and the weight decay are not negative."""
        conform(self)
        check_float("lr", self.lr)
        check_float("weight_decay", self.weight_decay)

    @property
    def slots(self) -> tuple[str, ...]:
        """Return the names of the state arrays that the optimiser needs, each with a value for every parameter."""
        raise NotImplementedError

    def record(self, tape: Tape, slots: list[np.ndarray], **common: object) -> None:
        """Add the kernel call that updates a range of the parameters to a tape. `Trainer` calls this.

        Args:
            tape: The list of kernel calls that is run at every update.
            slots: The state arrays for those parameters, in the order of `self.slots`.
            **common: The arguments that every optimiser's kernel takes: the weights `w`, their gradients `g`, the
                `pace` that holds the values which change at each step, and the `factor` on their learning rate.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Adam(Optimizer):
    """The Adam optimiser, as `torch.optim.Adam` defines it.

    Args:
        lr: The learning rate.
        betas: The decay of the running averages of the gradient and of its square, each in [0, 1).
        eps: What is added to the update's denominator, to keep it from zero.
        weight_decay: The L2 penalty: this times each parameter is added to its gradient. See also `AdamW`.

    Raises:
        ArgumentError: A setting is of the wrong type or out of range.

    Example:
        >>> model = tipe.Model([nn.Flatten(), nn.Dense(3)], (1, 8, 8))
        >>> tipe.Trainer(model, tipe.Adam(lr=0.003)).lr
        0.003
    """

    _decoupled: ClassVar = False  # whether weight decay acts on the parameters, rather than through the gradient

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        """Check that every setting is in its range."""
        super().__post_init__()
        check_float("eps", self.eps, SMALLEST_EPS)
        for beta in self.betas:
            check_float("each of betas", beta, 0, 1)

    @property
    def slots(self) -> tuple[str, ...]:
        """Return the names of Adam's state arrays: the running averages of the gradient and of its square."""
        return ("first_moment", "second_moment")

    def record(self, tape: Tape, slots: list[np.ndarray], **common: object) -> None:
        """Add the kernel call for one Adam update to a tape. `Trainer` calls this.

        Args:
            tape: The list of kernel calls that is run at every update.
            slots: The first and second moments of the parameters that are updated.
            **common: The weights, gradients and other arguments that every optimiser's kernel takes.
        """
        first_moment, second_moment = slots
        beta1, beta2 = self.betas
        tape.call(
            "Adam",
            m=first_moment,
            v=second_moment,
            decoupled=self._decoupled,
            beta1=beta1,
            beta2=beta2,
            epsilon=self.eps,
            decay=self.weight_decay,
            **common,
        )


@dataclass(frozen=True)
class AdamW(Adam):
    """The Adam optimiser with decoupled weight decay, as `torch.optim.AdamW` defines it.

    Args:
        lr: The learning rate.
        betas: The decay of the running averages of the gradient and of its square, each in [0, 1).
        eps: What is added to the update's denominator, to keep it from zero.
        weight_decay: Each update shrinks every parameter directly, by the fraction `lr * weight_decay`.

    Raises:
        ArgumentError: A setting is of the wrong type or out of range.

    Example:
        >>> tipe.AdamW(lr=0.003)
        AdamW(lr=0.003, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01)
    """

    _decoupled: ClassVar = True

    weight_decay: float = 0.01


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent with optional momentum, as `torch.optim.SGD` defines it.

    Args:
        lr: The learning rate.
        momentum: A number in [0, 1). Each update follows `velocity = momentum * velocity + gradient`.
        weight_decay: The L2 penalty: this times each parameter is added to its gradient.
        nesterov: Whether to use Nesterov momentum, which needs a `momentum` above 0.

    Raises:
        ArgumentError: A setting is of the wrong type or out of range.

    Example:
        >>> tipe.SGD(lr=0.1, momentum=0.9)
        SGD(lr=0.1, momentum=0.9, weight_decay=0.0, nesterov=False)
    """

    lr: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        """Check that every setting is in its range, and that `nesterov` has a momentum to act on."""
        super().__post_init__()
        check_float("momentum", self.momentum, 0, 1)
        if self.nesterov and self.momentum == 0:
            raise ArgumentError("nesterov needs a momentum above 0")

    @property
    def slots(self) -> tuple[str, ...]:
        """Return the names of SGD's state arrays: the velocity if there is momentum, and otherwise none."""
        return ("velocity",) if self.momentum else ()

    def record(self, tape: Tape, slots: list[np.ndarray], **common: object) -> None:
        """Add the kernel call for one SGD update to a tape. `Trainer` calls this.

        Args:
            tape: The list of kernel calls that is run at every update.
            slots: The velocity of the parameters that are updated, or nothing if there is no momentum.
            **common: The weights, gradients and other arguments that every optimiser's kernel takes.
        """
        tape.call(
            "SGD",
            velocity=slots[0] if slots else None,
            momentum=self.momentum,
            decay=self.weight_decay,
            nesterov=self.nesterov,
            **common,
        )


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """The RMSprop optimiser, as `torch.optim.RMSprop` defines it.

    Args:
        lr: The learning rate.
        alpha: The decay of the running average of the squared gradient, in [0, 1).
        eps: What is added to the update's denominator, to keep it from zero.
        weight_decay: The L2 penalty: this times each parameter is added to its gradient.
        momentum: A number in [0, 1), by which the earlier updates carry on.

    Example:
        >>> tipe.RMSprop(lr=0.001)
        RMSprop(lr=0.001, alpha=0.99, eps=1e-08, weight_decay=0.0, momentum=0.0)
    """

    lr: float = 0.01
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0

    def __post_init__(self) -> None:
        """Check that every setting is in its range."""
        super().__post_init__()
        check_float("alpha", self.alpha, 0, 1)
        check_float("eps", self.eps, SMALLEST_EPS)
        check_float("momentum", self.momentum, 0, 1)

    @property
    def slots(self) -> tuple[str, ...]:
        """Return the names of the state arrays: the average squared gradient and, with momentum, the velocity."""
        return ("second_moment", "velocity") if self.momentum else ("second_moment",)

    def record(self, tape: Tape, slots: list[np.ndarray], **common: object) -> None:
        """Add the kernel call for one update to a tape, as `Optimizer.record` describes."""
        tape.call(
            "RMSprop",
            squares=slots[0],
            velocity=slots[1] if self.momentum else None,
            alpha=self.alpha,
            epsilon=self.eps,
            momentum=self.momentum,
            decay=self.weight_decay,
            **common,
        )


@dataclass(frozen=True)
class Adadelta(Optimizer):
    """The Adadelta optimiser, as `torch.optim.Adadelta` defines it.

    Args:
        lr: The factor on each update.
        rho: The decay of the running averages of the squared gradient and the squared update, in [0, 1).
        eps: What is added to both averages, under their square roots.
        weight_decay: The L2 penalty: this times each parameter is added to its gradient.

    Example:
        >>> tipe.Adadelta()
        Adadelta(lr=1.0, rho=0.9, eps=1e-06, weight_decay=0.0)
    """

    lr: float = 1.0
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        """Check that every setting is in its range."""
        super().__post_init__()
        check_float("rho", self.rho, 0, 1)
        check_float("eps", self.eps, SMALLEST_EPS)

    @property
    def slots(self) -> tuple[str, ...]:
        """Return the names of the state arrays: the averages of the squared gradient and of the squared update."""
        return ("second_moment", "squared_updates")

    def record(self, tape: Tape, slots: list[np.ndarray], **common: object) -> None:
        """Add the kernel call for one update to a tape, as `Optimizer.record` describes."""
        squares, moves = slots
        tape.call(
            "Adadelta", squares=squares, moves=moves, rho=self.rho, epsilon=self.eps, decay=self.weight_decay, **common
        )
