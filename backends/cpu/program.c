#include "cpu/program.h"

#include "base/numbers.h"
#include "cpu/kernels/copy.h"
#include "cpu/layout.h"
#include "cpu/live_rows.h"

// ---- Running ----

typedef struct program_operand {
    cpu_ref ref;
    int64_t element_size;
    bool is_output;
    bool is_staged; // its part of a tile is not contiguous, so it passes through a register
} program_operand;

// The slots are the operands, then the constants, then the registers.
typedef struct program_step {
    const cpu_elementwise_kernels *kernels;
    const cpu_copy_kernels *copier;
    cpu_tiling tiling;
    program_operand operands[CPU_MAX_OPERANDS];
    int operand_count, constant_count, register_count, length;
    const float *constants;
    const cpu_instruction *code;
    cpu_ref memory; // for each thread
    int64_t register_bytes, thread_bytes;
} program_step;

static void lay_out_slots(const program_step *step, char *memory, cpu_slot *slots) {
    for (int i = 0; i < step->operand_count; i++) {
        *slots++ = (cpu_slot){memory, false};
        if (step->operands[i].is_staged) memory += step->register_bytes;
    }
    for (int i = 0; i < step->constant_count; i++, memory += CPU_UNIFORM_FLOATS * sizeof(float)) {
        *slots++ = (cpu_slot){memory, true};
        for (int lane = 0; lane < CPU_UNIFORM_FLOATS; lane++) ((float *)memory)[lane] = step->constants[i];
    }
    for (int i = 0; i < step->register_count; i++, memory += step->register_bytes) *slots++ = (cpu_slot){memory, false};
}

// Copies an operand's part of a tile into its register, or out of it.
static void stage(const program_step *step, int index, const cpu_tile *tile, char *place, char *block) {
    int64_t size = step->operands[index].element_size;
    int64_t row = step->tiling.rows.strides[index], column = step->tiling.columns.strides[index];
    if (step->operands[index].is_output)
        step->copier->plane(&(cpu_plane){tile->rows, tile->columns, size, block, tile->columns, 1, place, row, column});
    else
        step->copier->plane(&(cpu_plane){tile->rows, tile->columns, size, place, row, column, block, tile->columns, 1});
}

static void run_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const program_step *step = params;
    cpu_slot slots[CPU_PROGRAM_VALUES];
    lay_out_slots(step, (char *)cpu_at(context, step->memory) + thread * step->thread_bytes, slots);
    // The part of each staged operand that its register holds now. A broadcast operand is thus copied once for many
    // tiles.
    struct {
        char *place;
        int64_t rows, columns;
    } held[CPU_MAX_OPERANDS] = {0};

    cpu_tile tile;
    fr_cpu_tile_seek(&tile, &step->tiling, begin);
    for (int64_t position = begin; position < end; position++, fr_cpu_tile_next(&tile, &step->tiling)) {
        for (int i = 0; i < step->operand_count; i++) {
            const program_operand *operand = &step->operands[i];
            char *place = cpu_at(context, operand->ref);
            place += cpu_tile_offset(&tile, &step->tiling, i) * operand->element_size;
            if (!operand->is_staged) {
                slots[i].data = place;
                continue;
            }
            bool fits = tile.rows == 1 ? tile.columns <= held[i].columns : tile.columns == held[i].columns;
            if (place == held[i].place && fits && tile.rows <= held[i].rows) continue;
            held[i].place = place;
            held[i].rows = tile.rows;
            held[i].columns = tile.columns;
            if (!operand->is_output) stage(step, i, &tile, place, slots[i].data);
        }
        step->kernels->run(step->code, step->length, slots, tile.rows * tile.columns);
        for (int i = 0; i < step->operand_count; i++)
            if (step->operands[i].is_output && step->operands[i].is_staged)
                stage(step, i, &tile, held[i].place, slots[i].data);
    }
}

static fr_status run_program(const void *params, const cpu_context *context) {
    const program_step *step = params;
    int64_t cost = step->tiling.tile_rows * step->tiling.tile_columns * (step->operand_count + step->length);
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling), cost, run_tiles, step);
    return NULL;
}

// ---- Building ----

// How a type is read into a register, and written from one.
static const struct {
    cpu_operation from, to;
} conversions[FR_DTYPE_COUNT] = {
    [FERRULE_FLOAT32] = {CPU_OP_MOVE, CPU_OP_MOVE},       [FERRULE_FLOAT16] = {CPU_OP_FROM_F16, CPU_OP_TO_F16},
    [FERRULE_BOOL] = {CPU_OP_FROM_BOOL, CPU_OP_TO_BYTE},  [FERRULE_UINT8] = {CPU_OP_FROM_UINT8, CPU_OP_TO_BYTE},
    [FERRULE_INT8] = {CPU_OP_FROM_INT8, CPU_OP_TO_BYTE},  [FERRULE_INT32] = {CPU_OP_FROM_INT32, CPU_OP_TO_INT32},
    [FERRULE_INT64] = {CPU_OP_INT_MOVE, CPU_OP_INT_MOVE}, [FERRULE_BFLOAT16] = {CPU_OP_FROM_BF16, CPU_OP_TO_BF16},
};

