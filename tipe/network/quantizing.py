"""Post-training quantisation: turns a float graph into one whose convolutions and dense layers sum in integers.

docs/quantization.md has the method. The result still holds floats, but those that enter an integer layer are whole
numbers, and its weights are whole multiples of a scale. The runtime and the exporters recognise that, and store bytes.

A *site* is an activation that is rounded to 256 levels. Its *grid* says how: a *gain* (1 / scale) for each channel, and
one zero point. A layer's weights are divided by its input's gains, which undoes them.
A *step* is a node of the graph, with any BatchNorm after it fused in.
"""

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
from tipe.graph import Graph, levels, nodes_needed_for
from tipe.network import Images, Network, familiarity
from tipe.ops import Builder
from tipe.ops.activation import Neg, Quantize, Relu
from tipe.ops.arithmetic import Mul
from tipe.ops.linear import Conv, Linear
from tipe.ops.movement import Mean, Reshape
from tipe.ops.pooling import MaxPool
from tipe.runtime.packing import folded

# A channel with fewer pixels than this shows less of its range in calibration, so its range is widened.
# No range is narrowed: clipping only did harm.
FEW_PIXELS = 64
FEW_PIXELS_HEADROOM = 1.1
# Below these inputs the activation functions hardly change, so no levels are spent there.
ACTIVATION_FLOORS = {"Relu": 0, "HardSwish": -3, "Gelu": -4, "Silu": -8}

FLOAT_LAYER_COUNTS = (2, 4, 8, 16)  # how many of the first layers may be left in floats
MOST_FLOAT_WEIGHT_SHARE = 0.05  # of all the weights, that those layers may hold
ACCEPTABLE_ERROR = 0.07  # the outputs' relative error, up to which no more layers are left in floats
WORTHWHILE_ERROR_RATIO = 0.85  # more float layers must bring the error below this share of what it was
ERROR_IMAGES = 48  # on which that error is measured
BIAS_CORRECTION_IMAGES = 128
# From this many terms in each sum, a convolution's output is rounded too, so that onnxruntime also sums it in integers.
FEWEST_TERMS_TO_ROUND_OUTPUT = 64


class Site(NamedTuple):
    """An activation that is rounded to 256 levels, with a gain for each channel.

    Attributes:
        name: The tensor's name.
        channels: The number of its channels.
        channels_first: True if the channels lie along a sample's first axis, and False if along its last.
    """

    name: str
    channels: int
    channels_first: bool


class Grid(NamedTuple):
    """The quantisation parameters of one activation.

    A value is multiplied by its channel's gain, and rounded to a whole number from `-zero` to `255 - zero`.
    """

    gains: np.ndarray
    zero: int

    @classmethod
    def covering(cls, lows: np.ndarray, highs: np.ndarray) -> "Grid":
        """Return the grid that covers each channel's range from its low to its high, and 0.

        A grid is the parameters of 8-bit quantisation: a gain (1 / step size) for each channel, and a zero point, which
        is the byte that stands for 0.
        All channels share one zero point. Each of the 256 is tried, and the one that wastes least of their ranges wins.
        A channel that is always 0 gets the others' median step size.
        """
        lows = np.minimum(lows, 0)
        highs = np.maximum(highs, 0)
        ranges = highs - lows
        is_used = ranges > 1e-20
        zeros = np.arange(256)[:, None]
        step_sizes = np.maximum(highs / (255 - zeros).clip(1e-3), -lows / zeros.clip(1e-3))  # (zero points, channels)
        coarseness = np.square(step_sizes[:, is_used] / ranges[is_used]).sum(axis=1)
        zero = int(coarseness.argmin())
        median_step_size = np.median(step_sizes[zero, is_used]) if is_used.any() else 1
        gains = 1 / np.where(is_used, step_sizes[zero], median_step_size)
        return cls(gains.astype(np.float32), zero)

    def add_rounding(self, builder: Builder, x: str, prefix: str, channels_first: bool) -> str:
        """Add nodes that multiply the tensor `x` by the gains and round it, and return the name of the result.

        The gains are 1 / step size for each channel. The result holds whole numbers from `-zero` to `255 - zero`.
        The names of the new nodes start with `prefix`. `channels_first` says whether `x` is CHW, or has its channels
        along its last axis.
        """
        gains = self.gains.reshape(-1, 1, 1) if channels_first else self.gains
        scaled = builder.add(Mul(), x, builder.store(f"{prefix}.gains", gains, "constant"), name=f"{prefix}.gain")
        return builder.add(Quantize(self.zero), scaled, name=f"{prefix}.bytes")


