#include "generate/config.h"

#include <limits.h>
#include <stdio.h>

#include "base/input_file.h"
#include "base/numbers.h"
#include "base/text.h"
#include "graph/json_numbers.h"
#include "onnx/source.h"

#define MOST_FILE_BYTES ((int64_t)64 << 20)

enum { GENAI, GENERATION, TRANSFORMERS, FILE_COUNT };
static const char *const file_names[FILE_COUNT] = {"genai_config.json", "generation_config.json", "config.json"};

// ---- Files ----

// A link that leads nowhere counts, so that it is reported and not passed over.
static bool has_file(const char *folder, const char *name, char path[PATH_MAX]) {
    struct stat status;
    return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX && lstat(path, &status) == 0;
}

bool fr_folder_has_config(const char *folder) {
    char path[PATH_MAX];
    for (int i = 0; i < FILE_COUNT; i++) {
        if (has_file(folder, file_names[i], path)) return true;
    }
    return false;
}

// Python's json module writes these words for floats, though JSON has none of them. Each becomes a number of the same
// length, which is no count and no token, so that an error's place in the text stays true.
static void replace_python_floats(char *text, size_t size) {
    static const char *const words[][2] = {{"Infinity", "1e999   "}, {"NaN", "0.5"}};
    bool is_quoted = false;
    for (size_t at = 0; at < size; at++) {
        if (text[at] == '"') is_quoted = !is_quoted;
        if (text[at] == '\\') at++;
        for (size_t i = 0; !is_quoted && i < FR_COUNT_OF(words); i++) {
            size_t length = strlen(words[i][0]);
            if (at + length <= size && !memcmp(text + at, words[i][0], length)) memcpy(text + at, words[i][1], length);
        }
    }
}

// The text ends with a NUL, which `size` leaves out.
static fr_status parse(char *text, size_t size, cJSON **json) {
    if (!size) return fr_error(FERRULE_INVALID_MODEL, "it is empty");
    if (memchr(text, 0, size)) return fr_error(FERRULE_INVALID_MODEL, "it is UTF-16 or is not text; save it as UTF-8");
    replace_python_floats(text, size);
    const char *end = text;
    *json = cJSON_ParseWithOpts(text, &end, true);
    if (*json) return cJSON_IsObject(*json) ? NULL : fr_error(FERRULE_INVALID_MODEL, "it is not a JSON object");
    const char *line = text;
    int number = 1;
    for (const char *at = text; at < end; at++) {
        if (*at == '\n' && at + 1 < end) line = at + 1, number++;
    }
    line += strspn(line, " \t");
    return fr_error(FERRULE_INVALID_MODEL,
                    "it is not JSON at or just before line %d, '%.*s'; JSON allows no comments and no trailing commas",
                    number, (int)fr_min((int64_t)strcspn(line, "\r\n"), 60), line);
}

static fr_status read_open_file(const fr_input_file *file, cJSON **json) {
    if (file->opened.st_size > MOST_FILE_BYTES) return fr_error(FERRULE_INVALID_MODEL, "it is larger than 64 MiB");
    size_t size = (size_t)file->opened.st_size;
    char *text = fr_alloc(size + 1, 1);
    FR_NEED(text);
    fr_file_change change = FR_FILE_UNCHANGED;
    fr_status status = fr_input_file_read(file, 0, size, text, &change);
    if (!status && change == FR_FILE_CUT) status = fr_error(FERRULE_IO_ERROR, "it changed while it was being read");
    if (!status) status = parse(text, size, json);
    fr_free(text);
    return status;
}

// ---- Members ----

// Follows names that dots separate, as in "model.decoder.filename". JSON's null counts as missing.
static const cJSON *find(const cJSON *json, ferrule_string path) {
    for (size_t at = 0, end; json && at < path.length; at = end + 1) {
        char name[64];
        for (end = at; end < path.length && path.bytes[end] != '.';) end++;
        snprintf(name, sizeof name, "%.*s", (int)(end - at), path.bytes + at);
        json = cJSON_IsObject(json) ? fr_json_member(json, name) : NULL;
    }
    return cJSON_IsNull(json) ? NULL : json;
}

static const cJSON *find_named(const cJSON *json, const char *path) {
    return find(json, (ferrule_string){path, strlen(path)});
}

static bool read_whole_number(const cJSON *item, int64_t *number) {
    return !cJSON_IsBool(item) && fr_json_read_int(item, number);
}

// Takes the first of `paths` that gives a size, unless there is one already. Anything else is passed over, such as a
// list with a size for each layer, since most graphs declare these sizes themselves.
static void read_size(const cJSON *json, const char *paths, int64_t *size) {
    for (ferrule_string path; !*size && fr_next_word(&paths, &path);) {
        int64_t number = 0;
        if (read_whole_number(find(json, path), &number) && number > 0 && number <= INT32_MAX) *size = number;
    }
}

// Files write a length that has no limit as -1, 1e30 or Infinity.
static fr_status read_context_length(const cJSON *json, const char *paths, fr_model_config *config) {
    read_size(json, paths, &config->context_length);
    for (ferrule_string path; !config->context_length && fr_next_word(&paths, &path);) {
        const cJSON *item = find(json, path);
        bool is_huge = cJSON_IsNumber(item) && item->valuedouble > INT32_MAX;
        if (!item || is_huge || read_whole_number(item, &(int64_t){0})) continue;
        return fr_error(FERRULE_INVALID_MODEL, "'%.*s' is not a whole number", (int)path.length, path.bytes);
    }
    return NULL;
}

