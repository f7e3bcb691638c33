"""Random networks with branches, shared inputs, shared weights and several outputs, each with its twin in PyTorch."""

import numpy as np
import torch
from torch.nn import functional

import tipe
from tipe.ops import OPS, Builder

FUNCTIONS = {
    "Relu": torch.relu,
    "Tanh": torch.tanh,
    "Silu": functional.silu,
    "Sigmoid": torch.sigmoid,
    "HardSwish": functional.hardswish,
    "Neg": torch.neg,
}
OPERATORS = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul}


class RandomGraph:
    """`steps` has, for each node, its output's name, its inputs' names and the function that it stands for."""

    def __init__(self, seed, samples=None):
        """Given the number of `samples`, it may have ops that read the whole batch."""
        self.samples = samples
        self.random, self.builder, self.steps = np.random.default_rng(seed), Builder(), []
        self.training = False
        plane = tuple(self.number(4, 11) for _ in range(2))
        self.images = [self.builder.input(f"x{i}", (self.number(1, 6), *plane)) for i in range(self.number(1, 2))]
        kinds = [self.conv] * 4 + [self.function, self.operator, self.norm] * 3
        kinds += [self.pool, self.concat, self.slice, self.gate, self.view, self.softmax]
        kinds += [self.choice, self.detach, self.shuffle, self.signal, self.volume]
        kinds += [self.centre, self.similarities] if samples else []
        self.conv(self.images[0])
        for _ in range(self.number(4, 14)):
            self.pick(kinds)(self.images[-1] if self.random.random() < 0.65 else self.pick(self.images))
        last = self.images[-1]
        flat = self.add(OPS["Reshape"]((int(np.prod(self.shape(last))),)), [last], lambda x: x.flatten(1))
        head = self.add(OPS["Dense"](), [flat, self.weight(3, *self.shape(flat)), self.weight(3)], functional.linear)
        others = [self.pick(self.images[len(self.builder.inputs) :]) for _ in range(self.number(0, 2))]
        self.model = tipe.Model.of(self.builder.finish([head, *others]))

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pick(self, items):
        return list(items)[self.number(0, len(items) - 1)]

    def shape(self, name):
        return self.builder.shapes[name]

    def weight(self, *shape):
        """Perhaps one that another layer has too."""
        same = [name for name, t in self.builder.tensors.items() if (t.shape, t.role) == (shape, "parameter")]
        if same and self.random.random() < 0.3:
            return self.pick(same)
        return self.builder.store("w", self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape), "parameter")

    def add(self, op, inputs, twin):
        name = self.builder.add(op, *inputs, name=op.kind)
        self.steps.append((name, inputs, twin))
        if len(self.shape(name)) == 3:
            self.images.append(name)
        return name

    def conv(self, x):
        channels, kernel, stride = self.shape(x)[0], self.pick([1, 3, 3, 5]), self.pick([1, 1, 1, 2])
        groups = self.pick([1, 1, 1, channels])
        outputs = channels if groups > 1 else self.pick([channels, self.number(1, 8), self.number(17, 40)])
        weights = [self.weight(outputs, channels // groups, kernel, kernel), self.weight(outputs)][: self.number(1, 2)]
        op = OPS["Conv"]((stride, stride), (kernel // 2,) * 4, groups=groups)
        self.add(op, [x, *weights], lambda *a: functional.conv2d(*a, stride=stride, padding=kernel // 2, groups=groups))

    def function(self, x):
        name = self.pick([*FUNCTIONS, "Relu", "Relu"])
        self.add(OPS[name](), [x], FUNCTIONS[name])

    def operator(self, x):
        name, other = self.pick(OPERATORS), self.pick([y for y in self.images if self.shape(y) == self.shape(x)])
        other = (
            self.weight(self.shape(x)[0], 1, 1) if self.random.random() < 0.2 or (name, other) == ("Sub", x) else other
        )
        self.add(OPS[name](), [x, other][:: self.pick([1, -1])], OPERATORS[name])

    def norm(self, x):
        channels = self.shape(x)[0]
        running = [self.builder.store("s", self.random.uniform(0.5, 2, channels), "statistic") for _ in range(2)]

        def twin(x, scale, shift, mean, variance):
            return functional.batch_norm(x, mean.clone(), variance.clone(), scale, shift, self.training, eps=0.1)

        return self.add(OPS["BatchNorm"](0.1), [x, self.weight(channels), self.weight(channels), *running], twin)

    def pool(self, x):
        name, twin = self.pick([("MaxPool", functional.max_pool2d), ("AveragePool", functional.avg_pool2d)])
        kernel, stride, padding = self.pick([(2, 2, 0), (3, 1, 1), (3, 2, 1)])
        if min(self.shape(x)[1:]) >= kernel:
            op = OPS[name]((kernel,) * 2, (stride,) * 2, (padding,) * 4)
            self.add(op, [x], lambda x: twin(x, kernel, stride, padding))

    def concat(self, x):
        other = self.pick([y for y in self.images if self.shape(y)[1:] == self.shape(x)[1:]])
        self.add(OPS["Concat"](0), [x, other], lambda *parts: torch.cat(parts, 1))

    def slice(self, x):
        start = self.shape(x)[0] // 2
        self.add(OPS["Slice"](0, start, self.shape(x)[0] - start), [x], lambda x: x[:, start:])

    def gate(self, x):
        mean = self.add(OPS["Mean"]((1, 2)), [x], lambda x: x.mean((2, 3), keepdim=True))
        self.add(OPS["Mul"](), [x, self.add(OPS["Sigmoid"](), [mean], torch.sigmoid)], torch.mul)

    def view(self, x):
        """Ops that take no memory of their own."""
        self.add(self.pick([OPS["Reshape"](self.shape(x)), OPS["Dropout"](0)]), [x], lambda x: x)

    def softmax(self, x):
        self.add(OPS["Softmax"](0), [x], lambda x: x.softmax(1))

    def reshape(self, x, *shape):
        return self.add(OPS["Reshape"](shape), [x], lambda x: x.reshape(-1, *shape))

    def choice(self, x):
        """The condition is on an input, which float32 and float64 hold alike."""
        images = [y for y in self.builder.inputs if self.shape(y)[1:] == self.shape(x)[1:]]
        if images:
            plane = self.add(OPS["Slice"](0, 0, 1), [self.pick(images)], lambda x: x[:, :1])
            zero = self.builder.store("zero", 0, "constant")
            mask = self.add(OPS["Greater"](), [plane, zero], lambda a, b: (a > b).double())
            mask = self.add(OPS["Equal"](), [mask, zero], lambda a, b: (a == b).double())
            self.add(OPS["Keep"](), [x, mask], torch.mul)

    def detach(self, x):
        self.add(OPS["Mul"](), [x, self.add(OPS["Detach"](), [x], torch.detach)], torch.mul)

    def shuffle(self, x):
        if self.shape(x)[0] % 4 == 0 and max(self.shape(x)[1:]) < 12:
            self.add(OPS["DepthToSpace"](2), [x], lambda x: functional.pixel_shuffle(x, 2))

    def signal(self, x):
        channels, height, width = self.shape(x)
        self.window_nd(self.reshape(x, channels, height * width), 1, self.shape(x))

    def volume(self, x):
        channels, height, width = self.shape(x)
        depth = max(size for size in (1, 2, 3) if channels % size == 0)
        self.window_nd(self.reshape(x, channels // depth, depth, height, width), 3, self.shape(x))

    def window_nd(self, x, axes, shape):
        channels = self.shape(x)[0]
        window = ((1,) * axes, (1,) * 2 * axes, (1,) * axes)
        conv = getattr(functional, f"conv{axes}d")
        weights = [self.weight(channels, channels, *(3,) * axes), self.weight(channels)]
        x = self.add(OPS["ConvNd"](*window), [x, *weights], lambda *a: conv(*a, padding=1))
        if self.random.random() < 0.5:
            x = self.norm(x)
        name, kind = self.pick([("MaxPoolNd", "max"), ("AveragePoolNd", "avg")])
        pool = getattr(functional, f"{kind}_pool{axes}d")
        if min(self.shape(x)[1:]) >= 3:
            x = self.add(OPS[name](*window, (3,) * axes), [x], lambda x: pool(x, 3, 1, 1))
        self.reshape(x, *shape)

    def centre(self, x):
        op, twin = self.pick(
            [(OPS["BatchSum"](mean=True), lambda x: x.mean(0)), (OPS["BatchMax"](), lambda x: x.max(0).values)]
        )
        self.add(OPS["Sub"](), [x, self.add(op, [x], lambda x: twin(x).expand_as(x))], torch.sub)

    def similarities(self, x):
        means = self.add(OPS["Mean"]((1, 2)), [x], lambda x: x.mean((2, 3), keepdim=True))
        rows = self.reshape(means, self.shape(x)[0])
        products = self.add(OPS["Pairwise"](self.samples), [rows, rows], lambda a, b: a @ b.T)
        mean = self.add(OPS["Mean"]((0,)), [products], lambda x: x.mean(1, keepdim=True))
        self.add(OPS["Add"](), [x, self.add(OPS["Tanh"](), [mean], torch.tanh)], lambda x, y: x + y[..., None, None])

    def inputs(self, samples):
        return [self.random.normal(size=(samples, *shape)).astype(np.float32) for shape in self.builder.inputs.values()]

    def twin(self, inputs, training=False):
        """The outputs in float64, and the parameters that they can be differentiated by."""
        self.training = training
        values = {
            name: torch.tensor(x, dtype=torch.float64) for name, x in zip(self.builder.inputs, inputs, strict=True)
        }
        for name, array in self.builder.arrays.items():
            learns = self.builder.tensors[name].role == "parameter"
            values[name] = torch.tensor(array, dtype=torch.float64, requires_grad=learns)
        for name, reads, twin in self.steps:
            values[name] = twin(*(values[read] for read in reads))
        return [values[name] for name in self.model.network.graph.outputs], {
            n: values[n] for n in self.model.parameters()
        }
