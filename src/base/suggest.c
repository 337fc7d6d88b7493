#include "base/suggest.h"

#include <ctype.h>

#include "base/numbers.h"

int fr_edit_distance(const char *a, const char *b) {
    enum { LONGEST = 255 }; // the rest of a longer name is ignored
    int a_length = (int)strnlen(a, LONGEST), b_length = (int)strnlen(b, LONGEST);
    int row[LONGEST + 1];
    for (int j = 0; j <= b_length; j++) row[j] = j;
    for (int i = 1; i <= a_length; i++) {
        int diagonal = row[0];
        row[0] = i;
        for (int j = 1; j <= b_length; j++) {
            int by_substitution = diagonal + (tolower((unsigned char)a[i - 1]) != tolower((unsigned char)b[j - 1]));
            diagonal = row[j];
            row[j] = (int)fr_min(by_substitution, fr_min(row[j], row[j - 1]) + 1);
        }
    }
    return row[b_length];
}
