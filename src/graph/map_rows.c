#include "graph/map_rows.h"

// The sequence's block holds one of these for each map, then its list of items, and then all the floats.
typedef struct map_row {
    ferrule_value map, values;
    ferrule_value *items[2];
} map_row;

static void release_keys(void *keys) {
    ferrule_value_release(keys);
}

fr_status fr_map_rows_create(const fr_tensor *keys, int64_t rows, float **values, ferrule_value **sequence) {
    int64_t width = keys->shape.dims[0];
    int64_t row_bytes = (int64_t)(sizeof(map_row) + sizeof(ferrule_value *)) + width * (int64_t)sizeof(float);
    FR_TRY(fr_value_create(FERRULE_UINT8, &(fr_shape){2, {rows, row_bytes}}, sequence));
    ferrule_value *whole = *sequence, *shared_keys;
    FR_TRY(fr_value_drop_on_failure(fr_value_from_tensor(keys, &shared_keys), sequence));
    map_row *parts = whole->tensor.data;
    whole->kind = FERRULE_SEQUENCE;
    whole->tensor = (fr_tensor){0};
    whole->items = (ferrule_value **)(parts + rows);
    whole->item_count = (size_t)rows;
    whole->release = release_keys;
    whole->release_context = shared_keys;
    *values = (float *)(whole->items + rows);
    map_row like = {.map = {.kind = FERRULE_MAP, .item_count = 2, .whole = whole},
                    .values = {.tensor = {FERRULE_FLOAT32, {1, {width}}}, .whole = whole},
                    .items = {shared_keys}};
    for (int64_t i = 0; i < rows; i++) {
        map_row *row = &parts[i];
        memcpy(row, &like, sizeof like);
        row->map.items = row->items;
        row->items[1] = &row->values;
        row->values.tensor.data = *values + i * width;
        whole->items[i] = &row->map;
    }
    return NULL;
}
