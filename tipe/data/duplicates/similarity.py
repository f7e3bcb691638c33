"""Finds shots of one object by their pixels: in other light, mirrored, or shifted by up to a quarter."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tipe.data.dataset import Dataset
from tipe.data.duplicates.neighbours import nearest_neighbours
from tipe.data.duplicates.thumbnails import SIDE, all_thumbnail_batches
from tipe.errors import FileError
from tipe.support.cache import cache_folder
from tipe.support.files import atomic_write
from tipe.support.terminal import bar
from tipe.support.threads import parallel_map

REVISION = 1  # of the cache's entries. Raise it whenever the same images would get other scores
LIGHTING_RADIUS = 1  # pixels of a thumbnail: whatever is smoother than this is taken as lighting
CONTRAST_RADIUS = 2  # pixels over which the contrast is evened out
MOST_SHIFT = SIDE // 4
CANDIDATES = 6  # for each image, by each of two quick descriptors
LEAST_KEPT_SCORE = 4  # pairs under it are never near-duplicates, and are not cached
PATTERN_LENGTH = 500  # of a pattern as int8. Its 1,024 elements then lie far inside 127
DESCRIPTOR_LENGTH = 250
BLOCK = 256  # images or pairs in one thread's task


class SimilarPairs(NamedTuple):
    """Pairs of rows, as an array of shape (pairs, 2), and the `match_scores` of each."""

    pairs: np.ndarray
    scores: np.ndarray


def similar_pairs(datasets: Sequence[Dataset], hashes: np.ndarray) -> SimilarPairs:
    """Return the pairs of images that may be near-duplicates. Rows are counted through the `datasets` in turn.

    The result is kept in the cache under the images' `hashes`, so the same images are searched only once.

    Each pair comes with a score, which says how far its likeness is beyond chance.
    """
    key = hashlib.sha256(hashes.astype("<u4").tobytes()).hexdigest()[:32]
    name = f"{REVISION}-{key}.npy"  # REVISION is the version of the scoring method
    with contextlib.suppress(OSError, ValueError, EOFError, FileError):
        table = np.load(cache_folder("duplicates") / name)
        return SimilarPairs(table[:, :2].astype(np.int64), table[:, 2])
    result = search(datasets)
    with contextlib.suppress(FileError), atomic_write(cache_folder("duplicates") / name) as file:  # it only saves time
        np.save(file, np.column_stack(result))
    return result


def search(datasets: Sequence[Dataset]) -> SimilarPairs:
    """Return the pairs of images that may be near-duplicates, with their scores. Rows count through the `datasets`.

    Each image is reduced to a pattern: the fine detail of its thumbnail. To avoid comparing all pairs, it is scored
    only against a few candidates: its nearest by two quick descriptors, and the next one in the list.
    """
    count = sum(map(len, datasets))
    patterns = np.empty((count, SIDE, SIDE), np.int8)
    with bar(2 * count, "finding near-duplicates", bar_format="{l_bar}{bar}| {remaining} left", delay=0.5) as progress:
        filled = 0
        for thumbnails in all_thumbnail_batches(datasets):
            patterns[filled : filled + len(thumbnails)] = patterns_of(thumbnails)
            filled += len(thumbnails)
            progress.update(len(thumbnails))

        pairs = candidate_pairs(patterns)
        details = np.concatenate([independent_details(block) for block in blocks_of(patterns)])
        scores = [np.zeros(0)]
        for block_scores in parallel_map(lambda block: match_scores(patterns, details, block), blocks_of(pairs)):
            scores.append(block_scores)
            progress.update(len(block_scores) * count / len(pairs))
    all_scores = np.concatenate(scores)
    is_kept = all_scores >= LEAST_KEPT_SCORE
    return SimilarPairs(pairs[is_kept], all_scores[is_kept])


def blocks_of(array: np.ndarray) -> list[np.ndarray]:
    """Return views of an array's rows, BLOCK at a time."""
    return [array[start : start + BLOCK] for start in range(0, len(array), BLOCK)]


def blurred(images: np.ndarray, radius: float) -> np.ndarray:
    """Return (N, SIDE, SIDE) images with a Gaussian blur, whose standard deviation is `radius` pixels."""
    distances = np.subtract.outer(np.arange(SIDE), np.arange(SIDE))
    weights = np.exp(-0.5 * (distances / radius) ** 2, dtype=np.float32)
    weights /= weights.sum(axis=1, keepdims=True)
    return weights @ images @ weights.T


def as_int8(vectors: np.ndarray, length: float) -> np.ndarray:
    """Scale each vector, or each image, to a Euclidean `length`, and round it."""
    axes = tuple(range(1, vectors.ndim))
    lengths = np.sqrt(np.square(vectors).sum(axis=axes, keepdims=True))
    return np.rint(vectors * (length / lengths.clip(1e-20))).clip(-127, 127).astype(np.int8)


def patterns_of(thumbnails: np.ndarray) -> np.ndarray:
    """Return each thumbnail's fine detail, without its lighting or the straight edges that a fixed camera gives.

    The thumbnails are grey, of shape (N, SIDE, SIDE). Each result is int8, with a Euclidean length of PATTERN_LENGTH.
    """
    levels = thumbnails / np.abs(thumbnails).max(axis=(1, 2), keepdims=True).clip(1e-30)
    detail = levels - blurred(levels, LIGHTING_RADIUS)
    # Subtracting the mean of each column and of each row removes vertical and horizontal edges.
    detail -= detail.mean(axis=1, keepdims=True)
    detail -= detail.mean(axis=2, keepdims=True)
    local_energy = blurred(detail**2, CONTRAST_RADIUS)
    mean_energy = local_energy.mean(axis=(1, 2), keepdims=True)
    is_blank = mean_energy < 1e-10  # the thumbnail has no detail but rounding errors
    # Dividing evens out the contrast. Adding a 20th of the mean energy, a heuristic, limits the gain on flat areas.
    return as_int8(np.where(is_blank, 0, detail / np.sqrt(local_energy + mean_energy / 20 + 1e-6)), PATTERN_LENGTH)


