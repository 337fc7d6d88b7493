// Makes a step of a program: allocates its registers, finds its kernels, and cuts its views into tiles.
#include "base/numbers.h"
#include "cpu/layout.h"
#include "cpu/live_rows.h"
#include "cpu/program_run.h"

#define COSTLY_PASSES 4 // what an instruction from CPU_OP_FIRST_COSTLY on counts as

// ---- Instructions ----

// Sets each value's last reader, or 0 if it has none, and counts the values that are needed.
static void find_last_reads(const cpu_program *program, int *last_read, int *constant_count, int *length) {
    for (int i = 0; i < program->value_count; i++) last_read[i] = 0;
    for (int i = program->value_count - 1; i >= 0; i--) {
        const cpu_program_value *value = &program->values[i];
        if (!last_read[i] && value->operand < 0) continue;
        *constant_count += value->kind == CPU_VALUE_CONSTANT;
        if (value->kind != CPU_VALUE_COMPUTED) continue;
        ++*length;
        for (int k = 0; k < 3; k++)
            if (!last_read[value->instruction.operands[k]]) last_read[value->instruction.operands[k]] = i;
    }
}

// Drops dead values and allocates a slot to each of the rest. A register is reused after the last instruction that
// reads it. `widest` becomes the largest size of an element.
static fr_status assemble(fr_arena *arena, const cpu_program *program, cpu_program_step *step, int64_t *widest) {
    int last_read[CPU_PROGRAM_VALUES], slot_of[CPU_PROGRAM_VALUES], busy_until[CPU_PROGRAM_VALUES];
    int constant_count = 0, length = 0;
    find_last_reads(program, last_read, &constant_count, &length);
    cpu_program_constant *constants = fr_arena_alloc(arena, (size_t)constant_count, sizeof *constants);
    step->constants = constants;
    step->code = fr_arena_alloc(arena, (size_t)length, sizeof *step->code);
    FR_NEED(constants && step->code);

    for (int i = 0; i < program->value_count; i++) {
        const cpu_program_value *value = &program->values[i];
        if (!last_read[i] && value->operand < 0) continue;
        int64_t size = (int64_t)ferrule_dtype_size(value->dtype);
        *widest = fr_max(*widest, size);
        if (value->kind == CPU_VALUE_CONSTANT) {
            slot_of[i] = program->view_count + step->constant_count;
            constants[step->constant_count++] = (cpu_program_constant){value->element, size};
        } else if (value->operand >= 0) {
            slot_of[i] = value->operand;
            step->operands[value->operand].is_output = value->kind == CPU_VALUE_COMPUTED;
            step->operands[value->operand].element_size = size;
        } else {
            int chosen = 0;
            while (chosen < step->register_count && busy_until[chosen] >= i) chosen++;
            if (chosen == step->register_count) step->register_count++;
            busy_until[chosen] = last_read[i];
            slot_of[i] = program->view_count + constant_count + chosen;
        }
        if (value->kind != CPU_VALUE_COMPUTED) continue;
        cpu_instruction *instruction = &step->code[step->length++];
        *instruction = value->instruction;
        ferrule_dtype type = program->values[instruction->operands[instruction->operation == CPU_OP_SELECT]].dtype;
        instruction->kernel = step->kernels->find(instruction->operation, type, value->dtype);
        if (!instruction->kernel)
            return fr_error(FERRULE_UNSUPPORTED, "no element-wise kernel does this on %s", ferrule_dtype_name(type));
        instruction->result = slot_of[i];
        for (int k = 0; k < 3; k++) instruction->operands[k] = slot_of[value->instruction.operands[k]];
    }
    return NULL;
}