def balanced_multiples(weight: np.ndarray) -> np.ndarray:
    """Return a 4-D weight as whole multiples of each output's scale, rounded so that each kernel's errors cancel.

    Neighbouring pixels are much alike, so what matters most is the sum of the errors over one 2-D kernel. Every value
    goes to its nearest multiple. If a kernel's sum is then n too low, its n values that lost most are raised by 1,
    and likewise if it is too high.
    The weight is (outputs, inputs, height, width). An output's scale is its largest absolute weight / `levels.LARGEST`.
    """
    nearest = levels.multiples(weight).reshape(*weight.shape[:2], -1)
    exact = np.nan_to_num(weight / levels.scales_of(weight).clip(1e-30)).reshape(nearest.shape)
    errors = np.where(np.abs(nearest) < levels.LARGEST, exact - nearest, 0)  # the largest values set the scale
    shortfall = np.rint(errors.sum(axis=2, keepdims=True))
    direction = np.sign(shortfall)
    # Each value's rank in its kernel, with 0 for the one that was rounded furthest against `direction`.
    ranks = np.argsort(np.argsort(-direction * errors, kind="stable"), kind="stable")
    is_moved = ranks < np.abs(shortfall)
    return (nearest + direction * is_moved).reshape(weight.shape)


class ChannelStatistics:
    """A copy of a graph, to which nodes are added that compute statistics of each channel of its activations.

    The engine does the reductions itself, so that no whole activation has to be kept.
    """

    def __init__(self, graph: Graph) -> None:
        """Start a copy of `graph` in a builder, to which nodes for the statistics can be added."""
        self.graph = graph
        self.builder = Builder.of(graph)

    def add_merged_pixels(self, site: Site) -> str:
        """Add a reshape of a site to (channels, pixels, 1) or (1, pixels, channels), and return its output's name.

        A site is an activation that is to be quantised. Whether its channels come first or last, its pixels then lie
        along axis 1, so that one reduction gives a value for each channel.
        """
        pixel_count = math.prod(self.builder.shapes[site.name]) // site.channels
        shape = (site.channels, pixel_count, 1) if site.channels_first else (1, pixel_count, site.channels)
        return self.builder.add(Reshape(shape), site.name, name="plane")

    def add_extremes(self, site: Site) -> list[str]:
        """Add nodes for each channel's maximum, and for its minimum negated. Return the two outputs' names.

        `site` is an activation that is to be quantised. The minimum is negated so that a max pool over all the pixels
        can find it.
        """
        x = self.add_merged_pixels(site)
        negated = self.builder.add(Neg(), x, name="minus")
        pixel_count = self.builder.shapes[x][1]
        pool = MaxPool((pixel_count, 1), (1, 1))
        return [self.builder.add(pool, tensor, name="most") for tensor in (x, negated)]

    def add_means(self, site: Site, grid: Grid) -> list[str]:
        """Add nodes for each channel's mean, as it is and once scaled and rounded. Return the two outputs' names.

        `site` is an activation that is to be quantised, and `grid` has its gains and zero point. The two means show the
        rounding's mean error, which the next layer's bias makes up for.
        """
        x = self.add_merged_pixels(site)
        rounded = grid.add_rounding(self.builder, x, x, site.channels_first)  # `x` also prefixes the new names
        return [self.builder.add(Mean((1,)), tensor, name="mean") for tensor in (x, rounded)]

    def compute(self, names_by_site: dict[Site, list[str]], images: Images) -> dict[Site, np.ndarray]:
        """Run the graph on the `images`, and return each site's statistics as an array of (names, images, channels).

        Args:
            names_by_site: For each site, an activation that is to be quantised, the names of the tensors that hold its
                statistics. `add_extremes` or `add_means` returned them.
            images: The calibration images.

        Raises:
            DataError: If a statistic is NaN or infinite.
        """
        outputs = tuple(name for names in names_by_site.values() for name in names)
        self._schedule_early()
        engine = Engine(self.builder.finish(outputs, batched=self.graph.batched))
        batches: dict[str, list[np.ndarray]] = {name: [] for name in outputs}
        for _, plan in engine.sweep(Job(outputs), range(len(images)), images.read):
            for name, output in zip(outputs, plan.outputs, strict=True):
                batches[name].append(output.reshape(len(output), -1).copy())
        statistics = {}
        for site, names in names_by_site.items():
            statistics[site] = np.array([np.concatenate(batches[name]) for name in names], np.float64)
            if not np.isfinite(statistics[site]).all():
                raise DataError(f"{site.name!r} is NaN or infinite on the calibration images")
        return statistics

    def _schedule_early(self) -> None:
        """Move each added node to just after the node that makes its input, so that the input can soon be freed."""
        positions = {node.outputs[0]: position for position, node in enumerate(self.graph.nodes)}
        for node in self.builder.nodes[len(self.graph.nodes) :]:  # the added nodes follow the graph's own
            positions[node.outputs[0]] = positions.get(node.inputs[0], -1)
        self.builder.nodes.sort(key=lambda node: positions[node.outputs[0]])  # stable, so ties keep their order


