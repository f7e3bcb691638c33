"""The steps of a network that is trained against labels, by a loss on its outputs."""

import math
from dataclasses import replace

import numpy as np

from tipe.augment import Augment, Change, Warp, check_images, user_change
from tipe.data.batches import Arrays, IndexedBatches
from tipe.engine.plan import Job, Plan
from tipe.errors import ArgumentError, DataError
from tipe.network import Network
from tipe.nn.formula import Combined
from tipe.ops.builder import trained_by
from tipe.ops.loss import Targets
from tipe.support.native import Clock
from tipe.tasks import predictor_of
from tipe.tasks.feed import Batch, Feed
from tipe.tasks.guess import task_of_targets
from tipe.tasks.objective import TargetMover
from tipe.training.passes import Pass
from tipe.training.profile import Profile
from tipe.training.ranks import Ranks
from tipe.training.state import Settings
from tipe.training.stepper import Stepper, UserFunctions

IN_A_GENERATOR = "augment the batches in a generator function, and give that to `fit`"


class FeedBatches(IndexedBatches):
    """The batches of a task's feed, of which each MPI rank loads only its share."""

    def __init__(self, feed: Feed, ranks: Ranks) -> None:
        self.feed = feed
        self.ranks = ranks
        self.size = len(feed)

    def read(self, rows: np.ndarray, epoch: int) -> Batch:
        """Return this rank's share of the batch of the samples at `rows`."""
        return self.feed.batch(rows, self.ranks.part(len(rows)), epoch)


class SupervisedStepper(Stepper):
    """Trains one network by a loss. A batch is a feed's `Batch`, or a list of the user's inputs and labels.

    Attributes:
        loss_inputs: The tensors that the loss reads.
        job: What the engine computes in a step: the first output, the loss, and the gradients of the `live` tensors.
        augment: The function that augments a batch's images and targets, if there is any augmentation.
        moves_targets: Whether that may change the targets.
    """

    def __init__(
        self,
        network: Network,
        settings: Settings,
        ranks: Ranks,
        slots: dict[str, np.ndarray] | None,
        functions: UserFunctions,
        profile: Profile | None,
    ) -> None:
        """Work out which of the `network`'s tensors are trained, and set up the augmentation."""
        super().__init__(network.engine.cache, settings, ranks, slots, functions, profile)
        graph = network.graph
        loss = settings.loss
        self.network = network
        self.engine = network.engine
        self.predictor = predictor_of(network)

        # Weights that the loss does not depend on stay as they are, and do not decay.
        self.loss_inputs = tuple(loss.outputs(graph, network.shapes).values())
        self.live = frozenset(trained_by(graph, self.loss_inputs).difference(settings.frozen))
        self.tracked = self.live
        self.job = Job(graph.raw_outputs[:1], loss, self.live, precision=settings.precision)

        target_shapes = list(loss.target_shapes(network.output_shape).values())
        # A task knows one output, with a target of the form that it expects.
        self._suits_task = not isinstance(loss, Combined) and getattr(loss, "target_shape", None) is None
        self.augment: Change | None = None
        self.moves_targets = False
        if isinstance(settings.augment, Augment):
            mover = None  # warps targets such as masks and boxes along with their images
            if self._suits_task:
                task = task_of_targets(network, loss)
                mover = task.objective.target_mover(task.bind(network), settings.augment)
            elif settings.augment.moves and any(len(shape) > 1 for shape in target_shapes):
                raise ArgumentError(f"an Augment cannot move targets of {target_shapes}; {IN_A_GENERATOR}")
            self.augment = warping(settings.augment, network.layout, mover)
            self.moves_targets = mover is not None
        elif functions.augment:
            if len(graph.inputs) > 1 or len(target_shapes) > 1:
                raise ArgumentError(f"an augmentation function gets one input and one target; {IN_A_GENERATOR}")
            self.augment = user_change(functions.augment, target_shapes[0])
            self.moves_targets = True

    def batch_of(self, arrays: Arrays) -> Batch:
        """Check a user's inputs and labels, and return this rank's share of them in the form that the kernels take."""
        network = self.network
        loss = self.settings.loss
        input_count = len(network.graph.inputs)
        inputs = network.arrays_of(tuple(arrays[:input_count]))
        labels = arrays[input_count:]
        if not isinstance(loss, Combined) and len(labels) > 1:
            raise DataError(f"the loss is for one output, but the batch has {len(labels)} arrays of labels")
        checked = loss.checked(labels if isinstance(loss, Combined) else labels[0], network.output_shape)
        share = self.ranks.part(len(checked))
        return Batch.of(network.batch(inputs, share), checked, share, loss, network.output_size)

    def make_pass(self, batch: Batch | Arrays, rows: np.ndarray, clock: Clock) -> Pass:
        """Return the pass of this rank's share of a batch, augmented. `rows` numbers the samples of all ranks."""
        if not isinstance(batch, Batch):
            batch = self.batch_of(batch)
        inputs = batch.inputs
        targets = batch.targets
        # A batch with `input_names` holds cached activations, so the pass starts at those.
        job = replace(self.job, inputs=batch.input_names) if batch.input_names else self.job
        if self.augment and not batch.is_augmented and len(inputs[0]):
            check_images(inputs[0], rows[self.ranks.part(len(rows))])
            images, targets = self.augment(inputs[0], targets, clock)
            inputs = [images, *inputs[1:]]
        engine = batch.network.engine if batch.network else self.engine
        return Pass(engine, job, [*inputs, *targets.values()], batch.mass, clock)

    def sums_of(self, work: Pass, plan: Plan) -> dict[str, float]:
        """Return the number of correct predictions as "accuracy". It is NaN if the task has none."""
        if not self._suits_task:
            return {"accuracy": math.nan}
        if not work.count:
            return {"accuracy": 0}
        names = self.settings.loss.target_shapes(self.network.output_shape)
        targets = dict(zip(names, work.arrays[-len(names) :], strict=True))
        return {"accuracy": self.predictor.count_correct(plan.outputs[0].reshape(work.count, -1), targets)}


def warping(augment: Augment, layout: str, move_targets: TargetMover | None) -> Change:
    """Return a function that applies one random warp to a batch's images, and to its targets if they move.

    Targets such as masks and boxes move, by `move_targets`. `layout` is "NCHW" or "NHWC". The function's `clock` has
    the seed, the step and the first sample's number, which decide the random draws.
    """

    def change(images: np.ndarray, targets: Targets, clock: Clock) -> tuple[np.ndarray, Targets]:
        warp = Warp(augment, clock, layout)
        return warp.images(images), move_targets(targets, warp) if move_targets else targets

    return change
