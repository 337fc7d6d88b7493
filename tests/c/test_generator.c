// The generator's C interface, under the sanitizers: its errors, its threads, and each allocation failing in turn.
#include <math.h>
#include <pthread.h>

#include "base/memory.h"
#include "base/status.h"
#include "ferrule/generate.h"
#include "support/cache_mock.h"
#include "support/decoders.h"

typedef ferrule_token_sequence sequence;

static ferrule_options *options_for(const char *backend) {
    ferrule_options *options;
    assert_ok(ferrule_options_create(&options));
    assert_ok(ferrule_options_set(options, "backends", backend));
    assert_ok(ferrule_options_set(options, "threads", "1"));
    assert_ok(ferrule_options_set(options, "compile_mode", "strict"));
    return options;
}

static ferrule_generator *open_generator(const char *folder, const char *backend) {
    ferrule_options *options = options_for(backend);
    ferrule_generator *generator;
    assert_ok(ferrule_generator_open(NULL, folder, options, &generator));
    ferrule_options_free(options);
    return generator;
}

static ferrule_generator *open_decoder(void) {
    const char *folder = mock_folder();
    write_decoder(folder);
    return open_generator(folder, "cpu");
}

static int64_t some_tokens[DECODER_CONTEXT + 1];

static fr_status start(ferrule_generator *generator, sequence **started) {
    ferrule_value *source = NULL;
    FR_TRY(ferrule_generator_start(generator, started));
    if (!ferrule_generator_encoder(generator)) return NULL;
    fr_status status =
        ferrule_tensor_wrap(FERRULE_INT64, (int64_t[]){1, 70}, 2, some_tokens, 70 * 8, NULL, NULL, &source);
    if (!status) status = ferrule_token_sequence_encode(*started, NULL, &source, 1);
    ferrule_value_release(source);
    if (status) {
        ferrule_token_sequence_free(*started);
        *started = NULL;
    }
    return status;
}

typedef struct logits {
    float numbers[DECODER_VOCABULARY];
} logits;

static logits logits_of(sequence *text) {
    logits result;
    assert_ok(ferrule_token_sequence_logits(text, result.numbers, DECODER_VOCABULARY));
    return result;
}

static void assert_alike(logits a, logits b) {
    for (int i = 0; i < DECODER_VOCABULARY; i++) assert_true(fabsf(a.numbers[i] - b.numbers[i]) < 1e-4f);
}

static void assert_as_from_scratch(ferrule_generator *generator, sequence *text) {
    sequence *fresh;
    assert_ok(start(generator, &fresh));
    assert_ok(
        ferrule_token_sequence_append(fresh, ferrule_token_sequence_tokens(text), ferrule_token_sequence_length(text)));
    assert_alike(logits_of(text), logits_of(fresh));
    ferrule_token_sequence_free(fresh);
}

// ---- Calls ----

