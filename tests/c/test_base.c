// Statuses, arenas, maps, text and logging.
#include <malloc.h>
#include <string.h>

#include "base/arena_cleanup.h"
#include "base/log.h"
#include "base/map.h"
#include "base/memory.h"
#include "base/recycler.h"
#include "base/suggest.h"
#include "support/check.h"

static void statuses_gather_context(void **state) {
    (void)state;
    assert_ok(fr_context(NULL, "unused"));
    fr_status status = fr_context(fr_context(fr_error(FERRULE_IO_ERROR, "%d%% read", 7), "inner"), "file '%s'", "a");
    assert_string_equal(ferrule_status_message(status), "file 'a': inner: 7% read");
    assert_fails(fr_status_copy(status), FERRULE_IO_ERROR, "file 'a': inner: 7% read");

    fr_fail_allocation_after(0);
    assert_ptr_equal(fr_context(status, "lost"), status);
    ferrule_status_free(status);
    fr_fail_allocation_after(0);
    assert_fails(fr_error(FERRULE_IO_ERROR, "lost"), FERRULE_OUT_OF_MEMORY, "out of memory");
}

static void sizes_that_overflow_fail(void **state) {
    (void)state;
    fr_arena arena = {0};
    assert_null(fr_alloc(SIZE_MAX / 2 + 2, 2));
    assert_null(fr_alloc_aligned(SIZE_MAX));
    assert_null(fr_pages_alloc(SIZE_MAX));
    assert_null(fr_arena_alloc(&arena, SIZE_MAX / 2 + 2, 2));
    assert_null(fr_arena_alloc(&arena, 1, SIZE_MAX - 8));
}

static void large_pages_are_aligned_and_zero(void **state) {
    (void)state;
    size_t size = (3 << 20) + 1;
    char *pages = fr_pages_alloc(size);
    assert_non_null(pages);
    assert_int_equal((uintptr_t)pages % (2 << 20), 0);
    assert_int_equal(pages[0] | pages[size - 1], 0);
    fr_pages_free(pages, size);
}

static void count_release(void *count) {
    ++*(int *)count;
}

static void arena_cleanups_run_once(void **state) {
    (void)state;
    fr_arena arena = {0};
    int first = 0, second = 0;
    assert_true(fr_arena_add_cleanup(&arena, count_release, &first));
    assert_non_null(fr_arena_alloc(&arena, 5000, 1));
    assert_int_equal(first, 0);
    fr_arena_reset(&arena);
    assert_int_equal(first, 1);
    assert_true(fr_arena_add_cleanup(&arena, count_release, &second));
    fr_arena_free(&arena);
    assert_true(first == 1 && second == 1);
}

static void arena_blocks_are_zeroed_and_apart(void **state) {
    (void)state;
    enum { COUNT = 200 };
    fr_arena arena = {0};
    for (int round = 0; round < 2; round++) {
        uint8_t *blocks[COUNT];
        size_t sizes[COUNT];
        for (size_t i = 0; i < COUNT; i++) {
            sizes[i] = i % 17 == 5 ? 40000 + i : i * 7 % 90;
            assert_non_null(blocks[i] = fr_arena_alloc(&arena, sizes[i], 1));
            assert_int_equal((uintptr_t)blocks[i] % _Alignof(max_align_t), 0);
            for (size_t k = 0; k < sizes[i]; k++) assert_true(blocks[i][k] == 0);
            memset(blocks[i], (int)i, sizes[i]);
        }
        for (size_t i = 0; i < COUNT; i++) {
            for (size_t k = 0; k < sizes[i]; k++) assert_true(blocks[i][k] == i);
        }
        fr_arena_reset(&arena);
    }
    assert_int_equal(strlen(fr_arena_format(&arena, "%1000d", 1)), 1000);
    fr_arena_free(&arena);
}

