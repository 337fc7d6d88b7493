"""Writes medley.onnx: a small model with a function, nested bodies, and weights in every stored form."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

model = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["": 21, "local": 1], metadata_props: ["purpose": "tests"]>
medley (float[N, 4] x, int64 trips, seq(float[]) list) => (float[N, 4] y, float[] sums, seq(float[]) list,
    int4[1031] nibbles, int64[1030] listed, string[2] words, flat)
<float[4] bias = {1, 2, 3, 4}, string[2] words = {"a", "bc"}, bool yes = {1}>
{
    shifted = Add(x, bias)
    leaked = local.Leak<slope = 0.25>(shifted)
    y, sums = Loop(trips, "", leaked) <body = step (int64 i, bool go, float[] carried) => (go, next, sum) {
        early = Less(i, trips)
        next = If(early) <then_branch = more () => (added) { added = Add(carried, x) },
                          else_branch = less () => (scaled) { scaled = Mul(carried, sparse) }>
        sum = ReduceSum<keepdims = 0>(next)
    }>
    flat = If(yes) <then_branch = taken () => (row) { row = Flatten<axis = 0>(x) }, else_branch = other () => (x) {}>
}
<domain: "local", opset_import: ["": 21]>
Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
""")
model.graph.initializer.append(numpy_helper.from_array((np.arange(1031) % 15 - 7).astype(ml_dtypes.int4), "nibbles"))
model.graph.initializer.append(helper.make_tensor("listed", TensorProto.INT64, [1030], np.arange(1030) % 100 - 1))
parts = numpy_helper.from_array(np.float32([5]), "sparse"), numpy_helper.from_array(np.array([2]))
model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [4]))
onnx.save(model, Path(__file__).with_name("medley.onnx"))
