"""The fifth stage of a run: build the model that its recipe describes, and the session that trains it."""

import contextlib
import copy
from dataclasses import dataclass

import msgspec
import numpy as np

from tipe.augment import Augment
from tipe.data import Dataset
from tipe.graph import Graph
from tipe.graph.ends import LINEAR, head_of
from tipe.model import Model
from tipe.network import Network, editing, pooling
from tipe.network.ridge import mean_and_deviation
from tipe.ops.loss import LOSSES
from tipe.run import models
from tipe.run.config import Recipe, augment_of, loss_of, optimizer_of, schedule_of
from tipe.run.facts import Evidence
from tipe.run.findings import Findings
from tipe.run.fine_tuning import GENTLE_LEARNING_RATE
from tipe.run.models import HeadPlan
from tipe.run.resolve import Resolution
from tipe.run.setup import Setup
from tipe.run.splits import RunSplits
from tipe.run.start import Start
from tipe.run.workspace import Workspace
from tipe.support.terminal import note
from tipe.support.text import listed
from tipe.tasks import TASKS, Task, task_of
from tipe.tasks.defaults import ADAPTIVE
from tipe.training.base_session import Execution
from tipe.training.feature_cache import FrozenLayers
from tipe.training.loop import FitOptions
from tipe.training.patterns import frozen_tensors, learning_rate_factors
from tipe.training.progress import ImageProgress
from tipe.training.session import TrainingSession
from tipe.training.state import Progress, Settings
from tipe.zoo.hub import PRESETS

USUAL_WEIGHT = 0.25  # the root mean square of a filter that gets the whole gentle learning rate
AVERAGE_DECAY = 0.95  # of the weights' moving average
HEAD_SLOWING = 8  # of the head's learning rate, once the rest is trained too


@dataclass(frozen=True)
class BuiltModel:
    """A model that is ready to be trained.

    Attributes:
        model: The model.
        head: What became of the starting model's head. None for a new model.
        features: Each pool's features of every training sample, if the backbone is pretrained and was probed.
    """

    model: Model
    head: HeadPlan | None = None
    features: list[np.ndarray] | None = None


def build_model(
    recipe: Recipe, start: Start, splits: RunSplits, evidence: Evidence, workspace: Workspace
) -> BuiltModel:
    """Return a new model, or a copy of the starting one, with the size, head and normalisation that the data needs.

    `recipe` has the run's settings, and `start` any model to start from. `evidence` has facts about the labels and, for
    a pretrained backbone, the result of the linear probe that chose which features the head sees.
    """
    task = TASKS[splits.data.task]
    train = splits.samples
    # None, unless the task cuts or resizes the images itself, as segmentation and detection do.
    preparation = evidence.task_defaults.preparation(recipe.resize, recipe.image_size, recipe.zoom)
    inputs = task.head.sample_inputs(train, preparation)
    if start.model:
        head = models.plan_head(start, task, train, recipe.new_head)
        # The input is resized only for a probed backbone or such a task. Any other trained model keeps its input size,
        # at which the data was read.
        is_resized = evidence.probe or preparation
        model = with_head(models.sized(start.model, inputs) if is_resized else start.model, head, task, train, recipe)
    else:
        head = None
        model = models.new_model(recipe, task, inputs.shape, task.labels.output_count(train))

    # A loss's `under` names the final activations that it computes itself from logits. A model of another task may end
    # in a different one, which is then removed. One that is already meant for this task, or is new, keeps its own.
    ending = model.network.ending.op
    suits_loss = ending in LOSSES[str(recipe.loss)].under
    has_other_task = start.model and task_of(start.model.network).labels.has_classes and not task.labels.has_classes
    if ending and not suits_loss and (has_other_task or LOSSES[str(recipe.loss)].under):
        model = Model.of(editing.with_ending(model.network.graph, None))
    has_other_classes = set(train.classes or ()) != set(model.classes or ())
    # Data without class names leaves the model's alone, unless the task has changed.
    if has_other_classes and (train.classes or model.task != task.name):
        model.classes = train.classes
    if recipe.normalize not in (None, "none") and models.normalizes(model):
        note("the model already normalises its input, so --normalize adds nothing")
    model = models.with_normalization(model, recipe.normalize, inputs)
    model.task = task.name
    if preparation:
        model.preparation = preparation

    if head and evidence.probe:
        built = with_probed_head(model, head, evidence, train, workspace)
    else:
        built = BuiltModel(model, head)
    if recipe.average_flips:
        built.model.with_flip_averaging()  # only a check: it raises now if the model cannot average flips
    return built


