"""Small convolutional nets whose channels are as unequal as trained ones, and pictures for them."""

import numpy as np
from choices_support import calibration
from cpu_support import ints
from support import make_model, node, random, run_onnxruntime


class Net:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self, channels=3, spatial=2, seed=0, opset=21):
        self.nodes, self.weights, self.convs = [], {}, []
        self.spatial, self.opset, self.random = spatial, opset, np.random.default_rng(seed)
        self.sizes = {"x": np.ones(channels)}  # the rough magnitude of each channel

    def constant(self, array, dtype=np.float32):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array, dtype)
        return name

    def add(self, op, *inputs, sizes=None, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(node(op, list(inputs), [name], name=name, **attributes))
        self.sizes[name] = self.sizes[inputs[0]] if sizes is None else sizes
        return name

    def conv(self, x, filters, kernel=1, stride=1, group=1, like=None, spread=1.5, **attributes):
        """The filters even out the input's channels, and give the result's the magnitudes of `like`, or random ones."""
        sizes = self.sizes[like] if like else np.exp(self.random.uniform(-spread, spread, filters))
        inputs = np.repeat(self.sizes[x].reshape(group, -1), filters // group, 0)
        weights = self.random.standard_normal((*inputs.shape, kernel**self.spatial))
        weights *= (sizes[:, None] / inputs)[..., None] * (2 / weights[0].size) ** 0.5
        weights = weights.reshape(*inputs.shape, *[kernel] * self.spatial)
        bias = self.constant(sizes * self.random.uniform(-0.2, 0.4, filters))
        attributes = {"pads": [kernel // 2] * 2 * self.spatial, "strides": [stride] * self.spatial} | attributes
        self.convs.append(self.add("Conv", x, self.constant(weights), bias, sizes=sizes, group=group, **attributes))
        return self.convs[-1]

    def relu(self, x):
        return self.add("Relu", x)

    def silu(self, x):
        return self.add("Mul", x, self.add("Sigmoid", x))

    def norm(self, x):
        sizes = self.sizes[x]
        terms = [
            self.random.uniform(0.5, 1.5, sizes.size),
            self.random.uniform(0, 0.3, sizes.size),
            sizes / 9,
            sizes**2,
        ]
        return self.add("BatchNormalization", x, *map(self.constant, terms), sizes=np.ones(sizes.size))

    def pool(self, op, x, kernel=2, stride=2):
        window = {"kernel_shape": [kernel] * self.spatial, "strides": [stride] * self.spatial}
        return self.add(op, x, pads=[(kernel - 1) // 2] * 2 * self.spatial, **window)

    def concat(self, *parts):
        return self.add("Concat", *parts, sizes=np.concatenate([self.sizes[part] for part in parts]), axis=1)

    def halves(self, x):
        names = [f"{x}_low", f"{x}_high"]
        self.nodes.append(node("Split", [x], names, axis=1, num_outputs=2))
        self.sizes.update(zip(names, np.split(self.sizes[x], 2), strict=True))
        return names

    def channels(self, x, start, end):
        bounds = [self.constant(ints(value), np.int64) for value in (start, end, 1)]
        return self.add("Slice", x, *bounds, sizes=self.sizes[x][start:end])

    def doubled(self, x, mode="nearest"):
        return self.add("Resize", x, "", self.constant([1, 1] + [2] * self.spatial), mode=mode)

    def model(self, *outputs):
        shape = ["batch", self.sizes["x"].size] + [f"size{axis}" for axis in range(self.spatial)]
        outputs = outputs or self.nodes[-1].output
        return make_model(self.nodes, {"x": (np.float32, shape)}, list(outputs), self.weights, self.opset)

    def feed(self, seed=0, batch=2, size=16):
        """Noise in which neighbouring pixels are alike."""
        x = random(batch, self.sizes["x"].size, *[size] * self.spatial, seed=seed)
        for axis in range(2, x.ndim):
            x = (x + np.roll(x, 1, axis)) * np.float32(0.5**0.5)
        return {"x": x}


def calibrate(net, samples=None):
    """The statistics of every value, from ONNX Runtime."""
    samples = samples or net.feed(seed=1, batch={1: 256, 2: 32, 3: 2}[net.spatial])
    names = [name for each in net.nodes for name in each.output]
    values = zip(["x", *names], [samples["x"], *run_onnxruntime(net.model(*names), samples)], strict=True)
    return [calibration(name, value, 1) | {"count": value[:, 0].size} for name, value in values]


def resnet(net=None):
    """Residuals with and without a projection, both kinds of pooling, and a concat."""
    net = net or Net()
    x = net.pool("MaxPool", net.relu(net.conv("x", 32, 3)), 3)
    skip = net.conv(x, 48)
    for _ in range(2):
        inner = net.relu(net.conv(net.relu(net.conv(x, 32)), 32, 3))
        x = skip = net.relu(net.add("Add", net.conv(inner, 48, like=skip), skip))
    x = net.concat(net.relu(net.conv(x, 16, 3, 2)), net.pool("MaxPool", x), net.pool("AveragePool", x))
    net.conv(x, 24)
    return net


def mobilenet():
    net = Net()
    x = net.add("HardSwish", net.conv("x", 16, 3, 2, spread=0.5))
    limits = net.constant(0), net.constant(6)
    for kernel in (3, 5):
        inner = net.add("Clip", net.conv(x, 64, spread=0.5), *limits)
        inner = net.add("HardSwish", net.conv(inner, 64, kernel, group=64, spread=0.5))
        gate = net.conv(net.relu(net.conv(net.add("GlobalAveragePool", inner), 16)), 64, spread=0)
        inner = net.add("Mul", inner, net.add("HardSigmoid", gate))
        x = net.add("Add", x, net.conv(inner, 16, like=x))
    net.conv(x, 32)
    return net


def densenet():
    net = Net()
    x = net.pool("MaxPool", net.relu(net.norm(net.conv("x", 24, 3))))
    for _ in range(3):
        x = net.concat(x, net.conv(net.relu(net.norm(net.conv(net.relu(net.norm(x)), 32))), 8, 3))
    net.pool("AveragePool", net.conv(net.relu(net.norm(x)), 24))
    return net


def unet(mode="nearest"):
    net = Net(channels=1)
    top = net.add("LeakyRelu", net.conv("x", 16, 3), alpha=0.1)
    bottom = net.relu(net.conv(net.pool("MaxPool", top), 32, 3))
    net.conv(net.relu(net.conv(net.concat(net.doubled(bottom, mode), top), 16, 3)), 3)
    return net


def yolo():
    """A C2f block, a slice of its channels, and pyramid pooling."""
    net = Net()
    low, high = net.halves(net.silu(net.conv(net.silu(net.conv("x", 16, 3, 2)), 32)))
    inner = net.silu(net.conv(net.silu(net.conv(high, 16, 3)), 16, 3, like=high))
    x = net.silu(net.conv(net.concat(low, high, net.add("Add", high, inner)), 32))
    pooled = net.pool("MaxPool", part := net.channels(x, 8, 24), 5, 1)
    net.conv(net.concat(part, pooled, net.pool("MaxPool", pooled, 5, 1)), 20)
    return net


def other_rank(spatial):
    """Also has groups, an odd number of channels and a dilation."""
    net = Net(channels=5, spatial=spatial)
    x = net.add("Gelu", net.conv("x", 32, 3))
    inner = net.conv(x, 32, 3, group=2, like=x, dilations=[2] * spatial, pads=[2] * 2 * spatial)
    net.conv(net.pool("MaxPool", net.add("Add", x, inner)), 7, 3, 2)
    return net


NETS = {
    "resnet": resnet,
    "old resnet": lambda: resnet(Net(opset=9)),
    "mobilenet": mobilenet,
    "densenet": densenet,
    "unet": unet,
    "bilinear unet": lambda: unet("linear"),
    "yolo": yolo,
    "1-D": lambda: other_rank(1),
    "3-D": lambda: other_rank(3),
}