// An instruction whose operands are all uniform has a uniform result, unless that is an output.
static void mark_uniform(cpu_program_step *step) {
    bool is_uniform[CPU_PROGRAM_VALUES] = {0};
    for (int i = 0; i < step->operand_count + step->constant_count; i++)
        is_uniform[i] = i >= step->operand_count || step->operands[i].access == CPU_UNIFORM;
    for (cpu_instruction *next = step->code; next < step->code + step->length; next++) {
        next->has_uniform_result = next->result >= step->operand_count;
        for (int k = 0; k < 3; k++) {
            next->is_uniform[k] = is_uniform[next->operands[k]];
            next->has_uniform_result &= next->is_uniform[k];
        }
        is_uniform[next->result] = next->has_uniform_result;
    }
}

// ---- Tiles ----

// The loop to take a tile's rows from, when the two inside it have only `inner` iterations.
static int loop_for_rows(const cpu_loop_nest *nest, int64_t inner) {
    int chosen = nest->rank - 1;
    for (int level = chosen - 1; level >= 0 && nest->loops[chosen].size * inner < CPU_MIN_BLOCK; level--)
        if (nest->loops[level].size > nest->loops[chosen].size) chosen = level;
    return chosen;
}

// Whether a tile of several rows would copy nothing for each tile: each operand has its rows end to end, or repeats
// one.
static bool rows_join_freely(const cpu_tiling *tiling) {
    for (int i = 0; i < tiling->outer.operands; i++) {
        bool is_dense = tiling->columns.strides[i] == 1 && tiling->rows.strides[i] == tiling->columns.size;
        if (!is_dense && tiling->rows.strides[i] != 0) return false;
    }
    return true;
}

// A tile is part of a long row, several short rows, or a block that an operand can be transposed into.
static void plan_tiles(const cpu_program *program, const cpu_blocking *blocking, int64_t block, int64_t widest,
                       cpu_program_step *step) {
    enum { FEW_ROWS = 4 };
    cpu_tiling *tiling = &step->tiling;
    fr_order order = fr_view_order(&program->views[program->view_count - 1]);
    fr_cpu_nest_make(&tiling->outer, program->views, program->view_count, &order, 0);
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    int across = -1;
    for (int i = 0; i < program->view_count && across < 0; i++)
        if (tiling->columns.strides[i] > 1) across = fr_cpu_nest_find_contiguous(&tiling->outer, i);
    tiling->rows = across < 0 ? cpu_nest_take_innermost(&tiling->outer) : fr_cpu_nest_take(&tiling->outer, across);
    step->middle = (cpu_loop){.size = 1};

    int64_t columns = tiling->columns.size, plane = tiling->rows.size * columns, rows;
    if (plane < CPU_MIN_BLOCK && tiling->outer.rank > 0) {
        step->middle = tiling->rows;
        tiling->rows = fr_cpu_nest_take(&tiling->outer, loop_for_rows(&tiling->outer, plane));
        tiling->tile_columns = columns;
        rows = block / plane;
    } else {
        // A lone instruction on operands in place has nothing to keep in L1.
        if (step->length == 1 && plane == columns && rows_join_freely(tiling) && across < 0) block *= FEW_ROWS;
        int64_t most = across < 0 ? block : block / fr_min(tiling->rows.size, CPU_MAX_LANES);
        int64_t unit = across < 0 ? CPU_MIN_BLOCK : CPU_MAX_LANES;
        most = fr_max(most / unit * unit, unit);
        tiling->tile_columns = fr_min(columns, fr_round_up(fr_ceil_div(columns, fr_ceil_div(columns, most)), unit));
        rows = block / tiling->tile_columns;
        bool is_long = across < 0 && columns * widest >= blocking->elementwise.long_row_bytes;
        if (is_long && !(rows >= FEW_ROWS && tiling->rows.size >= FEW_ROWS * rows && rows_join_freely(tiling)))
            rows = 1;
    }
    tiling->tile_rows =
        fr_clamp(rows > CPU_MAX_LANES ? rows / CPU_MAX_LANES * CPU_MAX_LANES : rows, 1, tiling->rows.size);
}