static void wrong_calls_are_refused(void **state) {
    (void)state;
    ferrule_generator *generator = open_decoder(), *other = open_decoder();
    sequence *text, *foreign;
    assert_ok(start(generator, &text));
    assert_ok(start(other, &foreign));
    assert_ok(ferrule_token_sequence_append(text, some_tokens, 3));
    int64_t tokens[2];
    float room[DECODER_VOCABULARY];
    const ferrule_code wrong = FERRULE_INVALID_ARGUMENT;
    assert_fails(ferrule_token_sequence_append(text, (int64_t[]){1, DECODER_VOCABULARY}, 2), wrong, "150 (at index 1)");
    assert_fails(ferrule_token_sequence_append(text, (int64_t[]){-1}, 1), wrong, "out of range");
    assert_fails(ferrule_token_sequence_append(text, NULL, 1), wrong, "NULL");
    assert_fails(ferrule_token_sequence_append(text, some_tokens, DECODER_CONTEXT - 2), FERRULE_LIMIT_EXCEEDED, "full");
    assert_fails(ferrule_token_sequence_logits(text, room, 3), wrong, "room for 150 logits");
    assert_fails(ferrule_token_sequence_rewind(text, 4), wrong, "has only 3");
    assert_fails(ferrule_token_sequence_next(NULL, NULL, tokens), wrong, "NULL");
    assert_fails(ferrule_token_sequence_next(text, NULL, NULL), wrong, "a place");
    assert_fails(ferrule_generator_next(generator, (sequence *[]){text, text}, 2, NULL, tokens), wrong, "twice");
    assert_fails(ferrule_generator_next(generator, (sequence *[]){text, foreign}, 2, NULL, tokens), wrong, "another");
    assert_ok(ferrule_generator_next(generator, NULL, 0, NULL, NULL));
    const size_t size = sizeof(ferrule_sampling);
    assert_fails(ferrule_token_sequence_next(text, &(ferrule_sampling){0}, tokens), wrong, "'size'");
    assert_fails(ferrule_token_sequence_next(text, &(ferrule_sampling){size, -1}, tokens), wrong, "repetition_penalty");
    assert_fails(ferrule_token_sequence_next(text, &(ferrule_sampling){size, 0, NAN}, tokens), wrong, "temperature");
    assert_fails(ferrule_token_sequence_next(text, &(ferrule_sampling){size, .top_k = -1}, tokens), wrong, "top_k");
    assert_fails(ferrule_token_sequence_next(text, &(ferrule_sampling){size, .top_p = 2}, tokens), wrong, "top_p");

    assert_int_equal(ferrule_token_sequence_length(text), 3);
    assert_as_from_scratch(generator, text);
    ferrule_generator_release(generator);
    ferrule_generator_release(other);
    ferrule_token_sequence_free(text);
    ferrule_token_sequence_free(foreign);
}

static void a_sequence_may_append_its_own_tokens(void **state) {
    (void)state;
    ferrule_generator *generator = open_decoder();
    sequence *text;
    assert_ok(start(generator, &text));
    assert_ok(ferrule_token_sequence_append(text, some_tokens, 32));
    assert_ok(ferrule_token_sequence_append(text, ferrule_token_sequence_tokens(text), 32));
    assert_memory_equal(ferrule_token_sequence_tokens(text) + 32, some_tokens, 32 * sizeof(int64_t));
    ferrule_token_sequence_free(text);
    ferrule_generator_release(generator);
}

typedef struct listener {
    int heard, last; // it returns false for the token of this number
    sequence *cancelled;
} listener;

static bool hear(void *context, int64_t token) {
    listener *who = context;
    assert_in_range(token, 0, DECODER_VOCABULARY - 1);
    ferrule_token_sequence_cancel(who->cancelled);
    return ++who->heard != who->last;
}

static void generating_ends_for_each_reason(void **state) {
    (void)state;
    ferrule_generator *generator = open_decoder();
    sequence *text;
    assert_ok(start(generator, &text));
    assert_ok(ferrule_token_sequence_append(text, some_tokens, 5));
    const int64_t *none = some_tokens;
    listener who = {.last = 6};
    assert_ok(ferrule_token_sequence_generate(text, NULL, 4, none, 0, hear, &who));
    assert_int_equal(ferrule_token_sequence_length(text), 9);
    assert_ok(ferrule_token_sequence_generate(text, NULL, SIZE_MAX, none, 0, hear, &who));
    assert_int_equal(ferrule_token_sequence_length(text), 11);

    int64_t first = ferrule_token_sequence_tokens(text)[5];
    assert_ok(ferrule_token_sequence_rewind(text, 5));
    assert_ok(ferrule_token_sequence_generate(text, NULL, SIZE_MAX, &first, 1, hear, &who));
    assert_true(ferrule_token_sequence_length(text) == 6 && who.heard == 6);

    who.cancelled = text;
    assert_fails(ferrule_token_sequence_generate(text, NULL, 9, none, 0, hear, &who), FERRULE_CANCELLED, "cancelled");
    assert_int_equal(ferrule_token_sequence_length(text), 7);

    assert_ok(ferrule_token_sequence_generate(text, NULL, SIZE_MAX, none, 0, NULL, NULL));
    assert_int_equal(ferrule_token_sequence_length(text), DECODER_CONTEXT);
    assert_fails(ferrule_token_sequence_generate(text, NULL, 1, NULL, 0, NULL, NULL), FERRULE_LIMIT_EXCEEDED, "full");

    // Nearly uniform draws soon meet the model's own stop token.
    ferrule_sampling sampling = {sizeof sampling, .temperature = 1e9, .has_seed = true};
    for (; ferrule_token_sequence_length(text) == DECODER_CONTEXT; sampling.seed++) {
        assert_ok(ferrule_token_sequence_rewind(text, 1));
        assert_ok(ferrule_token_sequence_generate(text, &sampling, SIZE_MAX, NULL, 0, NULL, NULL));
    }
    assert_int_equal(ferrule_token_sequence_tokens(text)[ferrule_token_sequence_length(text) - 1], DECODER_STOP_TOKEN);
    ferrule_token_sequence_free(text);
    ferrule_generator_release(generator);
}

