"""Keeps ONNX Runtime's integer products exact on every processor.

Without VNNI its products of uint8 by int8 saturate. Its own cure is a graph optimisation, and so is off in a model
that is run as written. Adding 128 to signed weights and to their zero point gives the same product, exactly.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# The places of the left operand's zero point, the weights, and their zero point.
PRODUCTS = {
    "MatMulInteger": (2, 1, 3),
    "QLinearMatMul": (2, 3, 5),
    "QLinearConv": (2, 3, 5),
    "QGemm": (2, 3, 5),
    "DynamicQuantizeMatMul": (0, 1, 3),
    "MatMulIntegerToFloat": (4, 1, 5),
    "QAttention": (6, 1, 7),
}


def shifted(name, result):
    middle = numpy_helper.from_array(np.array(128, np.int32))
    nodes = [helper.make_node("Constant", [], [f"{result}/sum" if not name else f"{result}/middle"], value=middle)]
    if name:
        nodes.append(helper.make_node("Cast", [name], [f"{result}/wide"], to=TensorProto.INT32))
        nodes.append(helper.make_node("Add", [f"{result}/wide", f"{result}/middle"], [f"{result}/sum"]))
    return [*nodes, helper.make_node("Cast", [f"{result}/sum"], [result], to=TensorProto.UINT8)]


def with_unsigned_weights(model):
    if not any(node.op_type in PRODUCTS for node in model.graph.node):
        return model
    signed = {each.name for each in model.graph.initializer if each.data_type == TensorProto.INT8}
    signed |= {each.name for each in model.graph.input if each.type.tensor_type.elem_type == TensorProto.INT8}
    copy, nodes = onnx.ModelProto.FromString(model.SerializeToString()), []
    for node in copy.graph.node:
        if node.op_type in PRODUCTS:
            left_zero, *places = PRODUCTS[node.op_type]
            inputs = [*node.input, *[""] * 8]
            if inputs[places[0]] in signed and not signed & {inputs[0], inputs[left_zero]}:
                node.input.extend([""] * (places[1] + 1 - len(node.input)))
                for place in places:
                    node.input[place] = f"{node.output[0]}/unsigned_{place}"
                    nodes += shifted(inputs[place], node.input[place])
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del copy.graph.node[:]
    copy.graph.node.extend(nodes)
    return copy
