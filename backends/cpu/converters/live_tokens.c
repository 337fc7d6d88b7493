// LiveTokens: finding the tokens that a run has to compute, from the graph's own masks.
//
// A key's *rank* is how near its bias comes to the greatest bias of a live query, in any head and any scoring. It is at
// most about 0. A key whose rank is -FR_LEAST_MASKING_GAP or less is dead, unless it is wanted. Any other is live, and
// is then a live query too. Each query's masks are read once, and reading stops as soon as a whole sequence is live.
#include <math.h>
#include <string.h>

#include "cpu/converters/converters.h"
#include "cpu/converters/scoring.h"
#include "cpu/live_rows.h"

// The most queries whose biases are held at once.
#define BLOCK_QUERIES 16

// What is known of a token. The masks of a pending one's query have yet to be read.
enum { DEAD, PENDING, SETTLED };

typedef struct live_step {
    const fr_node *node;
    fr_token_set set;
    cpu_ref wanted, table;
    int64_t wanted_strides[2];
    // Attention can follow positions across a hole only if nothing but their order matters. If not, holes are live.
    bool fills_holes;
    int64_t cost;         // of one sequence
    cpu_ref states, gaps; // for each token, and for each sequence
    cpu_ref workspace;
    int64_t thread_floats;
    int scoring_count;
    cpu_scoring scorings[];
} live_step;

typedef struct search {
    const live_step *step;
    const cpu_context *context;
    int64_t sequence, length, live;
    uint8_t *states;
    float *ranks, *room, *workspace;
} search;

typedef enum query_kind { LIVE_QUERIES, DEAD_QUERIES, QUERIES_ANYWHERE } query_kind;

static bool depends_on_query(const cpu_scoring *scoring, query_kind kind) {
    return scoring->masks_by_query || (kind != QUERIES_ANYWHERE && (scoring->head.causal || scoring->head.window));
}

// Reads the biases of some queries in every head. Live queries raise the ranks. QUERIES_ANYWHERE raise them to the
// biases themselves, with no regard to position. Returns false if the sequence must be live throughout.
static bool read_queries(search *s, const cpu_scoring *scoring, query_kind kind, int64_t first, int64_t end) {
    cpu_attention_head head;
    fr_cpu_describe_scoring(s->context, scoring, s->sequence, &head);
    if (kind == QUERIES_ANYWHERE) head.causal = false, head.window = 0;
    if (!depends_on_query(scoring, kind)) end = first + 1;
    const bool may_be_empty =
        kind == QUERIES_ANYWHERE || (kind == DEAD_QUERIES && head.masked_rows != FR_MASKED_ROWS_PLAIN);
    for (int64_t index = 0; index < scoring->heads; index++) {
        for (int i = 0; index && i < 2 * head.adjustment_count; i++) {
            cpu_score_mask *mask = cpu_mask_of(&head, i);
            if (mask->data) mask->data = cpu_mask_at(mask, mask->head_stride);
        }
        for (int64_t query = first; query < end; query += BLOCK_QUERIES) {
            const cpu_attention_task task = {&head, query, fr_min(BLOCK_QUERIES, end - query),
                                             .workspace = s->workspace};
            const float least = s->context->target->isa.attention->rank_keys(
                &task, kind == LIVE_QUERIES, kind == DEAD_QUERIES ? NULL : s->ranks, s->room);
            if (isnan(least) || (least == -INFINITY && !may_be_empty)) return false;
        }
    }
    return true;
}

// Reads tokens as the queries of each scoring that has no queries of its own. One that treats all queries alike is read
// only for the first tokens of a sequence.
static bool read_tokens(search *s, query_kind kind, int64_t first, int64_t end, bool are_first) {
    for (int i = 0; i < s->step->scoring_count; i++) {
        const cpu_scoring *scoring = &s->step->scorings[i];
        if (scoring->dense_queries || !(are_first || depends_on_query(scoring, kind))) continue;
        if (!read_queries(s, scoring, kind, first, end)) return false;
    }
    return true;
}

static void clear_ranks(search *s) {
    for (int64_t k = 0; k < cpu_padded_size(s->length); k++) s->ranks[k] = -INFINITY;
}

static void wake(search *s, int64_t token) {
    if (s->states[token] != DEAD) return;
    s->states[token] = PENDING;
    s->live++;
}

