#include "cpu/embedding_tables.h"

#include <string.h>

#include "base/map.h"
#include "base/monitor.h"

// Shorter rows are not worth a read each, and a tensor with longer rows is unlikely to be a lookup table.
#define MIN_ROW_BYTES 128
#define MAX_ROW_BYTES (32 << 10)

struct cpu_table {
    fr_monitor *writing;
    int64_t row_length, row_bytes;
    char *elements; // never written where no row was asked for, so those pages stay unmapped
    atomic_bool present[];
};

struct cpu_tables {
    fr_monitor monitor;
    fr_map by_weight;
};

fr_status fr_cpu_tables_create(cpu_tables **tables) {
    FR_NEED(*tables = fr_alloc(1, sizeof **tables));
    fr_monitor_init(&(*tables)->monitor);
    return NULL;
}

static void free_table(cpu_table *table) {
    if (table) fr_free(table->elements);
    fr_free(table);
}

void fr_cpu_tables_free(cpu_tables *tables) {
    if (!tables) return;
    for (size_t i = 0; i < tables->by_weight.capacity; i++) free_table(tables->by_weight.slots[i].value);
    fr_map_free(&tables->by_weight);
    fr_monitor_destroy(&tables->monitor);
    fr_free(tables);
}

bool fr_cpu_is_table(const fr_weight *weight) {
    if (!weight || weight->tensor.data || !weight->is_external) return false;
    int64_t bytes = (int64_t)fr_tensor_bytes(&weight->tensor);
    if (bytes < CPU_MIN_TABLE_BYTES) return false;
    int64_t row_bytes = bytes / weight->tensor.shape.dims[0];
    return row_bytes >= MIN_ROW_BYTES && row_bytes <= MAX_ROW_BYTES;
}

static cpu_table *add_table(cpu_tables *tables, const fr_weight *weight, fr_key key) {
    const fr_tensor *tensor = &weight->tensor;
    cpu_table *table = fr_alloc(1, sizeof *table + tensor->shape.dims[0] * sizeof(atomic_bool));
    if (!table) return NULL;
    table->writing = &tables->monitor;
    table->row_length = fr_shape_span(&tensor->shape, 1, tensor->shape.rank);
    table->row_bytes = table->row_length * (int64_t)ferrule_dtype_size(tensor->dtype);
    table->elements = fr_alloc(1, fr_tensor_bytes(tensor));
    if (table->elements && fr_map_put(&tables->by_weight, key, table)) return table;
    free_table(table);
    return NULL;
}

fr_status fr_cpu_table_of(cpu_tables *tables, const fr_weight *weight, cpu_table **table, void **elements) {
    fr_key key = fr_key_int(weight->key, weight->tensor.shape.dims[0]);
    fr_monitor_enter(&tables->monitor);
    *table = fr_map_get(&tables->by_weight, key);
    if (!*table) *table = add_table(tables, weight, key);
    fr_monitor_leave(&tables->monitor);
    FR_NEED(*table);
    *elements = (*table)->elements;
    return NULL;
}

fr_status fr_cpu_table_fetch(cpu_table *table, const fr_weight *weight, const int64_t *offsets, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t row = offsets[i] / table->row_bytes;
        if (atomic_load_explicit(&table->present[row], memory_order_acquire)) continue;
        max_align_t read[MAX_ROW_BYTES / sizeof(max_align_t)]; // so that no lock is held while the disk is read
        FR_TRY(ferrule_weight_read(weight, row * table->row_length, table->row_length, read));
        fr_monitor_enter(table->writing);
        if (!table->present[row]) memcpy(table->elements + offsets[i], read, table->row_bytes);
        table->present[row] = true;
        fr_monitor_leave(table->writing);
    }
    return NULL;
}
