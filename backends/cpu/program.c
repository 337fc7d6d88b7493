// The values of a program, and their types. program_step.c makes a step of them.
#include "cpu/program.h"

#include "graph/half.h"

static int add_value(cpu_program *program, cpu_program_value value) {
    program->values[program->value_count] = value;
    return program->value_count++;
}

static int add_instruction(cpu_program *program, cpu_instruction instruction, ferrule_dtype result) {
    return add_value(program, (cpu_program_value){CPU_VALUE_COMPUTED, result, -1, .instruction = instruction});
}

void fr_cpu_program_start(cpu_program *program, const fr_shape *shape) {
    program->shape = *shape;
    program->view_count = program->value_count = 0;
}

int fr_cpu_program_input(cpu_program *program, const fr_view *view) {
    program->views[program->view_count] = fr_view_broadcast(view, &program->shape);
    return add_value(program, (cpu_program_value){CPU_VALUE_INPUT, view->dtype, program->view_count++});
}

int fr_cpu_program_constant(cpu_program *program, double number) {
    return add_value(program, (cpu_program_value){CPU_VALUE_CONSTANT, FERRULE_UNDEFINED, -1, .number = number});
}

int fr_cpu_program_scalar(cpu_program *program, const fr_tensor *tensor) {
    cpu_program_value value = {CPU_VALUE_CONSTANT, tensor->dtype, -1, .element = 0};
    memcpy(&value.element, tensor->data, ferrule_dtype_size(tensor->dtype));
    return add_value(program, value);
}

// ---- Casts ----

static int cast_constant(cpu_program *program, int index, ferrule_dtype to) {
    cpu_program_value *value = &program->values[index];
    uint64_t element = 0;
    const fr_tensor from = {value->dtype, .data = &value->element}, result = {to, .data = &element};
    if (value->dtype == FERRULE_UNDEFINED) {
        fr_set_real(&result, 0, value->number);
        *value = (cpu_program_value){CPU_VALUE_CONSTANT, to, -1, .element = element};
        return index;
    }
    if (fr_dtype_is_float(from.dtype) || (from.dtype == FERRULE_UINT64 && fr_dtype_is_float(to)))
        fr_set_real(&result, 0, fr_get_real(&from, 0));
    else
        fr_set_int(&result, 0, fr_get_int(&from, 0));
    return fr_cpu_program_scalar(program, &result);
}

// One instruction that changes a value's type, which is added only if the program does not have it yet.
static int converted(cpu_program *program, cpu_operation operation, int value, ferrule_dtype to) {
    if (program->values[value].dtype == to) return value;
    for (int i = value + 1; i < program->value_count; i++) {
        const cpu_program_value *other = &program->values[i];
        if (other->kind == CPU_VALUE_COMPUTED && other->dtype == to && other->instruction.operation == operation &&
            other->instruction.operands[0] == value)
            return i;
    }
    return add_instruction(program, (cpu_instruction){operation, .operands = {value, value, value}}, to);
}

// The 16-bit float that a value was widened from, or else the value.
static int before_widening(const cpu_program *program, int value) {
    const cpu_program_value *wide = &program->values[value];
    if (wide->kind != CPU_VALUE_COMPUTED || wide->instruction.operation != CPU_OP_CAST) return value;
    int source = wide->instruction.operands[0];
    return fr_dtype_is_half(program->values[source].dtype) ? source : value;
}

// Whether narrowing the value to `to` gives what its instruction gives on the 16-bit float that it was widened from.
static bool only_changes_sign(const cpu_program *program, const cpu_program_value *value, ferrule_dtype to) {
    if (value->kind != CPU_VALUE_COMPUTED || !fr_dtype_is_half(to)) return false;
    const cpu_instruction *made = &value->instruction;
    return made->operation >= CPU_OP_NEGATE && made->operation <= CPU_OP_SIGN &&
           program->values[before_widening(program, made->operands[0])].dtype == to;
}