static cpu_access access_of(const cpu_program_step *step, int index) {
    const cpu_tiling *tiling = &step->tiling;
    const cpu_loop *loops[] = {&tiling->columns, &step->middle, &tiling->rows};
    const int64_t sizes[] = {tiling->tile_columns, step->middle.size, tiling->tile_rows};
    bool is_contiguous = true, is_uniform = !step->operands[index].is_output;
    int64_t span = 1;
    for (int i = 0; i < 3; span *= loops[i]->size, i++) {
        if (sizes[i] == 1) continue;
        is_contiguous &= loops[i]->strides[index] == span && (i == 0 || sizes[0] == loops[0]->size);
        is_uniform &= loops[i]->strides[index] == 0;
    }
    return is_uniform ? CPU_UNIFORM : is_contiguous ? CPU_IN_PLACE : CPU_STAGED;
}

// ---- The step ----

static cpu_step_info describe(const fr_node *node, const char *kind, const cpu_program *program) {
    double count = (double)fr_shape_count(&program->shape);
    cpu_step_info info = {
        .node = node, .kind = kind, .run = fr_cpu_run_program, .params_size = sizeof(cpu_program_step)};
    for (int i = 0; i < program->value_count; i++)
        info.flops += program->values[i].kind == CPU_VALUE_COMPUTED ? count : 0;
    for (int i = 0; i < program->view_count; i++)
        info.bytes +=
            (double)fr_cpu_view_distinct(&program->views[i]) * (double)ferrule_dtype_size(program->views[i].dtype);
    return info;
}

fr_status fr_cpu_program_add_step(cpu_lowering *lowering, const fr_node *node, const char *kind,
                                  const cpu_program *program) {
    cpu_step_info info = describe(node, kind, program);
    cpu_program_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    step->kernels = lowering->target->isa.elementwise;
    step->copier = lowering->target->isa.copy;
    step->operand_count = program->view_count;
    int64_t widest = 1;
    FR_TRY(assemble(lowering->arena, program, step, &widest));

    const cpu_blocking *blocking = lowering->target->blocking;
    int64_t fitting = blocking->elementwise.l1_bytes / widest / (step->register_count + program->view_count);
    int64_t block = fr_clamp(fitting - fitting % blocking->elementwise.min_block, blocking->elementwise.min_block,
                             blocking->elementwise.max_block_bytes / widest);
    plan_tiles(program, blocking, block, widest, step);
    const fr_view *results[CPU_MAX_OPERANDS];
    for (int i = 0; i < program->view_count; i++) results[i] = step->operands[i].is_output ? &program->views[i] : NULL;
    fr_cpu_follow_tiles(lowering, &step->tiling, results);
    int64_t staged = 0, passes = step->operand_count;
    for (int i = 0; i < program->view_count; i++) {
        step->operands[i].ref = fr_cpu_use(lowering, &program->views[i]);
        step->operands[i].access = access_of(step, i);
        staged += step->operands[i].access == CPU_STAGED;
    }
    mark_uniform(step);

    int64_t elements = step->tiling.tile_rows * step->middle.size * step->tiling.tile_columns;
    for (int i = 0; i < step->length; i++) passes += step->code[i].operation < CPU_OP_FIRST_COSTLY ? 1 : COSTLY_PASSES;
    step->tile_cost = fr_ceil_div(elements * passes * widest, sizeof(float));
    // The extra line takes what `spread` writes past the end, and keeps registers out of the same sets of the cache.
    step->register_bytes = fr_round_up(fr_max(elements, CPU_MIN_BLOCK) * widest, FR_ALIGNMENT) + FR_ALIGNMENT;
    step->small_bytes = CPU_MIN_BLOCK * widest + FR_ALIGNMENT;
    step->thread_bytes = (step->register_count + staged) * step->register_bytes +
                         (step->constant_count + step->operand_count - staged) * step->small_bytes;
    return fr_cpu_temporary(lowering, step->thread_bytes * lowering->threads, &step->memory);
}
