// An ELF library calls an import through a slot of its own global offset table, which a relocation names.
#include "imports.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void *pointer_to(uintptr_t address) {
    return (void *)address; // NOLINT(performance-no-int-to-ptr)
}

static uintptr_t dynamic_entry(const struct link_map *library, int tag) {
    for (const Elf64_Dyn *entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
}

// Some loaders have already added the library's base to these addresses.
static const void *dynamic_table(const struct link_map *library, int tag) {
    uintptr_t address = dynamic_entry(library, tag);
    return pointer_to(address < library->l_addr ? library->l_addr + address : address);
}

static fr_any_function *find_slot(const struct link_map *library, int table_tag, int size_tag, const char *name) {
    const Elf64_Rela *relocations = dynamic_table(library, table_tag);
    const Elf64_Sym *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    for (size_t i = 0, count = dynamic_entry(library, size_tag) / sizeof *relocations; i < count; i++) {
        if (!strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, name))
            return pointer_to(library->l_addr + relocations[i].r_offset);
    }
    return NULL;
}

// The loader makes the whole pages of a library's RELRO segment read-only, once it has filled them.
static int is_read_only(struct dl_phdr_info *object, size_t size, void *page) {
    (void)size;
    uintptr_t mask = -(uintptr_t)getpagesize();
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &object->dlpi_phdr[i];
        uintptr_t start = object->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type == PT_GNU_RELRO && (start & mask) <= (uintptr_t)page && (uintptr_t)page < (end & mask))
            return true;
    }
    return false;
}

ferrule_status *fr_ort_swap_import(void *handle, const char *name, fr_any_function *function) {
    struct link_map *library;
    if (dlinfo(handle, RTLD_DI_LINKMAP, &library)) return ferrule_status_format(FERRULE_UNAVAILABLE, "%s", dlerror());
    fr_any_function *slot = find_slot(library, DT_JMPREL, DT_PLTRELSZ, name);
    if (!slot) slot = find_slot(library, DT_RELA, DT_RELASZ, name); // where -fno-plt puts it
    if (!slot) return NULL;
    size_t page_bytes = (size_t)getpagesize();
    void *page = pointer_to((uintptr_t)slot & -page_bytes);
    bool is_protected = dl_iterate_phdr(is_read_only, page);
    if (is_protected && mprotect(page, page_bytes, PROT_READ | PROT_WRITE))
        return ferrule_status_format(FERRULE_UNAVAILABLE, "cannot replace its library's %s: %s", name, strerror(errno));
    *function = __atomic_exchange_n(slot, *function, __ATOMIC_SEQ_CST);
    if (is_protected) mprotect(page, page_bytes, PROT_READ);
    return NULL;
}
