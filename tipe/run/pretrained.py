"""The start from a pretrained network: its head learns first, and then its later layers, gently.

docs/pretrained.md has the measurements behind these numbers.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tipe import nn
from tipe.data.dataset import Dataset
from tipe.errors import ArgumentError
from tipe.graph.ends import head_of
from tipe.graph.preparation import SMALLEST_PHOTO_SIDE
from tipe.model import Model
from tipe.network import Network, pooling
from tipe.network.ridge import standards
from tipe.rules import Choice, Draft, Rules
from tipe.run.defaults import LARGE_MODEL, SMALL_SET, VIEWS
from tipe.run.folds import Arrays, out_of_fold
from tipe.run.probe import Probe, heads_among
from tipe.run.starts import GENTLE_RATE, Start, Tell, at_size, relative_rates, takes_pictures, training_parts
from tipe.support.chunks import ceil_div
from tipe.tasks.mirroring import names_a_side
from tipe.training.optimizers import AdamW
from tipe.training.progress import Counting
from tipe.training.schedule import Schedule
from tipe.training.state import KEEPS_START
from tipe.training.trainer import Trainer
from tipe.zoo.hub import PRESETS

IMAGENET_CLASSES = 1000
HEAD_EPOCHS, HEAD_STEPS_AN_EPOCH, HEAD_BATCH = 30, 16, 32
HEAD_GAIN = 4  # on the rate of a classifier's head, where its features are standardised
DECAY, DECAYED = 1 / 120, 500  # of the head, for each feature at a ridge penalty of 1; and less past so many pictures
STAGES = (3, 1, 4)  # that a head may see, the usual number first
FOLDS = 5
# The skill past which only the head learns. Photos give 0.8, and fine-tuning gained nothing; tiles 0.4, and it gained.
ENOUGH = 0.7
STEPS, LEAST_EPOCHS, MOST_EPOCHS, BATCH = 200, 4, 10, 16  # once the head has learned
HEAD_SLOWING = 8  # of the head's rate, once the rest learns too
CROP = 0.5
VIEWED, MOST_VIEWS = 600, 8  # a frozen backbone sees a small set in as many views as make about so many pictures
STEP_COST = 2.4  # of learning from a picture, in forward passes
HEAD_ALONE = "head_alone"  # a finding: nothing else learns, so the features can be stored
EVIDENCE = "cross-validation on the training part chose it"
WHOLE = Choice("stretch", "a crop could cut off what matters, and did no better; --resize crop makes one")


def is_pretrained(model: Model, is_named: bool) -> bool:
    """Whether to fine-tune gently: if `--pretrained` has named the model, or it is a large one of colour pictures."""
    if not (takes_pictures(model) and (picture := model.preparation)):
        return False
    is_large = model.network.graph.ends["parameter"] > LARGE_MODEL and picture.height >= SMALLEST_PHOTO_SIDE
    return is_named or (is_large and picture.channels == 3)


def assume_input(model: Model, is_named: bool) -> Mapping[str, Choice]:
    """How a pretrained model takes its pictures. They are read whole, until the usual crop proves better."""
    graph, picture, assumed = model.network.graph, model.preparation, dict[str, Choice]()
    assert picture
    if is_named:
        why = "the network was trained on such pictures"
        assumed |= {"image_size": Choice(picture.shape[1:], why), "channels": Choice(picture.channels, why)}
    if graph.preparation is None:
        model.preparation = replace(picture, resize="crop")
        first = next(node for node in graph.nodes if node.op not in ("Transpose", "Pad"))
        if first.op == "Conv" and model.network.output_size == IMAGENET_CLASSES:
            why = "the model is taken to need ImageNet's normalisation; --normalize none leaves it out"
            assumed["normalize"] = Choice("imagenet", why, is_risky=True)
    if graph.card.trained_on is None:
        assumed["resize"] = WHOLE
    return assumed


def head_batch(count: int) -> int:
    return min(ceil_div(count, HEAD_STEPS_AN_EPOCH), HEAD_BATCH)


def validation(draft: Draft) -> Choice | None:
    is_small = len(draft.train) < SMALL_SET and "patience" not in draft.given and not draft["folds"]
    return Choice(0.0, "so few pictures would choose an epoch by chance") if is_small else None


def batch_size(draft: Draft) -> Choice:
    return Choice(head_batch(len(draft.train)) if draft["freeze"] is True else BATCH)


def epochs(draft: Draft) -> Choice:
    if draft["freeze"] is True:
        return Choice(HEAD_EPOCHS, "on features that are computed once, an epoch costs almost nothing")
    needed = round(STEPS * draft["batch_size"] / len(draft.train))
    return Choice(min(max(needed, LEAST_EPOCHS), MOST_EPOCHS), f"fine-tuning takes about {STEPS} steps")


def views(draft: Draft) -> Choice | None:
    if draft["freeze"] is not True:
        return None
    is_asked = any(draft.given.get(name) for name in ("flip", "crop", "shift", "rotate", "scale", "erase"))
    count = min(max(VIEWED // len(draft.train), VIEWS if is_asked else 1), MOST_VIEWS)
    return Choice(count, f"the frozen layers are run on about {VIEWED} pictures")


def freeze(draft: Draft) -> Choice | None:
    preset = PRESETS.get(draft["pretrained"])
    if preset and not preset.may_tune and not draft.given.keys() & {"epochs", "lr"}:
        return Choice(True, f"`{draft['pretrained']}` trains only the head; --epochs N trains the rest too")
    return None


def varies(draft: Draft) -> bool:
    return draft["freeze"] is not True or draft["views"] != 1


class Pretrained(Start):
    """BatchNorm keeps its statistics, which a few pictures could only make worse."""

    is_pretrained = True

    def defaults(self) -> Rules:
        return {
            "folds": self.folds,
            "validation": validation,
            "freeze": freeze,
            "batch_size": batch_size,
            "epochs": epochs,
            "views": views,
            "shift": Choice(0),
            "flip": self.flip,
            "crop": self.crop,
            "stages": lambda _: Choice(self.probe.head.stages, self.stages_reason) if self.pools else None,
            "peaks": lambda _: Choice(self.probe.head.peaks, self.stages_reason) if self.pools else None,
            "lr": self.lr,
            "weight_decay": self.weight_decay,
        }

    def folds(self, draft: Draft) -> Choice | None:
        is_cheap = draft["pretrained"] in PRESETS and draft["freeze"] is True and self.source.unsplit
        if is_cheap and not draft.given.keys() & {"validation", "patience"}:
            return Choice(FOLDS, "the data has no test part, and a head costs little; --folds 0 holds a fifth out")
        return None

    def flip(self, draft: Draft) -> Choice:
        if varies(draft) and (any(map(names_a_side, draft.train.classes or ())) or self.probe.flips_harm):
            return Choice(False, "a mirror image seems to have another label, so there are no flips; see --flip", True)
        return Choice(True, "mirror images keep their labels") if varies(draft) else Choice(False)

    def crop(self, draft: Draft) -> Choice:
        if varies(draft) and self.probe.crops_harm(CROP):
            return Choice(1.0, "random crops cut off what matters, so there are none; see --crop", is_risky=True)
        return Choice(CROP, "random crops keep their labels") if varies(draft) else Choice(1.0)

    def lr(self, draft: Draft) -> Choice | None:
        if not self.chooses_rates:
            return None
        if draft["freeze"] is True:
            return Choice(self.head_rate, "it suits the size of the features")
        return Choice(GENTLE_RATE, "each layer gets a share of it, by the size of its weights")

    def weight_decay(self, draft: Draft) -> Choice | None:
        is_open = self.pools and self.chooses_rates and draft["optimizer"] == "adamw"
        return Choice(self.head_decay, EVIDENCE) if is_open and draft["freeze"] is True else None

    def sized(self, model: Model) -> Model:
        return at_size(model, self.data.train.shape[1:])

    def keeps_head(self, model: Model) -> bool:
        """ImageNet's head is of no use to other classes, even to as many."""
        is_own = model.network.graph.task == self.task.name or self.known_classes
        return bool(is_own) and super().keeps_head(model)

    @functools.cached_property
    def has_blank_head(self) -> bool:
        assert self.trained
        return not self.known_classes and not self.keeps_head(self.trained)

    @functools.cached_property
    def pools(self) -> bool:
        """Whether the head is a new dense layer, whose input can be chosen."""
        assert self.trained
        network = self.trained.network
        return self.has_blank_head and len(network.shapes[head_of(network.graph)[0].inputs[0]]) == 1

    @property
    def stages_reason(self) -> str:
        return EVIDENCE if self.draft["pretrained"] in PRESETS else "timm's networks have their heads on the last stage"

    @functools.cached_property
    def probe(self) -> Probe:
        """A network that is not named by a word keeps timm's form, unless more stages are asked for."""
        network, given = self.prepared.network, self.draft.given
        most = max(1, len(pooling.stage_ends(network.graph, network.shapes))) if self.pools else 1
        if given.get("stages", 1) > most:
            raise ArgumentError(f"--stages can be at most {most} here: it needs a new head, and the network's stages")
        usual = STAGES if self.draft["pretrained"] in PRESETS or given.get("peaks") else [1]
        stages = [given["stages"]] if "stages" in given else [min(count, most) for count in usual]
        heads = heads_among(stages, [given["peaks"]] if "peaks" in given else [False, True])
        if max(stages) > 1:
            network = Network(pooling.with_pools(network.graph, max(stages), peaks=True))
        elif self.pools and pooling.embedding_of(network.graph) != head_of(network.graph)[0].inputs[0]:
            network = Network(pooling.with_pools(network.graph, 1, peaks=False))
        return Probe(network, heads, self.task, self.data.train, self.store)

    @functools.cached_property
    def model(self) -> Model:
        model = self.prepared
        if self.pools:
            head = self.probe.head
            graph = pooling.with_pools(model.network.graph, head.stages, head.peaks, standards(self.probe.blocks))
            return Model.of(graph, model.network.seed)
        if self.has_blank_head:  # a few pictures would never wash random weights out
            for name in head_of(model.network.graph)[0].inputs[1:]:
                model.network.graph.array(name)[...] = 0
        return model

    def revised_choices(self) -> dict[str, Choice]:
        draft, own, found = self.draft, self.trained.preparation if self.trained else None, {}
        own = None if draft["teacher"] else own  # whose views cannot be read in another way
        if own and draft.choice("resize") is WHOLE and own.resize != WHOLE.value and self.probe.prefers(own):
            found["resize"] = Choice(own.resize, f"{EVIDENCE}; --resize stretch shows the whole picture", is_risky=True)
        is_open = draft["pretrained"] in PRESETS and draft["freeze"] is None
        is_open = is_open and not draft.given.keys() & {"epochs", "lr", "teacher"}  # a teacher has more to give
        if is_open and self.probe.chosen_ridge.skill > ENOUGH:
            why = "the head alone does so well that fine-tuning would add little; --epochs N trains the rest too"
            found["freeze"] = Choice(True, why, is_risky=True)
        return found

    @functools.cached_property
    def features(self) -> np.ndarray:
        """What the head takes of each training picture."""
        joined = np.concatenate(self.probe.blocks, axis=1)
        mean, deviation = standards(self.probe.blocks) if self.pools else (0, 1)
        return ((joined - mean) / deviation).astype(np.float32)

    @functools.cached_property
    def head_rate(self) -> float:
        """Adam moves every weight of the head by the rate, and so a logit by the rate times the sum of the features."""
        gain = HEAD_GAIN if self.pools and self.task.has_classes else 1
        return float(f"{gain / max(np.abs(self.features).sum(axis=1).mean(), 10):.2g}")

    @functools.cached_property
    def head_decay(self) -> float:
        count, width = self.features.shape
        return float(f"{self.probe.head.penalty * DECAY * width * min(1, DECAYED / count):.2g}") if self.pools else 0.01

    def tuning(self) -> dict[str, Any]:
        if (freeze := self.recipe.freeze) is True:
            return super().tuning()
        network, graph = self.model.network, self.model.network.graph
        kept = freeze or pooling.early_tensors(graph, network.shapes)
        head = dict.fromkeys(head_of(graph)[0].inputs[1:], self.head_rate / HEAD_SLOWING / GENTLE_RATE)
        rates = relative_rates(graph) | head if self.chooses_rates else None
        return {"freeze": [*kept, *graph.names("statistic")], "rates": rates}

    def fit_head(self, model: Model, data: Dataset, shown: bool = False, **options: Any) -> None:
        """Train only the head: with the run's settings if the run is frozen, and otherwise with the head's own."""
        recipe, parts = self.recipe, training_parts(vars(self.recipe))
        del parts["augment"]
        epochs, batch = recipe.epochs or 1, recipe.batch_size
        if recipe.freeze is not True:
            parts = {"optimizer": AdamW(self.head_rate, weight_decay=self.head_decay), "schedule": Schedule(warmup=0.2)}
            epochs, batch = HEAD_EPOCHS, head_batch(len(data))
        trainer = Trainer(model, loss=self.loss(), seed=recipe.seed, **parts, **options)
        trainer.store, progress = self.store, Counting(epochs * len(data), "the head", shown)
        trainer.fit(
            data, epochs, batch, on_epoch=lambda row: progress.advance(int(row["epoch"]) * len(data)), progress=False
        )
        progress.close()

    def findings(self) -> dict[str, Any]:
        found = super().findings() | {HEAD_ALONE if self.recipe.freeze is True else KEEPS_START: True}
        if self.recipe.teacher:  # whose probabilities the model learns, and whose answers are nobody's labels
            return found
        found["suspects"] = self.task.suspects(self.data.train, self.probe.blocks)
        train, loss = self.data.train, self.task.default_loss()
        if self.data.validation or not (self.pools and self.task.has_classes and len(set(train.group_keys)) > 1):
            return found
        rows = Dataset(self.features, train.labels, train.classes, task=self.task.name)
        rows.groups, heads = train.group_keys, list[Model]()

        def measure(number: int, rest: Dataset, fold: Dataset) -> Arrays:
            heads.append(head := Model([nn.Dense(self.count)], rows.shape))
            head.network.graph.values[:] = 0
            self.fit_head(head, rest)
            return self.task(head.network).feed(fold, loss).measure(range(len(fold)))

        arrays = out_of_fold(rows, FOLDS, measure)
        calibration = self.task.calibration(self.task(heads[0].network).feed(rows, loss).conclude(arrays))
        # Where the head is often wrong, fine-tuning gains most. The head's doubt would then make the model far too shy.
        is_outgrown = self.recipe.freeze is not True and calibration.get("temperature", 1) > 1
        return found if is_outgrown else found | {"calibration": calibration}

    def warm_up(self, distributed: bool, tell: Tell | None) -> None:
        """A new head's wild gradients would spoil the backbone, so it learns alone first."""
        assert self.trained
        if tell:
            tell(self.verdict())
            if self.store.seconds:
                tell(f"This will take about {in_words(self.passes() * self.store.seconds + 5)} more.")
        if self.recipe.freeze is not True and not (self.known_classes and self.keeps_head(self.trained)):
            if tell:
                tell("The head learns first, on the frozen backbone.")
            self.fit_head(self.model, self.data.train, bool(tell), freeze="backbone", distributed=distributed)

    def verdict(self) -> str:
        """What the evidence has decided."""
        recipe, head = self.recipe, self.probe.head
        stages = "the last stage" if head.stages == 1 else f"{head.stages} stages{', with peaks' if head.peaks else ''}"
        found = {
            "resize": "the whole picture"
            if recipe.resize == WHOLE.value
            else recipe.resize and "the middle of the picture",
            "stages": self.pools and f"a head on {stages}",
            "weight_decay": self.pools and f"a decay of {self.head_decay:g} on its weights",
            "flip": varies(self.draft) and ("flips" if recipe.flip else "no flips"),
            "crop": varies(self.draft) and ("no random crops" if recipe.crop == 1 else "random crops"),
        }
        fixed = [*self.draft.given, *(["resize", "flip", "crop"] if recipe.teacher else [])]
        chosen = [text for name, text in found.items() if text and name not in fixed]
        return f"Cross-validation on the training part chose {'; '.join(chosen) or 'nothing'}."

    def passes(self) -> float:
        """The work that remains, in pictures that are run forward."""
        recipe, train, checked = self.recipe, len(self.data.train), len(self.data.validation or ())
        tested = 0 if self.data.test is self.data.train else len(self.data.test)
        if recipe.freeze is True:
            return ((recipe.views or 1) - 1) * train + checked + tested
        return (recipe.epochs or 1) * (STEP_COST * train + checked) + tested


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{10 * math.ceil(seconds / 10)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
