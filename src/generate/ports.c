// Finding what a decoder's inputs and outputs are for, by the names that exporters give them.
#include <ctype.h>

#include "base/text.h"
#include "generate/generator.h"

#define NO_DECODER "the model is no decoder that Ferrule can generate with: "

static const char *const role_names[FR_ROLE_COUNT] = {
    [FR_TOKENS] = "decoder_input_ids input_ids tokens",
    [FR_MASK] = "decoder_attention_mask attention_mask",
    [FR_POSITIONS] = "decoder_position_ids position_ids",
    [FR_CACHE_PLACES] = "cache_position",
    [FR_PAST_LENGTHS] = "write_indices",
    [FR_LENGTHS] = "nonpad_kv_seqlen",
    [FR_LAST_PLACES] = "seqlens_k",
    [FR_TOTAL] = "total_sequence_length total_seq_len",
    [FR_USES_PAST] = "use_cache_branch",
    [FR_LOGITS_TO_KEEP] = "logits_to_keep num_logits_to_keep",
    [FR_ENCODER_STATES] = "encoder_hidden_states encoder_outputs",
    [FR_ENCODER_MASK] = "encoder_attention_mask",
};

// The port that has the earliest of these names.
static int find_any(const fr_port_list *ports, const char *names) {
    for (ferrule_string name; names && fr_next_word(&names, &name);) {
        for (size_t i = 0; i < ports->count; i++) {
            if (fr_word_is(name, ports->items[i].name)) return (int)i;
        }
    }
    return FR_ABSENT;
}

// ---- The tensors of caches ----

typedef struct slot_name {
    char chars[128];
} slot_name;

// What a past and its present have in common: "0key" for both past_key_values.0.key and present.0.key.
static slot_name slot_of(const char *name) {
    static const char *const prefixes[] = {
        "past_key_values", "present_key_values", "past", "presents", "present", "new", "out", "in"};
    for (size_t i = 0; i < FR_COUNT_OF(prefixes); i++) {
        size_t length = strlen(prefixes[i]);
        if (strncmp(name, prefixes[i], length) != 0 || isalpha((unsigned char)name[length])) continue;
        name += length;
        break;
    }
    slot_name slot = {{0}};
    for (size_t length = 0; *name && length + 1 < sizeof slot.chars; name++) {
        if (isalnum((unsigned char)*name)) slot.chars[length++] = *name;
    }
    return slot;
}

static int find_present(const ferrule_session *session, const char *past) {
    slot_name slot = slot_of(past);
    for (size_t i = 0; session && i < session->model->outputs.count; i++) {
        if (strcmp(slot_of(session->model->outputs.items[i].name).chars, slot.chars) == 0) return (int)i;
    }
    return FR_ABSENT;
}

static bool is_cache(const ferrule_port *port) {
    bool is_named = strstr(port->name, "past") || strstr(port->name, "cache");
    return port->kind == FERRULE_TENSOR && fr_dtype_is_float(port->dtype) && is_named;
}

static bool is_cross(const ferrule_port *port) {
    return is_cache(port) && (strstr(port->name, "encoder") || strstr(port->name, "cross"));
}

// Keys and values are [batch, heads, length, size]. GPT-2's older exports stack the two before the batch, and
// multi-query models leave the heads out. The states of convolutions and recurrences have no length.
static fr_status describe_tensor(const ferrule_port *port, int input, fr_cache_tensor *tensor) {
    int rank = port->rank > 0 ? port->rank : 4;
    bool is_state = strstr(port->name, "conv") || strstr(port->name, "recurrent") || strstr(port->name, "ssm");
    if (!is_state && (rank < 3 || rank > 5)) {
        return fr_error(FERRULE_UNSUPPORTED,
                        NO_DECODER "its input '%s' has rank %d, and not [batch, heads, length, size]", port->name,
                        rank);
    }
    *tensor = (fr_cache_tensor){port->name,
                                port->dtype,
                                {rank},
                                .batch_axis = !is_state && rank == 5,
                                .length_axis = is_state ? FR_ABSENT : rank - 2,
                                .input = input};
    for (int axis = 0; axis < rank; axis++) tensor->shape.dims[axis] = port->rank > 0 ? port->dims[axis] : FR_UNKNOWN;
    if (tensor->batch_axis && tensor->shape.dims[0] < 0) tensor->shape.dims[0] = 2;
    return NULL;
}

