"""Finds near-copies: shots of one object in other light, mirrored or shifted, and what augmenting tools made of one.

A test picture whose near-copy was trained on flatters the figure. docs/figure.md has the measurements.
"""

import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tipe.dataset import COPIES, Dataset
from tipe.dataset.splitting import keys_of, scrambled
from tipe.graph.preparation import SMALLEST_PHOTO
from tipe.support.memory import copied
from tipe.support.threads import mapped

SIDE = 32  # pixels of the thumbnails that are compared
FINE, LOCAL = 2, 4  # pixels of those: what is smoother than the first is light, and contrast is evened over the second
REACH = SIDE // 4  # the furthest shift
CANDIDATES = 8  # for each picture, by each of two quick measures
ALIKE = (0.65, 0.8, 0.95)  # correlations that link two pictures. A crowd is broken up by the next
FAINTLY_ALIKE = 0.45  # enough, in a set most of whose pictures have a plain near-copy
# A share of the set and a count, past both of which a group is a scene and not an object.
SCENE_SHARE, LEAST_SCENE = 0.1, 24
BEYOND_CHANCE = 9  # median deviations of random pairs' correlations, by which a link must exceed theirs
MOST_COMPARED = 20_000  # pictures. A larger set is judged by names and exact copies alone
FEWEST_GROUPS = 5  # that a fifth can be held out of
BLOCK, MOST_READ = 256, 8

# What is left of a file's stem is the name of the picture that it was made from.
COPY_MARKS = re.compile(
    r"(_(jpe?g|png|bmp|webp|tiff?))?\.rf\.\w+$"  # Roboflow
    r"|^aug(mented)?[-_]|^copy of | - copy( \(\d+\))?$| copy( \d+)?$"
    r"|([-_](aug(mented)?|flip(ped)?|[hv]flip|mirror(ed)?|rot(ated?)?)[-_]?\d*)+$",
    re.IGNORECASE,
)
AUGMENTOR = re.compile(r".*_original_(.*)\.\w+_[0-9a-f-]{36}$")

Pairs = np.ndarray  # of rows, as [pair][2]


