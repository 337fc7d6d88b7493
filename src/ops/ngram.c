// TfIdfVectorizer: counts the n-grams of a pool in rows of integers or strings.
#include "base/map.h"
#include "ops/loops.h"
#include "ops/rules.h"

enum { TF, IDF, TFIDF };

typedef struct vectorizer {
    int mode;
    int64_t shortest, longest, most_skipped;
    fr_tensor pool;
    const int64_t *starts, *columns; // where the n-grams of each length start in the pool; each n-gram's column
    size_t start_count, column_count, weight_count;
    const float *weights; // one for each n-gram, or none
    int64_t width;
} vectorizer;

static int64_t pool_end(const vectorizer *settings, size_t level) {
    return level + 1 < settings->start_count ? settings->starts[level + 1] : settings->pool.shape.dims[0];
}

static fr_status read_pool(const fr_node *node, vectorizer *settings) {
    const fr_attribute *strings = ferrule_node_find_attribute(node, "pool_strings", FERRULE_ATTRIBUTE_STRINGS);
    const fr_attribute *ints = ferrule_node_find_attribute(node, "pool_int64s", FERRULE_ATTRIBUTE_INTS);
    if (strings && (strings->count > 0 || !ints)) {
        settings->pool = (fr_tensor){FERRULE_STRING, {1, {(int64_t)strings->count}}, (void *)strings->strings};
    } else {
        FR_CHECK_MODEL(ints, "it needs attribute 'pool_strings' or 'pool_int64s'");
        settings->pool = (fr_tensor){FERRULE_INT64, {1, {(int64_t)ints->count}}, (void *)ints->ints};
    }
    settings->starts = ferrule_node_ints(node, "ngram_counts", &settings->start_count);
    size_t grams = 0;
    for (size_t level = 0; level < settings->start_count; level++) {
        int64_t start = settings->starts[level], end = pool_end(settings, level), length = (int64_t)level + 1;
        FR_CHECK_MODEL(start >= 0 && start <= end && (end - start) % length == 0,
                       "attribute 'ngram_counts' does not fit the pool");
        grams += (size_t)((end - start) / length);
    }
    settings->columns = ferrule_node_ints(node, "ngram_indexes", &settings->column_count);
    FR_CHECK_MODEL(grams <= settings->column_count, "attribute 'ngram_indexes' is shorter than the pool");
    for (size_t i = 0; i < settings->column_count; i++) {
        FR_CHECK_MODEL(settings->columns[i] >= 0 && settings->columns[i] < FR_MAX_ELEMENTS,
                       "attribute 'ngram_indexes' has an index out of range");
        settings->width = fr_max(settings->width, settings->columns[i] + 1);
    }
    return NULL;
}

static fr_status vectorizer_of(const fr_node *node, vectorizer *settings) {
    *settings = (vectorizer){
        .shortest = ferrule_node_int(node, "min_gram_length", 0),
        .longest = ferrule_node_int(node, "max_gram_length", 0),
        .most_skipped = ferrule_node_int(node, "max_skip_count", 0),
    };
    FR_CHECK_MODEL(settings->shortest >= 1 && settings->longest >= settings->shortest && settings->most_skipped >= 0,
                   "the lengths of n-grams or the skip count are out of range");
    FR_TRY(fr_choice_attribute(node, "mode", (const char *[]){"TF", "IDF", "TFIDF", NULL}, &settings->mode));
    FR_TRY(read_pool(node, settings));
    settings->longest = fr_min(settings->longest, (int64_t)settings->start_count);
    settings->weights = ferrule_node_floats(node, "weights", &settings->weight_count);
    FR_CHECK_MODEL(settings->weight_count == 0 || settings->weight_count == settings->column_count,
                   "attributes 'weights' and 'ngram_indexes' differ in length");
    return NULL;
}

static fr_status types(fr_node *node, fr_arena *arena) {
    (void)arena;
    vectorizer settings;
    FR_TRY(vectorizer_of(node, &settings));
    fr_set_output_dtype(node, 0, FERRULE_FLOAT32);
    return fr_expect_dtype(node, 0, settings.pool.dtype == FERRULE_STRING ? FR_STRINGS : FR_INDICES);
}