// A negative number stands for no token.
static fr_status read_token(const cJSON *item, const char *path, int64_t *token) {
    if (read_whole_number(item, token)) return NULL;
    return fr_error(FERRULE_INVALID_MODEL, "'%s' must give tokens as whole numbers", path);
}

static fr_status read_start_token(const cJSON *json, const char *path, fr_model_config *config) {
    const cJSON *item = find_named(json, path);
    if (item && config->start_token < 0) FR_TRY(read_token(item, path, &config->start_token));
    if (config->start_token < 0) config->start_token = -1;
    return NULL;
}

static fr_status read_stop_tokens(const cJSON *json, const char *path, fr_arena *arena, fr_model_config *config) {
    const cJSON *member = config->stop_tokens.count ? NULL : find_named(json, path);
    bool is_list = cJSON_IsArray(member);
    for (const cJSON *item = is_list ? member->child : member; item; item = is_list ? item->next : NULL) {
        int64_t token = -1;
        if (!cJSON_IsNull(item)) FR_TRY(read_token(item, path, &token));
        if (token >= 0) FR_NEED(FR_PUSH(arena, config->stop_tokens, token));
    }
    return NULL;
}

static fr_status read_name(const cJSON *json, const char *path, fr_arena *arena, const char **name) {
    const cJSON *item = find_named(json, path);
    if (!item) return NULL;
    if (!cJSON_IsString(item)) return fr_error(FERRULE_INVALID_MODEL, "'%s' is not a string", path);
    if (*item->valuestring) FR_NEED(*name = fr_arena_string(arena, item->valuestring, strlen(item->valuestring)));
    return NULL;
}

static fr_status read_file_name(const cJSON *json, const char *path, fr_arena *arena, const char **name) {
    FR_TRY(read_name(json, path, arena, name));
    if (!*name || fr_stays_inside_folder(*name)) return NULL;
    return fr_error(FERRULE_INVALID_MODEL, "'%s' is '%s', which is outside the model's folder", path, *name);
}

// ---- The three files ----

static fr_status read_genai(const cJSON *json, fr_arena *arena, fr_model_config *config) {
    FR_TRY(read_context_length(json, "model.context_length", config));
    read_size(json, "model.vocab_size", &config->vocabulary_size);
    read_size(json, "model.decoder.num_key_value_heads model.decoder.num_attention_heads", &config->kv_heads);
    read_size(json, "model.decoder.head_size", &config->head_size);
    FR_TRY(read_stop_tokens(json, "model.eos_token_id", arena, config));
    FR_TRY(read_file_name(json, "model.decoder.filename", arena, &config->decoder_file));
    FR_TRY(read_file_name(json, "model.encoder.filename", arena, &config->encoder_file));
    FR_TRY(read_start_token(json, "model.decoder_start_token_id", config));
    FR_TRY(read_name(json, "model.decoder.inputs.input_ids", arena, &config->tokens_name));
    FR_TRY(read_name(json, "model.decoder.inputs.attention_mask", arena, &config->mask_name));
    FR_TRY(read_name(json, "model.decoder.inputs.position_ids", arena, &config->positions_name));
    return read_name(json, "model.decoder.outputs.logits", arena, &config->logits_name);
}

static fr_status read_generation(const cJSON *json, fr_arena *arena, fr_model_config *config) {
    FR_TRY(read_stop_tokens(json, "eos_token_id", arena, config));
    return read_start_token(json, "decoder_start_token_id", config);
}

static fr_status read_transformers(const cJSON *json, fr_arena *arena, fr_model_config *config) {
    FR_TRY(read_generation(json, arena, config));
    // T5's files have n_positions too, but its positions are relative and have no limit.
    if (!find_named(json, "relative_attention_num_buckets")) {
        FR_TRY(
            read_context_length(json, "max_target_positions max_position_embeddings n_positions max_seq_len", config));
    }
    read_size(json, "vocab_size", &config->vocabulary_size);
    read_size(json, "head_dim d_kv", &config->head_size);
    read_size(json, "num_key_value_heads", &config->kv_heads);
    int64_t heads = 0, width = 0;
    read_size(json, "decoder_attention_heads num_attention_heads num_heads n_head n_heads", &heads);
    read_size(json, "hidden_size d_model n_embd", &width);
    if (!config->kv_heads) config->kv_heads = heads;
    if (!config->head_size && heads) config->head_size = width / heads;
    return NULL;
}

static fr_status read_members(int which, const cJSON *json, fr_arena *arena, fr_model_config *config) {
    if (which == GENAI) return read_genai(json, arena, config);
    if (which == GENERATION) return read_generation(json, arena, config);
    FR_TRY(read_generation(json, arena, config));
    // A model that also takes images keeps its language model's sizes apart.
    FR_TRY(read_transformers(find_named(json, "text_config"), arena, config));
    return read_transformers(json, arena, config);
}

fr_status fr_config_read(const char *folder, fr_arena *arena, fr_model_config *config) {
    *config = (fr_model_config){.start_token = -1};
    for (int which = 0; which < FILE_COUNT; which++) {
        char path[PATH_MAX];
        if (!has_file(folder, file_names[which], path)) continue;
        fr_input_file *file = NULL;
        cJSON *json = NULL;
        fr_status status = fr_input_file_open(path, &file);
        if (!status) status = read_open_file(file, &json);
        if (!status) status = read_members(which, json, arena, config);
        cJSON_Delete(json);
        fr_input_file_release(file);
        FR_TRY(fr_context(status, "cannot read '%s'", path));
    }
    return NULL;
}