// The keys crowd round the table's end, so that runs are long and wrap.
static void a_map_agrees_with_an_array(void **state) {
    (void)state;
    enum { KEYS = 100 };
    void *expected[KEYS] = {0};
    fr_map map = {0};
    uint32_t random = 1;
    for (int step = 0; step < 5000; step++) {
        random = random * 1664525 + 1013904223;
        uint64_t chosen = (random >> 8) % KEYS;
        fr_key key = {chosen % 7 - 3, chosen};
        expected[chosen] = random >> 31 ? &expected[step % KEYS] : NULL;
        if (expected[chosen]) {
            assert_true(fr_map_put(&map, key, expected[chosen]));
        } else {
            fr_map_remove(&map, key);
        }
        size_t count = 0;
        for (uint64_t i = 0; i < KEYS; i++) {
            assert_ptr_equal(fr_map_get(&map, (fr_key){i % 7 - 3, i}), expected[i]);
            count += expected[i] != NULL;
        }
        assert_int_equal(map.count, count);
    }
    fr_map_free(&map);
}

static void keys_depend_on_order_and_boundaries(void **state) {
    (void)state;
    fr_key a = fr_name_key("a"), b = fr_name_key("b");
    assert_false(fr_key_equal(fr_key_join(a, b), fr_key_join(b, a)));
    assert_false(fr_key_equal(fr_key_string(a, "bc"), fr_key_string(fr_name_key("ab"), "c")));
    assert_false(fr_key_equal(fr_key_string(a, ""), a));
}

static void text_remembers_a_failure(void **state) {
    (void)state;
    fr_text text = {0};
    char *string;
    fr_text_add(&text, "%s-%d", "a", 1);
    fr_text_add_bytes(&text, "xyz", 2);
    assert_ok(fr_text_finish(&text, &string));
    assert_string_equal(string, "a-1xy");
    fr_free(string);

    fr_fail_allocation_after(0);
    fr_text_add(&text, "lost");
    fr_text_add(&text, "kept");
    assert_fails(fr_text_finish(&text, &string), FERRULE_OUT_OF_MEMORY, "");
    assert_int_equal(fr_edit_distance("Kitten", "sitting"), 3);
    assert_int_equal(fr_edit_distance("CPU", "cpu"), 0);
}

static void collect(void *context, ferrule_log_level level, const char *message) {
    fr_text_add(context, "%d %s;", level, message);
}

static void the_logger_gets_its_levels(void **state) {
    (void)state;
    fr_text lines = {0};
    ferrule_set_logger(collect, &lines, FERRULE_LOG_INFO);
    fr_log(FERRULE_LOG_DEBUG, "quiet");
    fr_log(FERRULE_LOG_WARNING, "loud %d", 1);
    ferrule_set_logger(NULL, NULL, FERRULE_LOG_DEBUG);
    fr_log(FERRULE_LOG_WARNING, "dropped");
    assert_string_equal(lines.chars, "2 loud 1;");
    fr_text_free(&lines);
}

static size_t heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

// Under AddressSanitizer nothing is kept, and `capacity` is 0.
static void the_recycler_keeps_as_much_as_is_in_use(void **state) {
    (void)state;
    enum { BLOCKS = 160, BLOCK_BYTES = 1 << 20, SLACK = 2 << 20 };
    void *blocks[2 * BLOCKS];
    size_t capacity = 0, before = heap_bytes();
    for (int i = 0; i < 2 * BLOCKS; i++) assert_non_null(blocks[i] = fr_recycler_take(BLOCK_BYTES, &capacity));
    for (int i = 0; i < BLOCKS; i++) fr_recycler_give(blocks[i], capacity);
    fr_fail_allocation_after(capacity ? 0 : -1);
    for (int i = 0; i < BLOCKS; i++) assert_non_null(blocks[i] = fr_recycler_take(BLOCK_BYTES, &capacity));
    fr_fail_allocation_after(-1);
    for (int i = 0; i < 2 * BLOCKS; i++) fr_recycler_give(blocks[i], capacity);
    assert_true(heap_bytes() <= before + (64 << 20) + SLACK);
    fr_recycler_drain();
    assert_true(heap_bytes() <= before + SLACK);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(statuses_gather_context),
        cmocka_unit_test(sizes_that_overflow_fail),
        cmocka_unit_test(large_pages_are_aligned_and_zero),
        cmocka_unit_test(arena_cleanups_run_once),
        cmocka_unit_test(arena_blocks_are_zeroed_and_apart),
        cmocka_unit_test(a_map_agrees_with_an_array),
        cmocka_unit_test(keys_depend_on_order_and_boundaries),
        cmocka_unit_test(text_remembers_a_failure),
        cmocka_unit_test(the_logger_gets_its_levels),
        cmocka_unit_test(the_recycler_keeps_as_much_as_is_in_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
