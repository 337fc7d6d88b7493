"""Small models for the tests of caches, profiles and bundles, each with its answer in NumPy."""

import os

import numpy as np
import onnx
from support import assert_close, make_model, node, random

import ferrule

LARGE = 1200  # a width whose weights make a pack that is mapped


class Dense:
    """y = activation(x @ w) for any number of rows."""

    def __init__(self, width=64, seed=0, alpha=0.1):
        self.width, self.alpha, self.weight = width, alpha, random(width, width, seed=seed)

    def model(self):
        nodes = [node("MatMul", "x w", "product"), node("LeakyRelu", "product", "y", alpha=self.alpha)]
        return make_model(nodes, {"x": (np.float32, ["rows", self.width])}, "y", {"w": self.weight})

    def save(self, path, external=False):
        path.with_suffix(".data").unlink(missing_ok=True)
        onnx.save(self.model(), path, save_as_external_data=external, location=path.with_suffix(".data").name)
        return path

    def feed(self, rows):
        return {"x": random(rows, self.width)}

    def check(self, session, *row_counts):
        for rows in row_counts:
            feed = self.feed(rows)
            product = feed["x"].astype(np.float64) @ self.weight
            assert_close(session.run(None, feed)[0], np.where(product < 0, self.alpha * product, product))

    def serve(self, source, rows=3, **options):
        """Opens, checks, lets the background finish, and gives the statistics."""
        session = ferrule.InferenceSession(source, threads=1, **options)
        self.check(session, rows)
        session.wait()
        return session.stats()


def counts(stats, names="compiles disk_hits stand_in_runs"):
    return tuple(stats[name] for name in names.split())


def misses_of(session, work):
    before = session.stats()["misses"]
    work()
    return session.stats()["misses"] - before


def flip_byte(path, offset):
    """In place, and with the file's times put back."""
    times = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x40]))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
