// Each expression becomes a function, which the compiler inlines. All of them get all the kernel's arguments.
#include "gpu/source.h"

#include <string.h>

#include "base/text.h"
#include "gpu/lowering.h"

static const char *const type_names[FR_DTYPE_COUNT] = {
    [FERRULE_UNDEFINED] = "void", [FERRULE_FLOAT32] = "float", [FERRULE_FLOAT16] = "float", [FERRULE_BOOL] = "u8",
    [FERRULE_INT8] = "i8",        [FERRULE_UINT8] = "u8",      [FERRULE_INT16] = "i16",     [FERRULE_UINT16] = "u16",
    [FERRULE_INT32] = "int",      [FERRULE_UINT32] = "u32",    [FERRULE_INT64] = "i64",     [FERRULE_UINT64] = "u64",
};

const char *fr_gpu_value_type(ferrule_dtype dtype) {
    return type_names[dtype];
}

typedef struct kernel {
    unsigned visit;
    fr_text text;
    int function_count, word_count, buffer_count;
    bool is_too_large;
    int32_t words[GPU_MAX_WORDS];
    gpu_reference references[GPU_MAX_BUFFERS];
    const gpu_name *pointers[GPU_MAX_BUFFERS];
    double flops;
} kernel;

// ---- Names ----

static void print_word(kernel *k, const gpu_name *name, int index) {
    if (name->is_fixed) {
        fr_text_add(&k->text, "(int)%uu", (unsigned)name->words[index]);
    } else if (k->word_count < GPU_MAX_WORDS) {
        k->words[k->word_count] = name->words[index];
        fr_text_add(&k->text, "words.at[%d]", k->word_count++);
    } else {
        k->is_too_large = true;
    }
}

static void print_variable(kernel *k, const gpu_name *name) {
    bool is_divisor = name->kind == GPU_NAME_DIVISORS;
    fr_text_add(&k->text, "    const %s %s%s", is_divisor ? "divisor" : "int", name->name,
                name->is_array ? "[] = {" : " = ");
    for (int i = 0; i < name->word_count; i++) {
        fr_text_add(&k->text, "%s%s", i ? ", " : "", is_divisor && i % 3 == 0 ? "{" : "");
        print_word(k, name, i);
        if (is_divisor && i % 3 == 2) fr_text_add(&k->text, "}");
    }
    fr_text_add(&k->text, name->is_array ? "};\n" : ";\n");
}

static void print_map(kernel *k, const gpu_name *name) {
    static const char *const start[] = {"(int)((u32)", " + (u32)(i) * "};
    static const char *const term[] = {" + (u32)", " * quotient(i, ", ", "};
    fr_text_add(&k->text, "#define %s(i) ", name->name);
    for (int i = 0; i < name->word_count; i++) {
        fr_text_add(&k->text, "%s", i < 2 ? start[i] : term[(i - 2) % 3]);
        print_word(k, name, i);
        if (i > 2 && (i - 2) % 3 == 2) fr_text_add(&k->text, ")");
    }
    fr_text_add(&k->text, ")\n");
}

static int buffer_argument(kernel *k, const gpu_name *name) {
    for (int i = 0; i < k->buffer_count; i++) {
        if (k->references[i].buffer == name->buffer) return i;
    }
    k->is_too_large |= k->buffer_count == GPU_MAX_BUFFERS;
    if (k->is_too_large) return 0;
    k->pointers[k->buffer_count] = name;
    k->references[k->buffer_count].buffer = name->buffer;
    return k->buffer_count++;
}

static const char *indices_of(const gpu_expression *expression) {
    return expression->indices ? expression->indices : "i";
}

static void print_call(kernel *k, const char *name, const gpu_expression *callee) {
    const char *indices = indices_of(callee);
    fr_text_add(&k->text, "#define %s(%s) function%d(ARGUMENTS, %s)\n", name, indices, callee->function, indices);
}

static void print_name(kernel *k, const gpu_name *name) {
    switch (name->kind) {
    case GPU_NAME_INTS:
    case GPU_NAME_DIVISORS: print_variable(k, name); break;
    case GPU_NAME_MAP: print_map(k, name); break;
    case GPU_NAME_TEXT: fr_text_add(&k->text, "#define %s %s\n", name->name, name->text); break;
    case GPU_NAME_OPERAND: print_call(k, name->name, name->operand); break;
    case GPU_NAME_BUFFER: fr_text_add(&k->text, "#define %s buffer%d\n", name->name, buffer_argument(k, name)); break;
    }
}

// ---- Functions ----

// Puts back the lines that GPU_CODE took out.
static void print_code(fr_text *text, const char *code) {
    for (int depth = 1; *(code += strspn(code, " "));) {
        size_t length = 0;
        for (int nesting = 0; code[length];) {
            char c = code[length++];
            nesting += (c == '(') - (c == ')');
            if (!nesting && (c == ';' || c == '{' || c == '}')) break;
        }
        depth -= code[length - 1] == '}';
        fr_text_add(text, "%*s%.*s\n", 4 * depth, "", (int)length, code);
        depth += code[length - 1] == '{';
        code += length;
    }
}

static void print_body(kernel *k, const gpu_expression *expression) {
    const gpu_name *names = expression->names.items;
    fr_text_add(&k->text, "#define T %s\n", fr_gpu_value_type(expression->dtype));
    for (size_t i = 0; i < expression->names.count; i++) print_name(k, &names[i]);
    print_code(&k->text, expression->code);
    for (size_t i = 0; i < expression->names.count; i++) {
        if (names[i].kind == GPU_NAME_INTS || names[i].kind == GPU_NAME_DIVISORS) continue;
        fr_text_add(&k->text, "#undef %.*s\n", (int)strcspn(names[i].name, "("), names[i].name);
    }
    fr_text_add(&k->text, "#undef T\n}\n\n");
}