def coarse_descriptors(patterns: np.ndarray) -> np.ndarray:
    """Return the patterns shrunk to half their side, for finding near-duplicates that are shifted little or not at all.

    A pattern is the fine detail of an image's thumbnail. The results are flat int8 vectors, for a search of neighbours.
    """
    half = SIDE // 2
    coarse = patterns.reshape(-1, half, 2, half, 2).sum(axis=(2, 4), dtype=np.float32)
    return as_int8(coarse.reshape(len(patterns), -1), DESCRIPTOR_LENGTH)


def spectrum_magnitudes(patterns: np.ndarray) -> np.ndarray:
    """Return the strength of each spatial frequency, which neither a shift nor a mirror changes.

    The `patterns` are thumbnails' fine detail, of shape (N, SIDE, SIDE). Each gives one flat vector.
    """
    magnitudes = np.abs(np.fft.rfft2(patterns.astype(np.float32)))
    # Mirroring an image swaps each vertical frequency with its negative, so their sum stays the same.
    mirrored = np.roll(magnitudes[:, ::-1], 1, axis=1)
    return (magnitudes + mirrored)[:, : SIDE // 2, : SIDE // 2].reshape(len(patterns), -1)


def candidate_pairs(patterns: np.ndarray) -> np.ndarray:
    """Return the pairs of rows that are worth scoring, each once.

    The `patterns` are the fine detail of each image's thumbnail. An image is paired with the next one in the list, and
    with its nearest neighbours by two descriptors: its pattern at half the size, and the pattern's Fourier magnitudes,
    which also match between shifted or mirrored images.
    """
    count = len(patterns)
    rows = np.arange(count)
    candidates = [np.stack([rows[:-1], rows[1:]], axis=1)]  # frames of a video follow one another

    descriptors = np.concatenate([coarse_descriptors(block) for block in blocks_of(patterns)])
    candidates.append(nearest_neighbours(descriptors, CANDIDATES))

    # Subtracting the mean spectrum of up to 2,000 images leaves what is distinctive. The descriptors' array is reused.
    usual = spectrum_magnitudes(patterns[:: 1 + count // 2000]).mean(axis=0)
    for block, target in zip(blocks_of(patterns), blocks_of(descriptors), strict=True):
        target[:] = as_int8(spectrum_magnitudes(block) - usual, DESCRIPTOR_LENGTH)
    candidates.append(nearest_neighbours(descriptors, CANDIDATES))

    # Each pair becomes one integer, whatever its order, so that repeats can be dropped.
    codes = np.unique(np.concatenate([pairs.min(axis=1) * count + pairs.max(axis=1) for pairs in candidates]))
    pairs = np.stack(np.divmod(codes, count), axis=1)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def independent_details(patterns: np.ndarray) -> np.ndarray:
    """Estimate how many independent values each pattern holds: about 250 in a photo, and 70 in a digit.

    Smoothness lowers the number, and so does a plain background.

    A pattern is the fine detail of an image's thumbnail. The estimate is the area that has any detail, over the area
    within which pixels are correlated. The more values there are, the less likely a match is by chance.
    """
    floats = patterns.astype(np.float32) / PATTERN_LENGTH
    autocorrelation = np.fft.irfft2(np.abs(np.fft.rfft2(floats)) ** 2)
    pixels_per_detail = np.square(autocorrelation).sum(axis=(1, 2)).clip(1)
    energy = blurred(floats**2, CONTRAST_RADIUS)
    covered_pixels = energy.sum(axis=(1, 2)) ** 2 / np.square(energy).sum(axis=(1, 2)).clip(1e-20)
    return covered_pixels / pixels_per_detail


def match_scores(patterns: np.ndarray, details: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return how far each pair's likeness is beyond chance, roughly in standard deviations.

    Two patterns are correlated at their best shift, in each of the four ways to mirror one. Different objects of one
    make, such as lids or solar cells, are alike in their symmetric outline, and so match nearly as well mirrored. Only
    the margin of the best way over the next tells of the same object. It counts for more where there is more detail.

    Args:
        patterns: The fine detail of each image's thumbnail, of shape (N, SIDE, SIDE).
        details: The number of independent values in each pattern.
        pairs: Rows of two indices into those.
    """
    first = np.fft.rfft2(patterns[pairs[:, 0]].astype(np.float32) / PATTERN_LENGTH)
    second = np.fft.rfft2(patterns[pairs[:, 1]].astype(np.float32) / PATTERN_LENGTH)
    upside_down = np.roll(second[:, ::-1], 1, axis=1)
    shifts = np.arange(-MOST_SHIFT, MOST_SHIFT + 1)
    correlations = []
    # The second pattern as it is, mirrored both ways, upside down, and mirrored left to right.
    for mirrored in (second.conj(), second, upside_down.conj(), upside_down):
        by_row_shift = np.fft.ifft(first * mirrored, axis=1)[:, shifts]
        correlations.append(np.fft.irfft(by_row_shift, axis=2)[:, :, shifts].max(axis=(1, 2)))
    *_, runner_up, best = np.sort(correlations, axis=0)
    # A heuristic: the best correlation's lead, as a share of the room above the runner-up. 1.01 avoids dividing by 0.
    margin = (best - runner_up) / (1.01 - runner_up).clip(0.01)
    # Fisher's transformation of a correlation, over its standard error for that many values.
    return np.arctanh(margin.clip(0, 0.99)) * np.sqrt(details[pairs].min(axis=1))
