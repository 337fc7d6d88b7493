// Where nodes go, over backends that refuse what they are told to.
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "session/session.h"
#include "support/offload.h"

// A node whose name starts with a capital is refused.
static bool refuses_capitals(const char *backend, const ferrule_node *node) {
    (void)backend;
    return ferrule_node_name(node)[0] <= 'Z';
}

static void check_layout(const char *script, const char *options, const char *layout) {
    offload.refuses = refuses_capitals;
    ferrule_session *session = offload_open(script, options), *oracle = offload_open(script, "backends=reference");
    assert_string_equal(offload_layout(session), layout);
    char expected[256];
    snprintf(expected, sizeof expected, "%s", offload_answer(oracle, 4));
    assert_string_equal(offload_answer(session, 4), expected);
    ferrule_session_release(session);
    ferrule_session_release(oracle);
}

#define EVERY_SIZE "backends=loose,cpu min_segment_size=1"

static void a_detour_through_another_backend_makes_no_cycle(void **state) {
    (void)state;
    check_layout("x: a = Neg x; B = Relu a; y = Add a B: y", EVERY_SIZE, "loose:0(a) cpu(B) loose:0(y)");
}

static void a_ring_of_four_makes_no_cycle(void **state) {
    (void)state;
    check_layout("x: a = Neg x; B = Relu x; c = Abs B; D = Abs a; e = Add a c; F = Add B D; y = Add e F: y", EVERY_SIZE,
                 "loose:0(a) cpu(B D F) loose:0(c e y)");
}

static void a_group_that_nothing_waits_for_joins_a_later_one(void **state) {
    (void)state;
    check_layout("x: a = Neg x; B = Relu x; y = Add a B: y", EVERY_SIZE, "cpu(B) loose:0(a y)");
}

static void shape_arithmetic_is_repeated_and_cuts_nothing(void **state) {
    (void)state;
    check_layout("x: s = Shape x; a = Reshape x s; B = Relu a; y = Reshape B s: y",
                 "backends=rigid,cpu min_segment_size=1", "rigid(s a) cpu(B) rigid(s y)");
}

static void a_shape_is_passed_on_in_place_of_its_tensor(void **state) {
    (void)state;
    const char *script = "x: a = Neg x; s = Shape a; B = Relu a; t = Abs s; y = Reshape B t: y";
    check_layout(script, "backends=rigid,cpu min_segment_size=1", "rigid(a s) cpu(B) rigid(t y)");
    ferrule_session *session = offload_open(script, "backends=rigid,cpu min_segment_size=1");
    assert_summary_has(session, "(decides shapes)");
    assert_string_equal(offload_answer(session, 2), "1.5 0.5");
    assert_string_equal(offload_answer(session, 3), "1.5 0.5 0");
    ferrule_session_release(session);
}

static void shape_arithmetic_that_a_backend_refuses_is_fed_to_it(void **state) {
    (void)state;
    check_layout("x: S = Shape x; y = Reshape x S: y", "backends=rigid,cpu min_segment_size=1", "cpu(S) rigid(y)");
}

static void data_that_decides_a_shape_ends_a_segment_of_exact_shapes(void **state) {
    (void)state;
    const char *script = "x: a = Abs x; k = ArgMin a; y = Expand a k: y";
    check_layout(script, "backends=rigid", "rigid(a k) rigid(y)");
    check_layout(script, "backends=cpu,rigid placement=k=cpu,a=cpu,y=cpu", "cpu(a k) cpu(y)");
    check_layout(script, "backends=loose", "loose:0(a k y)");
    check_layout(script, "backends=loose,cpu", "loose:0(a k) loose:0(y)"); // so that each has a stand-in
}

static void small_segments_go_back(void **state) {
    (void)state;
    const char *script = "x: a = Neg x; B = Relu a; c = Neg B; d = Abs c; e = Neg d; F = Abs e; g = Neg F: g";
    check_layout(script, "backends=loose,cpu", "cpu(a B) loose:0(c d e) cpu(F g)");
    check_layout(script, "backends=loose,cpu min_segment_size=4", "cpu(a B c d e F g)");
    check_layout("x: a = Neg x: a", "backends=loose,cpu", "loose:0(a)");
    ferrule_session *session = offload_open(script, "backends=loose,cpu");
    assert_summary_has(session, "loose:0 does not take Neg 'a', 'g': its segment would be too small");
    assert_summary_has(session, "loose:0 does not take Relu 'B': it was told to refuse");
    assert_int_equal(offload.runs, 2);
    ferrule_session_release(session);
}

