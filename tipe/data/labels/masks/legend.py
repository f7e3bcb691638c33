"""Works out what the values in a set's masks mean: which are classes, which is to be ignored, and which are noise.

A code is one integer for a pixel's value in a mask file: its grey level, its palette index, or COLOUR + 0xRRGGBB.
A `Survey` counts the codes in all the masks, and `legend_for` then makes the `Legend` that maps codes to classes.
An interior pixel is one that equals its neighbours. A class has many, and the shades along a soft edge have few.
An instance mask gives each object a number of its own, and not the number of its class.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from tipe.data.images import decoding
from tipe.data.images.decoding import DeepImage
from tipe.data.labels.masks.class_names import COLOUR, Names
from tipe.data.labels.masks.dataset import IGNORED
from tipe.data.options import ReadOptions
from tipe.errors import DataError
from tipe.support.memory import bands
from tipe.support.text import listed

CLASS_NUMBER_LIMIT = 64  # values below this are class numbers, and never shades
USUAL_IGNORED_CODES = (255, -1)

# For masks with soft edges or JPEG noise.
MIN_INTERIOR_SHARE = 0.1  # of a class's pixels that equal their neighbours; a soft edge's shades have fewer
MIN_INTERIOR_PIXELS = 4  # that a class has in all the masks together
JPEG_NOISE = 6  # levels, between neighbours in an area that was flat before JPEG
MIN_CLASS_DISTANCE = 48  # levels, between two classes
CLASS_RADIUS = MIN_CLASS_DISTANCE // 2  # levels, within which a shade belongs to a class
MAX_CANDIDATES = 1000  # of the commonest codes, among which the classes are looked for

# For telling instance masks from masks of classes.
MANY_CLASSES = 32  # above which the values may rather number objects
MIN_OBJECTS = 5  # that the fullest of a set's instance masks has
MIN_OBJECT_FILL = 0.3  # the share of its bounding box that an object fills
MAX_NUMBER_PER_VALUE = 1.2  # an instance mask's highest number is below this many times the count of its values
SUBSAMPLED_SIDE = 512  # pixels, to which a mask is thinned out before its objects are measured


@dataclass
class Mask:
    """A mask as its file holds it, before its values are mapped to classes.

    Attributes:
        pixels: Numbers of shape (H, W), or RGB of shape (H, W, 3).
        colours: The code of each palette index's colour, if the file has a palette.
        is_lossy: Whether the file's compression adds noise, as JPEG's does.
        is_exact: Whether the values are known to be class numbers.
        was_turned: Whether it was turned upright by EXIF data of its own.
    """

    pixels: np.ndarray
    colours: np.ndarray | None = None
    is_lossy: bool = False
    is_exact: bool = False
    was_turned: bool = False

    def codes(self, rows: slice, by_colour: bool = False) -> np.ndarray:
        """Return the code of each pixel in those rows. With `by_colour`, a palette index gives its colour's code.

        A code is one integer for a pixel's value: its grey level, its palette index, or COLOUR + 0xRRGGBB for a colour.
        """
        band = self.pixels[rows]
        if by_colour and self.colours is not None:
            return self.colours[band]
        if band.ndim == 3:
            return colour_codes(band)
        return band if band.dtype.kind in "iu" else band.astype(np.int64)

    def colour_of(self, code: int) -> int:
        """Return the code of the colour that a palette index shows. Without a palette, that is the code itself.

        A code is one integer for a pixel's value: its grey level, its palette index, or COLOUR + 0xRRGGBB for a colour.
        """
        return code if self.colours is None else int(self.colours[code])


def colour_codes(rgb: np.ndarray) -> np.ndarray:
    """Return one code for each RGB triple along the last axis: its level if it is grey, else COLOUR + 0xRRGGBB.

    COLOUR is a large offset that keeps colours apart from plain values, so that one integer can stand for either.
    """
    red, green, blue = np.moveaxis(rgb.astype(np.int64), -1, 0)
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, COLOUR + (red << 16 | green << 8 | blue))


def rgb_of(codes: np.ndarray) -> np.ndarray:
    """Return N codes as (N, 3) levels of red, green and blue. This is the inverse of `colour_codes`.

    A code is a grey level, or else 0xRRGGBB plus the offset COLOUR (2**32). Any code below half of that is a level.
    """
    column = codes[:, None]
    is_grey = column < COLOUR // 2
    return np.where(is_grey, column, (column >> [16, 8, 0]) & 255)


def name_of(code: int) -> str:
    """Return a code as the user sees it: a number such as "255", or a colour such as "#ff0000".

    A code is a plain value in a mask, or else 0xRRGGBB plus the offset COLOUR (2**32). Any code below half of that
    offset is taken as a plain value.
    """
    return str(code) if code < COLOUR // 2 else f"#{code - COLOUR:06x}"


def read(file: str) -> Mask:
    """Read a mask file, and turn it upright if it has an EXIF orientation.

    A file with a palette gives its indices, with the colour of each. Lossy compression is noted, since it adds noise.
    """
    with decoding.opened(file) as opened:
        file_format = getattr(opened, "format", None)
        was_turned = decoding.header_of(opened).orientation != 1
        is_lossy = file_format in ("JPEG", "MPO", "AVIF", "HEIF") or (file_format == "WEBP" and is_lossy_webp(file))
        image, _ = decoding.upright(opened, keeps_fourth_band=True)
        if isinstance(image, DeepImage):
            mask = of_deep_image(image)
        elif image.mode == "P":
            palette = np.resize(np.array(image.getpalette() or [0], np.uint8), (256, 3))
            mask = Mask(np.asarray(image), colour_codes(palette))
        else:
            mask = Mask(np.asarray(as_grey_or_rgb(image)), is_lossy=is_lossy)
    return replace(mask, was_turned=was_turned)


def is_lossy_webp(file: str) -> bool:
    """Return whether a WebP file's pixels are in a lossy "VP8 " chunk, and not in a lossless "VP8L" one."""
    with open(file, "rb") as stream:
        stream.seek(12)  # past the RIFF header
        while True:
            chunk_header = stream.read(8)
            chunk_name = chunk_header[:4]
            if chunk_name in (b"VP8 ", b"VP8L", b""):
                return chunk_name == b"VP8 "
            length = int.from_bytes(chunk_header[4:], "little")
            stream.seek(length + length % 2, 1)  # chunks are padded to an even length