static void wake_keys_above(search *s, float rank) {
    int64_t first = s->length, last = 0;
    for (int64_t k = 0; k < s->length; k++) {
        if (s->ranks[k] > rank) wake(s, k);
        if (s->states[k] != DEAD) first = fr_min(first, k), last = k;
    }
    for (int64_t k = first; s->step->fills_holes && k < last; k++) wake(s, k);
}

// A token counts as masked if its bias is far below 0, and far below the sequence's greatest, for every query.
static bool wake_unmasked(search *s) {
    for (int i = 0; i < s->step->scoring_count && s->live < s->length; i++) {
        const cpu_scoring *scoring = &s->step->scorings[i];
        clear_ranks(s);
        if (!read_queries(s, scoring, QUERIES_ANYWHERE, 0, scoring->dense_queries ? scoring->dense_queries : s->length))
            return false;
        float best = -INFINITY;
        for (int64_t k = 0; k < s->length; k++) best = s->ranks[k] > best ? s->ranks[k] : best;
        // The second term keeps the best key itself where the gap is lost in rounding.
        wake_keys_above(s, fminf(fminf(best, 0) - FR_LEAST_MASKING_GAP, nextafterf(best, -INFINITY)));
    }
    return true;
}

// Finds the next run of at most `most` tokens in one state, from `*first` on. Returns its end, or 0 if there is none.
static int64_t find_run(const search *s, uint8_t state, int64_t most, int64_t *first) {
    const uint8_t *found = memchr(s->states + *first, state, (size_t)(s->length - *first));
    if (!found) return 0;
    int64_t end = *first = found - s->states;
    while (end < s->length && end - *first < most && s->states[end] == state) end++;
    return end;
}

// Returns false if the sequence is live throughout.
static bool settle(search *s) {
    const live_step *step = s->step;
    if (step->set.wants_unmasked && !wake_unmasked(s)) return false;
    clear_ranks(s);
    for (int i = 0; i < step->scoring_count && s->live < s->length; i++) {
        const cpu_scoring *scoring = &step->scorings[i];
        if (scoring->dense_queries && !read_queries(s, scoring, LIVE_QUERIES, 0, scoring->dense_queries)) return false;
    }
    bool are_first = true;
    for (;; are_first = false) {
        wake_keys_above(s, -FR_LEAST_MASKING_GAP);
        if (s->live == s->length) return false;
        int64_t first = 0, end = find_run(s, PENDING, are_first ? 1 : s->length, &first);
        if (!end) break;
        if (!read_tokens(s, LIVE_QUERIES, first, end, are_first)) return false;
        memset(s->states + first, SETTLED, (size_t)(end - first));
    }
    for (int64_t first = 0, end; (end = find_run(s, DEAD, s->length, &first)); first = end, are_first = false)
        if (!read_tokens(s, DEAD_QUERIES, first, end, are_first)) return false;
    return true;
}

static void search_sequences(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const live_step *step = params;
    const int64_t length = step->set.length, padded = cpu_padded_size(length);
    float *memory = (float *)cpu_at(context, step->workspace) + thread * step->thread_floats;
    for (int64_t sequence = begin; sequence < end; sequence++) {
        search s = {step,
                    context,
                    sequence,
                    length,
                    .states = (uint8_t *)cpu_at(context, step->states) + sequence * length,
                    .ranks = memory,
                    .room = memory + padded,
                    .workspace = memory + (1 + BLOCK_QUERIES) * padded};
        const uint8_t *wanted = (const uint8_t *)cpu_at(context, step->wanted) + sequence * step->wanted_strides[0];
        memset(s.states, DEAD, (size_t)length);
        for (int64_t k = 0; k < length; k++)
            if (wanted[k * step->wanted_strides[1]]) wake(&s, k);
        if (s.live == length || !settle(&s)) memset(s.states, SETTLED, (size_t)length);
        float gap = INFINITY;
        for (int64_t k = 0; k < length; k++)
            if (s.states[k] == DEAD && -s.ranks[k] < gap) gap = -s.ranks[k];
        ((float *)cpu_at(context, step->gaps))[sequence] = gap;
    }
}

