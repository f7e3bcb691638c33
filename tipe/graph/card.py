"""What a model knows about itself, beyond its layers: how it was trained, and what was fitted to it afterwards.

Files hold this as metadata, which is strings by name. docs/format-tipe.md lists the names.
"""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from tipe.graph.trained_on import LARGEST_CHECKSUM, TrainedOn


@dataclass(frozen=True)
class Columns:
    """The columns of a table that were read as the labels, and the one that was read as the groups."""

    target: tuple[str, ...]
    group: str | None


@dataclass(frozen=True)
class LabelReading:
    """How a data set's labels were read. A model keeps this, so that it reads other data in the same way.

    Attributes:
        columns: The columns, if the labels came from a table.
        ignore: The value in masks that was left out, if the user named one.
        mask_values: "classes" or "objects", if the user said what the numbers in masks are.
        orientation: "upright" or "stored", if the user said how labels lie on an image that EXIF turns.
        finds_groups: False if near-duplicates were not looked for, after `--group none`.
    """

    columns: Columns | None = None
    ignore: str | None = None
    mask_values: str | None = None
    orientation: str | None = None
    finds_groups: bool = True


@dataclass(frozen=True)
class OperatingPoint:
    """What the threshold of a classifier of two classes was chosen for.

    Attributes:
        positive: The number of the class to catch.
        recall: The share of it that is to be caught.
        false_alarms: The share of the other class's held-out images that the threshold took for it.
        count: The number of held-out images of the class to catch, which the threshold was chosen on.
    """

    positive: int
    recall: float
    false_alarms: float
    count: int


@dataclass(frozen=True)
class Calibration:
    """What turns a model's outputs into honest probabilities and decisions.

    Attributes:
        temperature: The number that the logits are divided by.
        thresholds: The probability above which each label applies; for a detector, one for all scores.
        offsets: What is added to each class's logit, before the temperature divides it.
        operating_point: What a classifier's thresholds were chosen for.
    """

    temperature: float | None = None
    thresholds: tuple[float, ...] | None = None
    offsets: tuple[float, ...] | None = None
    operating_point: OperatingPoint | None = None


UNCALIBRATED = Calibration()


@dataclass(frozen=True)
class StoredFamiliarity:
    """The arrays by which a model tells an unfamiliar image, in base64. `tipe.network.familiarity` reads them."""

    floats: str
    directions: str
    limit: float


@dataclass(frozen=True)
class ClassicFields:
    """The fields of a classic 1013 file that mean nothing to tipe, and are kept to be written back."""

    initialisation: int
    dropout: int


