"""What the output of a network that gives images means, and how to run one on an image of any size."""

import contextlib
import functools
import math
from dataclasses import replace

import numpy as np

from tipe.errors import ShapeError
from tipe.graph import Shape
from tipe.graph.preparation import TILE, Preparation
from tipe.network import Images, Network, resizing
from tipe.tasks.predictor import Predictor
from tipe.tasks.tiling import blended_bands

LARGEST_TILE_SIDE = 512  # pixels. An image up to this size is run whole, and a larger one in tiles, to bound the memory


def scale_of(network: Network) -> int | None:
    """Return how many times as high and wide a network's output is as its NCHW input, if that is a whole number."""
    if len(network.input_shape) != 3 or len(network.output_shape) != 3 or network.layout != "NCHW":
        return None
    _, height, width = network.input_shape
    scale = network.output_shape[1] // height
    return scale if network.output_shape[1:] == (scale * height, scale * width) else None


class RestorationPredictor(Predictor):
    """A network whose output is an image, with pixels from 0 to 1."""

    def count_classes(self) -> int:
        """Return the number of values in the output, or refuse a network whose output is no image."""
        is_flat_input = self.shape == (math.prod(self.network.input_shape),)  # as an autoencoder's output may be
        if len(self.shape) != 3 and not is_flat_input:
            raise ShapeError(f"to restore images, a model must give (channels, height, width), not {self.shape}")
        return self.size

    @property
    def image_shape(self) -> Shape:
        """The (channels, height, width) of an output. A flat one has those of the input."""
        return self.shape if len(self.shape) == 3 else self.image_preparation().shape

    @staticmethod
    def preparation_of(network: Network) -> Preparation | None:
        """Return how an image becomes the input: at its own size, if the output's size follows from that."""
        preparation = network.preparation
        if not preparation:
            return None
        return replace(preparation, digit=False, resize=TILE if scale_of(network) else preparation.resize)

    @property
    def names(self) -> tuple[str, ...]:
        """No names, since the outputs are pixels."""
        return ()

    @property
    def convention(self) -> str:
        """A phrase on what the output holds, which exports carry for those who deploy them."""
        return "an image, whose pixels run from 0 to 1"

    def restored(self, image: np.ndarray) -> np.ndarray:
        """Return the output for one prepared CHW image, as CHW bytes."""
        scale = scale_of(self.network)
        if not scale:
            return as_bytes(
                self.network.first_output(1, Images.of(self.network, image[None]).read).reshape(self.image_shape)
            )
        _, height, width = image.shape
        network = self.network_for(min(height, LARGEST_TILE_SIDE), min(width, LARGEST_TILE_SIDE))
        result = np.empty((self.shape[0], scale * height, scale * width), np.uint8)
        bands = blended_bands(
            network, image, lambda rows: rows.reshape(-1, *network.output_shape), self.shape[0], scale
        )
        for rows, band in bands:
            result[:, rows] = as_bytes(band)
        return result

    @functools.cached_property
    def _resized_networks(self) -> dict[tuple[int, int], Network]:
        """The network for the last size of image, by that size."""
        return {}

    def network_for(self, height: int, width: int) -> Network:
        """Return the network for tiles of that size; or, if its layers do not allow that, for the size that it has."""
        if (height, width) not in self._resized_networks:
            network = self.network
            old = self.image_preparation()
            with contextlib.suppress(ShapeError):
                new = replace(old, height=height, width=width)
                resized = Network(resizing.resized(self.graph, network.shapes, old, new, network.blueprint))
                if scale_of(resized) == scale_of(network):
                    network = resized
            self._resized_networks.clear()
            self._resized_networks[height, width] = network
        return self._resized_networks[height, width]


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Return pixels from 0 to 1 as uint8. Any outside that range are clipped."""
    return (255 * pixels.clip(0, 1)).round().astype(np.uint8)
