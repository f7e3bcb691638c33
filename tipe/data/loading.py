"""`load` and `prepare`."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tipe.data import sources
from tipe.data.assembly import Data, assemble, with_test_part
from tipe.data.pairing import Pairs
from tipe.dataset import Dataset
from tipe.dataset.scenes import stacked
from tipe.dataset.splitting import keys_of
from tipe.errors import ArgumentError, DataError, instance, one_of, whole
from tipe.graph.preparation import LAYOUTS, RESIZES, TILE, Preparation
from tipe.model import Model
from tipe.model.adoption import COLUMNS, IGNORE, TRAINED_ON, columns_of
from tipe.model.layout import FORMER_HELD_OUT, FORMER_PREPARATION
from tipe.nn.symbol import pair
from tipe.readers.parts import Hints, Part, nchw, stored_part
from tipe.support.files import PathLike
from tipe.tasks import TASKS

if TYPE_CHECKING:  # what needs Pillow is imported where it is used, since arrays do without
    from tipe.data.decoded import Wish


@dataclass(frozen=True)
class Request:
    """What `load` was asked for. `former` asks for the set that the release of format 1 would have given."""

    source: Any
    size: tuple[int, int] | None
    channels: int | None
    seed: int
    task: str | None
    resize: str | None
    layout: str | None
    target: tuple[str, ...] | None
    group: str | None
    skip_unreadable: bool
    ignore: str | None
    picture: Preparation | None  # the model's
    finds_scale: bool  # for deep pictures; a model that tipe has trained reads them as it did then
    whole_numbers: str = "by type"  # see `labelling`
    former: bool = False

    @property
    def shape(self) -> tuple[tuple[int, int] | None, int | None]:
        """The size and the channels that were asked for, or else the model's."""
        if not self.picture:
            return self.size, self.channels
        return self.size or self.picture.shape[1:], self.channels or self.picture.channels


def load(
    source: PathLike | tuple[Any, Any],
    *,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    model: Model | None = None,
    seed: int = 0,
    task: str | None = None,
    resize: str | None = None,
    layout: str | None = None,
    target: str | Sequence[str] | None = None,
    group: str | None = None,
    skip_unreadable: bool = False,
    ignore: int | str | None = None,
) -> Data:
    """Read pictures in folders or with a table of labels, IDX, CSV, .npz or CIFAR-10 files, a zip or tar archive of
    any of these, (images, labels), or one of `NAMES`.

    Only a name that is not also a path is ever downloaded. Images are brought to `image_size` and `channels`,
    as `resize` says; picture files are prepared as `model` takes them, if one is given. `seed` decides the
    fifth that is held out of a source that has no test part. `task` says what the labels are, and `layout`
    where an array has its channels, when the data would be judged otherwise. `target` names a table's columns
    of labels, and rows that agree in the column `group` stay in one part. `skip_unreadable` leaves bad pictures out.
    A folder with images/ and masks/ is a set to segment; `ignore` is the masks' value to leave out, or "none".
    """
    pictures = {"image_size": image_size, "channels": channels, "resize": resize, "layout": layout}
    labels = {"task": task, "target": target, "group": group, "ignore": ignore}
    return fulfil(request_for(source, model, seed=seed, skip_unreadable=skip_unreadable, **pictures, **labels), model)


def request_for(
    source: Any,
    model: Model | None,
    *,
    image_size: Any,
    channels: Any,
    seed: Any,
    task: Any,
    resize: Any,
    layout: Any,
    target: Any,
    group: Any,
    skip_unreadable: Any,
    ignore: Any,
) -> Request:
    """Checks `load`'s arguments."""
    instance("model", model, Model | None, "a tipe.Model")
    instance("target", target, str | list | tuple | None, "the names of columns")
    instance("group", group, str | None, "the name of a column")
    instance("skip_unreadable", skip_unreadable, bool | None, "True or False")
    instance("ignore", ignore, int | str | None, 'a mask\'s value, a colour such as "#ffffff", or "none"')
    return Request(
        source,
        None if image_size is None else pair("image_size", image_size),
        None if channels is None else whole("channels", channels),
        whole("seed", seed, 0, 2**63 - 1),
        None if task is None else one_of("task", task, TASKS),
        None if resize is None else one_of("resize", resize, RESIZES),
        None if layout is None else one_of("layout", layout, LAYOUTS),
        (target,) if isinstance(target, str) else target and tuple(map(str, target)),
        group,
        bool(skip_unreadable),
        None if ignore is None else str(ignore),
        model.preparation if model else None,
        not model or model._graph.metadata.keys().isdisjoint([TRAINED_ON, FORMER_PREPARATION]),
    )


def fulfil(request: Request, model: Model | None) -> Data:
    """The data as this release gives it; but a model of format 1 gets the parts that it was trained and tested on."""
    if model and FORMER_HELD_OUT in model._graph.metadata:
        with contextlib.suppress(DataError):  # that release could not read it
            former = quietly_former(request)
            if former.test._fingerprint() == model._graph.metadata[FORMER_HELD_OUT]:
                return former
    if model and model._graph.task == "segment" and not request.task:
        request = replace(request, task="segment")
    found = located(request, model)
    if isinstance(found, Pairs) or request.task == "segment":
        return with_masks(request, found, model)
    if request.ignore:
        raise ArgumentError("--ignore is a value in masks, but the data has none")
    parts = parts_of(request, found, model)
    if (request.target or request.group) and not any(part.columns for part in parts.values()):
        raise ArgumentError("--target and --group name columns of a table, but the data has no table of labels")
    if model and not request.task:
        request = suited(request, model, next(iter(parts.values())))
    data = assemble(parts, request.seed, request.task, request.whole_numbers)
    for name, part in data.parts.items():
        part._former = functools.partial(former_part, request, name)
    return data