// Returns the number of live tokens.
static int64_t write_table(const live_step *step, const cpu_context *context) {
    const fr_token_table table = fr_token_table_at(cpu_at(context, step->table), step->set.batch);
    const uint8_t *states = cpu_at(context, step->states);
    int64_t count = 0;
    for (int64_t sequence = 0; sequence < step->set.batch; sequence++) {
        table.offsets[sequence] = count;
        for (int64_t k = 0; k < step->set.length; k++)
            if (*states++ != DEAD) table.positions[count++] = k;
        table.lengths[sequence] = count - table.offsets[sequence];
    }
    return *table.count = count;
}

static fr_status run(const void *params, const cpu_context *context) {
    const live_step *step = params;
    uint8_t *states = cpu_at(context, step->states);
    bool accepted = false;
    if (fr_cpu_may_skip(context)) {
        fr_cpu_parallel(context, step->set.batch, step->cost, search_sequences, step);
        const float *gaps = cpu_at(context, step->gaps);
        float gap = INFINITY;
        for (int64_t sequence = 0; sequence < step->set.batch; sequence++) gap = fminf(gap, gaps[sequence]);
        int64_t count = write_table(step, context);
        if (!count) { // steps need a row
            memset(states, SETTLED, (size_t)step->set.length);
            count = write_table(step, context);
        }
        fr_cpu_set_live_tokens(context, step->set.number, count, gap, &accepted);
        fr_measured *measured = fr_cpu_measured(context, step->set.number, step->node);
        if (accepted && measured) *measured = (fr_measured){.has_gap = true, .gap = gap};
    }
    if (accepted) return NULL;
    memset(states, SETTLED, (size_t)(step->set.batch * step->set.length));
    fr_cpu_set_live_tokens(context, step->set.number, write_table(step, context), INFINITY, &accepted);
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_token_set set = fr_token_set_of(node);
    fr_scoring *scorings = fr_arena_alloc(&lowering->work, FR_MAX_SCORINGS, sizeof *scorings);
    FR_NEED(scorings);
    const int count = fr_scorings_of(node, scorings);
    cpu_scoring *planned = fr_arena_alloc(&lowering->work, count, sizeof *planned);
    FR_NEED(planned);
    for (int i = 0; i < count; i++) FR_TRY(fr_cpu_plan_scoring(lowering, &scorings[i], set.length, &planned[i]));
    fr_view wanted, table;
    FR_TRY(fr_cpu_view(lowering, node->inputs[FR_LIVE_WANTED], &wanted));
    wanted = fr_view_broadcast(&wanted, &(fr_shape){2, {set.batch, set.length}});
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &table));
    FR_TRY(fr_cpu_add_token_set(lowering, set.number, set.batch * set.length));

    live_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){node, "live tokens", run, sizeof *step + count * sizeof *planned});
    FR_NEED(step);
    fr_cpu_knows_tokens(lowering, set.number);
    enum { TOKEN_COST = 16 }; // see fr_cpu_parallel
    *step = (live_step){
        node,
        set,
        fr_cpu_use(lowering, &wanted),
        fr_cpu_use(lowering, &table),
        {wanted.strides[0], wanted.strides[1]},
        .cost = TOKEN_COST * set.length,
        .thread_floats = (1 + BLOCK_QUERIES) * cpu_padded_size(set.length) + cpu_few_rows_floats(0, 0),
        .scoring_count = count,
    };
    for (int i = 0; i < count; i++) {
        const fr_scoring *s = &scorings[i];
        step->scorings[i] = planned[i];
        fr_cpu_use_scoring(lowering, &planned[i]);
        step->fills_holes |= s->window || (s->causal && (s->lookahead || s->dense_queries));
        int64_t queries = s->dense_queries ? s->dense_queries : set.length;
        step->cost += planned[i].heads * (depends_on_query(&planned[i], LIVE_QUERIES) ? queries : 1) * set.length;
    }
    FR_TRY(fr_cpu_temporary(lowering, set.batch * set.length, &step->states));
    FR_TRY(fr_cpu_temporary(lowering, set.batch * (int64_t)sizeof(float), &step->gaps));
    return fr_cpu_temporary(lowering, lowering->threads * step->thread_floats * (int64_t)sizeof(float),
                            &step->workspace);
}

CPU_CONVERTER(live_tokens, FR_OPS(INNER_LiveTokens), CPU_NOT_STRINGS, convert, .domain = FR_INNER);
