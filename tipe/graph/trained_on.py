"""A model's record of the images that it was trained on, by which no metric is ever taken on them."""

from dataclasses import dataclass

import numpy as np

LARGEST_CHECKSUM = 2**32 - 1
MOST_CHECKSUMS = 10**6  # which take half of a checkpoint's header
RECOGNISED_SHARE = 0.25  # of a set, from which it is the one that the model was trained on
ENOUGH_TO_TELL = 5  # images whose checksums an incomplete list would hold, to show that their set is new


@dataclass(frozen=True, eq=False)
class TrainedOn:
    """The sorted 32-bit `checksums` of a model's training images.

    The list is complete for checksums up to `known_up_to`. Above that, an image that is not listed may still have been
    trained on. A value of -1 thus means that nothing is known, as of an export.
    """

    checksums: np.ndarray
    known_up_to: int = LARGEST_CHECKSUM

    @property
    def is_complete(self) -> bool:
        """Whether every training image's checksum is listed. The list is complete only up to `known_up_to`."""
        return self.known_up_to == LARGEST_CHECKSUM

    @property
    def is_unknown(self) -> bool:
        """Whether nothing is known of the model's training images. A `known_up_to` of -1 is the marker for that."""
        return self.known_up_to < 0

    def with_more(self, hashes: np.ndarray) -> "TrainedOn":
        """Return the record after training on the images with those `hashes` too.

        `hashes` are the images' checksums. If there are too many in all, only the smallest are kept, and `known_up_to`
        falls to the value up to which the list is still complete.
        """
        checksums = np.union1d(self.checksums, hashes)
        if len(checksums) <= MOST_CHECKSUMS:
            return TrainedOn(checksums, self.known_up_to)
        return TrainedOn(checksums[:MOST_CHECKSUMS], min(self.known_up_to, int(checksums[MOST_CHECKSUMS - 1])))

    def joined(self, other: "TrainedOn") -> "TrainedOn":
        """Return the record of a model that holds the weights of both this one and the `other`."""
        return TrainedOn(self.checksums, min(self.known_up_to, other.known_up_to)).with_more(other.checksums)

    def lists(self, hashes: np.ndarray) -> np.ndarray:
        """Return whether the model is known to have been trained on each image, given their checksums as `hashes`."""
        return np.isin(hashes, self.checksums)

    def may_include(self, hashes: np.ndarray) -> np.ndarray:
        """Return whether the model may have been trained on each image of a set.

        `hashes` are the images' checksums. The model lists every training checksum up to the value `known_up_to`, so an
        image with a larger checksum may have been trained on without being listed. Checksums are in effect random, so
        the images with smaller ones are a random sample of the set. If there are at least ENOUGH_TO_TELL of those and
        no image is listed, the whole set is taken to be new.
        """
        is_listed = self.lists(hashes)
        is_decided = hashes.astype(np.int64) <= self.known_up_to
        if is_decided.sum() >= ENOUGH_TO_TELL and not is_listed.any():
            return is_listed
        return is_listed | ~is_decided

    def recognises(self, hashes: np.ndarray) -> bool:
        """Return whether these are the training images, perhaps after a clean-up, and not a set that shares a few.

        `hashes` are the checksums of a set's images. The shared images must be RECOGNISED_SHARE of the smaller set.
        """
        return bool(self.lists(hashes).sum() >= RECOGNISED_SHARE * max(1, min(len(self.checksums), len(hashes))))


NO_IMAGES = TrainedOn(np.zeros(0, np.uint32))
UNKNOWN_IMAGES = TrainedOn(np.zeros(0, np.uint32), known_up_to=-1)