bool fr_cpu_program_takes(ferrule_dtype dtype) {
    return conversions[dtype].from != 0;
}

static bool is_stored_as_held(ferrule_dtype dtype) {
    return dtype == FERRULE_FLOAT32 || dtype == FERRULE_INT64;
}

static int add_value(cpu_program *program, cpu_program_value value) {
    program->values[program->value_count] = value;
    return program->value_count++;
}

void fr_cpu_program_start(cpu_program *program, const fr_shape *shape) {
    program->shape = *shape;
    program->view_count = program->value_count = 0;
}

int fr_cpu_program_input(cpu_program *program, const fr_view *view) {
    program->views[program->view_count] = fr_view_broadcast(view, &program->shape);
    int stored = add_value(program, (cpu_program_value){CPU_VALUE_INPUT, program->view_count++});
    return is_stored_as_held(view->dtype) ? stored : cpu_program_unary(program, conversions[view->dtype].from, stored);
}

int fr_cpu_program_constant(cpu_program *program, float value) {
    return add_value(program, (cpu_program_value){CPU_VALUE_CONSTANT, -1, {.alpha = value}});
}

// Quantising merges with the conversion to bytes after it, and dequantising with the conversion before it. The
// instruction that is left over is dropped later, unless something else reads it.
int fr_cpu_program_emit(cpu_program *program, cpu_instruction instruction) {
    const cpu_instruction *first = &program->values[instruction.operands[0]].instruction;
    if (instruction.operation == CPU_OP_TO_BYTE && first->operation == CPU_OP_QUANTISE) {
        instruction = *first;
        instruction.operation = CPU_OP_QUANTISE_TO_BYTE;
    } else if (instruction.operation == CPU_OP_DEQUANTISE &&
               (first->operation == CPU_OP_FROM_UINT8 || first->operation == CPU_OP_FROM_INT8)) {
        instruction.operation =
            first->operation == CPU_OP_FROM_UINT8 ? CPU_OP_DEQUANTISE_UINT8 : CPU_OP_DEQUANTISE_INT8;
        instruction.operands[0] = first->operands[0];
    }
    return add_value(program, (cpu_program_value){CPU_VALUE_COMPUTED, -1, instruction});
}

void fr_cpu_program_output(cpu_program *program, int value, const fr_view *view) {
    const cpu_program_value *made = &program->values[value];
    if (!is_stored_as_held(view->dtype) || made->kind != CPU_VALUE_COMPUTED || made->operand >= 0)
        value = cpu_program_unary(program, conversions[view->dtype].to, value);
    program->views[program->view_count] = *view;
    program->values[value].operand = program->view_count++;
}

// Drops dead values and allocates a slot to each of the rest. A register is reused after the last instruction that
// reads it.
static fr_status assemble(fr_arena *arena, const cpu_program *program, program_step *step) {
    int last_read[CPU_PROGRAM_VALUES], slot_of[CPU_PROGRAM_VALUES], busy_until[CPU_PROGRAM_VALUES];
    int constant_count = 0, length = 0;
    for (int i = 0; i < program->value_count; i++) last_read[i] = 0;
    for (int i = program->value_count - 1; i >= 0; i--) {
        const cpu_program_value *value = &program->values[i];
        if (!last_read[i] && value->operand < 0) continue;
        constant_count += value->kind == CPU_VALUE_CONSTANT;
        if (value->kind != CPU_VALUE_COMPUTED) continue;
        length++;
        for (int k = 0; k < 3; k++)
            if (!last_read[value->instruction.operands[k]]) last_read[value->instruction.operands[k]] = i;
    }
    float *constants = fr_arena_alloc(arena, (size_t)constant_count, sizeof *constants);
    cpu_instruction *code = fr_arena_alloc(arena, (size_t)length, sizeof *code);
    FR_NEED(constants && code);
    step->constants = constants;
    step->code = code;

    for (int i = 0; i < program->value_count; i++) {
        const cpu_program_value *value = &program->values[i];
        if (!last_read[i] && value->operand < 0) continue;
        if (value->kind == CPU_VALUE_CONSTANT) {
            slot_of[i] = program->view_count + step->constant_count;
            constants[step->constant_count++] = value->instruction.alpha;
        } else if (value->operand >= 0) {
            slot_of[i] = value->operand;
            step->operands[value->operand].is_output = value->kind == CPU_VALUE_COMPUTED;
        } else {
            int chosen = 0;
            while (chosen < step->register_count && busy_until[chosen] >= i) chosen++;
            if (chosen == step->register_count) step->register_count++;
            busy_until[chosen] = last_read[i];
            slot_of[i] = program->view_count + constant_count + chosen;
        }
        if (value->kind != CPU_VALUE_COMPUTED) continue;
        cpu_instruction *instruction = &code[step->length++];
        *instruction = value->instruction;
        instruction->result = slot_of[i];
        for (int k = 0; k < 3; k++) instruction->operands[k] = slot_of[value->instruction.operands[k]];
    }
    return NULL;
}