def with_head(model: Model, plan: HeadPlan, task: Task, train: Dataset, recipe: Recipe) -> Model:
    """Return a copy of the starting model, with a new head unless the plan keeps the old one."""
    if plan.is_kept:
        return copy.deepcopy(model)
    count = task.labels.output_count(train)
    # A preset is one of tipe's named pretrained backbones, such as "fast". A new head is expected there: no note.
    if recipe.pretrained not in PRESETS:
        old_count = len(model.classes or ()) or model.network.output_shape[0]
        kept = f", which keeps what it knows of {listed(plan.known_classes)}" if plan.known_classes else ""
        note(f"the model's head of {old_count:,} outputs is replaced by a new one of {count:,}{kept}")
    # Given names and not a count, the new head keeps the weights of the classes that the old one knew.
    classes = train.classes if plan.known_classes and train.classes else count
    return Model.of(task.head.with_stride(recipe.stride).replaced(model.network, classes, recipe.seed))


def with_probed_head(
    model: Model, plan: HeadPlan, evidence: Evidence, train: Dataset, workspace: Workspace
) -> BuiltModel:
    """Return a pretrained model with the head that the probe chose, and the features of every training sample.

    The probe is a ridge regression on the frozen backbone. Its `form` says which of the backbone's stages the head
    sees, and by which pooling; those features are then standardised. Without a form, the head keeps its input.

    A blank head, which keeps no old weights, starts at zero, since a few images would never wash random weights out.
    """
    assert evidence.probe
    graph = model.network.graph
    form = evidence.probe.form
    if not form:
        if plan.is_blank:
            # The weights and the bias of the head's layer.
            for name in head_of(graph)[0].inputs[1:]:
                graph.array(name)[...] = 0
        features = models.features_of(model.network, (pooling.embedding_of(graph),), train, workspace.store)
        return BuiltModel(model, plan, features)
    # The pools are added twice: first to measure the features, and then with their mean and deviation built in.
    pooled = Network(pooling.with_pools(graph, form.stages, form.max_pooling))
    names = pooling.pool_names(pooled.graph, form.stages, form.max_pooling)
    features = models.features_of(pooled, names, train, workspace.store)
    graph = pooling.with_pools(graph, form.stages, form.max_pooling, mean_and_deviation(features))
    return BuiltModel(Model.of(graph, model.network.seed), plan, features)


def build_setup(
    resolution: Resolution,
    built: BuiltModel,
    start: Start,
    splits: RunSplits,
    findings: Findings,
    execution: Execution,
    workspace: Workspace,
) -> Setup:
    """Return the run, ready for its first step. Before a backbone is fine-tuned, its head is trained here.

    Args:
        resolution: The run's settings. Its `head_recipe` is set only for a pretrained backbone.
        built: The model to train, with what became of its old head.
        start: The model that the run starts from and its teacher, if it has them.
        splits: The run's data.
        findings: What was found out before training, which the checkpoints keep for the report.
        execution: Whether the steps are shared among MPI ranks, and whether they are profiled.
        workspace: The run's folder and its cache of features.
    """
    recipe = resolution.recipe
    task = TASKS[splits.data.task]
    network = built.model.network
    frozen, rates = frozen_layers_and_rates(resolution, network, start, task)
    settings = Settings(
        optimizer=optimizer_of(recipe),
        loss=loss_of(recipe),
        schedule=schedule_of(recipe),
        augment=augmentation_of(recipe, task, start),
        clip_norm=recipe.clip_norm,
        frozen=frozen_tensors(network.graph, frozen),
        seed=recipe.seed,
        rates=learning_rate_factors(network.graph, rates if resolution.has_layer_rates else {}),
        views=recipe.views,
        precision=recipe.precision,
        # At a high rate, the weights' own validation results are too noisy to tell whether the run is improving.
        ema=AVERAGE_DECAY if recipe.schedule == ADAPTIVE and splits.data.validation else None,
    )

    # Fine-tuning trains a pretrained backbone too, and not only its head (`head_alone`).
    head_recipe = resolution.head_recipe
    is_fine_tuned = head_recipe is not None and not findings.head_alone
    # An untrained head's large gradients would spoil the backbone, so the head is trained first.
    head_knows_the_data = built.head and built.head.is_kept and built.head.known_classes
    if head_recipe and is_fine_tuned and not head_knows_the_data:
        workspace.say("Training the head first, on the frozen backbone.")
        on_all_ranks = Execution(execution.distributed)  # shared among MPI ranks like the run, but not profiled
        fit_head(network, head_recipe, task, splits.samples, on_all_ranks, workspace.store, workspace.verbose)
    # With `keeps_start`, the model as it is now stays the best unless an epoch of fine-tuning scores as well.
    progress = Progress(keeps_start=is_fine_tuned, notes=vars(recipe), findings=msgspec.to_builtins(findings))
    session = TrainingSession(network, settings, progress, execution)
    return Setup(recipe, splits, session, findings, workspace.store if findings.head_alone else None)


