"""`DecoderHead`: a head of several convolutions, whose outputs have places in the image."""

from collections.abc import Sequence

import numpy as np

from tipe.graph import Graph
from tipe.network import Network
from tipe.tasks.head import Head, TrainedLayers


class DecoderHead(Head):
    """A head that is too deep for a ridge regression to stand in for. It trains together with its backbone."""

    probe = None

    def frozen_by_default(self, old: Network, new: Network) -> list[str]:
        """Return the parameters of a trained backbone that stay fixed if the user names none.

        `old` is the network that the run starts from, and `new` is the one that it trains. By default, none stay fixed.
        """
        return []

    def trained_layers(self, old: Network, new: Network, freeze: Sequence[str] | bool | None) -> TrainedLayers | None:
        """Return the pretrained parameters, which get a low learning rate, and the tensors that stay fixed.

        The old BatchNorm statistics always stay fixed, since few images would spoil them. The result is None if `old`
        has never been trained.

        Args:
            old: The network that the run starts from.
            new: The network to train, which shares the names of the tensors that it took from `old`.
            freeze: The names of the layers to keep fixed. True means every layer from `old`, except those that
                compute the classes' scores. If it is None, False or empty, `frozen_by_default` chooses.
        """
        if is_untrained(old.graph):
            return None
        parameters = [name for name in new.graph.names("parameter") if name in old.graph.tensors]
        statistics = [name for name in new.graph.names("statistic") if name in old.graph.tensors]
        if freeze is True:
            class_weights = {name for layer in self.class_layers(new.graph) for name in layer.inputs}
            frozen = [name for name in parameters if name not in class_weights]
        else:
            frozen = list(freeze) if freeze else self.frozen_by_default(old, new)
        return TrainedLayers(parameters, frozen + statistics)


def is_untrained(graph: Graph) -> bool:
    """Return whether BatchNorm's statistics are still 0 and 1, from which any training moves them."""
    statistics = [graph.array(name) for name in graph.names("statistic")]
    return bool(statistics) and all(np.isin(array, (0, 1)).all() for array in statistics)