static int64_t widest_element(const cpu_program *program) {
    for (int i = 0; i < program->view_count; i++)
        if (cpu_program_is_integer(program->views[i].dtype)) return sizeof(int64_t);
    for (int i = 0; i < program->value_count; i++)
        if (program->values[i].instruction.operation == CPU_OP_FLOAT_TO_INT) return sizeof(int64_t);
    return sizeof(float);
}

// A tile is part of a long row, several short rows, or a block that an operand can be transposed into.
static void plan_tiles(const cpu_program *program, const cpu_blocking *blocking, int64_t block, cpu_tiling *tiling) {
    fr_order order = fr_view_order(&program->views[program->view_count - 1]);
    fr_cpu_nest_make(&tiling->outer, program->views, program->view_count, &order, 0);
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    int across = -1;
    for (int i = 0; i < program->view_count && across < 0; i++)
        if (tiling->columns.strides[i] > 1) across = fr_cpu_nest_find_contiguous(&tiling->outer, i);
    tiling->rows = across < 0 ? cpu_nest_take_innermost(&tiling->outer) : fr_cpu_nest_take(&tiling->outer, across);

    int64_t columns = tiling->columns.size,
            widest = across < 0 ? block : block / fr_min(tiling->rows.size, CPU_MAX_LANES);
    widest = fr_max(widest / CPU_MAX_LANES * CPU_MAX_LANES, CPU_MAX_LANES);
    tiling->tile_columns =
        fr_min(columns, fr_round_up(fr_ceil_div(columns, fr_ceil_div(columns, widest)), CPU_MAX_LANES));
    int64_t rows = across < 0 && columns >= blocking->elementwise.long_row ? 1 : block / tiling->tile_columns;
    tiling->tile_rows =
        fr_clamp(rows > CPU_MAX_LANES ? rows / CPU_MAX_LANES * CPU_MAX_LANES : rows, 1, tiling->rows.size);
}

fr_status fr_cpu_program_add_step(cpu_lowering *lowering, const fr_node *node, const char *kind,
                                  const cpu_program *program) {
    double count = (double)fr_shape_count(&program->shape);
    cpu_step_info info = {.node = node, .kind = kind, .run = run_program, .params_size = sizeof(program_step)};
    for (int i = 0; i < program->value_count; i++)
        info.flops += program->values[i].kind == CPU_VALUE_COMPUTED ? count : 0;
    for (int i = 0; i < program->view_count; i++)
        info.bytes +=
            (double)fr_cpu_view_distinct(&program->views[i]) * (double)ferrule_dtype_size(program->views[i].dtype);
    program_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    step->kernels = lowering->target->isa.elementwise;
    step->copier = lowering->target->isa.copy;
    step->operand_count = program->view_count;
    FR_TRY(assemble(lowering->arena, program, step));

    const cpu_blocking *blocking = lowering->target->blocking;
    int64_t size = widest_element(program), blocks = step->register_count;
    int64_t fitting = blocking->elementwise.l1_bytes / size / (blocks + program->view_count);
    int64_t block = fr_clamp(fitting - fitting % blocking->elementwise.min_block, blocking->elementwise.min_block,
                             blocking->elementwise.max_block);
    cpu_tiling *tiling = &step->tiling;
    plan_tiles(program, blocking, block, tiling);
    const fr_view *results[CPU_MAX_OPERANDS];
    for (int i = 0; i < program->view_count; i++) results[i] = step->operands[i].is_output ? &program->views[i] : NULL;
    fr_cpu_follow_tiles(lowering, tiling, results);
    for (int i = 0; i < program->view_count; i++) {
        program_operand *operand = &step->operands[i];
        operand->ref = fr_cpu_use(lowering, &program->views[i]);
        operand->element_size = (int64_t)ferrule_dtype_size(program->views[i].dtype);
        bool whole_rows =
            tiling->tile_columns == tiling->columns.size && tiling->rows.strides[i] == tiling->columns.size;
        operand->is_staged =
            (tiling->tile_columns > 1 && tiling->columns.strides[i] != 1) || (tiling->tile_rows > 1 && !whole_rows);
        blocks += operand->is_staged;
    }
    // The extra line keeps registers from falling into the same sets of the cache.
    step->register_bytes = fr_round_up(tiling->tile_rows * tiling->tile_columns * size, FR_ALIGNMENT) + FR_ALIGNMENT;
    step->thread_bytes = blocks * step->register_bytes + (step->constant_count + 1) * FR_ALIGNMENT;
    return fr_cpu_temporary(lowering, step->thread_bytes * lowering->threads, &step->memory);
}
