#include "cpu/matrix_batch.h"

#include "ops/parameters.h"

fr_status fr_cpu_batch_view(cpu_lowering *lowering, const fr_edge *edge, const fr_shape *like, bool unit_columns,
                            fr_view *view) {
    const fr_shape *own = &edge->shape;
    bool broadcast = fr_shape_span(own, 0, own->rank - 2) != fr_shape_span(like, 0, like->rank - 2);
    FR_TRY(fr_cpu_bound_view(lowering, edge, view));
    if (broadcast || !fr_view_reshape_matrices(view, own, view)) FR_TRY(fr_cpu_view(lowering, edge, view));
    if (unit_columns && cpu_column_stride(view) != 1) FR_TRY(fr_cpu_dense_view(lowering, edge, NULL, view));
    if (!broadcast) return NULL;
    fr_shape shape = *like;
    for (int back = 1; back <= 2; back++) shape.dims[shape.rank - back] = own->dims[own->rank - back];
    *view = fr_view_broadcast(view, &shape);
    return NULL;
}

fr_status fr_cpu_batch_output(cpu_lowering *lowering, const fr_edge *edge, fr_view *view) {
    const fr_node *reader = fr_cpu_sole_reader(lowering, edge);
    int last = edge->shape.rank - 1;
    fr_order order;
    if (!fr_node_is(reader, OP_Transpose)) return fr_cpu_output(lowering, edge, NULL, view);
    FR_TRY(fr_permutation_of(reader, last + 1, order.axes));
    return fr_cpu_output(lowering, edge, order.axes[last] == last ? &order : NULL, view);
}
