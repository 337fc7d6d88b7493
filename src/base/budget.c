#include "base/budget.h"

#include <stdatomic.h>

#include "base/memory.h"

struct fr_budget {
    atomic_size_t references, room;
    atomic_bool ran_out;
};

static _Thread_local fr_budget *current;

fr_budget *fr_budget_create(size_t limit) {
    fr_budget *budget = fr_alloc(1, sizeof *budget);
    if (budget) *budget = (fr_budget){1, limit, false};
    return budget;
}

void fr_budget_release(fr_budget *budget) {
    if (budget && atomic_fetch_sub(&budget->references, 1) == 1) fr_free(budget);
}

bool fr_budget_ran_out(const fr_budget *budget) {
    return budget && budget->ran_out;
}

fr_budget *fr_budget_swap(fr_budget *budget) {
    fr_budget *before = current;
    current = budget;
    return before;
}

bool fr_budget_charge(size_t bytes, fr_charge *charge) {
    fr_budget *budget = current;
    *charge = (fr_charge){0};
    if (!budget) return true;
    size_t room = budget->room;
    do {
        if (bytes > room) {
            budget->ran_out = true;
            return false;
        }
    } while (!atomic_compare_exchange_weak(&budget->room, &room, room - bytes));
    budget->references++;
    *charge = (fr_charge){budget, bytes};
    return true;
}

void fr_budget_refund(fr_charge *charge) {
    if (!charge->budget) return;
    charge->budget->room += charge->bytes;
    fr_budget_release(charge->budget);
    *charge = (fr_charge){0};
}

bool fr_budget_allows(size_t bytes) {
    fr_charge charge;
    bool allowed = fr_budget_charge(bytes, &charge);
    fr_budget_refund(&charge);
    return allowed;
}
