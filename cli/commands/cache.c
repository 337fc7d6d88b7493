#include <string.h>
#include <time.h>

#include "commands/commands.h"

static cJSON *list_cache(const arguments *args) {
    char *json = NULL;
    return json_take(ferrule_disk_cache_list(args->options, &json), &json);
}

static const char *entries_text(int count) {
    return text_of("%d %s", count, count == 1 ? "entry" : "entries");
}

static const char *date_text(double seconds) {
    time_t when = (time_t)seconds;
    struct tm parts;
    char text[32];
    return localtime_r(&when, &parts) && strftime(text, sizeof text, "%F %R", &parts) ? text_of("%s", text) : "";
}

static void print_listing(const cJSON *listing) {
    const cJSON *entries = json_member(listing, "entries"), *entry;
    table rows = {"llrl"};
    if (cJSON_GetArraySize(entries)) table_add_titles(&rows, "name|kind|size|last used");
    cJSON_ArrayForEach(entry, entries) {
        table_add(&rows, STYLE_NAME, "%s", json_text(entry, "name"));
        table_add(&rows, STYLE_PLAIN, "%s", json_text(entry, "kind"));
        table_add(&rows, STYLE_PLAIN, "%s", bytes_text(json_number(entry, "bytes")));
        table_add(&rows, STYLE_PLAIN, "%s", date_text(json_number(entry, "used")));
    }
    table_print(&rows);
    print(STYLE_PLAIN, "%s%s in %s, using %s of %s\n", rows.count ? "\n" : "",
          entries_text(cJSON_GetArraySize(entries)), printable(json_text(listing, "directory")),
          bytes_text(json_number(listing, "bytes")), bytes_text(json_number(listing, "limit")));
}

static exit_code manage_cache(const arguments *args) {
    static const char *const actions[] = {"list", "clear"};
    const char *action = args->operand_count ? args->operands[0] : "list";
    bool clear = !strcmp(action, "clear");
    if (!clear && strcmp(action, "list") != 0)
        fail(EXIT_USAGE, "'ferrule cache' takes list or clear, not '%s'%s", action,
             suggest(action, "", actions, FR_COUNT_OF(actions)));
    cJSON *listing = list_cache(args);
    if (clear) check(ferrule_disk_cache_clear(args->options));
    if (flag_value(args, "json")) {
        print_json(list_cache(args));
    } else if (!*json_text(listing, "directory")) {
        print(STYLE_PLAIN, "The disk cache is off.\n");
    } else if (clear) {
        print(STYLE_PLAIN, "Removed %s (%s) from %s\n",
              entries_text(cJSON_GetArraySize(json_member(listing, "entries"))),
              bytes_text(json_number(listing, "bytes")), printable(json_text(listing, "directory")));
    } else {
        print_listing(listing);
    }
    cJSON_Delete(listing);
    return EXIT_OK;
}

const command cache_command = {
    .name = "cache",
    .operands = "[list|clear]",
    .max_operands = 1,
    .summary = "List or clear the disk cache",
    .description = "Lists the packed weights and compiled engines that are kept on disk, or removes them. Other files "
                   "in the folder are left alone.",
    .flags = (const flag[]){{"json", 0, NULL, "Print the listing as JSON"}, {0}},
    .options = " cache_dir cache_dir_bytes ",
    .examples = "ferrule cache\n"
                "ferrule cache clear",
    .run = manage_cache,
};
