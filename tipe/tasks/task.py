"""`Task`: a name, and a part for each job that differs from one task to another."""

from dataclasses import dataclass, field

from tipe.data.dataset import Dataset
from tipe.data.labels.kinds import LABELS, Labels
from tipe.evaluation import Evaluation
from tipe.network import Network
from tipe.ops.loss import Loss
from tipe.tasks.calibration import Calibrator
from tipe.tasks.defaults import Defaults
from tipe.tasks.feed import Feed
from tipe.tasks.head import Head
from tipe.tasks.objective import Objective
from tipe.tasks.predictor import Predictor
from tipe.tasks.presenter import Presenter
from tipe.tasks.teaching import SoftLabels, Teaching


@dataclass(frozen=True)
class Task:
    """What a model is to predict. Each part's default serves a task with a row of numbers for each image.

    Attributes:
        name: The value of `--task`, which model files store.
        metrics: The subclass of `Evaluation` that scores predictions.
        labels: Reads, counts and describes the labels.
        head: Puts the task's last layers on a network.
        objective: Gives the loss, and the batches to train on.
        predictor: Says what a network's output means.
        presenter: Shows data, predictions and mistakes to people.
        defaults: Chooses the settings in which the task differs from the general ones.
        teaching: Makes training data from a teacher's predictions.
        calibrator: Fits a temperature or thresholds on held-out data. None if there is nothing to fit.
    """

    name: str
    metrics: type[Evaluation]
    labels: Labels = field(default_factory=Labels)
    head: Head = field(default_factory=Head)
    objective: Objective = field(default_factory=Objective)
    predictor: type[Predictor] = Predictor
    presenter: Presenter = field(default_factory=Presenter)
    defaults: type[Defaults] = Defaults
    teaching: Teaching = field(default_factory=SoftLabels)
    calibrator: Calibrator | None = None

    def bind(self, network: Network) -> Predictor:
        """Return the network as a predictor for this task, or refuse one whose output does not suit it.

        A predictor pairs a network with the meaning of its output. `self.predictor` is the Predictor class for this
        task, whose constructor does the check. `self.metrics` is the class that scores its predictions.
        """
        return self.predictor(network, self.name, self.metrics, self.labels.has_classes)

    def feed(self, network: Network, data: Dataset, loss: Loss | None = None) -> Feed:
        """Return a Feed, which gives batches of the data to train the network on, and evaluates the network on them.

        Without a `loss`, the task's default is used. `self.objective` is the part of a task that decides its loss and
        batches, and `bind` pairs the network with what its output means.
        """
        return self.objective.feed(self.bind(network), data, loss or self.objective.default_loss())


TASKS: dict[str, Task] = {}


def register(task: Task) -> Task:
    """Make a task known by its name to the commands, the readers of data and the model files. Return it."""
    TASKS[task.name] = task
    LABELS[task.name] = task.labels  # the readers of data look the task up here
    return task
