// The families of operators. FR_FAMILY(name) stands for `const fr_op fr_name_ops[]`, an array of descriptors that
// ends with a zeroed row. table.c includes this list twice, with its own definitions of the macro.

// Element-wise, shapes, movement, reductions, containers and strings.
FR_FAMILY(unary)
FR_FAMILY(binary)
FR_FAMILY(select)
FR_FAMILY(cast)
FR_FAMILY(shape)
FR_FAMILY(strided)
FR_FAMILY(join)
FR_FAMILY(pad)
FR_FAMILY(indexed)
FR_FAMILY(generate)
FR_FAMILY(reduce)
FR_FAMILY(random)
FR_FAMILY(control)

// Neural network layers, in nn/.
FR_FAMILY(conv)
FR_FAMILY(pool)
FR_FAMILY(matmul)
FR_FAMILY(lane)
FR_FAMILY(normalise)
FR_FAMILY(recurrent)
FR_FAMILY(quantise)
FR_FAMILY(integer_product)
FR_FAMILY(nbits)
FR_FAMILY(resize)
FR_FAMILY(einsum)
FR_FAMILY(sample)
FR_FAMILY(detection)
FR_FAMILY(signal)
FR_FAMILY(loss)