@dataclass(frozen=True)
class ModelCard:
    """What a model knows about itself. Every field is optional.

    Attributes:
        trained_on: The images that it was trained on. None if tipe has not trained it on any files.
        model_id: In an export, the digest by which `trained_on` is found again.
        cross_validated: The metrics of its folds, as text, if it was then trained on all of the data.
        reading: How its labels were read.
        masks_had_unlabelled: Whether 255 marked unlabelled pixels in its training masks.
        image_sides: The shortest and the longest of a detector's training images, by their longer sides.
        depends_on_size: Whether its code computed something from the images' height or width, as it was built.
        calibration: What was fitted to its outputs. The temperature and the offsets are already part of the weights.
        familiarity: What was fitted to its features.
        classic: The fields of the classic file that it came from.
        other: Any other metadata, such as another program's.
    """

    trained_on: TrainedOn | None = None
    model_id: str | None = None
    cross_validated: str | None = None
    reading: LabelReading = LabelReading()
    masks_had_unlabelled: bool = False
    image_sides: tuple[int, int] | None = None
    depends_on_size: bool = False
    calibration: Calibration = UNCALIBRATED
    familiarity: StoredFamiliarity | None = None
    classic: ClassicFields | None = None
    other: Mapping[str, str] = field(default_factory=dict)

    def without_fit(self) -> "ModelCard":
        """Return the card without what was fitted to the finished weights, for when those change.

        That is the temperature and the thresholds (`calibration`), and the detector of out-of-distribution images
        (`familiarity`).
        """
        if self.familiarity is None and self.calibration == UNCALIBRATED:  # as before nearly every training step
            return self
        return replace(self, calibration=UNCALIBRATED, familiarity=None)

    def to_metadata(self) -> dict[str, str]:
        """Return the card as a model file's metadata: strings by name, without the fields that are not set.

        The names are part of the file format, which docs/format-tipe.md describes, so some differ from the fields'. The
        training images' checksums are written as big-endian hexadecimal. `from_metadata` reads the result back.
        """
        trained_on = self.trained_on
        as_text = {
            "trained_on": trained_on.checksums.astype(">u4").tobytes().hex() if trained_on else None,
            "model_id": self.model_id,
            "cross_validated": self.cross_validated,
            "masks_ignore": self.reading.ignore,
            "mask_values": self.reading.mask_values,
            "orientation": self.reading.orientation,
            "group": None if self.reading.finds_groups else "none",
            "masks_unlabelled": "255" if self.masks_had_unlabelled else None,
            "image_size": "fixed" if self.depends_on_size else None,
        }
        as_json = {
            # If the list of checksums is incomplete: the value up to which no training image's checksum is missing.
            "trained_on_up_to": trained_on.known_up_to if trained_on and not trained_on.is_complete else None,
            "columns": self.reading.columns,
            "picture_sides": self.image_sides,
            "temperature": self.calibration.temperature,
            "thresholds": self.calibration.thresholds,
            "offsets": self.calibration.offsets,
            "operating_point": self.calibration.operating_point,
            "familiar": self.familiarity,  # the detector of out-of-distribution images
            # Fields of the classic 1013 model format, which tipe does not use and keeps only to write them back.
            "classic.initialisation": self.classic and self.classic.initialisation,
            "classic.dropout": self.classic and self.classic.dropout,
        }
        metadata = dict(self.other)
        metadata |= {name: text for name, text in as_text.items() if text is not None}
        metadata |= {
            name: json.dumps(msgspec.to_builtins(value)) for name, value in as_json.items() if value is not None
        }
        return metadata

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "ModelCard":
        """Return the card that a file's metadata holds.

        The card is what a model knows beyond its layers, and the metadata is strings by name, as `to_metadata` writes
        them. docs/format-tipe.md describes each name.
        Another program may use one of tipe's names in its own way. Such an entry stays in `other`.
        """
        other = dict(metadata)

        def take(name: str, annotation: Any) -> Any:
            """Remove an entry that is valid JSON of that type, and return its value; or else return None."""
            with contextlib.suppress(KeyError, ValueError, RecursionError):
                value = msgspec.convert(json.loads(other[name]), annotation)
                del other[name]
                return value
            return None

        def take_word(name: str, *words: str) -> str | None:
            """Remove an entry that is one of those `words`, and return it; or else return None."""
            return other.pop(name) if other.get(name) in words else None

        trained_on = None
        with contextlib.suppress(KeyError, ValueError):
            checksums = np.frombuffer(bytes.fromhex(other["trained_on"]), ">u4").astype(np.uint32)
            del other["trained_on"]
            known_up_to = take("trained_on_up_to", int)
            trained_on = TrainedOn(checksums, LARGEST_CHECKSUM if known_up_to is None else known_up_to)
        reading = LabelReading(
            columns=take("columns", Columns),
            ignore=other.pop("masks_ignore", None),
            mask_values=take_word("mask_values", "classes", "objects"),
            orientation=take_word("orientation", "upright", "stored"),
            finds_groups=not take_word("group", "none"),
        )
        # Fields of the classic 1013 model format, which tipe does not use and keeps only to write them back.
        initialisation = take("classic.initialisation", int)
        dropout = take("classic.dropout", int)
        return cls(
            trained_on=trained_on,
            model_id=other.pop("model_id", None),
            cross_validated=other.pop("cross_validated", None),
            reading=reading,
            masks_had_unlabelled=bool(take_word("masks_unlabelled", "255")),
            image_sides=take("picture_sides", tuple[int, int]),
            depends_on_size=bool(take_word("image_size", "fixed")),
            calibration=Calibration(
                take("temperature", float),
                take("thresholds", tuple[float, ...]),
                take("offsets", tuple[float, ...]),
                take("operating_point", OperatingPoint),
            ),
            familiarity=take("familiar", StoredFamiliarity),
            classic=None if initialisation is None else ClassicFields(initialisation, dropout or 0),
            other=other,
        )
