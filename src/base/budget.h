// A cap on the memory that one run holds at once. Tensors and scratch memory are charged to the budget of the thread
// that makes them, if it has one.
#ifndef FR_BASE_BUDGET_H
#define FR_BASE_BUDGET_H

#include <stdbool.h>
#include <stddef.h>

typedef struct fr_budget fr_budget;

// What is to be given back. A zeroed struct is no charge.
typedef struct fr_charge {
    fr_budget *budget;
    size_t bytes;
} fr_charge;

// NULL if there is no memory. It lasts until it has been released and every charge has been refunded.
fr_budget *fr_budget_create(size_t limit);
void fr_budget_release(fr_budget *budget);
// Whether it has refused anything.
bool fr_budget_ran_out(const fr_budget *budget);
// Sets the calling thread's budget, which may be NULL, and returns the one before.
fr_budget *fr_budget_swap(fr_budget *budget);

// False if the thread's budget has no room.
bool fr_budget_charge(size_t bytes, fr_charge *charge);
// Any thread may call it. It zeroes the charge.
void fr_budget_refund(fr_charge *charge);
// Whether there is room now, for memory that is held too briefly to be charged.
bool fr_budget_allows(size_t bytes);

#endif