class LayerInput(NamedTuple):
    """The input of an integer layer: the `site` that it reads, and the `source` at which the rounding is done.

    The two are the same, unless max pools or reshapes lie between them.
    """

    site: Site
    source: Site


class CalibrationResult(NamedTuple):
    """What the calibration images show about a network's activations.

    Attributes:
        grids: The grid of each site.
        means: For each layer's input, an array of (2, channels): its mean as it is, and once scaled and rounded.
    """

    grids: dict[Site, Grid]
    means: dict[Site, np.ndarray]


class QuantizationPlan:
    """The choice of which layers of a network sum in integers, and of where their inputs and outputs are rounded.

    Args:
        network: The float network.
        float_layer_count: How many of the first eligible layers are left in floats.

    Attributes:
        steps: The graph's nodes in running order, with BatchNorms fused in.
        producers: The step that makes each tensor.
        reader_counts: How many times each tensor is read. Being an output counts as once.
        layers: The integer layers, by the names of their outputs.
        layer_inputs: The input of each integer layer, by the same names.
        rounded_outputs: The sites of the layers that round their own outputs, by the same names.
        last_layers: The integer layers that feed no other integer layer.
    """

    def __init__(self, network: Network, float_layer_count: int = 0) -> None:
        """Choose which layers of a float `network` sum in integers, and where their inputs and outputs are rounded.

        All the eligible convolutions and dense layers do, except for the first `float_layer_count`. A step is a node
        with any BatchNorm after it fused in, and its first input is its data.
        """
        self.graph = network.graph
        self.shapes = network.shapes
        # The rules in FIRST only fold in BatchNorms, and make one op of a SiLU or a HardSwish that is written as two.
        self.steps = fuse(self.graph, self.shapes, FIRST, self.graph.outputs)
        self.producers = {step.output: step for step in self.steps}
        self.reader_counts = Counter([name for step in self.steps for name in step.reads] + list(self.graph.outputs))
        eligible = [step for step in self.steps if self.is_eligible(step)]
        self.layers = {step.output: step for step in eligible[float_layer_count:]}
        # For each layer: the activation that it reads, and the earliest tensor (source) at which that can be rounded.
        self.layer_inputs = {name: self.input_of(step) for name, step in self.layers.items()}

        # The last layers feed no other integer layer. `correct_biases` adjusts their biases afterwards.
        input_names = [step.inputs[0] for step in self.layers.values()]
        feeding_nodes = {node.name for node in nodes_needed_for(self.graph.nodes, input_names)}
        self.last_layers = [step for step in self.layers.values() if step.name not in feeding_nodes]

        # A large convolution that feeds other integer layers also rounds its output, since onnxruntime only then sums
        # it in integers. An absorbing layer needs no such rounding: its weights already scale its output for the
        # next layer, whose input is rounded right after it.
        absorbing_layers = {self.layer_absorbing_gains(source) for _, source in self.layer_inputs.values()}
        self.rounded_outputs: dict[str, Site] = {}
        for name, step in self.layers.items():
            shape = self.shapes[name]
            has_long_sums = self.terms_per_sum(step) >= FEWEST_TERMS_TO_ROUND_OUTPUT
            is_heavy_conv = isinstance(step.op, Conv) and has_long_sums and shape[1:] != (1, 1)
            if is_heavy_conv and step.name in feeding_nodes and name not in absorbing_layers:
                self.rounded_outputs[name] = Site(name, shape[0], channels_first=True)

    def terms_per_sum(self, layer: Step) -> int:
        """Return how many products a convolution or a dense layer adds up for each output value: its fan-in."""
        weight_shape = self.shapes[layer.inputs[1]]  # (outputs, inputs per group, *kernel)
        return math.prod(weight_shape[1:])

    def is_eligible(self, step: Step) -> bool:
        """Return True if a step can sum in integers.

        A step is a node of the graph. It must be a dense layer or a convolution with a CHW output. Its input must be an
        activation, not a stored tensor, and its sums must be short enough to fit in 32 bits.
        """
        if not isinstance(step.op, Linear) or step.inputs[0] in self.graph.tensors:  # `Conv` is a `Linear` too
            return False
        if isinstance(step.op, Conv) and len(self.shapes[step.output]) != 3:
            return False
        return self.terms_per_sum(step) <= levels.MOST_TERMS

    def input_of(self, layer: Step) -> LayerInput:
        """Return the activation that a layer reads, and the earliest tensor at which that can be rounded.

        Rounding commutes with max pooling and with flattening. So it is done before them, and they only move bytes.
        The search goes back only through tensors that nothing else reads.
        Each of the two results is a tensor's name, with the number and the position of the channels, which each get a
        scale of their own.
        """
        input_name = layer.inputs[0]
        input_is_vector = len(self.shapes[input_name]) == 1
        source = input_name
        channels_first = isinstance(layer.op, Conv)
        while source in self.producers:
            step = self.producers[source]
            earlier = step.inputs[0]
            if self.reader_counts[source] != 1 or self.reader_counts[earlier] != 1:
                break
            shape_in = self.shapes[earlier]
            shape_out = self.shapes[source]
            flattens = len(shape_in) == 3 and len(shape_out) == 1
            is_simple_reshape = isinstance(step.op, Reshape) and (shape_in == shape_out or flattens)
            # Rounding can move ahead of a pool only if all the values in a window share a scale. They do not for a
            # dense layer that reads a CHW tensor unflattened, since its channels lie along the last axis, the width.
            pools_within_channels = (
                isinstance(step.op, MaxPool) and len(shape_out) == 3 and (channels_first or input_is_vector)
            )
            if not (is_simple_reshape or pools_within_channels):
                break
            source = earlier
            channels_first = channels_first or flattens
        channels = self.shapes[source][0 if channels_first else -1]
        return LayerInput(Site(input_name, channels, channels_first), Site(source, channels, channels_first))

    def layer_absorbing_gains(self, site: Site) -> str | None:
        """Return the output name of the integer layer whose weights can apply a site's gains, or None.

        A site is an activation that is multiplied by a gain for each channel, and then rounded to 8 bits. Folding the
        gains into the weights saves that multiplication. The layer must make the site's tensor, with at most a ReLU in
        between. Nothing else may read its output, and its channels must lie along the same axis.
        """
        name = site.name
        producer = self.producers.get(name)
        if producer and producer.op == Relu() and self.reader_counts[name] == 1:
            name = producer.inputs[0]
        layer = self.layers.get(name)
        if layer and self.reader_counts[name] == 1 and isinstance(layer.op, Conv) == site.channels_first:
            return name
        return None

    def calibrate(self, images: Images) -> CalibrationResult:
        """Run the float network twice over the `images`: to choose each site's grid, then to measure the means.

        A site is an activation that is rounded to 8 bits, and its grid is its gains (1 / step size) and zero point. The
        means are those of each channel of a layer's input, before and after rounding, for correcting the layer's bias.
        """
        input_sites = list(dict.fromkeys(site for site, _ in self.layer_inputs.values()))
        statistics = ChannelStatistics(self.graph)
        names = {site: statistics.add_extremes(site) for site in [*input_sites, *self.rounded_outputs.values()]}
        grids = {site: self.grid_for(site, extremes) for site, extremes in statistics.compute(names, images).items()}
        gc.collect()  # frees the first pass's memory arena

        statistics = ChannelStatistics(self.graph)
        names = {site: statistics.add_means(site, grids[site]) for site in input_sites}
        means = {site: by_image.mean(axis=1) for site, by_image in statistics.compute(names, images).items()}
        return CalibrationResult(grids, means)

    def grid_for(self, site: Site, extremes: np.ndarray) -> Grid:
        """Return the grid for a site, from `extremes` of (2, images, channels): its maxima, and its minima negated.

        A site is an activation that is rounded to 8 bits, and its grid is its gains (1 / step size) and zero point.
        As a heuristic, the range is widened if a channel has few pixels, since calibration then sees few of its values.
        The range leaves out low values that every op that reads the site ignores, as a ReLU ignores negative ones.
        """
        has_few_pixels = math.prod(self.shapes[site.name]) < FEW_PIXELS * site.channels
        headroom = FEW_PIXELS_HEADROOM if has_few_pixels else 1
        highs, negated_lows = extremes.max(axis=1) * headroom
        readers = [step for step in self.steps if site.name in step.inputs]
        floor = min(ACTIVATION_FLOORS.get(step.op.kind, -np.inf) for step in readers)
        return Grid.covering(np.maximum(-negated_lows, floor), highs)


