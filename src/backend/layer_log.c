#include "backend/layer_log.h"

void fr_layer_log_init(fr_layer_log *log) {
    *log = (fr_layer_log){0};
    fr_monitor_init(&log->monitor);
}

void fr_layer_log_destroy(fr_layer_log *log) {
    fr_map_free(&log->by_layer);
    fr_arena_free(&log->arena);
    fr_monitor_destroy(&log->monitor);
}

static fr_status add_bits(fr_layer_log *log, fr_key key, unsigned added) {
    unsigned *bits = fr_map_get(&log->by_layer, key);
    if (!bits) FR_NEED((bits = fr_arena_alloc(&log->arena, 1, sizeof *bits)) && fr_map_put(&log->by_layer, key, bits));
    *bits |= added;
    return NULL;
}

fr_status fr_layer_log_note(fr_layer_log *log, const fr_node *node, fr_precision used) {
    if (!log || !node || !node->choice.layer || node->choice.precision == FR_PRECISION_F32) return NULL;
    fr_monitor_enter(&log->monitor);
    fr_status status = add_bits(log, fr_name_key(node->choice.layer), 1U << (used ? used : FR_PRECISION_F32));
    fr_monitor_leave(&log->monitor);
    return status;
}

unsigned fr_layer_log_read(fr_layer_log *log, const char *layer) {
    fr_monitor_enter(&log->monitor);
    const unsigned *found = fr_map_get(&log->by_layer, fr_name_key(layer));
    unsigned bits = found ? *found : 0, lower = bits & ~(1U << FR_PRECISION_F32);
    fr_monitor_leave(&log->monitor);
    return lower ? lower : bits;
}
