// A cap on the memory that one run holds at once. Tensors and scratch memory are charged to the budget of the thread
// that makes them, if it has one.
#ifndef FR_BASE_BUDGET_H
#define FR_BASE_BUDGET_H

#include <stdbool.h>
#include <stddef.h>

typedef struct fr_budget fr_budget;

// The receipt for memory that was charged, which fr_budget_refund takes. A zeroed struct is no charge.
typedef struct fr_charge {
    fr_budget *budget;
    size_t bytes;
} fr_charge;

// Returns NULL if there is no memory. The budget lives until it has been released and every charge has been refunded.
fr_budget *fr_budget_create(size_t limit);
void fr_budget_release(fr_budget *budget);
// Whether the budget has ever refused a charge.
bool fr_budget_ran_out(const fr_budget *budget);
// Sets the calling thread's budget, which may be NULL, and returns the one before.
fr_budget *fr_budget_swap(fr_budget *budget);

// Charges the calling thread's budget. Returns false if that would pass its limit.
bool fr_budget_charge(size_t bytes, fr_charge *charge);
// Refunds the charge and zeroes it. Any thread may do so.
void fr_budget_refund(fr_charge *charge);
// Whether there is room now, for memory that is held too briefly to be charged.
bool fr_budget_allows(size_t bytes);

#endif
