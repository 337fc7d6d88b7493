// The C half of soak.py: soak MODEL FOLDER SECONDS
#include <stdio.h>
#include <stdlib.h>

#include "support/traffic.h"

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    char *stats;
    traffic plan = {argv[1], 300, argv[2], "background", 4, .seconds = strtod(argv[3], NULL), .pause_us = 4000};
    ferrule_status *status = send_traffic(&plan, &stats);
    if (status) {
        fprintf(stderr, "%s\n", ferrule_status_message(status));
        return 1;
    }
    puts(stats);
    ferrule_string_free(stats);
    return 0;
}