def with_masks(request: Request, found: Any, model: Model | None) -> Data:
    from tipe.data import masked

    ignore = request.ignore or (model._graph.metadata.get(IGNORE) if model else None)
    if isinstance(found, Pairs):
        sets = masked.from_files(found, wish_for(request, model), ignore)
    else:
        sets = masked.from_arrays(parts_of(replace(request, size=None, channels=None), found, model), ignore)
    for part in sets.values():
        part._ignore = ignore
    return with_test_part(sets, request.seed, found.root if isinstance(found, Pairs) else "the masks")


def suited(request: Request, model: Model, part: Part) -> Request:
    """With labels that could be read either way read as a trained model's were."""
    labels, task = np.asarray(part.labels), model._graph.task
    names = part.classes or (np.unique(labels) if labels.dtype.kind in "SU" else ())
    if task == "regress" and all(str(name).replace(".", "").removeprefix("-").isdecimal() for name in names):
        return replace(request, task=task)
    if task in ("multilabel", "regress") and part.classes and labels.ndim == 2:
        return replace(request, task=task)
    if task == "multilabel" and labels.shape[1:] == (model._output_size,) and np.isin(labels, (0, 1)).all():
        return replace(request, task=task)
    if model.classes and labels.dtype.kind in "iuf" and {f"{n:g}" for n in np.unique(labels)} <= set(model.classes):
        return replace(request, whole_numbers="classes")
    return request


def quietly_former(request: Request) -> Data:
    with warnings.catch_warnings(action="ignore"):  # they are the same as this release's
        request = replace(request, former=True)
        return assemble(parts_of(request, located(request, None), None), request.seed, None, "classes", former=True)


def former_part(request: Request, name: str) -> Dataset:
    return quietly_former(request).parts[name]


def located(request: Request, model: Model | None) -> Any:
    """What the source holds: parts that are stored as arrays, or picture files with their labels or masks."""
    if isinstance(request.source, tuple | list) and len(request.source) == 2:
        return {"train": stored_part("the data", *request.source)}
    task = request.task or (model._graph.task if model and COLUMNS in model._graph.metadata else None)
    hints = Hints(task, request.target, request.group, *request.shape, request.layout, not request.former)
    return sources.read(request.source, replace(hints, remembered=columns_of(model) if model else None), request.former)


def parts_of(request: Request, found: Any, model: Model | None) -> dict[str, Part]:
    """The parts that were `found`, as NCHW images of the size asked for."""
    if isinstance(found, sources.Pictures):
        from tipe.data.decoded import parts_from

        return parts_from(found.root, found.listings, wish_for(request, model))
    return {name: arranged(part, request, len(found) > 1) for name, part in found.items()}


def wish_for(request: Request, model: Model | None) -> "Wish":
    from tipe.data.decoded import Wish

    if model:
        model._picture()  # refuses one that takes no pictures
    finds_scale = request.finds_scale and not request.former
    return Wish(record_for(request, 1, 1, 1), *request.shape, finds_scale, request.skip_unreadable, request.former)


def record_for(request: Request, channels: int, height: int, width: int) -> Preparation:
    """The model's record, or a plain one, with what was asked for put in."""
    record = replace(request.picture or Preparation(1, 1, 1), channels=channels, height=height, width=width)
    return record if request.resize in (None, record.resize) else replace(record, resize=request.resize, crop=1)


def arranged(part: Part, request: Request, has_parts: bool) -> Part:
    """A part that is stored as an array, with its channels first, its keys, and its size."""
    picture = request.picture
    fits = (lambda images: images.shape[1:] == picture.shape) if picture else None
    images = part.images if part.is_nchw else nchw(part.images, part.source, request.layout, fits)
    keys = None if request.former or (part.is_published and has_parts) else keys_of(images)
    if not (request.size or request.channels):
        return replace(part, images=images, keys=keys)
    from tipe.readers.pictures import prepared_array

    channels = request.channels or (picture.channels if picture else images.shape[1])
    record = replace(record_for(request, channels, *(request.size or images.shape[2:])), digit=False)
    return replace(part, images=prepared_array(record, images, part.source), keys=keys, preparation=record)


def prepare(model: Model, files: Any, *, digit: bool | None = None) -> np.ndarray:
    """Picture files or PIL images as NCHW images, prepared as the model's training images were.

    For a model trained on MNIST, a drawing is inverted, cropped, scaled and centred; `digit` overrides that.
    """
    from tipe.readers.parallel import Failure, complaint
    from tipe.readers.samples import as_items, read_pictures

    instance("model", model, Model, "a tipe.Model")
    record = model._picture(digit)
    found = list(read_pictures(record, as_items(files)))
    if failures := [image for image in found if isinstance(image, Failure)]:
        raise DataError(complaint(failures, len(found)))
    if record.resize == TILE and found:
        return stacked(found)  # type: ignore[arg-type]
    return np.array(found, np.float32 if record.scale else np.uint8).reshape(-1, *record.shape)
