"""Boxes for files: as records, and with --out as drawings and as labels in Pascal VOC's XML."""

import itertools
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
from tipe.support.files import make_folder, replacing
from tipe.support.terminal import note
from tipe.support.text import CONTROLS, printable
from tipe.tasks.base import Task
from tipe.tasks.detect import drawing, finding
from tipe.tasks.detect.metrics import threshold_of
from tipe.tasks.predicting import unique_stem
from tipe.tasks.records import PredictOptions, Record

SIDES = "picture_sides"  # metadata: the shortest and the longest of the training pictures' longer sides, as JSON
FAR = 2  # times larger or smaller than any of those


def record_of(rows: np.ndarray, names: tuple[str, ...], threshold: float) -> Record:
    found = [
        {"label": names[int(row[5])], "score": row[4], "box": row[:4]}
        for row in rows.tolist()
        if row[4] >= threshold and row[4]
    ]
    return {"boxes": found, "counts": {name: sum(box["label"] == name for box in found) for name in names}}


def box_records(task: Task, files: Any, options: PredictOptions) -> Iterator[Record]:
    if options.save_inputs or options.explain or options.digit:
        raise ArgumentError("a detector draws its boxes with --out, and has no other picture to show")
    record, taken, said = task.pictures_for(task.network, False), set[str](), set[str]()
    threshold = threshold_of(task.graph) if options.threshold is None else options.threshold
    shortest, longest = task.graph.card.image_sides or (0, np.inf)

    def once(kind: str, sample: Sample, text: str) -> None:
        if kind not in said:
            said.add(kind)
            note(f"{sample.file or 'a picture'} {text}")

    def answer(sample: Sample) -> Record:
        size = sample.image.shape[2], sample.image.shape[1]
        rows, dropped = finding.boxes_in(task.network, sample.image, record, size)
        if dropped >= max(threshold, 0.1):
            once("limit", sample, f"reaches the limit of {task.shape[0]:,} boxes at a time, so its counts may be low")
        if not shortest / FAR <= max(size) <= longest * FAR:
            sides = f"{max(size):,} pixels a side, and the training pictures {shortest:,} to {longest:,}"
            like = "have as many pixels as theirs" if record.resize == TILE else "fill as much of it"
            once("scale", sample, f"has {sides}: it works only if its objects {like}")
        found = sample.source | record_of(rows, task.names, threshold)
        return found | written(sample, found, task.names, options.out, taken) if options.out else found

    whole = replace(record, resize=TILE)
    return map(answer, samples(files, lambda: whole, lambda images: images.shape[1] == record.channels))


def written(sample: Sample, found: Record, names: tuple[str, ...], out: Path, taken: set[str]) -> Record:
    """NAME.xml and NAME_boxes.jpg. Pictures of the same name are numbered."""
    name = unique_stem(sample, taken)
    labels, picture, size = out / f"{name}.xml", out / f"{name}{DRAWN}", sample.image.shape[:0:-1]
    refuse_if_corrected(labels)
    make_folder(out)
    colours = dict(zip(names, drawing.colours(len(names)), strict=True))
    boxes = [(box["box"], colours[box["label"]], f"{box['label']} {box['score']:.0%}") for box in found["boxes"]]
    with replacing(picture) as file:
        drawing.drawn(sample.image, size, boxes).save(file, "JPEG", quality=90)
    with replacing(labels) as file:
        file.write(as_voc(sample, found))
    return {"labels": str(labels), "overlay": str(picture)}


def as_voc(sample: Sample, found: Record) -> bytes:
    def element(tag: str, content: Any) -> ElementTree.Element:
        made = ElementTree.Element(tag)
        if isinstance(content, dict):
            made.extend(itertools.starmap(element, content.items()))
        else:
            made.text = printable(content, CONTROLS)
        return made

    place = {"filename": os.path.basename(sample.file), "path": sample.name} if sample.index is None else {}
    size = dict(zip(("depth", "height", "width"), sample.image.shape, strict=True))
    root = element("annotation", {**place, "source": {"annotation": ""}, "size": size})
    for box in found["boxes"]:
        corners = dict(zip(CORNERS[0], map(round, box["box"]), strict=True))
        root.append(element("object", {"name": box["label"], "truncated": 0, "difficult": 0, "bndbox": corners}))
    root.findall("source/annotation")[0].text = mark_of_boxes(root)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8")
