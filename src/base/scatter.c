#include "base/scatter.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/system.h"

struct wn_scatter {
    const wn_disk_file *file;
    size_t item_bytes;
    int depth;
    wn_aio aio;
    uint8_t *rooms; /* [depth + 1][WN_DISK_SPARE_BYTES(item_bytes)]; the last is wn_disk_read's spare */
};

static uint8_t *room(const wn_scatter *scatter, int index) {
    return scatter->rooms + index * WN_DISK_SPARE_BYTES(scatter->item_bytes);
}

static void open_context(wn_scatter *scatter) {
    _Alignas(WN_DISK_BLOCK) uint8_t probe[WN_DISK_BLOCK];
    const wn_disk_file *file = scatter->file;
    bool reads_direct = file->direct >= 0 && pread(file->direct, probe, file->sector, 0) >= 0;
    if (reads_direct && wn_aio_open(&scatter->aio, WN_SCATTER_DEPTH)) scatter->depth = WN_SCATTER_DEPTH;
}

/* Sets items[i] for each read that succeeds, and leaves those that the page cache has. */
static void read_together(wn_scatter *scatter, const size_t *offsets, int count, const uint8_t **items) {
    const wn_disk_file *file = scatter->file;
    struct iovec parts[WN_SCATTER_DEPTH];
    wn_aio_read reads[WN_SCATTER_DEPTH];
    int listed = 0;
    for (int i = 0; i < count; i++) {
        if (wn_disk_is_cached(file, offsets[i], scatter->item_bytes)) continue;
        size_t lead = offsets[i] % file->sector;
        parts[i] = (struct iovec){room(scatter, i), WN_ROUND_UP(lead + scatter->item_bytes, file->sector)};
        reads[listed++] = (wn_aio_read){offsets[i] - lead, &parts[i], 1, 0};
    }
    wn_aio_read_all(&scatter->aio, file->direct, reads, listed);
    for (const wn_aio_read *read = reads; read < reads + listed; read++) {
        int i = (int)(read->parts - parts);
        size_t lead = offsets[i] - read->offset;
        if (read->got >= (ssize_t)(lead + scatter->item_bytes)) items[i] = room(scatter, i) + lead;
    }
}

size_t wn_scatter_bytes(int depth, size_t item_bytes) {
    return ((size_t)depth + 1) * WN_DISK_SPARE_BYTES(item_bytes);
}

wn_scatter *wn_scatter_new(const wn_disk_file *file, size_t item_bytes, winnow_error *error) {
    wn_scatter *scatter = wn_calloc(1, sizeof *scatter, error);
    if (!scatter) return NULL;
    *scatter = (wn_scatter){.file = file, .item_bytes = item_bytes, .depth = 1};
    open_context(scatter);
    scatter->rooms = wn_pages_map(wn_scatter_bytes(scatter->depth, item_bytes), error);
    if (scatter->rooms) return scatter;
    wn_scatter_free(scatter);
    return NULL;
}

void wn_scatter_free(wn_scatter *scatter) {
    if (!scatter) return;
    wn_aio_close(&scatter->aio);
    wn_pages_unmap(scatter->rooms, wn_scatter_bytes(scatter->depth, scatter->item_bytes));
    free(scatter);
}

int wn_scatter_depth(const wn_scatter *scatter) {
    return scatter->depth;
}

/* Whatever did not come with the others, for any reason, is read alone, which also finds the reason. */
int wn_scatter_read(wn_scatter *scatter, const size_t *offsets, int count, const uint8_t **items) {
    for (int i = 0; i < count; i++) items[i] = NULL;
    if (scatter->aio.context) read_together(scatter, offsets, count, items);
    for (int i = 0; i < count; i++) {
        if (items[i]) continue;
        items[i] = room(scatter, i);
        int outcome = wn_disk_read(scatter->file, offsets[i], scatter->item_bytes, room(scatter, i),
                                   room(scatter, scatter->depth), NULL);
        if (outcome) return outcome;
    }
    return 0;
}
