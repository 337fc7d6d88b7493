// Small models that do what ONNX Runtime's C API cannot: tell whether it takes a node or an opset, and make an empty
// sequence.
#include <fenv.h>
#include <stdlib.h>
#include <string.h>

#include "onnxruntime.h"

// Every release that we load knows this opset.
#define KNOWN_OPSET 21
// The first opset that has SequenceEmpty.
#define SEQUENCE_OPSET 11

static ferrule_status *open_probe(const fr_ort *ort, const ferrule_device *device, const void *model, size_t size,
                                  OrtSession **session) {
    OrtSessionOptions *options;
    FERRULE_TRY(fr_ort_options_create(ort, device, FR_ORT_PROBE, NULL, &options));
    fenv_t callers; // the first session of a process overwrites the calling thread's floating-point mode
    fegetenv(&callers);
    ferrule_status *status = FR_ORT(ort, CreateSessionFromArray(ort->env, model, size, options, session));
    fesetenv(&callers);
    ort->api->ReleaseSessionOptions(options);
    return status;
}

// ---- Nodes ----

struct fr_ort_verdict {
    fr_ort_verdict *next;
    ferrule_onnx *onnx;      // the model of one node
    ferrule_status *failure; // NULL if ONNX Runtime opened it
};

static bool is_about(const fr_ort_verdict *verdict, const ferrule_onnx *onnx) {
    return verdict->onnx->model_bytes == onnx->model_bytes &&
           !memcmp(verdict->onnx->model, onnx->model, onnx->model_bytes);
}

// Takes `onnx` over. NULL if there is no memory.
static const fr_ort_verdict *verdict_on(const ferrule_device *device, ferrule_onnx *onnx) {
    fr_ort_device *state = ferrule_device_state(device);
    fr_ort_verdict *verdict = state->verdicts;
    while (verdict && !is_about(verdict, onnx)) verdict = verdict->next;
    if (verdict) {
        ferrule_onnx_free(onnx);
        return verdict;
    }
    OrtSession *session;
    ferrule_status *failure = open_probe(state->ort, device, onnx->model, onnx->model_bytes, &session);
    if (!failure) state->ort->api->ReleaseSession(session);
    if (ferrule_status_code(failure) == FERRULE_OUT_OF_MEMORY || !(verdict = malloc(sizeof *verdict))) {
        ferrule_status_free(failure);
        ferrule_onnx_free(onnx);
        return NULL;
    }
    *verdict = (fr_ort_verdict){NULL, onnx, failure};
    while (!atomic_compare_exchange_weak(&state->verdicts, &verdict->next, verdict)) continue;
    return verdict;
}

void fr_ort_verdicts_free(fr_ort_verdict *verdicts) {
    for (fr_ort_verdict *next; verdicts; verdicts = next) {
        next = verdicts->next;
        ferrule_onnx_free(verdicts->onnx);
        ferrule_status_free(verdicts->failure);
        free(verdicts);
    }
}

static bool inputs_are_typed(const ferrule_node *node) {
    for (size_t i = 0; i < ferrule_node_input_count(node); i++) {
        const ferrule_edge *input = ferrule_node_input(node, i);
        if (input && !fr_ort_element_type(input)) return false;
    }
    return true;
}

static const char *probe(const ferrule_device *device, const ferrule_node *node, bool with_shapes) {
    ferrule_onnx_options options = {sizeof options, fr_ort_max_opset(device), with_shapes};
    ferrule_onnx *onnx;
    ferrule_status_free(ferrule_node_to_onnx(node, &options, &onnx));
    const fr_ort_verdict *verdict = onnx ? verdict_on(device, onnx) : NULL;
    if (!verdict) return "it could not be written as a model, for ONNX Runtime to try";
    if (!verdict->failure) return NULL;
    const char *message = ferrule_status_message(verdict->failure);
    if (strstr(message, "is not a registered function/op") || strstr(message, "No Op registered for")) {
        return "ONNX Runtime does not know the operator";
    }
    // Any other objection may be to the types that were guessed.
    if (!inputs_are_typed(node)) return NULL;
    return strstr(message, "Could not find an implementation") ? "ONNX Runtime has no kernel for these types" : message;
}

// Where ONNX Runtime has no kernel it runs the operator's function body, and some bodies can be made only from shapes.
// The probe without them comes first, since layers of every size share its verdict.
const char *fr_ort_probe_node(const ferrule_device *device, const ferrule_node *node) {
    return ferrule_device_state(device) && probe(device, node, false) ? probe(device, node, true) : NULL;
}

// ---- The model `o0 = SequenceEmpty(dtype)` ----

// Both numbers must be below 128, so that each is one byte of protobuf.
static ferrule_status *open_sequence_empty(const fr_ort *ort, const ferrule_device *device, int opset,
                                           ferrule_dtype dtype, OrtSession **session) {
    char model[] = "\x08\x08"                // ir_version: 8
                   "\x42\x02\x10?"           // opset_import { version: ? }
                   "\x3a\x2c"                // graph {
                   "\x12\x01g"               //   name: "g"
                   "\x62\x04\x0a\x02o0"      //   output { name: "o0" }
                   "\x0a\x21\x12\x02o0"      //   node { output: "o0"
                   "\x22\x0dSequenceEmpty"   //     op_type: "SequenceEmpty"
                   "\x2a\x0c\x0a\x05"        //     attribute { name:
                   "dtype\xa0\x01\x02\x18?"; //       "dtype" type: INT i: ? } } }
    *strrchr(model, '?') = (char)dtype;
    *strchr(model, '?') = (char)opset;
    return open_probe(ort, device, model, sizeof model - 1, session);
}

ferrule_status *fr_ort_find_opset(const fr_ort *ort, const ferrule_device *device, int *opset) {
    int wanted = ferrule_device_model_opset(device);
    for (*opset = wanted < INT8_MAX ? wanted : INT8_MAX; *opset > KNOWN_OPSET; --*opset) {
        OrtSession *session;
        ferrule_status *status = open_sequence_empty(ort, device, *opset, FERRULE_FLOAT32, &session);
        if (!status) ort->api->ReleaseSession(session);
        if (ferrule_status_code(status) != FERRULE_BACKEND_ERROR) return status;
        ferrule_status_free(status);
    }
    return NULL;
}

ferrule_status *fr_ort_empty_sequence(const ferrule_device *device, ferrule_dtype dtype, OrtValue **sequence) {
    const fr_ort *ort = fr_ort_of(device);
    OrtSession *session;
    FERRULE_TRY(open_sequence_empty(ort, device, SEQUENCE_OPSET, dtype, &session));
    *sequence = NULL;
    ferrule_status *status = FR_ORT(ort, Run(session, NULL, NULL, NULL, 0, (const char *[]){"o0"}, 1, sequence));
    ort->api->ReleaseSession(session);
    return status;
}
