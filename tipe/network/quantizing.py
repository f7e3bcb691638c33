"""From a graph of floats to one whose convolutions and dense layers sum in integers. docs/deploy.md has the method."""

import gc
import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tipe.engine import Engine
from tipe.engine.fusion import FIRST, Step, fuse
from tipe.engine.plan import Job
from tipe.errors import DataError
from tipe.graph import Graph, levels, needed_for
from tipe.network import Images, Network, familiarity
from tipe.ops import Builder
from tipe.ops.activation import Neg, Quantize, Relu
from tipe.ops.arithmetic import Mul
from tipe.ops.linear import Conv, Linear
from tipe.ops.movement import Mean, Reshape
from tipe.ops.pooling import MaxPool
from tipe.runtime.packing import folded

MAP, HEADROOM = 64, 1.1  # a channel of fewer pixels shows less of its range, so that is widened. Clipping only harmed
FLOORS = {"Relu": 0, "HardSwish": -3, "Gelu": -4, "Silu": -8}  # under which these functions hardly change
SPARED, MOST_SPARED = (2, 4, 8, 16), 0.05  # first layers that may stay in floats; and their share of the weights
RECENTRED = 128  # images
FAITHFUL, BETTER, TRIED = 0.07, 0.85, 48  # an error in the outputs that will do; one that is worth it; and images
DEEP = 64  # terms in a sum, from which a convolution's result is rounded, so that onnxruntime sums it in integers too


class Site(NamedTuple):
    """A tensor whose channels lie along its first axis, or else along its last."""

    name: str
    channels: int
    is_first: bool


class Grid(NamedTuple):
    """A value times its channel's gain is rounded to one of 256 whole numbers, from `-zero` on."""

    gains: np.ndarray
    zero: int

    @classmethod
    def over(cls, lows: np.ndarray, highs: np.ndarray) -> "Grid":
        """With the zero that wastes least of the channels' ranges."""
        lows, highs = np.minimum(lows, 0), np.maximum(highs, 0)
        zeros, is_used = np.arange(256)[:, None], highs - lows > 1e-20
        steps = np.maximum(highs / (255 - zeros).clip(1e-3), -lows / zeros.clip(1e-3))
        zero = int(np.square(steps[:, is_used] / (highs - lows)[is_used]).sum(axis=1).argmin())
        usual = np.median(steps[zero, is_used]) if is_used.any() else 1
        return cls((1 / np.where(is_used, steps[zero], usual)).astype(np.float32), zero)

    def applied(self, builder: Builder, x: str, name: str, is_first: bool) -> str:
        gains = builder.store(f"{name}.gains", self.gains.reshape(-1, 1, 1) if is_first else self.gains, "constant")
        return builder.add(Quantize(self.zero), builder.add(Mul(), x, gains, name=f"{name}.gain"), name=f"{name}.bytes")


def balanced(weight: np.ndarray) -> np.ndarray:
    """The nearest multiples, but with each filter's errors made to cancel, as neighbouring pixels are much alike."""
    whole = levels.multiples(weight).reshape(*weight.shape[:2], -1)
    errors = np.nan_to_num(weight / levels.scales_of(weight).clip(1e-30)).reshape(whole.shape) - whole
    errors = np.where(np.abs(whole) < levels.LARGEST, errors, 0)
    missing = np.rint(errors.sum(axis=2, keepdims=True))
    ranks = np.argsort(np.argsort(-np.sign(missing) * errors, kind="stable"), kind="stable")
    return (whole + np.sign(missing) * (ranks < np.abs(missing))).reshape(weight.shape)


