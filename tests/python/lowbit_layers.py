"""MatMulNBits nodes with random weights, and their arithmetic in NumPy."""

import numpy as np
from single_op import MICROSOFT, integers
from support import make_model, node, random


def packed(levels, bits):
    if bits == 8:
        return levels
    levels = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, levels.shape[-1] % 2)])
    return levels[..., ::2] | levels[..., 1::2] << 4


def rounded(a, block):
    """Each block of a row as whole numbers up to 127, times a scale."""
    blocks = np.pad(a, [(0, 0), (0, -a.shape[1] % block)]).astype(np.float32).reshape(len(a), -1, block)
    largest = np.abs(blocks).max(-1, keepdims=True)
    levels = np.rint(blocks * (np.float32(127) / np.where(largest > 0, largest, np.float32(1))))
    return (levels.astype(np.float64) * (largest / np.float32(127))).reshape(len(a), -1)[:, : a.shape[1]]


class Layer:
    """A MatMulNBits node from `a` to `name`, with its weights, and its result in float64."""

    def __init__(self, name, depth, columns, bits=4, block=32, level=4, zeros=False, bias=False, scales=np.float32):
        blocks, top, seed = -(-depth // block), 2**bits - 1, ord(name[0])
        self.levels = integers(np.uint8, columns, blocks, block, high=top, seed=seed)
        self.zeros = integers(np.uint8, columns, blocks, high=top, seed=seed) if zeros else None
        self.scales = (random(columns, blocks, seed=seed) / top).astype(scales).astype(np.float32)
        self.bias = random(columns, seed=seed) if bias else None
        self.name, self.depth, self.bits, self.block, self.level = name, depth, bits, block, level
        inputs = ["a", f"{name}_b", f"{name}_scales", f"{name}_zeros" * zeros, "", f"{name}_bias" * bias]
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
        self.node = node("MatMulNBits", inputs, name, domain=MICROSOFT, **sizes)

    @property
    def weights(self):
        zeros = None if self.zeros is None else packed(self.zeros, self.bits)
        given = {"b": packed(self.levels, self.bits), "scales": self.scales, "zeros": zeros, "bias": self.bias}
        return {f"{self.name}_{role}": array for role, array in given.items() if array is not None}

    @property
    def matrix(self):
        zeros = 2 ** (self.bits - 1) if self.zeros is None else self.zeros[..., None]
        blocks = (self.levels.astype(np.float64) - zeros) * self.scales[..., None]
        return blocks.reshape(len(blocks), -1)[:, : self.depth]

    def __call__(self, a):
        product = (rounded(a, self.block) if self.level == 4 else a) @ self.matrix.T
        return product if self.bias is None else product + self.bias

    def model(self, a):
        return make_model([self.node], {"a": a}, self.name, self.weights)
