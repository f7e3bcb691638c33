"""Predicts boxes for files: as records, and with --out as drawings and as labels in Pascal VOC's XML."""

import functools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from tipe.data.files.annotations import CORNERS, DRAWN
from tipe.data.files.predicted import mark_of_boxes, refuse_if_corrected
from tipe.data.images.samples import Sample, samples
from tipe.errors import ArgumentError
from tipe.graph.preparation import TILE
from tipe.network import Network
from tipe.ops.boxes import MOST_BOXES
from tipe.support.files import atomic_write, make_folder
from tipe.support.terminal import note
from tipe.support.text import CONTROLS, printable
from tipe.tasks.detect import drawing, finding
from tipe.tasks.detect.head import with_box_limit
from tipe.tasks.detect.metrics import threshold_of
from tipe.tasks.drawing import colours
from tipe.tasks.predicting import unique_stem
from tipe.tasks.predictor import Predictor
from tipe.tasks.records import PredictOptions, Record

UNUSUAL_SCALE = 2  # times larger or smaller than any training image, from which an image's counts are in doubt
LEAST_SERIOUS_SCORE = 0.1  # a box under it is no loss, whatever the threshold
TOO_MANY = "too many objects"
OTHER_SCALE = "unusual size"


def record_of(rows: np.ndarray, names: tuple[str, ...], threshold: float) -> Record:
    """Return the record of one image's rows of output, with the boxes whose scores reach the threshold.

    A row is left, top, right, bottom, score and class number. The record is a dict of those "boxes", and of their
    "counts" for each class in `names`.
    """
    boxes = []
    for *corners, score, number in rows.tolist():
        if score >= threshold and score > 0:  # rows of zeros fill the output up
            boxes.append({"label": names[int(number)], "score": score, "box": corners})
    return {"boxes": boxes, "counts": {name: sum(box["label"] == name for box in boxes) for name in names}}


def box_records(predictor: Predictor, files: Any, options: PredictOptions) -> Iterator[Record]:
    """Return an iterator over a dict for each image in the `files`, with its boxes and their counts by class.

    With `options.out`, the boxes are also written there. A record has a "doubt" if its image has more objects than
    can be reported, or if its size is far from those of the training images. The first of each kind gets a note too.
    """
    if options.save_inputs or options.explain or options.digit:
        raise ArgumentError("a detector draws its boxes with --out, and has no other image to show")
    preparation = predictor.image_preparation(digit=False)
    threshold = threshold_of(predictor.graph) if options.threshold is None else options.threshold
    # The range of the training images' longer sides, if the model has recorded it.
    shortest, longest = predictor.graph.card.image_sides or (0, np.inf)
    taken_names: set[str] = set()
    noted_doubts: set[str] = set()
    roomy_network = functools.cache(lambda: Network(with_box_limit(predictor.graph, MOST_BOXES)))
    least_lost_score = max(threshold, LEAST_SERIOUS_SCORE)

    def predict(sample: Sample) -> Record:
        _, height, width = sample.image.shape
        # The network reports only so many boxes. The second result estimates the best score lost to that limit.
        rows, best_dropped_score = finding.boxes_in(predictor.network, sample.image, preparation, (width, height))
        if best_dropped_score >= least_lost_score and predictor.shape[0] < MOST_BOXES:
            rows, best_dropped_score = finding.boxes_in(roomy_network(), sample.image, preparation, (width, height))
        doubts = {}
        if best_dropped_score >= least_lost_score:
            doubts[TOO_MANY] = f"reaches the limit of {MOST_BOXES:,} boxes at a time, so its counts may be low"
        side = max(width, height)
        if not shortest / UNUSUAL_SCALE <= side <= longest * UNUSUAL_SCALE:
            sides = f"{side:,} pixels a side, and the training images {shortest:,} to {longest:,}"
            condition = "have as many pixels as theirs" if preparation.resize == TILE else "fill as much of it"
            doubts[OTHER_SCALE] = f"has {sides}: it works only if its objects {condition}"
        for doubt in sorted(doubts.keys() - noted_doubts):
            noted_doubts.add(doubt)
            note(f"{sample.file or 'an image'} {doubts[doubt]}")
        record = sample.source | record_of(rows, predictor.names, threshold)
        if doubts:
            record["doubt"] = ", ".join(doubts)
        if options.out:
            record |= write_boxes(sample, record, predictor.names, options.out, unique_stem(sample, taken_names))
        return record

    # Under TILE, images are read without resizing, since `boxes_in` fits them to the network itself. `samples` takes a
    # function that gives the preparation, and one that says whether stored NCHW arrays can be used as they are.
    at_full_size = replace(preparation, resize=TILE)
    return map(predict, samples(files, lambda: at_full_size, lambda images: images.shape[1] == preparation.channels))


def write_boxes(sample: Sample, record: Record, names: tuple[str, ...], folder: Path, stem: str) -> Record:
    """Write a record's boxes as STEM.xml and drawn on STEM_boxes.jpg. Return the two paths, for the record.

    `record` is the prediction for the image `sample`, and `names` has all the classes. An XML file that someone has
    corrected is never replaced.
    """
    labels_path = folder / f"{stem}.xml"
    overlay_path = folder / f"{stem}{DRAWN}"
    refuse_if_corrected(labels_path)
    make_folder(folder)
    palette = dict(zip(names, colours(len(names)), strict=True))
    marks = [(box["box"], palette[box["label"]], f"{box['label']} {box['score']:.0%}") for box in record["boxes"]]
    _, height, width = sample.image.shape
    with atomic_write(overlay_path) as file:
        drawing.draw_boxes(sample.image, (width, height), marks).save(file, "JPEG", quality=90)
    with atomic_write(labels_path) as file:
        file.write(as_voc(sample, record))
    return {"labels": str(labels_path), "overlay": str(overlay_path)}


def as_voc(sample: Sample, record: Record) -> bytes:
    """Return the boxes in `record`, the prediction for the image `sample`, as Pascal VOC's XML.

    The element source/annotation gets a checksum of the boxes, by which tipe later sees whether a person edited them.
    """
    # `sample.index` is set for one of many images in a file, such as a video's frame, which has no file name.
    file = {"filename": os.path.basename(sample.file), "path": sample.name} if sample.index is None else {}
    size = dict(zip(("depth", "height", "width"), sample.image.shape, strict=True))
    root = xml_element("annotation", {**file, "source": {"annotation": ""}, "size": size})
    for box in record["boxes"]:
        corners = dict(zip(CORNERS[0], map(round, box["box"]), strict=True))  # xmin, ymin, xmax and ymax
        root.append(xml_element("object", {"name": box["label"], "truncated": 0, "difficult": 0, "bndbox": corners}))
    root.findall("source/annotation")[0].text = mark_of_boxes(root)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8")


def xml_element(tag: str, content: object) -> ElementTree.Element:
    """Return an element that has a child for each item of a dict, or else the `content` as its text."""
    element = ElementTree.Element(tag)
    if isinstance(content, dict):
        element.extend(xml_element(name, value) for name, value in content.items())
    else:
        element.text = printable(content, CONTROLS)
    return element