// ---- Threads ----

enum { THREADS = 4, ROUNDS = 20 };

// It starts in a page that the other threads share, and goes on past that page's end.
static void *go_back_and_forth(void *text) {
    ferrule_sampling sampling = {sizeof sampling, .temperature = 2, .top_k = 20, .top_p = 0.9};
    for (int round = 0; round < ROUNDS; round++) {
        fr_status status = ferrule_token_sequence_rewind(text, 62 - (size_t)round / 4);
        if (!status) status = ferrule_token_sequence_generate(text, &sampling, 8, some_tokens, 0, NULL, NULL);
        if (status && ferrule_status_code(status) != FERRULE_CANCELLED) return status;
        ferrule_status_free(status);
    }
    return NULL;
}

static void threads_share_pages_and_are_cancelled(void **state) {
    (void)state;
    ferrule_generator *generator = open_decoder();
    sequence *texts[THREADS];
    pthread_t threads[THREADS];
    assert_ok(start(generator, &texts[0]));
    assert_ok(ferrule_token_sequence_append(texts[0], some_tokens, 62));
    for (int i = 1; i < THREADS; i++) assert_ok(ferrule_token_sequence_fork(texts[0], &texts[i]));
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, go_back_and_forth, texts[i]), 0);
    for (int i = 0; i < THREADS; i++) ferrule_token_sequence_cancel(texts[i]);
    for (int i = 0; i < THREADS; i++) {
        void *status;
        pthread_join(threads[i], &status);
        assert_ok(status);
        ferrule_token_sequence_clear_cancel(texts[i]);
        assert_as_from_scratch(generator, texts[i]);
        ferrule_token_sequence_free(texts[i]);
    }
    ferrule_generator_release(generator);
}

// ---- Failing allocations ----

typedef struct life {
    const char *folder;
    ferrule_options *options;
    ferrule_generator *generator;
    sequence *texts[2];
    logits results[2];
} life;

enum {
    OPEN,
    START,
    PROMPT,
    FORK,
    REWIND,
    APPEND_EACH,
    SAMPLE,
    NEXT,
    FIRST_LOGITS,
    SECOND_LOGITS,
    DESCRIBE,
    STEP_COUNT
};

static fr_status take_step(life *l, int step) {
    static const ferrule_sampling sampling = {sizeof sampling, 1.2, 2, .top_p = 0.9, .has_seed = true};
    int64_t tokens[2];
    char *text = NULL;
    switch (step) {
    case OPEN: return ferrule_generator_open(NULL, l->folder, l->options, &l->generator);
    case START: return start(l->generator, &l->texts[0]);
    case PROMPT: return ferrule_token_sequence_append(l->texts[0], some_tokens, 63);
    case FORK: return ferrule_token_sequence_fork(l->texts[0], &l->texts[1]);
    case REWIND: return ferrule_token_sequence_rewind(l->texts[1], ferrule_generator_encoder(l->generator) ? 63 : 9);
    case APPEND_EACH: return ferrule_generator_append(l->generator, l->texts, 2, some_tokens);
    case SAMPLE: return ferrule_token_sequence_next(l->texts[1], &sampling, tokens);
    case NEXT: return ferrule_generator_next(l->generator, l->texts, 2, NULL, tokens);
    case FIRST_LOGITS: return ferrule_token_sequence_logits(l->texts[0], l->results[0].numbers, DECODER_VOCABULARY);
    case SECOND_LOGITS: return ferrule_token_sequence_logits(l->texts[1], l->results[1].numbers, DECODER_VOCABULARY);
    default: FR_TRY(ferrule_generator_describe(l->generator, &text));
    }
    ferrule_string_free(text);
    return NULL;
}

