"""Pairs images with label files, such as masks, by their names."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from tipe.data.raw import nfc_normalized
from tipe.data.sources.finder import Finder
from tipe.data.sources.folder_names import split_in

ROLE_WORDS = "masks?|labels?|seg|segmentation|gt|anno|annotation|images?|img|sat"
# Such a word at either end of a name, or a second suffix as in 7.jpg.png.
ROLE_AFFIX = re.compile(rf"^({ROLE_WORDS})([-_ .]|(?=\d)|$)|[-_ .]({ROLE_WORDS})$|\.(png|jpe?g|tiff?)$")
WORD = re.compile(r"\d+|[^\W\d_]+")


class Partners(dict[str, list[str]]):
    """The label files of each image that has any. Two images that go by one name have the same list.

    Attributes:
        by_folder: Whether each image's label files are those in a folder of its name.
    """

    by_folder = False

    @property
    def clashes(self) -> list[list[str]]:
        """The groups of images that would share their label files."""
        images_by_label = defaultdict(list)
        for image, labels in self.items():
            images_by_label[labels[0]].append(image)
        return [images for images in images_by_label.values() if len(images) > 1]

    @property
    def clear_count(self) -> int:
        """The number of images whose label files are theirs alone."""
        return len(self) - sum(map(len, self.clashes))


def common_start(sequences: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Return the first items that all of some sequences share."""
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return tuple(column[0] for column in columns)


def stems(files: Sequence[str]) -> list[str]:
    """Return each file's name without its suffix, in lower case."""
    return [os.path.splitext(nfc_normalized(os.path.basename(file)).casefold())[0] for file in files]


def stems_without_role(files: Sequence[str]) -> list[str]:
    """Return each file's stem without a word such as `_mask`."""
    return [ROLE_AFFIX.sub("", stem) for stem in stems(files)]


def varying_parts(files: Sequence[str]) -> list[str]:
    """Return each file's stem without the last words that all in its folder share: "21" for 21_manual1.gif."""
    words = [WORD.findall(stem) for stem in stems(files)]
    shared: dict[str, Sequence[str]] = {}  # by folder, from the last word back
    for file, its_words in zip(files, words, strict=True):
        folder = os.path.dirname(file)
        ending = its_words[:0:-1]
        shared[folder] = common_start([shared.get(folder, ending), ending])
    counts = [len(its_words) - len(shared[os.path.dirname(file)]) for file, its_words in zip(files, words, strict=True)]
    return [" ".join(its_words[:count]) for its_words, count in zip(words, counts, strict=True)]


def paired(finder: Finder, images: Sequence[str], labels: Sequence[str]) -> Partners:
    """Return each image's label files, by the way of naming that pairs the most images. A plainer way wins a tie.

    Files pair only within one split, and within folders of one name, unless none would pair then.
    """
    best = Partners()
    for minds_folders in (True, False):
        for partners in pairings(finder, images, labels, minds_folders):
            if (partners.clear_count, len(partners)) > (best.clear_count, len(best)):
                best = partners
            if best.clear_count == min(len(images), len(labels)):
                return best
        if best:
            break
    return best


def pairings(finder: Finder, images: Sequence[str], labels: Sequence[str], minds_folders: bool) -> Iterator[Partners]:
    """Yield the partners by each way of naming in turn, the plainest first."""
    image_folders, label_folders = (
        {name for file in files for name in finder.steps(file)} for files in (images, labels)
    )
    shared = {name for name in image_folders & label_folders if not split_in(name)}

    def place_of(file: str) -> Hashable:
        return (finder.split_of(file), *filter(shared.__contains__, finder.steps(file))) if minds_folders else ()

    def partners_by(image_names: list[str], label_names: list[str]) -> Partners:
        labels_by_key = defaultdict(list)
        for label, name in zip(labels, label_names, strict=True):
            labels_by_key[place_of(label), name].append(label)
        keys = zip(map(place_of, images), image_names, strict=True)
        return Partners(
            {image: labels_by_key[key] for image, key in zip(images, keys, strict=True) if key in labels_by_key}
        )

    for naming in (stems, stems_without_role, varying_parts):
        yield partners_by(naming(images), naming(labels))
    yield partners_by([stem.removesuffix("_0000") for stem in stems(images)], stems(labels))  # nnU-Net's first channel

    image_stems = set(stems(images))
    folder_names = [(nfc_normalized(name).casefold() for name in reversed(finder.steps(label))) for label in labels]
    partners = partners_by(
        stems(images), [next(filter(image_stems.__contains__, names), "/") for names in folder_names]
    )
    partners.by_folder = True
    yield partners