int fr_cpu_program_cast(cpu_program *program, int value, ferrule_dtype to) {
    const cpu_program_value *source = &program->values[value];
    ferrule_dtype from = source->dtype;
    if (from == to) return value;
    if (source->kind == CPU_VALUE_CONSTANT) return cast_constant(program, value, to);
    if (to == FERRULE_BOOL)
        return cpu_program_binary(program, CPU_OP_UNEQUAL, value, fr_cpu_program_constant(program, 0));
    if (source->kind == CPU_VALUE_COMPUTED && source->instruction.operation == CPU_OP_QUANTISE &&
        fr_dtype_bits(to) == 8) {
        cpu_instruction merged = source->instruction; // the first is dropped later, unless something else reads it
        merged.operation = CPU_OP_QUANTISE_TO_BYTE;
        return add_instruction(program, merged, to);
    }
    if (only_changes_sign(program, source, to)) {
        int narrow = before_widening(program, source->instruction.operands[0]);
        return add_instruction(
            program, (cpu_instruction){source->instruction.operation, .operands = {narrow, narrow, narrow}}, to);
    }
    // Rounding to float32 and then to 16 bits would round twice. That cannot matter for an integer on its way to
    // float16, which overflows before float32 has to round.
    bool rounds_twice =
        from == FERRULE_FLOAT64 || (to == FERRULE_BFLOAT16 && fr_dtype_is_integer(from) && fr_dtype_bits(from) > 16);
    if (fr_dtype_is_half(to) && rounds_twice)
        value = converted(program, CPU_OP_ROUND_TO_ODD, converted(program, CPU_OP_CAST, value, FERRULE_FLOAT64),
                          FERRULE_FLOAT32);
    if (fr_dtype_is_half(from) || fr_dtype_is_half(to)) value = converted(program, CPU_OP_CAST, value, FERRULE_FLOAT32);
    return converted(program, CPU_OP_CAST, value, to);
}

// ---- Instructions ----

static ferrule_dtype working_type(const cpu_program *program, const cpu_instruction *instruction) {
    cpu_operation operation = instruction->operation;
    if (operation == CPU_OP_QUANTISE || operation == CPU_OP_DEQUANTISE) return FERRULE_FLOAT32;
    for (int k = operation == CPU_OP_SELECT; k < 3; k++) {
        ferrule_dtype dtype = program->values[instruction->operands[k]].dtype;
        if (dtype != FERRULE_UNDEFINED) return fr_dtype_is_half(dtype) ? FERRULE_FLOAT32 : dtype;
    }
    return FERRULE_FLOAT32;
}

int fr_cpu_program_emit(cpu_program *program, cpu_instruction instruction) {
    const uint64_t dequantisable = FERRULE_BIT(FERRULE_INT8) | FERRULE_BIT(FERRULE_UINT8) | FERRULE_BIT(FERRULE_INT32);
    cpu_operation operation = instruction.operation;
    ferrule_dtype dtype = working_type(program, &instruction);
    if (operation == CPU_OP_IS_NAN || operation == CPU_OP_EQUALS_EITHER) { // these read 16-bit floats as they are
        for (int k = 0; k < 3; k++) instruction.operands[k] = before_widening(program, instruction.operands[k]);
        dtype = program->values[instruction.operands[0]].dtype;
    }
    ferrule_dtype first = program->values[instruction.operands[0]].dtype;
    if (operation == CPU_OP_SELECT)
        first = FERRULE_BOOL;
    else if (operation != CPU_OP_DEQUANTISE || !fr_dtype_in(first, dequantisable))
        first = dtype;
    for (int k = 0; k < 3; k++)
        instruction.operands[k] = fr_cpu_program_cast(program, instruction.operands[k], k ? dtype : first);
    bool compares = operation >= CPU_OP_EQUAL && operation <= CPU_OP_EQUALS_EITHER;
    return add_instruction(program, instruction, compares ? FERRULE_BOOL : dtype);
}

void fr_cpu_program_output(cpu_program *program, int value, const fr_view *view) {
    value = fr_cpu_program_cast(program, value, view->dtype);
    const cpu_program_value *made = &program->values[value];
    if (made->kind != CPU_VALUE_COMPUTED || made->operand >= 0)
        value =
            add_instruction(program, (cpu_instruction){CPU_OP_MOVE, .operands = {value, value, value}}, view->dtype);
    program->views[program->view_count] = *view;
    program->values[value].operand = program->view_count++;
}