static void print_function(kernel *k, gpu_expression *expression);

static void print_operands(kernel *k, const gpu_expression *expression) {
    gpu_expression *operand;
    for (int i = 0; (operand = fr_gpu_operand_at(expression, i)); i++) print_function(k, operand);
}

static void print_function(kernel *k, gpu_expression *expression) {
    if (expression->visit == k->visit) return;
    expression->visit = k->visit;
    k->flops += expression->flops;
    if (expression->kind != GPU_ANCHOR) print_operands(k, expression);
    expression->function = k->function_count++;
    fr_text_add(&k->text, "FUNCTION %s function%d(PARAMETERS", fr_gpu_value_type(expression->dtype),
                expression->function);
    for (const char *index = indices_of(expression); *(index += strspn(index, ", ")); index += strcspn(index, ","))
        fr_text_add(&k->text, ", int %.*s", (int)strcspn(index, ","), index);
    fr_text_add(&k->text, ") {\n");
    if (expression->kind == GPU_ANCHOR)
        fr_text_add(&k->text, "    return own;\n}\n\n");
    else
        print_body(k, expression);
}

// ---- The kernel ----

// Prints each buffer as `before`, its type, `between`, its name and `after`.
static void print_buffers(const kernel *k, fr_text *text, const char *before, const char *between, const char *after) {
    for (int i = 0; i < k->buffer_count; i++) {
        const gpu_name *pointer = k->pointers[i];
        const char *type = pointer->dtype == FERRULE_FLOAT16 ? "u16" : fr_gpu_value_type(pointer->dtype);
        fr_text_add(text, "%s%s%s%sbuffer%d%s", before, pointer->is_written ? "" : "const ", type, between, i, after);
    }
}

static void print_declarations(const kernel *k, const gpu_expression *anchor, fr_text *text) {
    fr_text_add(text, "\ntypedef %s own_type;\n", fr_gpu_value_type(anchor->dtype));
    fr_text_add(text, "typedef struct { int at[%d]; } word_list;\n#define ARGUMENTS ", k->word_count);
    for (int i = 0; i < k->buffer_count; i++) fr_text_add(text, "buffer%d, ", i);
    fr_text_add(text, "words, own\n#define PARAMETERS ");
    print_buffers(k, text, "GLOBAL ", " *", ", ");
    fr_text_add(text, "const word_list words, const own_type own\n#define BUFFERS ");
    print_buffers(k, text, "BUFFER(", ", ", "), ");
    fr_text_add(text, "\n#define LOCATE_BUFFERS ");
    print_buffers(k, text, "LOCATE(", ", ", ") ");
    fr_text_add(text, "\n\n");
}

static fr_status find_program(const gpu_lowering *lowering, const char *declarations, const char *functions,
                              const gpu_program **program) {
    gpu_device *device = lowering->plan->device;
    const ferrule_job *job = lowering->job;
    fr_key key = fr_key_string(fr_key_int((fr_key){0}, device->traits.group_size), fr_gpu_prelude);
    key = fr_key_string(fr_key_string(key, declarations), functions);
    if ((*program = fr_gpu_program_find(device, key))) return NULL;
    gpu_saved saved = {job->blob, job->blob_size};
    if (job->quick && !fr_gpu_saved_binary(saved, key).size)
        return fr_error(FERRULE_UNAVAILABLE, "it needs a kernel that has not been compiled");
    fr_text text = {0};
    char *source;
    fr_text_add(&text, "#define GROUP %d\n%s%s%s", device->traits.group_size, fr_gpu_prelude, declarations, functions);
    FR_TRY(fr_text_finish(&text, &source));
    fr_status status = fr_gpu_program_make(device, key, source, saved, program);
    fr_free(source);
    return status;
}

static fr_status note_program(gpu_plan *plan, const gpu_program *program) {
    for (size_t i = 0; i < plan->programs.count; i++) {
        if (plan->programs.items[i] == program) return NULL;
    }
    FR_NEED(FR_PUSH(&plan->arena, plan->programs, program));
    return NULL;
}

static fr_status add_launch(const kernel *k, const gpu_expression *anchor, const fr_text *declarations) {
    gpu_lowering *lowering = anchor->lowering;
    FR_NEED(!k->text.failed && !declarations->failed);
    if (k->is_too_large) return fr_error(FERRULE_UNSUPPORTED, "its kernel would have too many arguments");
    gpu_step step = {.groups = (uint32_t)anchor->groups,
                     .reference_count = k->buffer_count,
                     .word_count = k->word_count,
                     .references = k->references,
                     .words = k->words,
                     .name = anchor->node ? anchor->node->name : "input",
                     .kind = anchor->label,
                     .flops = k->flops};
    FR_TRY(find_program(lowering, declarations->chars, k->text.chars, &step.program));
    fr_gpu_add_step(lowering, step);
    return note_program(lowering->plan, step.program);
}

void fr_gpu_launch(gpu_expression *anchor, gpu_expression *writer) {
    kernel k = {.visit = ++anchor->lowering->visits};
    print_function(&k, writer);
    print_operands(&k, anchor);
    fr_text_add(&k.text, "KERNEL " GPU_KERNEL_NAME "(BUFFERS const word_list words) {\n"
                         "    LOCATE_BUFFERS\n    own_type own = 0;\n");
    print_call(&k, "store", writer);
    print_body(&k, anchor);
    fr_text declarations = {0};
    print_declarations(&k, anchor, &declarations);
    fr_gpu_try(anchor->lowering, add_launch(&k, anchor, &declarations));
    fr_text_free(&declarations);
    fr_text_free(&k.text);
}
