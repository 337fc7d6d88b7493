#include "cpu/program_run.h"

#include <string.h>

#include "base/numbers.h"

// An operand's own block of memory, and the part of the operand that it holds now. A broadcast operand is thus copied
// once for many tiles.
typedef struct stage {
    char *block, *place;
    int64_t rows, columns;
} stage;

static void lay_out_slots(const cpu_program_step *step, char *memory, stage *stages, void **slots) {
    for (int i = 0; i < step->operand_count; i++) {
        stages[i] = (stage){memory};
        memory += step->operands[i].access == CPU_STAGED ? step->register_bytes : step->small_bytes;
    }
    slots += step->operand_count;
    for (int i = 0; i < step->constant_count; i++, memory += step->small_bytes) {
        step->kernels->spread(&step->constants[i].element, 0, 1, CPU_MIN_BLOCK, step->constants[i].element_size,
                              memory);
        *slots++ = memory;
    }
    for (int i = 0; i < step->register_count; i++, memory += step->register_bytes) *slots++ = memory;
}

// Copies the first `rows` rows of an operand's part of a tile into its block, or out of it.
static void copy_rows(const cpu_program_step *step, int index, const stage *s, int64_t rows) {
    int64_t size = step->operands[index].element_size, width = step->middle.size * s->columns;
    int64_t row = step->tiling.rows.strides[index], column = step->tiling.columns.strides[index];
    for (int64_t i = 0; i < step->middle.size; i++) {
        char *place = s->place + i * step->middle.strides[index] * size, *block = s->block + i * s->columns * size;
        if (step->operands[index].is_output)
            step->copier->plane(&(cpu_plane){rows, s->columns, size, block, width, 1, place, row, column});
        else
            step->copier->plane(&(cpu_plane){rows, s->columns, size, place, row, column, block, width, 1});
    }
}

static void stage_input(const cpu_program_step *step, int index, const stage *s) {
    int64_t size = step->operands[index].element_size, width = step->middle.size * s->columns;
    int64_t row = step->tiling.rows.strides[index];
    if (step->operands[index].access == CPU_UNIFORM) {
        step->kernels->spread(s->place, 0, 1, CPU_MIN_BLOCK, size, s->block);
        return;
    }
    // Stale bytes past the end could be subnormal or huge numbers, which are slow.
    if (s->rows * width < CPU_MIN_BLOCK) memset(s->block, 0, (size_t)(CPU_MIN_BLOCK * size));
    if (step->tiling.columns.strides[index] == 0 && step->middle.strides[index] == 0) {
        step->kernels->spread(s->place, row, s->rows, width, size, s->block);
        return;
    }
    int64_t done = row == 0 ? 1 : s->rows;
    copy_rows(step, index, s, done);
    for (; done < s->rows; done *= 2)
        memcpy(s->block + done * width * size, s->block, (size_t)(fr_min(done, s->rows - done) * width * size));
}

static bool holds(const stage *s, const char *place, const cpu_tile *tile, bool is_one_row) {
    return place == s->place && tile->rows <= s->rows &&
           (is_one_row ? tile->columns <= s->columns : tile->columns == s->columns);
}

static void run_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const cpu_program_step *step = params;
    stage stages[CPU_MAX_OPERANDS];
    void *slots[CPU_PROGRAM_VALUES];
    lay_out_slots(step, (char *)cpu_at(context, step->memory) + thread * step->thread_bytes, stages, slots);
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, &step->tiling, begin);
    for (int64_t position = begin; position < end; position++, fr_cpu_tile_next(&tile, &step->tiling)) {
        const int64_t count = tile.rows * step->middle.size * tile.columns;
        const bool is_short = count < CPU_MIN_BLOCK; // then the kernels would overrun an operand in place
        for (int i = 0; i < step->operand_count; i++) {
            const cpu_program_operand *operand = &step->operands[i];
            char *place = cpu_at(context, operand->ref);
            place += cpu_tile_offset(&tile, &step->tiling, i) * operand->element_size;
            stage *s = &stages[i];
            slots[i] = operand->access == CPU_IN_PLACE && !is_short ? place : s->block;
            if (slots[i] == place || holds(s, place, &tile, count == tile.columns)) continue;
            *s = (stage){s->block, place, tile.rows, tile.columns};
            if (!operand->is_output) stage_input(step, i, s);
        }
        for (const cpu_instruction *next = step->code; next < step->code + step->length; next++)
            next->kernel(next, slots, next->has_uniform_result ? CPU_MIN_BLOCK : count);
        for (int i = 0; i < step->operand_count; i++)
            if (step->operands[i].is_output && slots[i] == stages[i].block) copy_rows(step, i, &stages[i], tile.rows);
    }
}

fr_status fr_cpu_run_program(const void *params, const cpu_context *context) {
    const cpu_program_step *step = params;
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling), step->tile_cost, run_tiles, step);
    return NULL;
}
