"""Masks as people save them: which values stand for classes, which is to be ignored, and which are only noise."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from tipe.data.images import decoding
from tipe.data.images.decoding import Deep
from tipe.data.labels.masks.dataset import IGNORED
from tipe.data.labels.masks.pairs import COLOUR, Names
from tipe.data.options import ReadOptions
from tipe.errors import DataError
from tipe.support.memory import bands
from tipe.support.text import listed

SMALL = 64  # values below this are class numbers, and never shades
SOLID = 0.1  # the share of a class's pixels that equal their neighbours; a soft edge's shades have fewer
NOISE = 6  # levels, between neighbours in an area that was flat before JPEG
APART = 48  # levels, between the classes of noisy masks
CANDIDATES = 1000  # of the commonest values of noisy masks, among which the classes are looked for
MANY = 32  # classes, from which the values may rather number objects
OBJECTS, COMPACT = 5, 0.3  # the fewest in a mask that numbers them; and the share of its bounds that one fills


@dataclass
class Mask:
    """A file's `pixels`: numbers, or RGB bytes. A palette gives its numbers `colours`."""

    pixels: np.ndarray
    colours: np.ndarray | None = None
    is_lossy: bool = False
    is_exact: bool = False  # whether its values are known to be class numbers
    was_turned: bool = False  # by EXIF data of its own

    def codes(self, rows: slice, by_colour: bool = False) -> np.ndarray:
        band = self.pixels[rows]
        if by_colour and self.colours is not None:
            return self.colours[band]
        return band.astype(np.int64) if band.ndim == 2 else colour_codes(band)


def colour_codes(rgb: np.ndarray) -> np.ndarray:
    """A grey is its level."""
    red, green, blue = np.moveaxis(rgb.astype(np.int64), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16 | green << 8 | blue))


