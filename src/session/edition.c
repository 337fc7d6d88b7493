#include "session/edition.h"

#include <stdio.h>
#include <string.h>

#include "session/batch_run.h"

// Each set of fed defaults gets a program of its own, up to this number. Later sets share one program that takes every
// default as an input.
#define MOST_VARIANTS 8

// ---- Programs ----

void fr_edition_stamp(const fr_edition *edition, fr_graph *graph) {
    fr_choices_stamp(&edition->choices, fr_precision_named(edition->session->settings.precision), graph);
}

static fr_status graph_with_inputs(const fr_model *model, const bool *fed, fr_graph **graph) {
    FR_TRY(fr_graph_clone(model->graph, graph));
    // An input that is declared a scalar takes any shape.
    for (size_t i = 0; i < (*graph)->inputs.count; i++)
        (*graph)->inputs.items[i]->shape_is_checked = (*graph)->inputs.items[i]->shape.rank > 0;
    for (size_t i = 0; fed && i < model->default_edges.count; i++) {
        if (!fed[i]) continue;
        const ferrule_port *port = &model->default_inputs.items[i];
        fr_edge *edge = (*graph)->edges.items[model->default_edges.items[i]->id];
        edge->weight = NULL;
        edge->shape.rank = port->rank <= FR_MAX_RANK ? port->rank : FR_UNKNOWN;
        for (int axis = 0; axis < edge->shape.rank; axis++) edge->shape.dims[axis] = port->dims[axis];
        if (FR_PUSH(&(*graph)->arena, (*graph)->inputs, edge)) continue;
        fr_graph_free(*graph);
        return fr_out_of_memory();
    }
    return NULL;
}

fr_status fr_edition_add_program(fr_edition *edition, const bool *fed, const ferrule_device *first, const char *prefix,
                                 fr_program **program) {
    ferrule_session *session = edition->session;
    FR_NEED(FR_PUSH(NULL, edition->unfinished, NULL));
    fr_program **made = &edition->unfinished.items[edition->unfinished.count - 1];
    fr_graph *graph;
    fr_status status = graph_with_inputs(session->model, fed, &graph);
    if (!status) fr_edition_stamp(edition, graph);
    if (!status) status = fr_program_create(graph, &session->devices, first, edition->cache, prefix, made);
    if (!*made) edition->unfinished.count--;
    FR_TRY(status);
    if (fed)
        FR_NEED((*made)->fed = fr_arena_copy(&(*made)->arena, fed, session->model->default_edges.count, sizeof *fed));
    *program = *made;
    edition->unfinished.count--;

    fr_program *last = edition->program;
    while (last && last->next) last = last->next;
    if (last) last->next = *program;
    if (!last) edition->program = *program;
    return NULL;
}

// The program that takes just what `fed` marks, or once there are many, one that takes at least that.
static fr_program *find_variant(const fr_edition *edition, const bool *fed, size_t *variant_count) {
    size_t count = edition->session->model->default_edges.count;
    *variant_count = 0;
    for (fr_program *program = edition->program->next; program; program = program->next) {
        if (!program->fed) continue;
        if (++*variant_count > MOST_VARIANTS || !memcmp(program->fed, fed, count * sizeof *fed)) return program;
    }
    return NULL;
}

static fr_status add_variant(fr_edition *edition, const bool *fed, fr_program **program) {
    size_t variant_count;
    *program = find_variant(edition, fed, &variant_count);
    if (*program) return NULL;
    const fr_edge_list *defaults = &edition->session->model->default_edges;
    bool *taken = fr_alloc(defaults->count, sizeof *taken);
    FR_NEED(taken);
    for (size_t i = 0; i < defaults->count; i++)
        taken[i] = variant_count < MOST_VARIANTS ? fed[i] : fr_edge_is_read(defaults->items[i]);
    char prefix[32];
    snprintf(prefix, sizeof prefix, "fed_%016llx/",
             (unsigned long long)fr_key_bytes((fr_key){0}, taken, defaults->count * sizeof *taken).low);
    *program = variant_count < MOST_VARIANTS ? NULL : find_variant(edition, taken, &variant_count);
    fr_status status = *program ? NULL : fr_edition_add_program(edition, taken, NULL, prefix, program);
    fr_free(taken);
    return status;
}

