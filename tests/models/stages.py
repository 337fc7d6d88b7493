"""A quantised model, cut wherever it rounds to levels.

A difference in the last place can move a value that is nearly a tie by one level, and later quantisers amplify that:
ONNX Runtime's answers for MiniLM with and without its own optimisations differ by up to a tenth. So each stage is
given ONNX Runtime's levels, and must then give its next ones.
"""

import onnx
from onnx import helper


def rounded_values(model):
    """The names of the computed levels, with the scales and zero points that are computed beside them."""
    quantisers = ("QuantizeLinear", "DynamicQuantizeLinear", "QGemm")
    constants = {each.name for each in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type in quantisers or node.op_type.startswith("QLinear")]
    return [name for node in nodes if node.input[0] not in constants for name in node.output]


def with_outputs(model, names):
    result = onnx.ModelProto.FromString(model.SerializeToString())
    result.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    return result


def cut(model, values):
    """The model with these values as further outputs, and the further inputs that their readers take instead."""
    result, feed = with_outputs(model, values), {f"{name}/given": value for name, value in values.items()}
    for node in result.graph.node:
        node.input[:] = [f"{name}/given" if name in values else name for name in node.input]
    for name, value in feed.items():
        dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
        result.graph.input.append(helper.make_tensor_value_info(name, dtype, value.shape))
    return result, feed