static void alternate_cheap_nodes_are_not_offloaded(void **state) {
    (void)state;
    fr_text script = {0};
    fr_text_add(&script, "a0:");
    for (int i = 0; i < 15; i++) fr_text_add(&script, "%s B%d = Neg a%d; a%d = Abs B%d", i ? ";" : "", i, i, i + 1, i);
    fr_text_add(&script, ": a15");
    offload.refuses = refuses_capitals;
    ferrule_session *session = offload_open(script.chars, "backends=loose,cpu");
    assert_int_equal(session->edition->program->segments.count, 1);
    assert_string_equal(offload_answer(session, 2), "1.5 0.5");
    assert_int_equal(offload.compiles, 0);
    ferrule_session_release(session);
    fr_text_free(&script);
}

static void excluded_operators_go_to_the_next_backend(void **state) {
    (void)state;
    const char *script = "x: a = Neg x; b = Relu a; c = Abs b: c";
    check_layout(script, EVERY_SIZE " exclude_ops=Relu", "loose:0(a) cpu(b) loose:0(c)");
    check_layout(script, "exclude_ops=Relu", "cpu(a) reference(b) cpu(c)");
    ferrule_session *session;
    assert_fails(offload_try_open(script, "exclude_ops=Rellu", &session), FERRULE_INVALID_ARGUMENT,
                 "did you mean 'Relu'");
    assert_fails(offload_try_open(script, "exclude_ops=Relu require_full=true", &session), FERRULE_UNSUPPORTED,
                 "'b' (Relu): exclude_ops names it");
}

static void placement_is_obeyed_or_refused(void **state) {
    (void)state;
    const char *script = "x: enc1 = Neg x; enc2 = Relu enc1; dec = Abs enc2; Head = Neg dec: Head";
    check_layout(script, "placement=enc*=loose:1,dec=loose:0", "loose:1(enc1 enc2) loose:0(dec) cpu(Head)");
    ferrule_session *session;
    assert_fails(offload_try_open(script, "placement=Head=loose", &session), FERRULE_UNSUPPORTED,
                 "`placement` puts it on loose:0, which refuses it: it was told to refuse");
    assert_fails(offload_try_open(script, "placement=dek=loose", &session), FERRULE_INVALID_ARGUMENT,
                 "did you mean 'dec'");
    assert_fails(offload_try_open(script, "placement=dec=loose:9", &session), FERRULE_UNAVAILABLE,
                 "no device 'loose:9'");

    offload.fails_to_build = "Abs";
    session = offload_open(script, "placement=dec=loose");
    ferrule_value *input = offload_vector(2), *output = NULL;
    assert_fails(ferrule_session_run(session, NULL, &input, 1, NULL, &output, 1), FERRULE_BACKEND_ERROR, "gave up");
    ferrule_value_release(input);
    ferrule_session_release(session);
}

static void missing_devices_are_named_beside_those_that_there_are(void **state) {
    (void)state;
    ferrule_session *session;
    assert_fails(offload_try_open("x: a = Neg x: a", "device=loose:9", &session), FERRULE_UNAVAILABLE,
                 "there is no device 'loose:9'; backend 'loose' has loose:0, loose:1");
    assert_fails(offload_try_open("x: a = Neg x: a", "backends=lose", &session), FERRULE_UNAVAILABLE,
                 "unknown backend 'lose' (did you mean 'loose'?); the backends are ");
    assert_fails(offload_try_open("x: a = Neg x: a", "lose.speed=1", &session), FERRULE_UNAVAILABLE,
                 "option lose.speed");
    assert_null(session);
}

static void *run_once(void *session) {
    ferrule_value_release(offload_run(session, 3));
    return NULL;
}

static void a_fresh_thread_uses_only_the_device_named(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x: a", "device=loose:1");
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, run_once, session), 0);
    pthread_join(thread, NULL);
    assert_int_equal(offload.calls[0], 0);
    assert_int_equal(offload.calls[1], 3); // open, compile and run
    ferrule_session_release(session);
}

static void a_failed_build_falls_back_and_is_reported(void **state) {
    (void)state;
    const char *script = "x: a = Neg x; b = Relu a: b";
    offload.fails_to_build = "Relu";
    ferrule_session *session = offload_open(script, "backends=loose,cpu");
    assert_string_equal(offload_layout(session), "loose:0(a b)");
    assert_string_equal(offload_answer(session, 3), "1.5 0.5 0");
    assert_string_equal(offload_layout(session), "cpu(a b)");
    assert_summary_has(session, "node 'b' (Relu): the compiler gave up");
    ferrule_session_release(session);

    session = offload_open(script, "backends=loose,cpu require_full=true");
    ferrule_value *input = offload_vector(2), *output = NULL;
    assert_fails(ferrule_session_run(session, NULL, &input, 1, NULL, &output, 1), FERRULE_BACKEND_ERROR, "gave up");
    ferrule_value_release(input);
    ferrule_session_release(session);
}