fr_status fr_edition_program_for(fr_edition *edition, const bool *fed, const fr_program **program) {
    size_t variant_count;
    *program = edition->program;
    if (!memchr(fed, true, edition->session->model->default_edges.count)) return NULL;
    *program = find_variant(edition, fed, &variant_count);
    if (*program) return NULL;
    fr_program *added = NULL;
    fr_session_lock(edition->session);
    fr_status status = add_variant(edition, fed, &added);
    fr_session_unlock(edition->session);
    *program = added;
    return status;
}

// ---- Life ----

static fr_status start_edition(fr_edition *edition, const fr_choices *choices) {
    ferrule_session *session = edition->session;
    if (choices) FR_TRY(fr_choices_copy(choices, &edition->choices));
    if (!edition->borrows_prepared) FR_TRY(fr_prepared_create(&edition->prepared));
    FR_TRY(fr_cache_create(&session->settings, session->model, edition->prepared, &edition->cache));
    fr_program *program;
    FR_TRY(fr_edition_add_program(edition, NULL, NULL, "", &program));
    return fr_batch_prepare(edition);
}

fr_status fr_edition_create(ferrule_session *session, const fr_choices *choices, fr_prepared *prepared,
                            fr_edition **edition) {
    fr_edition *made = *edition = fr_alloc(1, sizeof *made);
    FR_NEED(made);
    *made = (fr_edition){.holders = 1,
                         .session = session,
                         .older = session->editions,
                         .prepared = prepared,
                         .borrows_prepared = prepared};
    session->editions = made;
    fr_status status = start_edition(made, choices);
    if (status) {
        fr_edition_release(made);
        *edition = NULL;
    }
    return status;
}

static void free_contents(fr_edition *edition) {
    fr_splitter_free(edition->splitter);
    fr_cache_free(edition->cache);
    for (fr_program *program = edition->program, *next; program; program = next) {
        next = program->next;
        fr_program_free(program);
    }
    for (size_t i = 0; i < edition->unfinished.count; i++) fr_program_free(edition->unfinished.items[i]);
    fr_free(edition->unfinished.items);
    if (!edition->borrows_prepared) fr_prepared_free(edition->prepared);
    fr_choices_free(&edition->choices);
}

// The struct itself lasts as long as the session, so a thread may look at the count of one that has just been replaced.
fr_edition *fr_session_hold(ferrule_session *session) {
    for (;;) {
        fr_edition *edition = session->edition;
        int holders = edition->holders;
        if (holders && atomic_compare_exchange_weak(&edition->holders, &holders, holders + 1)) return edition;
    }
}

void fr_edition_release(fr_edition *edition) {
    if (edition && atomic_fetch_sub(&edition->holders, 1) == 1) free_contents(edition);
}

fr_edition *fr_session_hold_steady(ferrule_session *session) {
    fr_monitor_enter(&session->monitor);
    while (fr_claim_holds(session->steady)) fr_monitor_wait(&session->monitor);
    session->steady = fr_claim_now();
    fr_monitor_leave(&session->monitor);
    return fr_session_hold(session);
}

void fr_session_release_steady(fr_edition *edition) {
    ferrule_session *session = edition->session;
    fr_monitor_enter(&session->monitor);
    session->steady = 0;
    fr_monitor_notify(&session->monitor);
    fr_monitor_leave(&session->monitor);
    fr_edition_release(edition);
}

// Besides the current one, an edition may still be held by a thread that a fork left behind.
void fr_session_free_editions(ferrule_session *session) {
    for (fr_edition *edition = session->editions, *older; edition; edition = older) {
        older = edition->older;
        if (edition->holders) free_contents(edition);
        fr_free(edition);
    }
}