// Outputs that an exporter left unnamed come in the order of the inputs.
static void pair_by_order(const fr_decoder *decoder, fr_cache_form *form) {
    if (decoder->session->model->outputs.count != form->tensors.count + 1) return;
    for (size_t i = 0; i < form->tensors.count; i++) {
        if (form->tensors.items[i].output != FR_ABSENT) return;
    }
    for (int i = 0; i < (int)form->tensors.count; i++) form->tensors.items[i].output = i + (i >= decoder->logits);
}

static fr_status no_present(const fr_cache_tensor *tensor, const char *graph) {
    return fr_error(FERRULE_UNSUPPORTED, NO_DECODER "no output of %s is the present for its input '%s'", graph,
                    tensor->name);
}

static fr_status find_presents(ferrule_generator *generator) {
    fr_cache_form *self = &generator->self, *cross = &generator->cross;
    const ferrule_session *decoder = generator->decoder.session, *starter = generator->starter.session;
    for (size_t i = 0; i < self->tensors.count; i++)
        self->tensors.items[i].output = find_present(decoder, self->tensors.items[i].name);
    pair_by_order(&generator->decoder, self);
    for (fr_cache_tensor *each = self->tensors.items; each < self->tensors.items + self->tensors.count; each++) {
        each->first_output = starter == decoder ? each->output : find_present(starter, each->name);
        if (each->output == FR_ABSENT) return no_present(each, "it");
        if (starter && each->first_output == FR_ABSENT) return no_present(each, "the decoder without a past");
    }
    for (size_t i = 0; i < cross->tensors.count; i++) {
        fr_cache_tensor *tensor = &cross->tensors.items[i];
        tensor->first_output = find_present(starter, tensor->name);
        tensor->output = starter ? FR_ABSENT : find_present(generator->encoder, tensor->name);
        if (tensor->first_output == FR_ABSENT && tensor->output == FR_ABSENT)
            return no_present(tensor, "the encoder, or of a decoder_model.onnx beside it,");
    }
    return NULL;
}

// ---- Decoders ----

int fr_find_logits(const fr_model *model, const fr_model_config *config) {
    int named = find_any(&model->outputs, config->logits_name);
    if (named == FR_ABSENT) named = find_any(&model->outputs, "logits");
    if (named != FR_ABSENT || !model->outputs.count) return named;
    const char *first = model->outputs.items[0].name;
    return strstr(first, "hidden") || strstr(first, "present") ? FR_ABSENT : 0;
}

bool fr_decoder_needs_encoder(const fr_model *model) {
    for (size_t i = 0; i < model->inputs.count; i++) {
        if (is_cross(&model->inputs.items[i])) return true;
    }
    return find_any(&model->inputs, role_names[FR_ENCODER_STATES]) != FR_ABSENT;
}

static int64_t declared_size(const ferrule_port *port, int axis) {
    return axis < port->rank ? port->dims[axis] : FR_UNKNOWN;
}

static fr_status check_tokens(fr_decoder *decoder) {
    const fr_port_list *ports = &decoder->session->model->inputs;
    if (decoder->inputs[FR_TOKENS] == FR_ABSENT) {
        return fr_error(FERRULE_UNSUPPORTED, NO_DECODER "it has no input 'input_ids'%s",
                        find_any(ports, "inputs_embeds") == FR_ABSENT ? "" : "; export it with its embedding table");
    }
    const ferrule_port *tokens = &ports->items[decoder->inputs[FR_TOKENS]];
    if (tokens->rank > 0 && (tokens->rank != 2 || tokens->dims[0] > 1 || tokens->dims[1] > 1)) {
        return fr_error(FERRULE_UNSUPPORTED,
                        NO_DECODER "its input '%s' must be [batch, length], with each size dynamic or 1", tokens->name);
    }
    decoder->one_token = declared_size(tokens, 1) == 1;
    decoder->one_row = declared_size(tokens, 0) == 1;
    return NULL;
}