def rounded_weight_and_bias(
    graph: Graph, layer: Step, input_gains: np.ndarray, input_means: np.ndarray, output_gains: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a layer's quantised weight and bias, as floats that are whole multiples of each output's scale.

    Any BatchNorm is folded in. The bias makes up for the mean rounding error, so each output keeps its mean.

    Args:
        graph: The float graph.
        layer: A convolution or a dense layer of that graph.
        input_gains: What each input channel is multiplied by before it is rounded. The weight undoes this.
        input_means: An array of (2, channels): the input's mean as it is, and once scaled and rounded.
        output_gains: What each output channel is to be multiplied by, or 1.
    """
    weight, bias = folded(graph, layer)
    output_count, inputs_per_group = weight.shape[:2]
    groups = getattr(layer.op, "groups", 1)
    output_gains = np.reshape(output_gains, (-1, 1, 1, 1))

    def aligned_with_weight(channel_values: np.ndarray) -> np.ndarray:
        """Return a value for each input channel as (outputs, inputs of the group, 1, 1), to multiply a weight by."""
        inputs_per_channel = inputs_per_group * groups // len(channel_values)  # above 1 after a Flatten
        by_group = channel_values.repeat(inputs_per_channel).reshape(groups, -1, 1, 1)
        return by_group.repeat(output_count // groups, axis=0).astype(np.float32)

    float_mean, rounded_mean = input_means
    mean_sum = (weight * aligned_with_weight(float_mean)).sum(axis=(1, 2, 3), dtype=np.float64)
    mean_output = (mean_sum + bias) * output_gains.ravel()

    weight = (weight * output_gains / aligned_with_weight(input_gains)).astype(np.float32)
    scales = levels.scales_of(weight)
    # An output's scale is the step size of its int8 weights, and its bias is stored as a whole number of such steps.
    # If the weights are tiny, that number comes near LARGEST_PART, the most that the 32-bit sum has room for.
    is_dwarfed_by_bias = np.abs(mean_output) >= scales.ravel() * levels.LARGEST_PART / 2
    scales[is_dwarfed_by_bias] = 0  # beside such a bias, an output's weights count for nothing
    weight = balanced_multiples(weight) * scales

    bias = mean_output - (weight * aligned_with_weight(rounded_mean)).sum(axis=(1, 2, 3), dtype=np.float64)
    integers = levels.integers(weight, bias)
    # The weight gets its stored shape back, since a dense layer's was treated as that of a 1x1 convolution.
    return weight.reshape(graph.tensors[layer.inputs[1]].shape), integers.bias * integers.scales


class QuantizedGraphBuilder:
    """A builder that copies a float graph step by step, and quantises the layers that a plan has chosen.

    Attributes:
        source_grids: The grid of each tensor at which a layer's input is rounded.
        absorbed_sources: For each layer whose weights apply a later tensor's gains, by output name: that tensor.
        early_sources: The tensors that are rounded ahead of a max pool or a reshape, by their names.
        weight_use_counts: How many integer layers use each stored weight or bias.
        new_names: What each activation of the float graph is called in the new one.
        rounded_names: The name of each source's rounded version, once that has been added.
    """

    def __init__(self, plan: QuantizationPlan, calibration: CalibrationResult) -> None:
        """Start a new graph with the float graph's inputs and weights, and work out how each layer's input is rounded.

        `plan` says which layers sum in integers. For each, it has the tensor that the layer reads (the site), and the
        one at which that is rounded (the source), which may lie before a max pool or a reshape. `calibration` has each
        site's grid: a gain for each channel, by which it is multiplied before rounding, and a zero point.
        """
        self.plan = plan
        self.calibration = calibration
        self.source_grids: dict[Site, Grid] = {}
        self.absorbed_sources: dict[str, Site] = {}  # by the layer whose weights apply the source's gains
        self.early_sources: dict[str, Site] = {}  # those that lie before a max pool or a reshape
        for site, source in plan.layer_inputs.values():
            self.source_grids[source] = calibration.grids[site]
            absorbing_layer = plan.layer_absorbing_gains(source)
            if absorbing_layer:
                self.absorbed_sources[absorbing_layer] = source
            if site.name != source.name:
                self.early_sources[source.name] = source
        # A weight or bias that several layers share cannot be replaced by one layer's quantised version.
        self.weight_use_counts = Counter(name for step in plan.layers.values() for name in step.inputs[1:])
        self.builder = Builder()
        # What each activation of the float graph is called in the new one.
        self.new_names = {name: self.builder.input(name, shape) for name, shape in plan.graph.inputs.items()}
        self.rounded_names: dict[Site, str] = {}  # each source's rounded version, once `rounded` has added it
        self.builder.copy_tensors(plan.graph)

    def build(self) -> Graph:
        """Add every step of the plan, in integers or in floats, and return the quantised graph.

        A step is a node of the float graph. `plan.layers` are those that sum in integers. `absorbed_sources` has the
        outputs of the layers whose weights already scale them for the next layer's rounding.
        """
        for step in self.plan.steps:
            first_input = step.inputs[0]
            if step.output in self.plan.layers:
                output = self.add_integer_layer(step)
            elif first_input in self.absorbed_sources and step.op == Relu():
                output = self.new_names[first_input]  # the rounding that follows acts as the ReLU: its zero point is 0
            else:
                output = self.add_float_step(step)
            self.new_names[step.output] = output
        graph = self.plan.graph
        return self.builder.finish([self.new_names[name] for name in graph.outputs], **graph.details)

    def add_integer_layer(self, layer: Step) -> str:
        """Add a convolution or a dense layer with rounded input and weights, and return the name of its output.

        If the plan rounds the layer's output too, that is then scaled back to its float range.
        A grid says how a tensor is rounded: by a gain (1 / step size) for each channel, and a zero point. The layer's
        `inputs` are its data, its weight and any bias.
        """
        grids = self.calibration.grids
        # The layer reads `site`, which is rounded at `source`: the same tensor, or one before a max pool or a reshape.
        site, source = self.plan.layer_inputs[layer.output]
        output_site = self.plan.rounded_outputs.get(layer.output)
        output_grid = grids.get(output_site) if output_site else None
        # The output's gains are folded into the weights, which saves a multiplication. They are those of its own grid,
        # or else, if the layer is in `absorbed_sources`, those with which the next layer's input is rounded.
        output_gains: np.ndarray | float = 1
        if output_grid:
            output_gains = output_grid.gains
        elif layer.output in self.absorbed_sources:
            output_gains = self.source_grids[self.absorbed_sources[layer.output]].gains
        weight, bias = rounded_weight_and_bias(
            self.plan.graph, layer, grids[site].gains, self.calibration.means[site], output_gains
        )

        # If the source lies before a pool or a reshape, it was rounded when that step was added.
        x = self.rounded(source) if site.name == source.name else self.new_names[site.name]
        weight_name = self.store_parameter(layer.inputs[1], weight)
        bias_name = self.store_parameter(layer.inputs[2] if len(layer.inputs) > 2 else f"{layer.name}.bias", bias)
        y = self.builder.add(layer.op, x, weight_name, bias_name, name=layer.name, output=layer.output)
        if not output_grid:
            return y
        step_sizes = self.builder.store(f"{layer.name}.steps", 1 / output_grid.gains.reshape(-1, 1, 1), "constant")
        y = self.builder.add(Quantize(output_grid.zero), y, name=f"{layer.name}.bytes")
        return self.builder.add(Mul(), y, step_sizes, name=f"{layer.name}.step")

    def add_float_step(self, step: Step) -> str:
        """Add a step unchanged, with any BatchNorm that was fused into it, and return the name of its output.

        A max pool or a reshape on the way to an integer layer gets the rounded version of its input.
        A step is a node of the float graph. `new_names` maps that graph's tensors to the new one's, and `early_sources`
        has the tensors that are rounded ahead of such a pool or reshape.
        """
        inputs = [self.new_names.get(name, name) for name in step.inputs]
        if step.inputs[0] in self.early_sources:
            inputs[0] = self.rounded(self.early_sources[step.inputs[0]])
        y = self.builder.add(step.op, *inputs, name=step.name, output=step.output)
        if step.norm:
            # The BatchNorm's first input is its data, and the others are its stored tensors.
            y = self.builder.add(step.norm.op, y, *step.norm.inputs[1:], name=step.norm.name)
        return y

    def rounded(self, source: Site) -> str:
        """Return the name of an activation's scaled and rounded version, adding the nodes for it on first use.

        `source` names the activation in the float graph. Its grid has the gain that each channel is multiplied by, and
        the zero point, which is the byte that stands for 0.
        """
        if source not in self.rounded_names:
            grid = self.source_grids[source]
            x = self.new_names[source.name]
            if source in self.absorbed_sources.values():  # the layer before it has applied the gains
                self.rounded_names[source] = self.builder.add(Quantize(grid.zero), x, name=f"{source.name}.bytes")
            else:
                self.rounded_names[source] = grid.add_rounding(self.builder, x, source.name, source.channels_first)
        return self.rounded_names[source]

    def store_parameter(self, name: str, array: np.ndarray) -> str:
        """Store a quantised weight or bias, and return its name.

        It replaces the float tensor `name` if exactly one integer layer uses that (`weight_use_counts`), and nothing
        else in the graph reads it (`reader_counts`). Otherwise it is added under a unique name.
        """
        if self.weight_use_counts[name] != 1 or self.plan.reader_counts[name] != 1:
            return self.builder.store(name, array, "parameter")
        self.builder.arrays[name] = array
        return name


def correct_biases(graph: Graph, network: Network, layers: list[Step], images: Images) -> None:
    """Shift the biases of `layers` in the quantised `graph`, so that their mean outputs match the float `network`'s.

    Nonlinear activations turn rounding noise into a shift of the mean, which would favour some classes. It is undone at
    the end of the network: `layers` are the quantised layers that feed no other quantised layer. The means are measured
    on the first BIAS_CORRECTION_IMAGES of the `images`. Each bias is changed in place, and is rounded to a whole
    multiple of its output channel's scale, the step size of that channel's int8 weights.
    """
    nodes = {node.name: node for node in graph.nodes}
    count = min(BIAS_CORRECTION_IMAGES, len(images))
    quantized_names = tuple(nodes[layer.name].outputs[0] for layer in layers)
    quantized_outputs = Network(graph).outputs(quantized_names, count, images.read)
    float_outputs = network.outputs(tuple(layer.output for layer in layers), count, images.read)
    for layer, actual, expected in zip(layers, quantized_outputs, float_outputs, strict=True):
        weight, bias = levels.weight_and_bias(graph, nodes[layer.name])
        channel_axis = 1 if isinstance(layer.op, Conv) else -1
        errors = np.moveaxis(expected - actual, channel_axis, 0).reshape(len(bias), -1)
        integers = levels.integers(weight, bias + errors.mean(axis=1))
        bias[...] = integers.bias * integers.scales


def rescale_familiarity(graph: Graph, network: Network, calibration: CalibrationResult) -> None:
    """Adapt the quantised `graph`'s detector of unfamiliar images, if the float `network` has one.

    The detector flags out-of-distribution images by the last layer's input, which it standardises with a mean and a
    gain. In the quantised graph, each channel of that input has been multiplied by 1 / its step size (the `gains` of
    its grid in `calibration`), so the detector's mean and gain are adjusted to match.
    The detector is replaced in the graph's card, the metadata that is saved with it.
    """
    name_and_detector = familiarity.familiarity_of(network)
    if not name_and_detector:
        return
    features_name, detector = name_and_detector
    for site in calibration.means:  # its keys are the activations that the quantised layers read
        if site.name == features_name:
            # After a Flatten, each channel's gain applies to several features.
            gains = calibration.grids[site].gains.repeat(len(detector.mean) // site.channels)
            rescaled = detector._replace(mean=detector.mean * gains, gain=detector.gain / gains)
            graph.card = replace(graph.card, familiarity=rescaled.stored())


def quantized(network: Network, images: Images) -> Graph:
    """Return the network's graph in int8, calibrated on the `images`; or unchanged if no layer can sum in integers.

    The first layers of some networks need floats, and cost little as such. So, as a heuristic, while the outputs' error
    is too high, more of the first layers are tried in floats, and stay so if that lowers the error by enough.
    """
    plan = QuantizationPlan(network)
    if not plan.layers:
        return network.graph
    calibration = plan.calibrate(images)
    gc.collect()  # frees the working memory of the calibration's last pass over the images
    weight_sizes = [math.prod(network.shapes[layer.inputs[1]]) for layer in plan.layers.values()]
    count = min(ERROR_IMAGES, len(images))
    # `raw_outputs` has a detector's maps in place of its decoded boxes, so that outputs compare value by value.
    expected = network.outputs(network.graph.raw_outputs[:1], count, images.read)[0]

    def graph_and_error(float_layer_count: int) -> tuple[Graph, float]:
        """Quantise all but the first layers. Return the graph, and its RMS error / the float outputs' deviation."""
        graph = QuantizedGraphBuilder(QuantizationPlan(network, float_layer_count), calibration).build()
        errors = Network(graph).outputs(graph.raw_outputs[:1], count, images.read)[0] - expected
        return graph, math.sqrt(np.square(errors).mean() / (expected.var(axis=0).mean() + 1e-30))

    best_graph, best_error = graph_and_error(0)
    for float_layer_count in FLOAT_LAYER_COUNTS:
        are_few_weights = sum(weight_sizes[:float_layer_count]) < MOST_FLOAT_WEIGHT_SHARE * sum(weight_sizes)
        if best_error > ACCEPTABLE_ERROR and are_few_weights:
            graph, error = graph_and_error(float_layer_count)
            if error < WORTHWHILE_ERROR_RATIO * best_error:
                best_graph = graph
                best_error = error
    correct_biases(best_graph, network, plan.last_layers, images)
    rescale_familiarity(best_graph, network, calibration)  # the out-of-distribution detector now reads scaled features
    return best_graph