static void only_a_dry_run_tries_conversions_before_a_run(void **state) {
    (void)state;
    offload.fails_to_build = "Relu";
    ferrule_session *session = offload_open("x: a = Neg x; b = Relu a: b", "backends=loose,rigid");
    assert_summary_has(session, "segment_0 on loose (loose:0): 2 nodes, 1 input, 1 output");
    assert_int_equal(offload.compiles, 0);
    assert_ok(ferrule_session_dry_run(session));
    assert_int_equal(offload.compiles, 2);
    assert_int_equal(offload.runs, 0);
    assert_summary_has(session, "fell back");
    assert_summary_has(session, "0 engines");
    assert_string_equal(offload_layout(session), "rigid(a b)");
    ferrule_session_release(session);
}

static void verify_names_the_segment_that_gives_zeros(void **state) {
    (void)state;
    offload.refuses = refuses_capitals;
    offload.gives_zeros = true;
    ferrule_session *session = offload_open("x: A = Neg x; b = Abs A; C = Neg b: C", EVERY_SIZE " compile_mode=frozen");
    ferrule_value *input = offload_vector(4);
    char *json;
    assert_ok(ferrule_session_verify(session, NULL, &input, 1, 1e-4, &json));
    cJSON *result = cJSON_Parse(json), *segments = cJSON_GetObjectItem(result, "segments");
    assert_string_equal(cJSON_GetObjectItem(result, "first_difference")->valuestring, "segment_1");
    for (int i = 0; i < 3; i++) {
        assert_int_equal(cJSON_IsTrue(cJSON_GetObjectItem(cJSON_GetArrayItem(segments, i), "agrees")), i != 1);
    }
    cJSON_Delete(result);
    ferrule_string_free(json);
    ferrule_value_release(input);
    ferrule_session_release(session);
}

static void segments_that_the_wanted_outputs_do_not_need_are_skipped(void **state) {
    (void)state;
    offload.refuses = refuses_capitals;
    ferrule_session *session = offload_open("x: A = Neg x; b = Abs A: A b", EVERY_SIZE);
    assert_string_equal(offload_answer(session, 2), "1.5 0.5");
    assert_int_equal(offload.runs, 0);
    ferrule_session_release(session);
}

static void a_batch_is_spread_over_devices(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x: a", "batch_split=loose:0,loose:1,cpu");
    assert_string_equal(offload_answer(session, 5), "1.5 0.5 -0.5 -1.5 -2.5");
    assert_string_equal(offload_layout(session), "cpu(a) loose:0(a) loose:1(a)");
    assert_int_equal(offload.calls[0], 3);
    assert_int_equal(offload.calls[1], 3);
    ferrule_session_release(session);
}

// ---- Random graphs ----

static uint64_t graph_seed;

static uint32_t next_random(uint64_t *seed) {
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*seed >> 33);
}

static bool refuses_at_random(const char *backend, const ferrule_node *node) {
    fr_key key = fr_key_string(fr_key_string((fr_key){graph_seed}, backend), ferrule_node_name(node));
    return key.low % 8 < 1 + graph_seed % 5;
}

// Every value v<i> is a vector of the input's length.
static char *random_script(uint64_t seed) {
    fr_text text = {0};
    uint32_t count = 3 + next_random(&seed) % 40;
    fr_text_add(&text, "v0 v1: v2 = Neg v1");
    for (uint32_t i = 3; i <= count; i++) {
        uint32_t a = i - 1 - next_random(&seed) % (i < 4 ? i : 4), b = next_random(&seed) % i;
        switch (next_random(&seed) % 8) {
        case 0: fr_text_add(&text, "; v%u = Relu v%u", i, a); break;
        case 1: fr_text_add(&text, "; v%u = Neg v%u", i, a); break;
        case 2:
            fr_text_add(&text, "; s%u = Shape v%u; t%u = Abs s%u; v%u = Reshape v%u t%u", i, b, i, i, i, a, i);
            break;
        case 3: // the target is the shape, but by way of data
            fr_text_add(&text, "; k%u = ArgMax v%u; s%u = Shape v%u; t%u = Max s%u k%u; v%u = Reshape v%u t%u", i, b, i,
                        a, i, i, i, i, a, i);
            break;
        case 4:
            fr_text_add(&text, "; s%u = Shape v%u; c%u = ConstantOfShape s%u; v%u = Sub c%u v%u", i, b, i, i, i, i, a);
            break;
        case 5: fr_text_add(&text, "; v%u = Max v%u v%u", i, a, b); break;
        default: fr_text_add(&text, "; v%u = Sub v%u v%u", i, a, b); break;
        }
    }
    fr_text_add(&text, "; y = Add v%u v%u: y v%u", count, count - 1, count / 2);
    return text.chars;
}