def of_deep_image(image: DeepImage) -> Mask:
    """Return a mask from an image of over 8 bits. A grey one keeps its values, and 16-bit colours become 8-bit."""
    values = image.values
    is_grey = (values == values[..., :1]).all()
    if is_grey:
        return of_array(values[..., 0])
    # 65535 // 257 is 255. Colours that all fit a byte already are not scaled.
    return of_array(values if values.max() < 256 else values // 257)


def of_array(values: np.ndarray) -> Mask:
    """Return a mask from an array. Fractions must lie from 0 to 1, and are then scaled to levels from 0 to 255."""
    has_fractions = values.dtype.kind == "f" and (values % 1).any()
    if has_fractions:
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("it has fractions, so it is no mask")
        values = (255 * values).round()
    return Mask(values)


def as_grey_or_rgb(image: Image.Image) -> Image.Image:
    """Return an image in the mode "L" or "RGB", in which transparent areas are black.

    A mask that is drawn in black on a transparent background would vanish so. Its alpha channel is returned instead.
    """
    if image.mode in ("L", "RGB"):
        return image
    if image.mode == "1":
        return image.convert("L")
    if image.mode not in ("LA", "RGBA"):
        return image.convert("RGB")
    image = image.convert("RGBA")
    on_black = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")
    if on_black.getbbox():  # something that is not black shows
        return on_black
    alpha = image.getchannel("A")
    has_transparent_pixels = alpha.histogram()[0] > 0
    return alpha if has_transparent_pixels else on_black


def merge_class_masks(files: tuple[str, ...], class_numbers: tuple[int, ...]) -> Mask:
    """Return one mask of class numbers from some black-and-white files, each of one class. A later file is in front."""
    merged = None
    for file, number in zip(files, class_numbers, strict=True):
        layer = read(file)
        levels = np.atleast_3d(layer.pixels).max(axis=2)
        merged = merged or Mask(np.zeros(levels.shape, np.uint8), is_exact=True, was_turned=layer.was_turned)
        if levels.shape != merged.pixels.shape:
            raise ValueError(f"{file} is of another size")
        threshold = 127 if levels.max() > 127 or layer.is_lossy else 0  # a file may mark its class with 255 or with 1
        merged.pixels[levels > threshold] = number
    assert merged
    return merged


def runs(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and length of each run of equal values in a flat array. A mask has few, which saves work."""
    starts = np.flatnonzero(np.append(len(codes) > 0, codes[1:] != codes[:-1]))
    return codes[starts].astype(np.int64), np.diff(starts, append=len(codes))


def count_codes(codes: np.ndarray) -> Counter[int]:
    """Return how often each value occurs in an array. It sums runs of equal values, which is faster on a mask."""
    run_codes, run_lengths = runs(codes.ravel())
    unique_codes, index_of_run = np.unique(run_codes, return_inverse=True)
    counts = np.bincount(index_of_run, run_lengths).astype(int)
    return Counter(dict(zip(unique_codes.tolist(), counts.tolist(), strict=True)))


def is_interior(pixels: np.ndarray, tolerance: int) -> np.ndarray:
    """Return whether each pixel is within `tolerance` of those below it and to its right, in shape (H - 1, W - 1)."""
    if not tolerance:  # the pixels are then codes
        return (pixels[:-1, :-1] == pixels[1:, :-1]) & (pixels[:-1, :-1] == pixels[:-1, 1:])
    levels = np.atleast_3d(pixels).astype(np.int32)
    step_down = np.abs(levels[:-1, :-1] - levels[1:, :-1])
    step_right = np.abs(levels[:-1, :-1] - levels[:-1, 1:])
    return np.maximum(step_down, step_right).max(axis=2) <= tolerance


def object_count(mask: Mask, codes: set[int]) -> int | None:
    """Return the number of objects in a mask that seems to number them from 1 up, and otherwise None.

    `codes` are the distinct values in the mask. As a heuristic, they number objects if few numbers are skipped and a
    typical value covers a compact region. The highest value is then the count.
    """
    highest = max(codes)
    has_few_gaps = highest < MAX_NUMBER_PER_VALUE * len(codes)
    if has_few_gaps and mask.pixels.ndim == 2 and has_compact_regions(mask, codes):
        return highest
    return None


def has_compact_regions(mask: Mask, codes: set[int]) -> bool:
    """Return whether the pixels of a typical code, other than 0, fill much of their bounding box, as an object's do.

    `codes` are the distinct values in the mask. A class that is scattered over the image fills little of its box.
    """
    step = 1 + max(mask.pixels.shape) // SUBSAMPLED_SIDE
    subsampled = mask.codes(slice(None, None, step))[:, ::step]
    fills = []
    for code in sorted(codes - {0})[:MANY_CLASSES]:
        rows, columns = np.nonzero(subsampled == code)
        if len(rows):
            box_area = (np.ptp(rows) + 1) * (np.ptp(columns) + 1)
            fills.append(len(rows) / box_area)
    return not fills or bool(np.median(fills) > MIN_OBJECT_FILL)


@dataclass
class Survey:
    """Statistics of the values in all of a set's masks, which are added one at a time.

    Attributes:
        pixel_counts: The number of pixels for each (code, code of the colour that it shows). The two differ only in
            masks with a palette.
        interior_counts: The same, for only the pixels that equal their neighbours.
        is_lossy: Whether any mask has lossy compression.
        mixes_1_and_255: Whether any one mask has both of those values.
        is_exact: Whether the values are known to be class numbers.
        object_counts: Each mask's number of objects, up to the first that cannot be an instance mask, which has None.
    """

    pixel_counts: Counter[tuple[int, int]] = field(default_factory=Counter)
    interior_counts: Counter[tuple[int, int]] = field(default_factory=Counter)
    is_lossy: bool = False
    mixes_1_and_255: bool = False
    is_exact: bool = False
    object_counts: list[int | None] = field(default_factory=list)

    def add(self, mask: Mask) -> None:
        """Add one mask to the statistics.

        Pixels are counted by their code, which is their value as one integer, and by the colour that it shows. Interior
        pixels, which equal their neighbours, are counted again: they tell classes from the shades along soft edges.
        """
        tolerance = JPEG_NOISE if mask.is_lossy else 0
        codes_in_mask: set[int] = set()
        for rows in bands(mask.pixels.shape[:2]):
            codes = mask.codes(rows)
            for code, count in count_codes(codes).items():
                self.pixel_counts[code, mask.colour_of(code)] += count
                codes_in_mask.add(code)
            interior_codes = codes[:-1, :-1][is_interior(mask.pixels[rows] if tolerance else codes, tolerance)]
            for code, count in count_codes(interior_codes).items():
                self.interior_counts[code, mask.colour_of(code)] += count
        self.is_lossy |= mask.is_lossy
        # If no mask has both, 1 and 255 may be two tools' values for the same class.
        self.mixes_1_and_255 |= codes_in_mask >= {1, 255}
        if not mask.is_exact and None not in self.object_counts[-1:]:  # one mask of another kind settles it
            self.object_counts.append(object_count(mask, codes_in_mask))
        self.is_exact = mask.is_exact  # whether the values are known to be class numbers

    @property
    def has_instance_masks(self) -> bool:
        """Whether the masks seem to give each object a number of its own, instead of each class.

        This is a heuristic. Every mask must look like numbered objects, and one must have MIN_OBJECTS or more. The
        number of objects must also vary between masks, or be higher than a number of classes is likely to be.
        """
        # Each mask has its number of objects here, or None if its values cannot be numbers of objects.
        counts = [count for count in self.object_counts if count is not None]
        if len(counts) < len(self.object_counts) or max(counts) < MIN_OBJECTS:
            return False
        return len(set(counts)) > 2 or max(counts) > MANY_CLASSES

    @property
    def by_colour(self) -> bool:
        """Whether classes must be told by colour, since palette indices do not mean the same from file to file.

        `pixel_counts` has a key for each pair of a value in a mask (a code) and the colour that it shows there.
        """
        codes = {code for code, _ in self.pixel_counts}
        colours = {colour for _, colour in self.pixel_counts}
        a_code_has_several_colours = len(codes) < len(self.pixel_counts)
        a_colour_has_several_codes = len(colours) < len(codes)
        # In a file without a palette, each value is its own colour. If such files are mixed with palette files, one
        # class may have two codes. 0 tells nothing, since it is often black in a palette too.
        has_plain_codes = any(code == colour and code != 0 for code, colour in self.pixel_counts)
        return a_code_has_several_colours or (a_colour_has_several_codes and has_plain_codes)

    def totals(self, counts: Counter[tuple[int, int]]) -> Counter[int]:
        """Return `pixel_counts` or `interior_counts` summed for each code, or for each colour if `by_colour` holds.

        The `counts` are keyed by a value in a mask (a code) and the colour that it shows through the file's palette.
        `by_colour` holds if palette indices do not mean the same from file to file.
        """
        by_colour = self.by_colour
        result: Counter[int] = Counter()
        for (code, colour), count in counts.items():
            result[colour if by_colour else code] += count
        return result


@dataclass
class Legend:
    """A mapping from the codes in a set's masks to class numbers.

    Attributes:
        classes: The name of each class.
        codes: Every code in the masks, sorted.
        numbers: The class number of each of the `codes`, or IGNORED.
        by_colour: Whether a palette index is looked up by its colour.
        notes: Messages for the user about what was assumed.
    """

    classes: list[str]
    codes: np.ndarray
    numbers: np.ndarray
    by_colour: bool
    notes: list[str]

    def applied(self, mask: Mask) -> np.ndarray:
        """Return a mask's class numbers, as uint8 of shape (H, W).

        `codes` lists every value in the set's masks, sorted, and `numbers` gives the class of each. The mask is
        converted a band of rows at a time, with one look-up for each run of equal values.
        """
        result = np.empty(mask.pixels.shape[:2], np.uint8)
        for rows in bands(result.shape):
            run_codes, run_lengths = runs(mask.codes(rows, self.by_colour).ravel())
            run_classes = self.numbers[np.searchsorted(self.codes, run_codes)]
            result[rows] = run_classes.repeat(run_lengths).reshape(result[rows].shape)
        return result


def legend_for(survey: Survey, options: ReadOptions, source: object, names: Names) -> Legend:
    """Decide which class each code in a set's masks stands for.

    A code is one integer for a pixel's value: its grey level, its palette index or its colour. If the masks give each
    object a number of its own, all the objects become one class.

    Args:
        survey: The statistics of all the masks.
        options: Its `ignore` and `mask_values` override what would be guessed.
        source: The data's path or name, to print in errors.
        names: The value of each class by its name, if the annotation tool exported such a list.
    """
    codes = np.array(sorted(survey.totals(survey.pixel_counts)))
    seems_to_number_objects = not (options.mask_values or names or survey.is_exact) and survey.has_instance_masks
    # tipe drew or merged these masks itself, so their values are class numbers already.
    if survey.is_exact:
        classes = [name_of(code) for code in codes if code != IGNORED]
        numbers = np.where(codes == IGNORED, IGNORED, np.arange(len(codes))).astype(np.uint8)
        legend = Legend(classes, codes, numbers, by_colour=False, notes=[])
    elif options.mask_values == "objects" or seems_to_number_objects:
        notes = []
        if seems_to_number_objects:
            notes.append(
                "the masks seem to number each object, so all are one class; --mask-values classes keeps the numbers"
            )
        return Legend(["background", "object"], codes, (codes != 0).astype(np.uint8), survey.by_colour, notes)
    else:
        legend = guessed_legend(survey, codes, options.ignore, source)
    return with_names(legend, survey, names, options.ignore)


def guessed_legend(survey: Survey, codes: np.ndarray, ignore: str | None, source: object) -> Legend:
    """Return a legend with a class, named by its value, for each of the sorted `codes` that is not noise or ignored.

    `ignore` is the user's value to ignore, "none", or None to guess it. `source` names the data in errors.

    A code is one integer for a pixel's value in a mask, and a legend maps codes to class numbers. `survey` counts each
    code's pixels, and its interior ones, which equal their neighbours. Noise goes to the nearest class in colour.
    """
    pixel_counts = survey.totals(survey.pixel_counts)
    interior_counts = survey.totals(survey.interior_counts)
    notes = []

    # `clean_codes` holds the code that each of `codes` stands for.
    is_noisy = survey.is_lossy or has_soft_edges(codes, pixel_counts, interior_counts)
    clean_codes = nearest_class_codes(codes, pixel_counts, interior_counts, source) if is_noisy else codes.copy()
    if not np.array_equal(codes, clean_codes):
        kept = listed([name_of(code) for code in np.unique(clean_codes[clean_codes >= 0]).tolist()])
        notes.append(f"the masks have soft edges or JPEG noise, so each pixel is given the nearest of {kept}")
    # If no single mask has both 1 and 255, they are taken as two tools' values for the same foreground.
    if codes.tolist() == [0, 1, 255] and not survey.mixes_1_and_255 and ignore is None:
        notes.append("some masks mark with 1 and others with 255, which are taken as one class; see --ignore")
        clean_codes[1] = 255

    candidates = np.unique(clean_codes).tolist()
    if is_noisy:
        candidates = [code for code in candidates if code >= 0]  # -1 marks the shades that are near no class
    class_codes, ignore_notes = without_ignored(candidates, ignore)
    notes += ignore_notes
    # Class numbers are bytes, and must stay below IGNORED (255), which marks the pixels to ignore.
    if len(class_codes) > IGNORED:
        raise DataError(
            f"the masks in {source} have {len(class_codes):,} different values, but the limit is {IGNORED} classes"
        )
    if len(class_codes) > MANY_CLASSES:
        notes.append(
            f"the masks have {len(class_codes)} values, each a class; "
            "if they number objects, give --mask-values objects"
        )

    number_of = {code: number for number, code in enumerate(class_codes)}
    numbers = np.array([number_of.get(code, IGNORED) for code in clean_codes.tolist()], np.uint8)
    return Legend([name_of(code) for code in class_codes], codes, numbers, survey.by_colour, notes)


def has_soft_edges(codes: np.ndarray, pixel_counts: Counter[int], interior_counts: Counter[int]) -> bool:
    """Return whether the masks seem antialiased or blurred, given their sorted `codes` and the counts of each.

    A code is one integer for a pixel's value in a mask. A shade is a code with few interior pixels, which are those
    that equal their neighbours. As a heuristic, edges are soft if two or more of the codes between the lowest and the
    highest are shades, and at least half are. One shade must reach CLASS_NUMBER_LIMIT, since lower values may be the
    numbers of thin classes.
    """
    middle_codes = codes[1:-1].tolist()
    shades = [code for code in middle_codes if interior_counts[code] < MIN_INTERIOR_SHARE * pixel_counts[code]]
    return len(shades) > 1 and max(shades) >= CLASS_NUMBER_LIMIT and 2 * len(shades) >= len(middle_codes)


def without_ignored(codes: list[int], ignore: str | None) -> tuple[list[int], list[str]]:
    """Return those of the sorted `codes` that are classes, with 0 first, and any notes for the user.

    `ignore` is the user's value to ignore, or "none". If it is None, 255 and -1 are ignored, provided that there are
    several other codes and that those look like class numbers.

    A code is one integer for a pixel's value in a mask. Ignored pixels are neither trained on nor scored.
    """
    notes = []
    others = [code for code in codes if code not in USUAL_IGNORED_CODES]
    # A heuristic: class numbers are small, or else fill over half of the range up to the highest.
    others_are_class_numbers = len(others) > 1 and others[-1] < max(CLASS_NUMBER_LIMIT, 2 * len(others))
    if ignore is None and others_are_class_numbers and len(others) < len(codes):
        ignored = [code for code in codes if code in USUAL_IGNORED_CODES]
        notes.append(f"{listed(ignored)} in the masks is taken as a value to ignore; --ignore none makes it a class")
    else:
        ignored = [code for code in codes if name_of(code) == str(ignore).lower()]
    class_codes = [code for code in codes if code not in ignored]
    class_codes.sort(key=lambda code: code != 0)  # the background comes before any negative code
    if ignore not in (None, "none") and not ignored:
        present = listed([name_of(code) for code in class_codes])
        notes.append(f"no mask has the value {ignore} to ignore; they have {present}")
    return class_codes, notes


def with_names(legend: Legend, survey: Survey, names: Names, ignore: str | None) -> Legend:
    """Return the legend with its classes, so far named by their values in the masks, renamed to the given `names`.

    A legend maps the values in masks to class numbers. `names` gives each class's value by its name, as an annotation
    tool exported them. `survey` knows the colour that each palette index shows.

    The named classes come first, in the order of `names`. A class that is called "ignore", or whose name is the user's
    `ignore` setting, gets the number IGNORED, so that its pixels are neither trained on nor scored.
    """
    given_names = names_for_values(legend.classes, survey, names)
    notes = list(legend.notes)
    unnamed = [value for value, name in zip(legend.classes, given_names, strict=True) if not name]
    if names and unnamed:
        notes.append(f"the masks have values that the export does not name: {listed(unnamed)}")

    new_names = [name or value for value, name in zip(legend.classes, given_names, strict=True)]
    in_order = dict.fromkeys([*names, *new_names])
    classes = [name for name in in_order if name in new_names and name not in (ignore, "ignore")]
    new_numbers = np.full(256, IGNORED, np.uint8)  # for each old class number
    for old_number, name in enumerate(new_names):
        if name in classes:
            new_numbers[old_number] = classes.index(name)
    return replace(legend, classes=classes, numbers=new_numbers[legend.numbers], notes=notes)


def names_for_values(values: list[str], survey: Survey, names: Names) -> list[str | None]:
    """Return the export's name, or None, for each of the masks' `values`, which are texts such as "2" or "#ff0000".

    If the export gives colours, a palette index is matched by the colour that it shows. If that leaves some unnamed,
    and all the values are numbers below the count of `names`, they are taken as positions among the names.

    `names` gives each class's value by its name, as an annotation tool exported them, with a colour as COLOUR +
    0xRRGGBB. The keys of `survey.pixel_counts` pair each value in the masks with the colour that it shows.
    """
    name_for_value = {}
    for name, code in names.items():
        if code >= COLOUR:  # a grey colour must become its level, as it does in the masks
            code = int(colour_codes(rgb_of(np.array([code])))[0])
        name_for_value[name_of(code)] = name
    export_gives_colours = any(code >= COLOUR for code in names.values())
    if not export_gives_colours:
        return [name_for_value.get(value) for value in values]

    colour_shown = {name_of(code): name_of(colour) for code, colour in survey.pixel_counts}
    matches = [name_for_value.get(colour_shown.get(value, value)) for value in values]
    if None in matches and all(value.isdecimal() and int(value) < len(names) for value in values):
        names_in_order = list(names)
        return [names_in_order[int(value)] for value in values]
    return matches


def nearest_class_codes(
    codes: np.ndarray, pixel_counts: Counter[int], interior_counts: Counter[int], source: object
) -> np.ndarray:
    """Return, for each of the `codes` of noisy masks, the code of the class that is nearest to it in colour.

    A code is one integer for a grey level or a colour. `pixel_counts` has each code's number of pixels, and
    `interior_counts` how many of them equal their neighbours, as pixels inside a true class do. With three or more
    classes, a shade that is near to none of them gets -1.

    Raises:
        DataError: If the classes are too close to tell from noise. `source` names the data in the message.
    """
    rgb = rgb_of(codes)
    pixels = np.array([pixel_counts[code] for code in codes.tolist()])
    interior_pixels = np.array([interior_counts[code] for code in codes.tolist()])
    centres = class_centres(rgb, pixels, interior_pixels)
    distances = np.stack([np.abs(rgb - rgb[centre]).max(axis=1) for centre in centres], axis=1)  # code by class
    # `class_centres` keeps classes apart, unless it finds only one: it then adds the farthest colour, however near.
    first_to_second_class = distances[centres[0], 1]
    if first_to_second_class < MIN_CLASS_DISTANCE and len(codes) > 1:
        raise DataError(
            f"the masks in {source} have values too close to tell from the noise of JPEG or WebP; save them as PNG"
        )
    nearest_codes = codes[centres][distances.argmin(axis=1)]
    if len(centres) > 2:
        nearest_codes[distances.min(axis=1) > CLASS_RADIUS] = -1
    return nearest_codes


def class_centres(rgb: np.ndarray, pixels: np.ndarray, interior_pixels: np.ndarray) -> list[int]:
    """Return the rows of two or more colours that are the true classes of noisy masks.

    Colours are tried from the one with the most interior pixels down. A colour is a class if it is far from the classes
    so far, and if enough of the pixels that are near it in colour are interior, which means equal to their neighbours.

    Args:
        rgb: Every colour in the masks, in shape (N, 3).
        pixels: The number of pixels of each colour.
        interior_pixels: The number of those that are interior.
    """
    centres: list[int] = []
    for row in np.argsort(-interior_pixels, kind="stable")[:MAX_CANDIDATES].tolist():
        if any(np.abs(rgb[row] - rgb[centre]).max() < MIN_CLASS_DISTANCE for centre in centres):
            continue
        is_near = np.abs(rgb - rgb[row]).max(axis=1) <= CLASS_RADIUS
        needed_interior = max(MIN_INTERIOR_PIXELS, MIN_INTERIOR_SHARE * pixels[is_near].sum())
        if not centres or interior_pixels[is_near].sum() >= needed_interior:
            centres.append(row)
    if len(centres) == 1:  # thin lines have no interior, so they are taken to be what is farthest from the background
        centres.append(int(np.abs(rgb - rgb[centres[0]]).sum(axis=1).argmax()))
    return centres
