// Trials of choices of precision, and bundles whose choices are not their model's.
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/checksum.h"
#include "bundle/bundle.h"
#include "cache/signature.h"
#include "ferrule/precision.h"
#include "session/trial.h"
#include "support/cache_mock.h"
#include "support/exercise.h"

#define DIGITS SOURCE_DIR "/examples/digits/digits.onnx"
#define HEAD "/0/0.9/Gemm"

static ferrule_session *open_digits(void) {
    ferrule_options *options;
    ferrule_session *session;
    assert_ok(ferrule_options_create(&options));
    assert_ok(ferrule_options_set(options, "compile_mode", "strict"));
    assert_ok(ferrule_options_set(options, "cache_dir", ""));
    assert_ok(ferrule_session_open(NULL, DIGITS, options, &session));
    ferrule_options_free(options);
    return session;
}

// Returns the digest of the outputs, and how many forms of weights the trials have made so far.
static double run_trial(fr_trials *trials, const fr_trial_options *options, size_t *forms) {
    ferrule_session *trial;
    double digest;
    assert_ok(fr_trial_open(trials, options, &trial));
    assert_int_equal(ferrule_session_output_count(trial), 1 + options->extra_count);
    assert_ok(exercise(trial, 8, 0, false, &digest));
    *forms = fr_prepared_count(trial->edition->prepared).count;
    ferrule_session_release(trial);
    return digest;
}

static void trials_share_weights_and_leave_the_session_as_it_was(void **state) {
    (void)state;
    ferrule_session *session = open_digits();
    double expected;
    char *before, *after;
    assert_ok(exercise(session, 8, 0, false, &expected));
    assert_ok(ferrule_session_stats(session, &before));
    fr_trials *trials;
    assert_ok(fr_trials_create(session, &trials));

    size_t forms, again;
    assert_true(run_trial(trials, &(fr_trial_options){0}, &forms) == expected);
    assert_int_equal(forms, 0);
    fr_choices choices = {0};
    assert_ok(fr_choices_set_layer(&choices, HEAD, (fr_layer_choice){FR_PRECISION_F16, true}));
    double rounded = run_trial(trials, &(fr_trial_options){&choices}, &forms);
    assert_true(rounded != expected && forms > 0);
    assert_true(run_trial(trials, &(fr_trial_options){&choices}, &again) == rounded);
    assert_int_equal(again, forms);
    const fr_edge *inner = session->model->graph->nodes.items[0]->outputs[0];
    assert_true(run_trial(trials, &(fr_trial_options){.extra_outputs = &inner, .extra_count = 1}, &forms) != expected);

    fr_choices_free(&choices);
    fr_trials_free(trials);
    assert_ok(ferrule_session_stats(session, &after));
    assert_string_equal(before, after);
    ferrule_string_free(before);
    ferrule_string_free(after);
    ferrule_session_release(session);
}

// Opens a bundle with choices, after replacing some text of its manifest by another of that length.
static fr_status open_edited(const char *old_text, const char *new_text) {
    static char bytes[1 << 20];
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/model.ferrule", mock_folder());
    ferrule_session *session = open_digits();
    assert_ok(ferrule_session_set_choices(
        session, "{\"layers\": {\"" HEAD "\": \"f16\"}, \"calibration\": [{\"value\": \"image\", \"axis\": 1, "
                 "\"lowest\": [0], \"highest\": [1], \"mean\": [0], \"rms\": [1]}]}"));
    assert_ok(ferrule_session_save(session, path));
    ferrule_session_release(session);

    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    size_t size = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    fr_bundle_header header;
    memcpy(&header, bytes, sizeof header);
    assert_int_equal(size, header.file_size);
    char *manifest = bytes + header.manifest.offset,
         *choices = memmem(manifest, header.manifest.size, "\"choices\"", 9);
    char *found = memmem(choices, bytes + size - choices, old_text, strlen(old_text));
    assert_non_null(found);
    memcpy(found, new_text, strlen(old_text));
    header.manifest.checksum = (fr_key){0};
    fr_checksum_add(&header.manifest.checksum, 0, manifest, header.manifest.size);
    memcpy(bytes, &header, sizeof header);
    fr_status status = ferrule_session_open_memory(NULL, bytes, size, NULL, &session);
    ferrule_session_release(session);
    return status;
}

static void choices_that_do_not_fit_the_bundle_are_an_error(void **state) {
    (void)state;
    assert_ok(open_edited("f16", "f32"));
    assert_fails(open_edited("f16", "f99"), FERRULE_INVALID_MODEL, "its precision must be");
    assert_fails(open_edited("Gemm", "Gamm"), FERRULE_INVALID_MODEL, "the model has no layer");
    assert_fails(open_edited("image", "other"), FERRULE_INVALID_MODEL, "calibration of 'other'");
    assert_fails(open_edited("\"channels\":1", "\"channels\":2"), FERRULE_INVALID_MODEL, "for each channel");
    assert_fails(open_edited("statistics", "statisticz"), FERRULE_INVALID_MODEL, "the place of its calibration");
    assert_fails(open_edited("\"version\":1", "\"version\":2"), FERRULE_UNSUPPORTED, "reads version 1 only");
}

// Profiles and recordings pass from one edition to the next, and the old one's segments are then freed.
static void a_signature_outlives_its_segment(void **state) {
    (void)state;
    bool keyed[] = {true};
    fr_inputs inputs = {.tensors = &(fr_tensor){FERRULE_INT64, {1, {1}}, &(int64_t){5}}, .count = 1, .keyed = keyed};
    fr_key key = fr_signature_key(&inputs);
    fr_signature *signature = fr_signature_create(&inputs);
    keyed[0] = false;
    assert_true(fr_key_equal(fr_signature_key(&signature->inputs), key));
    fr_free(signature);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        MOCK_TEST(trials_share_weights_and_leave_the_session_as_it_was),
        cmocka_unit_test(a_signature_outlives_its_segment),
        MOCK_TEST(choices_that_do_not_fit_the_bundle_are_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