// Each segment reads only what is an input, or an output of an earlier segment.
static void assert_ordered(const fr_partition *partition) {
    bool *made = fr_alloc(partition->graph->edges.count, sizeof *made);
    for (size_t index = 0; index < partition->parts.count; index++) {
        const fr_part *part = &partition->parts.items[index];
        assert_ok(fr_graph_verify(part->segment.graph));
        for (size_t i = 0; i < part->inputs.count; i++)
            assert_true(!part->inputs.items[i]->producer || made[part->inputs.items[i]->id]);
        for (size_t i = 0; i < part->outputs.count; i++) {
            assert_false(made[part->outputs.items[i]->id]);
            made[part->outputs.items[i]->id] = true;
        }
    }
    fr_free(made);
}

static void random_refusals_give_no_cycle_and_the_same_answer(void **state) {
    (void)state;
    static const char *const options[] = {"backends=loose,rigid,cpu",
                                          "backends=rigid,loose min_segment_size=1",
                                          "backends=rigid,cpu min_segment_size=2",
                                          "backends=loose min_segment_size=1",
                                          "exclude_ops=Shape,Neg",
                                          "backends=loose,cpu compile_mode=frozen"};
    offload.refuses = refuses_at_random;
    for (graph_seed = 0; graph_seed < 600; graph_seed++) {
        char *script = random_script(graph_seed), expected[4096];
        const char *option = options[graph_seed % FR_COUNT_OF(options)];
        ferrule_session *oracle = offload_open(script, "backends=reference");
        ferrule_session *session = offload_open(script, option), *again = offload_open(script, option);
        assert_ordered(session->edition->program->partition);
        snprintf(expected, sizeof expected, "%s", offload_layout(session));
        assert_string_equal(offload_layout(again), expected);
        for (int64_t length = 3; length <= 5; length += 2) {
            snprintf(expected, sizeof expected, "%s", offload_answer(oracle, length));
            assert_string_equal(offload_answer(session, length), expected);
        }
        // No segment was given to a backend that then could not build it.
        assert_string_equal(strncpy(expected, offload_layout(session), sizeof expected - 1), offload_layout(again));
        ferrule_session_release(oracle);
        ferrule_session_release(session);
        ferrule_session_release(again);
        fr_free(script);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        OFFLOAD_TEST(a_detour_through_another_backend_makes_no_cycle),
        OFFLOAD_TEST(a_ring_of_four_makes_no_cycle),
        OFFLOAD_TEST(a_group_that_nothing_waits_for_joins_a_later_one),
        OFFLOAD_TEST(shape_arithmetic_is_repeated_and_cuts_nothing),
        OFFLOAD_TEST(a_shape_is_passed_on_in_place_of_its_tensor),
        OFFLOAD_TEST(shape_arithmetic_that_a_backend_refuses_is_fed_to_it),
        OFFLOAD_TEST(data_that_decides_a_shape_ends_a_segment_of_exact_shapes),
        OFFLOAD_TEST(small_segments_go_back),
        OFFLOAD_TEST(alternate_cheap_nodes_are_not_offloaded),
        OFFLOAD_TEST(excluded_operators_go_to_the_next_backend),
        OFFLOAD_TEST(placement_is_obeyed_or_refused),
        OFFLOAD_TEST(missing_devices_are_named_beside_those_that_there_are),
        OFFLOAD_TEST(a_fresh_thread_uses_only_the_device_named),
        OFFLOAD_TEST(a_failed_build_falls_back_and_is_reported),
        OFFLOAD_TEST(only_a_dry_run_tries_conversions_before_a_run),
        OFFLOAD_TEST(verify_names_the_segment_that_gives_zeros),
        OFFLOAD_TEST(segments_that_the_wanted_outputs_do_not_need_are_skipped),
        OFFLOAD_TEST(a_batch_is_spread_over_devices),
        OFFLOAD_TEST(random_refusals_give_no_cycle_and_the_same_answer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