def with_groups(sets: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Copies of a source's parts whose `groups` hold near-copies together, within and across the parts."""
    parts = {name: copy.copy(part) for name, part in sets.items()}
    if any(part.hashes is None for part in parts.values()):  # a published set
        return parts
    keys = np.concatenate([part.hashes if part.groups is None else part.groups for part in parts.values()])
    roots = components(len(keys), np.concatenate([copies_in(list(parts.values())), same_keys(keys)]))
    least = keys.copy()
    np.minimum.at(least, roots, keys)
    is_grouped = FEWEST_GROUPS <= len(np.unique(roots)) < len(keys)
    for part, groups in zip(
        parts.values(), np.split(least[roots], np.cumsum([*map(len, parts.values())])), strict=False
    ):
        part.metadata = part.metadata | {COPIES: "together"}
        if is_grouped or part.groups is not None:
            part.groups = groups
    return parts


def has_copy_in(data: Dataset, others: Sequence[Dataset]) -> np.ndarray:
    """For each of its pictures, whatever their labels."""
    parts = [copy.copy(part) for part in (data, *others)]
    for part in (part for part in parts if part.hashes is None):  # a published set
        part.hashes = np.concatenate([keys_of(part.read(rows)) for rows in blocks(len(part))])
    roots = components(sum(map(len, parts)), copies_in(parts, has_labels=False))
    return np.isin(roots[: len(data)], roots[len(data) :])


def copies_in(parts: Sequence[Dataset], has_labels: bool = True) -> Pairs:
    """Rows are counted through all the parts in turn. Look-alikes of two classes are no copies."""
    count, keys = sum(map(len, parts)), [np.concatenate([part.hashes for part in parts])]
    if all(part.files for part in parts):
        keys.append(source_names([file for part in parts for file in part.files or ()]))
    certain = np.concatenate([same_keys(found) for found in keys])
    if count > MOST_COMPARED or not all(min(part.shape[1:]) >= SMALLEST_PHOTO for part in parts):  # digits look alike
        return certain
    detail = patterns(np.concatenate([thumbnails(part) for part in parts]))
    pairs = likely_pairs(detail)
    likeness = likeness_of(detail, pairs)
    by_chance = likeness_of(detail, scrambled(np.arange(2 * BLOCK), 0, 0).reshape(-1, 2) % np.uint64(count))
    usual = np.median(by_chance)  # smooth pictures have little detail, and match by chance
    least = min(usual + BEYOND_CHANCE * np.median(np.abs(by_chance - usual)), ALIKE[-1])
    strata = np.concatenate([part.strata for part in parts])
    likeness[has_labels & (strata[pairs[:, 0]] != strata[pairs[:, 1]])] = 0
    is_linked = likeness >= max(least, ALIKE[0])
    if 2 * len(np.unique(pairs[is_linked])) > count:
        is_linked = likeness >= max(least, FAINTLY_ALIKE)
    for stricter in (*ALIKE, np.inf):
        roots = components(count, np.concatenate([certain, pairs[is_linked]]))
        is_scene = np.bincount(roots)[roots] > max(SCENE_SHARE * count, LEAST_SCENE)
        is_linked &= ~is_scene[pairs[:, 0]] | (likeness >= stricter)
    return np.concatenate([certain, pairs[is_linked]])


def source_names(files: Sequence[str]) -> np.ndarray:
    """Files whose stems agree are copies only if a tool has marked one of them, and their folders have one name."""
    stems = [(os.path.basename(os.path.dirname(file)), os.path.splitext(os.path.basename(file))[0]) for file in files]
    sources = [(folder, COPY_MARKS.sub("", AUGMENTOR.sub(r"\1", stem))) for folder, stem in stems]
    marked = {source for source, stem in zip(sources, stems, strict=True) if source != stem}
    return np.array(["/".join(source) if source in marked else f"/{row}" for row, source in enumerate(sources)])


def same_keys(keys: np.ndarray) -> Pairs:
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    pairs = np.stack([firsts[kinds], np.arange(len(keys))], axis=1)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def components(count: int, pairs: Pairs) -> np.ndarray:
    """The lowest row that each is linked to, through any others."""
    roots = np.arange(count)
    while (roots[pairs[:, 0]] != roots[pairs[:, 1]]).any():
        np.minimum.at(roots, roots[pairs].max(axis=1), roots[pairs].min(axis=1))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots


def thumbnails(data: Dataset) -> np.ndarray:
    def shrunk(rows: slice) -> np.ndarray:
        images = data.read(rows) if data.is_uniform else data.read(rows.start)[None]
        step = max(1, min(images.shape[2:]) // (8 * SIDE))
        grey = copied(images[:, min(1, images.shape[1] - 1), ::step, ::step])  # green stands for light
        for axis in (1, 2):
            starts = np.arange(SIDE) * grey.shape[axis] // SIDE
            sizes = np.diff(starts, append=grey.shape[axis]).astype(np.float32)
            grey = np.add.reduceat(grey, starts, axis, np.float32) / np.expand_dims(sizes.clip(1), 2 - axis)
        return grey

    return np.concatenate(list(mapped(shrunk, blocks(len(data), BLOCK // 8 if data.is_uniform else 1), MOST_READ)))


def blocks(count: int, size: int = BLOCK) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def blurred(pictures: np.ndarray, radius: float) -> np.ndarray:
    weights = np.exp(-0.5 * (np.subtract.outer(np.arange(SIDE), np.arange(SIDE)) / radius) ** 2, dtype=np.float32)
    weights /= weights.sum(axis=1, keepdims=True)
    return weights @ pictures @ weights.T


def patterns(small: np.ndarray) -> np.ndarray:
    """Each thumbnail's detail, of unit length: without its light, or the straight edges that a fixed camera gives."""
    detail = small - blurred(small, FINE)
    detail -= detail.mean(axis=1, keepdims=True)
    detail -= detail.mean(axis=2, keepdims=True)
    energy = blurred(detail**2, LOCAL)
    floor = 1e-5 * np.square(small).mean(axis=(1, 2), keepdims=True) + 1e-20  # so that a blank has no pattern
    detail /= np.sqrt(energy + energy.mean(axis=(1, 2), keepdims=True) / 2 + floor)
    return detail / np.linalg.norm(detail, axis=(1, 2), keepdims=True).clip(SIDE / 8)


def nearest(rows: np.ndarray) -> Pairs:
    """Each row with those that point most nearly its way. Whole numbers keep the products exact on any threads."""
    rows = np.rint(2000 * rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-9)).astype(np.float32)
    found = []
    for block in blocks(len(rows)):
        products, own = rows[block] @ rows.T, np.arange(len(rows))[block]
        others = own
        for _ in range(min(CANDIDATES, len(rows))):
            products[own - block.start, others] = -np.inf
            others = products.argmax(axis=1)
            found.append(np.stack([own, others], axis=1))
    return np.concatenate(found)


def likely_pairs(detail: np.ndarray) -> Pairs:
    """Candidates, by two quick measures."""
    spectra, count = np.fft.rfft2(detail), len(detail)
    strengths = np.abs(spectra)  # which no shift changes
    strengths = (strengths + np.roll(strengths[:, ::-1], 1, axis=1))[:, : SIDE // 2, : SIDE // 2]  # nor any mirror
    coarse = detail.reshape(count, SIDE // 2, 2, SIDE // 2, 2).sum(axis=(2, 4))
    measures = [coarse, strengths - strengths.mean(axis=0, dtype=np.float64)]
    return np.unique(np.sort(np.concatenate([nearest(rows.reshape(count, -1)) for rows in measures])), axis=0)


def likeness_of(detail: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Their greatest correlation, under any mirroring and shift."""
    mirrors, shifts = (detail, detail[:, ::-1], detail[:, :, ::-1], detail[:, ::-1, ::-1]), np.arange(-REACH, REACH + 1)
    spectra = list(mapped(np.fft.rfft2, mirrors))

    def greatest(block: slice) -> np.ndarray:
        found = [np.fft.irfft2(spectra[0][pairs[block, 0]] * other[pairs[block, 1]].conj()) for other in spectra]
        return np.array(found)[:, :, shifts][..., shifts].max(axis=(0, 2, 3))

    return np.concatenate(list(mapped(greatest, blocks(len(pairs))))).astype(np.float32)