static fr_status find_roles(const fr_model_config *config, fr_decoder *decoder) {
    const fr_model *model = decoder->session->model;
    const char *given[FR_ROLE_COUNT] = {
        [FR_TOKENS] = config->tokens_name, [FR_MASK] = config->mask_name, [FR_POSITIONS] = config->positions_name};
    int *inputs = decoder->inputs;
    for (int role = 0; role < FR_ROLE_COUNT; role++) {
        inputs[role] = find_any(&model->inputs, given[role]);
        if (inputs[role] == FR_ABSENT) inputs[role] = find_any(&model->inputs, role_names[role]);
    }
    // Beside decoder_input_ids, the plain name is the encoder's, as it is in transformers.
    if (find_any(&model->inputs, "decoder_input_ids") != FR_ABSENT && inputs[FR_ENCODER_MASK] == FR_ABSENT) {
        inputs[FR_ENCODER_MASK] = find_any(&model->inputs, "attention_mask");
        inputs[FR_MASK] = find_any(&model->inputs, "decoder_attention_mask");
    }
    FR_TRY(check_tokens(decoder));
    decoder->logits = fr_find_logits(model, config);
    return decoder->logits == FR_ABSENT ? fr_error(FERRULE_UNSUPPORTED, NO_DECODER "it has no output 'logits'") : NULL;
}

static bool has_role(const fr_decoder *decoder, int input) {
    for (int role = 0; role < FR_ROLE_COUNT; role++) {
        if (decoder->inputs[role] == input) return true;
    }
    return false;
}

// Each input must have a role, or be one of the caches that the decoder takes.
static fr_status check_inputs(const fr_decoder *decoder, bool takes_past) {
    const fr_port_list *ports = &decoder->session->model->inputs;
    for (int i = 0; i < (int)ports->count; i++) {
        const ferrule_port *port = &ports->items[i];
        bool is_number = fr_dtype_is_integer(port->dtype) || fr_dtype_is_float(port->dtype);
        if (port->kind == FERRULE_TENSOR && (is_number || port->dtype == FERRULE_BOOL) && has_role(decoder, i))
            continue;
        if (takes_past && is_cache(port)) continue;
        return fr_error(FERRULE_UNSUPPORTED, NO_DECODER "nothing is known to feed its input '%s' (%s)", port->name,
                        port->type);
    }
    return NULL;
}

static fr_status find_caches(ferrule_generator *generator) {
    fr_decoder *decoder = &generator->decoder;
    const fr_port_list *ports = &decoder->session->model->inputs;
    for (int i = 0; i < (int)ports->count; i++) {
        if (has_role(decoder, i) || !is_cache(&ports->items[i])) continue;
        fr_cache_form *form = is_cross(&ports->items[i]) ? &generator->cross : &generator->self;
        fr_cache_tensor tensor = {0};
        FR_TRY(describe_tensor(&ports->items[i], i, &tensor));
        FR_NEED(FR_PUSH(&generator->arena, form->tensors, tensor));
        form->is_recurrent |= tensor.length_axis == FR_ABSENT;
        decoder->one_row |= tensor.shape.dims[tensor.batch_axis] == 1;
    }
    if (generator->self.tensors.count) return NULL;
    return fr_error(FERRULE_UNSUPPORTED,
                    NO_DECODER "it takes no past keys and values, such as 'past_key_values.0.key'; export it with "
                               "its cache (in optimum, the task's name then ends in -with-past)");
}

fr_status fr_generator_find_ports(ferrule_generator *generator) {
    fr_decoder *decoder = &generator->decoder, *starter = &generator->starter;
    FR_TRY(find_roles(&generator->config, decoder));
    FR_TRY(find_caches(generator));
    FR_TRY(check_inputs(decoder, true));
    if (starter->session) {
        FR_TRY(fr_context(find_roles(&generator->config, starter), "%s", generator->files.starter));
        FR_TRY(fr_context(check_inputs(starter, false), "%s", generator->files.starter));
    } else if (decoder->inputs[FR_USES_PAST] != FR_ABSENT) {
        *starter = *decoder;
        atomic_fetch_add(&starter->session->references, 1);
    }
    // The graph that goes with a starter was traced with one token, and so may lack the causal mask that more need.
    decoder->one_token |= starter->session != NULL;
    if (generator->encoder) {
        int named =
            find_any(&generator->encoder->model->outputs, "last_hidden_state encoder_hidden_states hidden_states");
        generator->encoder_states = named == FR_ABSENT ? 0 : named;
    }
    return find_presents(generator);
}