def levels_of(codes: np.ndarray) -> np.ndarray:
    """The inverse of `colour_codes`."""
    return np.where(codes[:, None] < COLOUR // 2, codes[:, None], codes[:, None] >> [16, 8, 0] & 255)


def read(file: str) -> Mask:
    with decoding.opened(file) as opened:
        kind, was_turned = getattr(opened, "format", None), decoding.header_of(opened).orientation != 1
        is_lossy = kind in ("JPEG", "MPO", "AVIF", "HEIF") or (kind == "WEBP" and is_lossy_webp(file))
        picture = decoding.upright(opened)[0]
        if isinstance(picture, Deep):
            values = picture.values
            is_grey = (values == values[..., :1]).all()
            mask = of_array(values[..., 0] if is_grey else values if values.max() < 256 else values // 257)
        elif picture.mode == "P":
            palette = np.resize(np.array(picture.getpalette() or [0], np.uint8), (256, 3))
            mask = Mask(np.asarray(picture), colour_codes(palette))
        else:
            mask = Mask(np.asarray(opaque(picture)), is_lossy=is_lossy)
    return replace(mask, was_turned=was_turned)


def is_lossy_webp(file: str) -> bool:
    with open(file, "rb") as stream:
        stream.seek(12)
        while (chunk := stream.read(8))[:4] not in (b"VP8 ", b"VP8L", b""):
            stream.seek((int.from_bytes(chunk[4:], "little") + 1) // 2 * 2, 1)
    return chunk.startswith(b"VP8 ")


def layered(files: tuple[str | None, ...]) -> Mask:
    """From a mask for each class, of which a later one covers an earlier."""
    layers = {number: read(file) for number, file in enumerate(files, 1) if file}
    first = next(iter(layers.values()))
    result = np.zeros(first.pixels.shape[:2], np.uint8)
    for number, layer in layers.items():
        if (levels := np.atleast_3d(layer.pixels).max(axis=2)).shape != result.shape:
            raise ValueError(f"{files[number - 1]} is of another size")
        result[levels > (127 if levels.max() > 127 or layer.is_lossy else 0)] = number
    return Mask(result, is_exact=True, was_turned=first.was_turned)


def numbers_objects(mask: Mask, values: set[int]) -> bool:
    """Whether each of its values, but for the ground, fills much of its own bounds."""
    step = 1 + max(mask.pixels.shape) // 512
    pixels, shares = mask.codes(slice(None, None, step))[:, ::step], []
    for value in sorted(values - {0})[:MANY]:
        if len((places := np.nonzero(pixels == value))[0]):
            shares.append(len(places[0]) / np.prod([np.ptp(along) + 1 for along in places]))
    return not shares or bool(np.median(shares) > COMPACT)


def of_array(values: np.ndarray) -> Mask:
    if values.dtype.kind == "f" and (values % 1).any():
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("it has fractions, so it is no mask")
        values = (255 * values).round()
    return Mask(values)


def opaque(picture: Image.Image) -> Image.Image:
    """What is transparent becomes black. Black ink on nothing becomes white."""
    if picture.mode in ("LA", "RGBA"):
        picture = picture.convert("RGBA")
        black = Image.alpha_composite(Image.new("RGBA", picture.size, "black"), picture).convert("RGB")
        is_ink = not black.getbbox() and picture.getchannel("A").histogram()[0]
        return picture.getchannel("A") if is_ink else black
    return picture if picture.mode in ("L", "RGB") else picture.convert("L" if picture.mode == "1" else "RGB")


def runs(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values and lengths of a flat array's runs, of which a mask has few."""
    starts = np.flatnonzero(np.diff(codes, prepend=codes[:1] + 1))
    return codes[starts], np.diff(starts, append=len(codes))


def counted(codes: np.ndarray) -> Counter[int]:
    values, lengths = runs(codes.ravel())
    kinds, places = np.unique(values, return_inverse=True)
    return Counter(dict(zip(kinds.tolist(), np.bincount(places, lengths).astype(int).tolist(), strict=True)))


def is_flat(pixels: np.ndarray, noise: int) -> np.ndarray:
    """Which pixels are like those to their right and below."""
    levels = np.atleast_3d(pixels).astype(np.int32)
    return (
        np.maximum(*(np.abs(levels[:-1, :-1] - other) for other in (levels[1:, :-1], levels[:-1, 1:]))).max(axis=2)
        <= noise
    )


@dataclass
class Survey:
    """The pixels of each (code, the colour that it shows), and those of them that equal their neighbours."""

    pixels: Counter[tuple[int, int]] = field(default_factory=Counter)
    inner: Counter[tuple[int, int]] = field(default_factory=Counter)
    is_lossy: bool = False
    mixes_ones: bool = False  # whether one mask has both 1 and 255
    is_exact: bool = False
    objects: list[int | None] = field(default_factory=list)  # in each mask, if it counts them up from 1

    def add(self, mask: Mask) -> None:
        seen: set[int] = set()
        for rows in bands(mask.pixels.shape[:2]):
            codes = mask.codes(rows)
            inside = codes[:-1, :-1][is_flat(mask.pixels[rows], NOISE if mask.is_lossy else 0)]
            for total, found in [(self.pixels, counted(codes)), (self.inner, counted(inside))]:
                total.update({(c, c if mask.colours is None else int(mask.colours[c])): n for c, n in found.items()})
                seen |= found.keys()
        self.is_lossy, self.mixes_ones = self.is_lossy or mask.is_lossy, self.mixes_ones or seen >= {1, 255}
        is_counted = max(seen) < 1.2 * len(seen) and mask.pixels.ndim == 2 and numbers_objects(mask, seen)
        self.objects.append(max(seen) if is_counted else None)
        self.is_exact = mask.is_exact

    @property
    def has_objects(self) -> bool:
        """Classes would not all be compact, nor come in order in every mask, and in so many different numbers."""
        counts = [count for count in self.objects if count is not None]
        return (
            len(counts) == len(self.objects) and max(counts) >= OBJECTS and (len(set(counts)) > 2 or max(counts) > MANY)
        )

    @property
    def by_colour(self) -> bool:
        """A palette's numbers are the classes, unless they stand for other colours from file to file."""
        codes, colours = {code for code, _ in self.pixels}, {colour for _, colour in self.pixels}
        return len(codes) < len(self.pixels) or (len(colours) < len(codes) and any(a == b != 0 for a, b in self.pixels))

    def totals(self, counts: Counter[tuple[int, int]]) -> Counter[int]:
        result, by_colour = Counter[int](), self.by_colour
        for (code, colour), count in counts.items():
            result[colour if by_colour else code] += count
        return result


@dataclass
class Legend:
    """The class number of each of the sorted `codes`."""

    classes: list[str]
    codes: np.ndarray
    numbers: np.ndarray
    by_colour: bool
    notes: list[str]

    def applied(self, mask: Mask) -> np.ndarray:
        result = np.empty(mask.pixels.shape[:2], np.uint8)
        for rows in bands(result.shape):
            values, lengths = runs(mask.codes(rows, self.by_colour).ravel())
            result[rows] = self.numbers[np.searchsorted(self.codes, values)].repeat(lengths).reshape(result[rows].shape)
        return result


def name_of(code: int) -> str:
    return str(code) if code < COLOUR // 2 else f"#{code - COLOUR:06x}"


def legend_for(survey: Survey, options: ReadOptions, source: object, names: Names) -> Legend:
    """The value to ignore is by default 255 or -1, where the others are class numbers."""
    pixels, inner, notes, ignore = survey.totals(survey.pixels), survey.totals(survey.inner), [], options.ignore
    codes = np.array(sorted(pixels))
    if survey.is_exact:
        return with_names(
            Legend(list(map(name_of, codes)), codes, np.arange(len(codes), dtype=np.uint8), False, []),
            survey,
            names,
            ignore,
        )
    if options.mask_values == "objects" or (not (options.mask_values or names) and survey.has_objects):
        why = "the masks seem to number each object, so all are one class; --mask-values classes keeps the numbers"
        return Legend(
            ["background", "object"],
            codes,
            (codes != 0).astype(np.uint8),
            survey.by_colour,
            [] if options.mask_values else [why],
        )
    shades = [code for code in pixels if inner[code] < SOLID * pixels[code] and code not in (codes[0], codes[-1])]
    is_soft = survey.is_lossy or (len(shades) > 1 and max(shades) >= SMALL and 2 * len(shades) + 2 >= len(codes))
    stands_for = sharpened(codes, pixels, inner, source) if is_soft else codes.copy()
    if is_soft and not np.array_equal(codes, stands_for):
        kept = listed([name_of(code) for code in np.unique(stands_for[stands_for >= 0]).tolist()])
        notes.append(f"the masks have soft edges or JPEG noise, so each pixel is given the nearest of {kept}")
    if codes.tolist() == [0, 1, 255] and not survey.mixes_ones and ignore is None:
        notes.append("some masks mark with 1 and others with 255, which are taken as one class; see --ignore")
        stands_for[1] = 255
    kinds = [code for code in np.unique(stands_for).tolist() if code >= 0 or not is_soft]
    others = [code for code in kinds if code not in (255, -1)]
    if ignore is None and 1 < len(others) < len(kinds) and others[-1] < max(SMALL, 2 * len(others)):
        ignored = [code for code in kinds if code not in others]
        notes.append(f"{listed(ignored)} in the masks is taken as a value to ignore; --ignore none makes it a class")
    else:
        ignored = [code for code in kinds if name_of(code) == str(ignore).lower()]
    kinds = sorted((code for code in kinds if code not in ignored), key=lambda code: code != 0)
    if ignore not in (None, "none") and not ignored:
        notes.append(f"no mask has the value {ignore} to ignore; they have {listed(list(map(name_of, kinds)))}")
    if len(kinds) > IGNORED:
        raise DataError(
            f"the masks in {source} have {len(kinds):,} different values, but the limit is {IGNORED} classes"
        )
    if len(kinds) > MANY:
        notes.append(
            f"the masks have {len(kinds)} values, each a class; if they number objects, give --mask-values objects"
        )
    places = {code: number for number, code in enumerate(kinds)}
    numbers = np.array([places.get(code, IGNORED) for code in stands_for.tolist()], np.uint8)
    return with_names(Legend(list(map(name_of, kinds)), codes, numbers, survey.by_colour, notes), survey, names, ignore)


def with_names(legend: Legend, survey: Survey, names: Names, ignore: str | None) -> Legend:
    """The classes that the export names come first, in its order. They are known by their colours, or their numbers."""
    colours = {name_of(code): name_of(colour) for code, colour in survey.pixels}
    by_value = {
        name_of(int(colour_codes(levels_of(np.array([value])))[0]) if value >= COLOUR else value): name
        for name, value in names.items()
    }
    are_colours = any(value >= COLOUR for value in names.values())
    found = [by_value.get(colours.get(own, own) if are_colours else own) for own in legend.classes]
    if are_colours and None in found and all(own.isdecimal() and int(own) < len(names) for own in legend.classes):
        found = [list(names)[int(own)] for own in legend.classes]
    if names and (unnamed := [own for own, name in zip(legend.classes, found, strict=True) if not name]):
        legend.notes.append(f"the masks have values that the export does not name: {listed(unnamed)}")
    own = [name or plain for name, plain in zip(found, legend.classes, strict=True)]
    classes = [name for name in dict.fromkeys([*names, *own]) if name in own and name not in (ignore, "ignore")]
    numbers = np.full(256, IGNORED, np.uint8)
    numbers[: len(own)] = [classes.index(name) if name in classes else IGNORED for name in own]
    return replace(legend, classes=classes, numbers=numbers[legend.numbers])


def sharpened(codes: np.ndarray, pixels: Counter[int], inner: Counter[int], source: object) -> np.ndarray:
    """The class that each code is nearest to. Among three or more, a shade that is near to none gets -1."""
    levels, anchors = levels_of(codes), list[int]()
    counts, inside = (np.array([found[code] for code in codes.tolist()]) for found in (pixels, inner))
    for i in np.argsort(-inside, kind="stable")[:CANDIDATES].tolist():
        if all(np.abs(levels[i] - levels[other]).max() >= APART for other in anchors):
            near = np.abs(levels - levels[i]).max(axis=1) <= APART // 2
            if not anchors or inside[near].sum() >= max(4, SOLID * counts[near].sum()):
                anchors.append(i)
    if len(anchors) == 1:  # thin lines have no inside, so they are what lies farthest from the ground
        anchors.append(int(np.abs(levels - levels[anchors[0]]).sum(axis=1).argmax()))
    distances = np.stack([np.abs(levels - levels[anchor]).max(axis=1) for anchor in anchors], axis=1)
    if distances[anchors[0], 1] < APART and len(codes) > 1:
        raise DataError(
            f"the masks in {source} have values too close to tell from the noise of JPEG or WebP; save them as PNG"
        )
    is_unclear = (distances.min(axis=1) > APART // 2) & (len(anchors) > 2)
    return np.where(is_unclear, -1, codes[anchors][distances.argmin(axis=1)])
