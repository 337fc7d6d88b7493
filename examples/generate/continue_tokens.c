// Continues a prompt in two ways: greedily, and by sampling. The prompt is read once, and the two share its cache.
//
//     continue_tokens FOLDER TOKEN...
//
// It takes and prints the numbers of tokens. Turning text into tokens is the job of the model's tokenizer.
#include <ferrule/generate.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_NEW_TOKENS 16

static bool print_token(void *context, int64_t token) {
    (void)context;
    printf(" %" PRId64, token);
    return fflush(stdout) == 0;
}

static ferrule_status *continue_text(const char *label, ferrule_token_sequence *text,
                                     const ferrule_sampling *sampling) {
    printf("%s:", label);
    ferrule_status *status =
        ferrule_token_sequence_generate(text, sampling, MOST_NEW_TOKENS, NULL, 0, print_token, NULL);
    printf("\n");
    return status;
}

static bool parse_tokens(char **words, size_t count, int64_t *tokens) {
    for (size_t i = 0; i < count; i++) {
        char *end;
        tokens[i] = strtoll(words[i], &end, 10);
        if (end == words[i] || *end) return false;
    }
    return true;
}

int main(int argc, char **argv) {
    size_t count = argc > 2 ? (size_t)argc - 2 : 0;
    int64_t *prompt = count ? calloc(count, sizeof *prompt) : NULL;
    if (!prompt || !parse_tokens(argv + 2, count, prompt)) {
        fprintf(stderr, "usage: continue_tokens FOLDER TOKEN...  (each token is a number)\n");
        free(prompt);
        return 2;
    }

    ferrule_generator *generator = NULL;
    ferrule_token_sequence *text = NULL, *twin = NULL;
    ferrule_sampling sampling = {
        .size = sizeof sampling, .temperature = 0.8, .top_p = 0.95, .seed = 1, .has_seed = true};
    ferrule_status *status = ferrule_generator_open(NULL, argv[1], NULL, &generator);
    if (!status) status = ferrule_generator_start(generator, &text);
    if (!status) status = ferrule_token_sequence_append(text, prompt, count);
    if (!status) status = ferrule_token_sequence_fork(text, &twin);
    if (!status) status = continue_text("greedy", text, NULL);
    if (!status) status = continue_text("sampled", twin, &sampling);
    if (status) fprintf(stderr, "continue_tokens: %s\n", ferrule_status_message(status));

    int failed = status != NULL;
    ferrule_status_free(status);
    ferrule_token_sequence_free(twin);
    ferrule_token_sequence_free(text);
    ferrule_generator_release(generator);
    free(prompt);
    return failed;
}