static fr_status shapes(fr_call *call) {
    vectorizer settings;
    FR_TRY(vectorizer_of(call->node, &settings));
    fr_shape *shape = &call->out[0].shape;
    *shape = call->in[0]->shape;
    FR_CHECK_INPUT(shape->rank <= 2, "the input must be [C] or [N, C], not %s", fr_shape_text(shape).chars);
    shape->rank = (int)fr_max(shape->rank, 1);
    shape->dims[shape->rank - 1] = settings.width;
    return NULL;
}

static fr_key extend_key(fr_key key, const fr_tensor *tokens, int64_t index) {
    if (tokens->dtype != FERRULE_STRING) return fr_key_int(key, fr_get_int(tokens, index));
    fr_string token = ((const fr_string *)tokens->data)[index];
    return fr_key_bytes(key, token.length ? token.bytes : "", token.length);
}

// Maps each n-gram to its entry in `columns`.
static fr_status index_pool(const vectorizer *settings, fr_map *grams) {
    const int64_t *column = settings->columns;
    for (size_t level = 0; level < settings->start_count; level++) {
        for (int64_t at = settings->starts[level]; at < pool_end(settings, level); column++) {
            fr_key key = {0};
            for (size_t i = 0; i <= level; i++) key = extend_key(key, &settings->pool, at++);
            FR_NEED(fr_map_put(grams, key, (void *)column));
        }
    }
    return NULL;
}

static void add_gram(const vectorizer *settings, int64_t gram, float *counts) {
    float weight = settings->mode != TF && settings->weight_count ? settings->weights[gram] : 1;
    float *count = &counts[settings->columns[gram]];
    *count = settings->mode == IDF ? weight : *count + weight;
}

static void count_row(const vectorizer *settings, const fr_map *grams, const fr_tensor *input, int64_t first,
                      int64_t end, float *counts) {
    for (int64_t skipped = 0; skipped <= fr_min(settings->most_skipped, end - first); skipped++) {
        int64_t shortest = fr_max(settings->shortest, skipped ? 2 : 1); // single tokens count once, whatever the skip
        for (int64_t start = first; start < end; start++) {
            fr_key key = {0};
            for (int64_t length = 1, at = start; length <= settings->longest && at < end; length++, at += skipped + 1) {
                key = extend_key(key, input, at);
                const int64_t *column = length >= shortest ? fr_map_get(grams, key) : NULL;
                if (column) add_gram(settings, column - settings->columns, counts);
            }
        }
    }
}

static fr_status evaluate(fr_call *call) {
    const fr_tensor *input = call->in[0], *output = &call->out[0];
    vectorizer settings;
    FR_TRY(vectorizer_of(call->node, &settings));
    fr_map grams = {0};
    fr_status status = index_pool(&settings, &grams);
    memset(output->data, 0, fr_tensor_bytes(output));
    int64_t rows = input->shape.rank == 2 ? input->shape.dims[0] : 1, length = fr_shape_count(&input->shape) / rows;
    for (int64_t row = 0; row < rows && !status; row++) {
        count_row(&settings, &grams, input, row * length, (row + 1) * length,
                  fr_element_at(output, row * settings.width));
    }
    fr_map_free(&grams);
    return status;
}

FR_OPERATOR(TfIdfVectorizer, 9, FR_INPUTS(1, 1), .types = types, .shapes = shapes, .evaluate = evaluate,
            FR_ATTRIBUTES({"max_gram_length", ATTR_INT}, {"max_skip_count", ATTR_INT}, {"min_gram_length", ATTR_INT},
                          {"mode", ATTR_STRING}, {"ngram_counts", ATTR_INTS}, {"ngram_indexes", ATTR_INTS},
                          {"pool_int64s", ATTR_INTS}, {"pool_strings", ATTR_STRINGS}, {"weights", ATTR_FLOATS}));