def augmentation_of(recipe: Recipe, task: Task, start: Start) -> Augment | None:
    """Return the augmentation of each batch, or None if there is none."""
    # In distillation, the teacher labels images that are already augmented, so they are not augmented again.
    if start.teacher and task.teaching.augments:
        return None
    augment = augment_of(recipe)
    return None if augment == Augment(fill=augment.fill) else augment


def frozen_layers_and_rates(
    resolution: Resolution, network: Network, start: Start, task: Task
) -> tuple[list[str], dict[str, float]]:
    """Return the names or patterns of the layers that stay fixed, and a factor on the learning rate of others.

    `network` is the one to train, and `start` has any model that it was made from. The factors are by tensor name, and
    multiply the run's learning rate. They give pretrained weights the low GENTLE_LEARNING_RATE, scaled by their
    magnitude, and a new head a higher rate. `recipe.freeze` has names of layers, or is True for all but the head.
    """
    recipe = resolution.recipe
    graph = network.graph
    named = list(recipe.freeze) if isinstance(recipe.freeze, tuple) else []
    # Segmentation and detection list the starting model's tensors themselves: the `frozen` ones, and the `gentle` ones
    # that get the low rate. Other tasks give None.
    trained = task.head.trained_layers(start.model.network, network, recipe.freeze) if start.model else None
    if trained:
        gentle = GENTLE_LEARNING_RATE / (recipe.lr or 1)
        sizes = relative_sizes(graph)
        return trained.frozen, {name: gentle * sizes.get(name, 1) for name in trained.gentle}
    if recipe.freeze is True:
        return ["backbone"], {}
    # `head_recipe`, the settings for first training the head alone, exists only with a pretrained backbone.
    if not resolution.head_recipe:
        return named, {}
    # Freeze the named layers, or else the first stages. Also freeze BatchNorm's statistics, which a few images spoil.
    frozen = [*(named or pooling.early_tensors(graph, network.shapes)), *graph.names("statistic")]
    # The factors are used only if the run's rate is GENTLE_LEARNING_RATE. So the head gets the rate that it was first
    # trained at, divided by HEAD_SLOWING. Its `inputs[1:]` are its weight and bias.
    head_factor = (resolution.head_recipe.lr or 0) / HEAD_SLOWING / GENTLE_LEARNING_RATE
    return frozen, relative_sizes(graph) | dict.fromkeys(head_of(graph)[0].inputs[1:], head_factor)


def relative_sizes(graph: Graph) -> dict[str, float]:
    """Return a learning rate factor for each convolution's or dense layer's weight: its magnitude over USUAL_WEIGHT.

    Adam takes steps of about the same size in every layer, so it would change small weights the most in proportion.
    Their magnitude depends on how they were trained, and on whether a BatchNorm was folded into them.
    """
    # A layer's second input is its weight. The magnitude is the root mean square, and a weight of all zeros gets 1.
    filters = {node.inputs[1] for node in graph.nodes if node.op in LINEAR}
    sizes = {}
    for name in graph.names("parameter"):
        if name in filters:
            root_mean_square = np.sqrt(np.mean(graph.array(name) ** 2))
            sizes[name] = float(f"{root_mean_square / USUAL_WEIGHT:.3g}") or 1.0
    return sizes


def fit_head(
    network: Network,
    recipe: Recipe,
    task: Task,
    data: Dataset,
    execution: Execution,
    frozen_layers: FrozenLayers | None = None,
    verbose: bool = False,
) -> None:
    """Train only a network's head, in place and without augmentation, with a recipe's optimiser and epochs.

    With `frozen_layers`, which runs the backbone once for each image, all but the head is frozen. Without it, the
    network must be only a head, and `data` rows of features. `execution` says whether MPI ranks share the batches.
    """
    frozen = frozen_tensors(network.graph, ["backbone"]) if frozen_layers else ()
    settings = Settings(optimizer_of(recipe), loss_of(recipe), schedule_of(recipe), frozen=frozen, seed=recipe.seed)
    session = TrainingSession(network, settings, Progress(), execution)
    with contextlib.closing(ImageProgress((recipe.epochs or 1) * len(data), "the head", verbose)) as counter:
        options = FitOptions(
            recipe.epochs, recipe.batch_size, on_epoch=lambda row: counter.advance(int(row["epoch"]) * len(data))
        )
        session.fit(task, settings.loss, data, None, options, frozen_layers)