class Reductions:
    """Figures of each channel in each image. The engine reduces the tensors, so that none is kept."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.builder = graph, Builder.of(graph)

    def plane(self, site: Site) -> str:
        """As a picture whose first or last axis is the channels."""
        shape = self.builder.shapes[site.name]
        rest = math.prod(shape) // site.channels
        wanted = (site.channels, rest, 1) if site.is_first else (1, rest, site.channels)
        return self.builder.add(Reshape(wanted), site.name, name="plane")

    def extremes(self, site: Site) -> list[str]:
        """The highest, and minus the lowest."""
        x = self.plane(site)
        pool = MaxPool((self.builder.shapes[x][1], 1), (1, 1))
        return [self.builder.add(pool, y, name="most") for y in (x, self.builder.add(Neg(), x, name="minus"))]

    def means(self, site: Site, grid: Grid) -> list[str]:
        """Before and after rounding."""
        x = self.plane(site)
        return [
            self.builder.add(Mean((1,)), y, name="mean") for y in (x, grid.applied(self.builder, x, x, site.is_first))
        ]

    def taken(self, names: dict[Site, list[str]], images: Images) -> dict[Site, np.ndarray]:
        """By name, image and channel."""
        outputs = tuple(name for pair in names.values() for name in pair)
        places = {node.outputs[0]: place for place, node in enumerate(self.graph.nodes)}
        for node in self.builder.nodes[len(self.graph.nodes) :]:  # each runs as soon as its tensor is there
            places[node.outputs[0]] = places.get(node.inputs[0], -1)
        self.builder.nodes.sort(key=lambda node: places[node.outputs[0]])
        engine = Engine(self.builder.finish(outputs, batched=self.graph.batched))
        sweep = engine.sweep(Job(outputs), range(len(images)), images.read)
        chunks = [[output.reshape(len(output), -1).copy() for output in plan.outputs] for _, plan in sweep]
        arrays = dict(zip(outputs, map(np.concatenate, zip(*chunks, strict=True)), strict=True))
        found = {site: np.array([arrays[name] for name in pair], np.float64) for site, pair in names.items()}
        if broken := [site.name for site, figures in found.items() if not np.isfinite(figures).all()]:
            raise DataError(f"{broken[0]!r} is NaN or infinite on the calibration images")
        return found


class Quantizer:
    """Each layer's input has a gain for each channel, which its weights take back before they are rounded."""

    def __init__(self, network: Network, spared: int = 0) -> None:
        graph, self.shapes = network.graph, network.shapes
        self.graph, self.steps = graph, fuse(graph, self.shapes, FIRST, graph.outputs)
        self.makers = {step.output: step for step in self.steps}
        self.readers = Counter([name for step in self.steps for name in step.reads] + list(graph.outputs))
        self.layers = {step.output: step for step in list(filter(self.is_eligible, self.steps))[spared:]}
        self.inputs = {name: self.input_of(step) for name, step in self.layers.items()}  # and where it is rounded
        self.results = {}  # of the layers that round their own
        absorbed = {self.scaled_by(source) for _, source in self.inputs.values()}
        inner = {node.name for node in needed_for(graph.nodes, [step.inputs[0] for step in self.layers.values()])}
        self.last = [step for step in self.layers.values() if step.name not in inner]
        for name, step in self.layers.items():
            shape, depth = self.shapes[name], math.prod(self.shapes[step.inputs[1]][1:])
            is_heavy = isinstance(step.op, Conv) and depth >= DEEP and shape[1:] != (1, 1)
            if is_heavy and step.name in inner and name not in absorbed:
                self.results[name] = Site(name, shape[0], True)

    def is_eligible(self, step: Step) -> bool:
        if not isinstance(step.op, Linear) or step.inputs[0] in self.graph.tensors:
            return False
        is_plain = not isinstance(step.op, Conv) or len(self.shapes[step.output]) == 3
        return is_plain and math.prod(self.shapes[step.inputs[1]][1:]) <= levels.MOST_TERMS

    def input_of(self, layer: Step) -> tuple[Site, Site]:
        """Rounding commutes with max pools and with flattening, so it comes before them, and they move bytes."""
        x = source = layer.inputs[0]
        is_first = isinstance(layer.op, Conv)
        while (step := self.makers.get(source)) and self.readers[source] == self.readers[step.inputs[0]] == 1:
            before, after = self.shapes[step.inputs[0]], self.shapes[source]
            is_kept = isinstance(step.op, Reshape) and (before == after or (len(before), len(after)) == (3, 1))
            if not (
                is_kept or (isinstance(step.op, MaxPool) and len(after) == 3 and (is_first or len(self.shapes[x]) == 1))
            ):
                break
            source, is_first = step.inputs[0], is_first or len(before) > len(after)
        channels = self.shapes[source][0 if is_first else -1]
        return Site(x, channels, is_first), Site(source, channels, is_first)

    def scaled_by(self, site: Site) -> str | None:
        """The output of the layer that can take a tensor's gains into its weights: no more than a ReLU lies between."""
        name = site.name
        if (step := self.makers.get(name)) and step.op == Relu() and self.readers[name] == 1:
            name = step.inputs[0]
        layer = self.layers.get(name)
        return name if layer and self.readers[name] == 1 and isinstance(layer.op, Conv) == site.is_first else None

    def measure(self, images: Images) -> tuple[dict[Site, Grid], dict[Site, np.ndarray]]:
        """Each site's grid; and each input's mean, before and after it is rounded."""
        inputs, reductions, grids = dict.fromkeys(site for site, _ in self.inputs.values()), Reductions(self.graph), {}
        sites = {site: reductions.extremes(site) for site in [*inputs, *self.results.values()]}
        for site, figures in reductions.taken(sites, images).items():
            highs, lows = figures.max(axis=1) * (
                1 if math.prod(self.shapes[site.name]) >= MAP * site.channels else HEADROOM
            )
            floor = min(FLOORS.get(step.op.kind, -np.inf) for step in self.steps if site.name in step.inputs)
            grids[site] = Grid.over(np.maximum(-lows, floor), highs)
        gc.collect()  # the first pass's arena
        reductions = Reductions(self.graph)
        means = reductions.taken({site: reductions.means(site, grids[site]) for site in inputs}, images)
        return grids, {site: figures.mean(axis=1) for site, figures in means.items()}

    def rounded(self, step: Step, gains: np.ndarray, means: np.ndarray, outer: np.ndarray | float) -> list[np.ndarray]:
        """A weight and a bias for inputs with those `gains`, and outputs times `outer`. The mean output is kept."""
        weight, bias = folded(self.graph, step)
        groups, outer = getattr(step.op, "groups", 1), np.reshape(outer, (-1, 1, 1, 1))

        def by_input(values: np.ndarray) -> np.ndarray:
            each = values.repeat(weight.shape[1] * groups // len(values)).reshape(groups, -1, 1, 1)
            return each.repeat(len(weight) // groups, axis=0).astype(np.float32)

        mean = ((weight * by_input(means[0])).sum(axis=(1, 2, 3), dtype=np.float64) + bias) * outer.ravel()
        weight = (weight * outer / by_input(gains)).astype(np.float32)
        scales = levels.scales_of(weight)
        scales[np.abs(mean) >= scales.ravel() * levels.LARGEST_PART / 2] = (
            0  # beside such a bias they count for nothing
        )
        weight = balanced(weight) * scales
        bias = mean - (weight * by_input(means[1])).sum(axis=(1, 2, 3), dtype=np.float64)
        whole = levels.integers(weight, bias)
        return [weight.reshape(self.shapes[step.inputs[1]]), whole.bias * whole.scales]

    def quantized(self, grids: dict[Site, Grid], means: dict[Site, np.ndarray]) -> Graph:
        graph, builder = self.graph, Builder()
        sources = {source: grids[site] for site, source in self.inputs.values()}
        absorbed = {name: source for source in sources if (name := self.scaled_by(source))}
        names = {name: builder.input(name, shape) for name, shape in graph.inputs.items()}
        builder.copy_tensors(graph)
        replaced = Counter(name for step in self.layers.values() for name in step.inputs[1:])
        in_bytes: dict[Site, str] = {}

        def taken(name: str, source: Site) -> str:
            """The tensor, rounded if it is the `source`."""
            if name != source.name:
                return names.get(name, name)
            if source not in in_bytes and source in absorbed.values():
                in_bytes[source] = builder.add(Quantize(sources[source].zero), names[name], name=f"{name}.bytes")
            elif source not in in_bytes:
                in_bytes[source] = sources[source].applied(builder, names[name], name, source.is_first)
            return in_bytes[source]

        def stored(name: str, array: np.ndarray) -> str:
            """Under its old name, unless that is shared."""
            if replaced[name] != 1 or self.readers[name] != 1:
                return builder.store(name, array, "parameter")
            builder.arrays[name] = array
            return name

        early = {source.name: source for site, source in self.inputs.values() if site.name != source.name}
        for step in self.steps:
            x, name = step.inputs[0], step.output
            inputs = [names.get(name, name) for name in step.inputs]
            if name in self.layers:
                (site, source), own = self.inputs[name], grids.get(self.results.get(name))  # type: ignore[arg-type]
                outer = own.gains if own else sources[absorbed[name]].gains if name in absorbed else 1
                titles = (*step.inputs[1:], f"{step.name}.bias")
                weights = map(stored, titles, self.rounded(step, grids[site].gains, means[site], outer))
                names[name] = y = builder.add(step.op, taken(x, source), *weights, name=step.name, output=name)
                if own:
                    steps = builder.store(f"{step.name}.steps", 1 / own.gains.reshape(-1, 1, 1), "constant")
                    y = builder.add(Quantize(own.zero), y, name=f"{step.name}.bytes")
                    names[name] = builder.add(Mul(), y, steps, name=f"{step.name}.step")
            elif x in absorbed and step.op == Relu():  # which the rounding does, as its zero is 0
                names[name] = inputs[0]
            else:
                inputs[0] = taken(x, early[x]) if x in early else inputs[0]
                names[name] = builder.add(step.op, *inputs, name=step.name, output=name)
                if step.norm:
                    names[name] = builder.add(step.norm.op, names[name], *step.norm.inputs[1:], name=step.norm.name)
        return builder.finish([names[name] for name in graph.outputs], **graph.details)


def recentre(graph: Graph, network: Network, layers: list[Step], images: Images) -> None:
    """Curves turn rounding's noise into a shift, which would favour some classes. The last layers take it back."""
    nodes, count = {node.name: node for node in graph.nodes}, min(RECENTRED, len(images))
    names = tuple(nodes[step.name].outputs[0] for step in layers)
    ours, theirs = Network(graph).outputs(names, count, images.read), [step.output for step in layers]
    for step, found, expected in zip(layers, ours, network.outputs(tuple(theirs), count, images.read), strict=True):
        weight, bias = levels.weight_and_bias(graph, nodes[step.name])
        errors = np.moveaxis(expected - found, 1 if isinstance(step.op, Conv) else -1, 0).reshape(len(bias), -1)
        whole = levels.integers(weight, bias + errors.mean(axis=1))
        bias[...] = whole.bias * whole.scales


def quantized(network: Network, images: Images) -> Graph:
    """Calibrated on the `images`. The first layers of some networks need floats, and cost little as such."""
    quantizer = Quantizer(network)
    if not quantizer.layers:
        return network.graph
    grids, means = quantizer.measure(images)
    gc.collect()  # the second pass's arena
    sizes = np.cumsum([math.prod(network.shapes[step.inputs[1]]) for step in quantizer.layers.values()])
    count = min(TRIED, len(images))
    expected = network.outputs(network.graph.raw_outputs[:1], count, images.read)[0]

    def tried(spared: int) -> tuple[Graph, float]:
        graph = Quantizer(network, spared).quantized(grids, means)
        errors = Network(graph).outputs(graph.raw_outputs[:1], count, images.read)[0] - expected
        return graph, math.sqrt(np.square(errors).mean() / (expected.var(axis=0).mean() + 1e-30))

    graph, error = tried(0)
    for spared in SPARED:
        if error > FAITHFUL and sizes[:spared][-1] < MOST_SPARED * sizes[-1]:
            other, less = tried(spared)
            graph, error = (other, less) if less < BETTER * error else (graph, error)
    recentre(graph, network, quantizer.last, images)
    if found := familiarity.familiarity_of(network):  # it now gets its features in steps
        name, old = found
        for site in (site for site in means if site.name == name):
            gains = grids[site].gains.repeat(len(old.mean) // site.channels)
            stored = old._replace(mean=old.mean * gains, gain=old.gain / gains).stored()
            graph.card = replace(graph.card, familiarity=stored)
    return graph