// A step that fails must say that memory ran out, and must work when it is tried again. Returns how many failed.
static int live(life *l, int first_step) {
    int errors = 0;
    for (int step = first_step; step < STEP_COUNT; step++) {
        fr_status status = take_step(l, step);
        if (!status) continue;
        assert_fails(status, FERRULE_OUT_OF_MEMORY, "");
        assert_ok(take_step(l, step));
        errors++;
    }
    for (int i = 0; i < 2; i++) ferrule_token_sequence_free(l->texts[i]);
    return errors;
}

// Opening is tried first, and then the sequences' calls on a generator whose engines are ready.
static void fail_each_allocation(const char *folder, const char *backend) {
    life expected = {folder, options_for(backend)};
    live(&expected, OPEN);
    for (int64_t count = 0;; count++) {
        life l = {folder, expected.options};
        fr_fail_allocation_after(count);
        fr_status status = take_step(&l, OPEN);
        bool is_over = fr_fail_allocation_after(-1);
        if (status) assert_fails(status, FERRULE_OUT_OF_MEMORY, "");
        assert_true(!status == (l.generator != NULL));
        ferrule_generator_release(l.generator);
        if (is_over) break;
    }
    int errors = 0;
    for (int64_t count = 0, is_over = false; !is_over; count++) {
        life l = {.generator = expected.generator};
        fr_fail_allocation_after(count);
        errors += live(&l, START);
        is_over = fr_fail_allocation_after(-1);
        for (int i = 0; i < 2; i++) assert_alike(l.results[i], expected.results[i]);
    }
    assert_true(errors > 30);
    ferrule_generator_release(expected.generator);
    ferrule_options_free(expected.options);
}

static void each_allocation_of_a_decoder_may_fail(void **state) {
    (void)state;
    const char *folder = mock_folder();
    write_decoder(folder);
    fail_each_allocation(folder, "cpu");
    fail_each_allocation(folder, "reference");
}

static void each_allocation_of_an_encoder_decoder_may_fail(void **state) {
    (void)state;
    for (int has_starter = 0; has_starter < 2; has_starter++) {
        const char *folder = mock_folder();
        write_encoder_decoder(folder, has_starter);
        fail_each_allocation(folder, "cpu");
    }
}

static void the_encoder_or_a_starter_may_make_the_cross_keys(void **state) {
    (void)state;
    life lives[2];
    for (int i = 0; i < 2; i++) {
        lives[i] = (life){mock_folder(), options_for(i ? "reference" : "cpu")};
        write_encoder_decoder(lives[i].folder, i);
        live(&lives[i], OPEN);
        ferrule_generator_release(lives[i].generator);
        ferrule_options_free(lives[i].options);
    }
    for (int i = 0; i < 2; i++) assert_alike(lives[0].results[i], lives[1].results[i]);
}

int main(void) {
    for (size_t i = 0; i < FR_COUNT_OF(some_tokens); i++) some_tokens[i] = (int64_t)(7 * i + 3) % DECODER_VOCABULARY;
    const struct CMUnitTest tests[] = {
        MOCK_TEST(wrong_calls_are_refused),
        MOCK_TEST(a_sequence_may_append_its_own_tokens),
        MOCK_TEST(generating_ends_for_each_reason),
        MOCK_TEST(threads_share_pages_and_are_cancelled),
        MOCK_TEST(each_allocation_of_a_decoder_may_fail),
        MOCK_TEST(each_allocation_of_an_encoder_decoder_may_fail),
        MOCK_TEST(the_encoder_or_a_starter_may_make_the_cross_keys),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
