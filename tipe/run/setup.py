"""`Setup`: a run that is ready for its next step, whether it is new or resumed."""

from dataclasses import dataclass, replace

from tipe.data import Dataset
from tipe.engine.machine import FLOAT32
from tipe.model import Model
from tipe.ops.loss import LOSSES
from tipe.run.config import Recipe
from tipe.run.findings import Findings
from tipe.run.splits import RunSplits
from tipe.tasks import TASKS, Task
from tipe.tasks.feed import Feed
from tipe.training.feature_cache import CachedFeed, FeatureStore, frontier
from tipe.training.loop import FitOptions
from tipe.training.session import TrainingSession


@dataclass(frozen=True)
class Setup:
    """A run's settings and data, with the session that trains its model.

    Attributes:
        findings: What was found out before training. None for a run of format 2 or earlier, which kept nothing.
        store: The stored features, if they stay valid because only the head is trained.
    """

    recipe: Recipe
    splits: RunSplits
    session: TrainingSession
    findings: Findings | None
    store: FeatureStore | None

    @property
    def task(self) -> Task:
        """What the run predicts."""
        return TASKS[self.splits.data.task]

    def fit(self, options: FitOptions) -> None:
        """Train for the epochs left in `recipe`, the run's settings. `options` says what to save and report."""
        recipe = self.recipe
        session = self.session
        # None keeps the number of epochs that the session has planned. Passing the same number to a finished session
        # would print a needless note that those epochs are done.
        epochs = None if session.progress.epochs == recipe.epochs else recipe.epochs
        options = replace(options, epochs=epochs, batch_size=recipe.batch_size, patience=recipe.patience)
        validation = self.splits.data.validation
        session.fit(self.task, session.settings.loss, self.splits.samples, validation, options, self.store)

    def feed(self, model: Model, data: Dataset, precision: str = FLOAT32) -> Feed:
        """Return a feed: the object that runs a model of this run on some data, and measures its loss and predictions.

        If only the head is trained, `store` caches the backbone's features, and the feed takes them from there. Those
        of the training split are there already, in the run's `precision`.
        """
        feed = self.task.feed(model.network, data, LOSSES[str(self.recipe.loss)]())
        # A model that averages over flips needs the images themselves, to mirror them.
        if not self.store or self.recipe.average_flips:
            return feed
        graph = model.network.graph
        # The last activations that do not depend on any trained (`live`) tensor.
        names = frontier(graph, self.session.stepper.live, graph.outputs[:1])
        return CachedFeed(feed, names, self.store.in_precision(precision)) if names else feed

    def as_deployed(self, model: Model) -> Model:
        """Return the model as it is tested and exported: averaged over flips, if the recipe says so."""
        return model.with_flip_averaging() if self.recipe.average_flips else model
