"""The parts of `segment` that training uses: its head, its objective, and its teacher's masks."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.augment import Augment
from tipe.data.dataset import Dataset, Origin
from tipe.data.labels.masks.dataset import IGNORED, MaskedImage, MaskedImages, as_masked
from tipe.graph import Graph, Node
from tipe.graph.ends import has_per_pixel_output
from tipe.graph.preparation import TILE, Preparation
from tipe.network import Network
from tipe.ops import shapes_of
from tipe.ops.loss import Loss
from tipe.tasks.decoder_head import DecoderHead
from tipe.tasks.feed import Feed
from tipe.tasks.objective import Objective, TargetMover
from tipe.tasks.predictor import Predictor
from tipe.tasks.segment import head, tiling
from tipe.tasks.segment.feed import MaskFeed, move_masks
from tipe.tasks.segment.patches import Patches
from tipe.tasks.teaching import Lesson, PseudoLabels

SAMPLE_PATCHES = 64


class SegmentHead(DecoderHead):
    """New last convolutions for a network that segments already, and a whole U-Net decoder for a classifier."""

    def new_head(self, graph: Graph, count: int, seed: int) -> Graph:
        """Return a copy of a graph that segments into `count` classes, with new weights drawn from `seed`.

        A graph that segments already gets new last convolutions. A classifier becomes the encoder of a U-Net.
        """
        if has_per_pixel_output(graph, shapes_of(graph)):
            graph = head.with_classes(graph, count, seed)
        else:
            graph = head.unet_over(graph, count, seed)
        graph.task = "segment"
        return graph

    def class_layers(self, graph: Graph) -> list[Node]:
        """Return the convolutions that make the logits, whose weights for each class a new head can inherit."""
        return head.last_convolutions(graph)

    def fits(self, network: Network, count: int, classes: Sequence[str] | None) -> bool:
        """Return whether a trained network's head can be kept: it must give `count` logits for each pixel.

        The names of the data's `classes` are ignored, because a mask identifies a class by its number alone.
        """
        # `ending.op` is any last softmax or sigmoid.
        gives_logits = has_per_pixel_output(network.graph, network.shapes) and not network.ending.op
        return gives_logits and network.output_shape[0] == count

    def sample_inputs(self, train: Dataset, preparation: Preparation | None) -> Dataset:
        """Return some patches of the training images, from which a model gets its input size and its normalisation.

        `preparation` describes the model's input, and gives the patches' height and width.
        """
        assert preparation
        return Patches(as_masked(train), preparation.shape[1:], zoom=preparation.zoom).sample(SAMPLE_PATCHES)

    def preparation_after(self, predictor: Predictor, data: Dataset) -> Preparation:
        """Return how images are to become the network's input once it is trained on the data: in tiles, at its zoom."""
        scale = data.preparation.scale if data.preparation else None  # the pixel values that become 0 and 1
        return Preparation.of(
            predictor.network.input_shape, resize=TILE, scale=scale, zoom=tiling.zoom_of(predictor.network)
        )

    def adopt(self, predictor: Predictor, data: Dataset) -> None:
        """Store in a network the image preprocessing and the class names of the data that it is about to be trained on.

        Its card, the saved metadata, also notes whether the mask value 255 (IGNORED) marks unlabelled pixels rather
        than a class, so that other masks are later read in the same way.
        """
        super().adopt(predictor, data)
        has_unlabelled = as_masked(data, predictor.count).has_ignored and str(IGNORED) not in predictor.names
        predictor.graph.card = replace(predictor.graph.card, masks_had_unlabelled=has_unlabelled)


class SegmentObjective(Objective):
    """Cross-entropy plus the Dice loss, on random patches."""

    losses = ("dice",)

    def feed(self, predictor: Predictor, data: Dataset, loss: Loss) -> Feed:
        """Return the images and their masks in the form that the network trains on and is measured on."""
        return MaskFeed(predictor, data, loss)

    def target_mover(self, predictor: Predictor, augment: Augment) -> TargetMover:
        """Return a function that moves a batch's masks as an augmentation's `warp` has moved their images."""
        return lambda targets, warp: {"target": move_masks(targets["target"], predictor.shape[1:], warp)}


class PredictedMasks(PseudoLabels):
    """The teacher's masks are the labels. Pixels of a class that only the teacher knows are ignored."""

    def extended(self, lesson: Lesson, images: Sequence[Any], files: Sequence[str] | None, origin: Origin) -> Dataset:
        """Return a student's training data: the labelled split, then the unlabelled `images` with predicted masks.

        `lesson` holds the labelled split, and the teacher: the trained model that predicts the masks. `lesson.places`
        has the teacher's number for each of the student's classes. Pixels of the teacher's other classes are ignored.
        `files` and `origin` describe all the images of the result.
        """
        train = as_masked(lesson.train)
        student_classes = np.full(lesson.teacher.count, IGNORED, np.uint8)  # indexed by the teacher's class
        student_classes[lesson.places] = np.arange(len(lesson.places))
        sizes = [image.pixels[0].size for image in images]
        with tempfile.TemporaryFile() as file:  # so that any number of masks fit. The mapping outlives the file
            masks = np.split(np.memmap(file, np.uint8, "w+", shape=sum(sizes)), np.cumsum(sizes)[:-1])
        items = list(train.items)
        for image, mask in zip(images, masks, strict=True):
            mask[:] = student_classes[tiling.mask_of(lesson.teacher.network, image.pixels)].ravel()
            items.append(MaskedImage(image.pixels, mask.reshape(image.pixels.shape[1:])))
        return MaskedImages.of(items, train.classes, files, origin)
