// TfIdfVectorizer: counts the n-grams of a pool in rows of integers or strings.
#include "ops/dictionary.h"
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

    // The pool as a trie. Its nodes are numbered, and those of the single tokens come first.
    fr_dictionary tokens;   // from a token to its node
    fr_dictionary children; // from child_key to a node
    int32_t *gram_at;       // for each node, the n-gram that ends there, or FR_NO_ENTRY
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
        FR_CHECK_MODEL(start >= 0 && start <= end && end <= settings->pool.shape.dims[0] && (end - start) % length == 0,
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

static int64_t child_key(int32_t parent, int32_t token) {
    return (int64_t)parent << 32 | (uint32_t)token;
}

// Numbers the pool's tokens, and gives the number of each of its elements in `tokens`. Returns how many there are.
static int32_t number_tokens(vectorizer *settings, int32_t *tokens) {
    const fr_tensor *pool = &settings->pool;
    int32_t count = 0;
    for (int64_t i = 0; i < pool->shape.dims[0]; i++) {
        tokens[i] = pool->dtype == FERRULE_STRING
                        ? fr_dictionary_add_string(&settings->tokens, ((const fr_string *)pool->data)[i], count)
                        : fr_dictionary_add_int(&settings->tokens, ((const int64_t *)pool->data)[i], count);
        count += tokens[i] == count;
    }
    return count;
}

static fr_status build_trie(vectorizer *settings, fr_arena *arena) {
    int64_t size = settings->pool.shape.dims[0], singles = settings->start_count ? pool_end(settings, 0) : 0;
    FR_CHECK_MODEL(size < INT32_MAX / 2, "the pool is too large");
    FR_TRY(fr_dictionary_create(arena, size, settings->pool.dtype == FERRULE_STRING, &settings->tokens));
    FR_TRY(fr_dictionary_create(arena, size - singles, false, &settings->children));
    int32_t *tokens = fr_arena_alloc(arena, (size_t)size, sizeof *tokens);
    FR_NEED(tokens);
    int32_t nodes = number_tokens(settings, tokens), gram = 0;
    int64_t most_nodes = nodes + size - singles;
    FR_NEED(settings->gram_at = fr_arena_alloc(arena, (size_t)most_nodes, sizeof *settings->gram_at));
    for (int64_t i = 0; i < most_nodes; i++) settings->gram_at[i] = FR_NO_ENTRY;
    for (size_t level = 0; level < settings->start_count; level++) {
        for (int64_t at = settings->starts[level]; at < pool_end(settings, level); gram++) {
            int32_t node = tokens[at++];
            for (size_t i = 0; i < level; i++) {
                node = fr_dictionary_add_int(&settings->children, child_key(node, tokens[at++]), nodes);
                nodes += node == nodes;
            }
            settings->gram_at[node] = gram;
        }
    }
    return NULL;
}

static fr_status tabulate(const fr_node *node, fr_arena *arena, const void **table) {
    vectorizer *settings = fr_arena_alloc(arena, 1, sizeof *settings);
    FR_NEED(*table = settings);
    FR_TRY(vectorizer_of(node, settings));
    return build_trie(settings, arena);
}

static fr_status types(fr_node *node, fr_arena *arena) {
    (void)arena;
    const vectorizer *settings = node->table;
    fr_set_output_dtype(node, 0, FERRULE_FLOAT32);
    return fr_expect_dtype(node, 0, settings->pool.dtype == FERRULE_STRING ? FR_STRINGS : FR_INDICES);
}

static fr_status shapes(fr_call *call) {
    const vectorizer *settings = call->node->table;
    fr_shape *shape = &call->out[0].shape;
    *shape = call->in[0]->shape;
    FR_CHECK_INPUT(shape->rank <= 2, "the input must be [C] or [N, C], not %s", fr_shape_text(shape).chars);
    shape->rank = (int)fr_max(shape->rank, 1);
    shape->dims[shape->rank - 1] = settings->width;
    return NULL;
}

static void add_gram(const vectorizer *settings, int64_t gram, float *counts) {
    float weight = settings->mode != TF && settings->weight_count ? settings->weights[gram] : 1;
    float *count = &counts[settings->columns[gram]];
    *count = settings->mode == IDF ? weight : *count + weight;
}

// Gives each element of a row its token's node, or FR_NO_ENTRY.
static void find_tokens(const vectorizer *settings, const fr_tensor *input, int64_t first, int64_t length,
                        int64_t *tokens) {
    if (input->dtype == FERRULE_STRING) {
        const fr_string *strings = fr_element_at(input, first);
        for (int64_t i = 0; i < length; i++) tokens[i] = fr_dictionary_find_string(&settings->tokens, strings[i]);
        return;
    }
    fr_load_ints(input, first, 1, length, tokens);
    for (int64_t i = 0; i < length; i++) tokens[i] = fr_dictionary_find_int(&settings->tokens, tokens[i]);
}

static void count_row(const vectorizer *settings, const int64_t *tokens, int64_t count, float *counts) {
    int64_t most_skipped = settings->longest > 1 ? fr_min(settings->most_skipped, count) : 0;
    for (int64_t skipped = 0; skipped <= most_skipped; skipped++) {
        int64_t shortest = fr_max(settings->shortest, skipped ? 2 : 1); // single tokens count once, whatever the skip
        for (int64_t start = 0; start < count; start++) {
            int32_t node = (int32_t)tokens[start];
            for (int64_t length = 1, at = start + skipped + 1; node != FR_NO_ENTRY; length++, at += skipped + 1) {
                int32_t gram = settings->gram_at[node];
                if (length >= shortest && gram != FR_NO_ENTRY) add_gram(settings, gram, counts);
                if (length >= settings->longest || at >= count || tokens[at] == FR_NO_ENTRY) break;
                node = fr_dictionary_find_int(&settings->children, child_key(node, (int32_t)tokens[at]));
            }
        }
    }
}

static fr_status evaluate(fr_call *call) {
    const fr_tensor *input = call->in[0], *output = &call->out[0];
    const vectorizer *settings = call->node->table;
    int64_t rows = input->shape.rank == 2 ? input->shape.dims[0] : 1, length = fr_shape_count(&input->shape) / rows;
    int64_t *tokens = fr_arena_alloc(call->scratch, (size_t)length, sizeof *tokens);
    FR_NEED(tokens);
    for (int64_t row = 0; row < rows; row++) {
        float *counts =
            memset(fr_element_at(output, row * settings->width), 0, (size_t)settings->width * sizeof *counts);
        find_tokens(settings, input, row * length, length, tokens);
        count_row(settings, tokens, length, counts);
    }
    return NULL;
}

FR_OPERATOR(TfIdfVectorizer, 9, FR_INPUTS(1, 1), .tabulate = tabulate, .types = types, .shapes = shapes,
            .evaluate = evaluate,
            FR_ATTRIBUTES({"max_gram_length", ATTR_INT}, {"max_skip_count", ATTR_INT}, {"min_gram_length", ATTR_INT},
                          {"mode", ATTR_STRING}, {"ngram_counts", ATTR_INTS}, {"ngram_indexes", ATTR_INTS},
                          {"pool_int64s", ATTR_INTS}, {"pool_strings", ATTR_STRINGS}, {"weights", ATTR_FLOATS}));
