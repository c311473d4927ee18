#include "engine/lookup.h"

#include <string.h>

#include "base/system.h"

enum { TOKENS_A_TASK = 16 };

bool wn_lookup_open(wn_engine *engine, winnow_error *error) {
    const wn_tensor *table = engine->network->lookup.table;
    if (!table) return true;
    if (table->data) {
        engine->lookup_table = table->data;
        wn_pages_advise_random(table->data,
                               engine->plan.on_disk); /* read-ahead would fetch hundreds of times too much */
        return true;
    }
    uint8_t *made = wn_pages_map(table->rows * table->row_bytes, error);
    if (made) wn_tensor_read(table, 0, table->rows, made, engine->pool);
    engine->lookup_table = made;
    return made != NULL;
}

void wn_lookup_close(wn_engine *engine) {
    const wn_tensor *table = engine->lookup_table ? engine->network->lookup.table : NULL;
    if (table && !table->data) wn_pages_unmap((void *)engine->lookup_table, table->rows * table->row_bytes);
}

size_t wn_lookup_bytes(const wn_engine *engine) {
    const wn_lookup *lookup = &engine->network->lookup;
    return lookup->table ? lookup->count * lookup->table->row_bytes : 0;
}

typedef struct job {
    const wn_engine *engine;
    const winnow_token *tokens;
    int first, count;
    uint8_t *out;
} job;

/* A task asks for all its rows before it touches one. Page faults alone would reach the disk one at a time. */
static void gather(void *context, int task, int thread) {
    (void)thread;
    const job *j = context;
    const wn_network *network = j->engine->network;
    const uint8_t *table = j->engine->lookup_table;
    int start = task * TOKENS_A_TASK, tokens = WN_MIN(TOKENS_A_TASK, j->count - start), each = network->lookup.count;
    size_t row_bytes = network->lookup.table->row_bytes, rows[TOKENS_A_TASK * WN_MAX_LOOKUPS] = {0};
    for (int i = 0; i < tokens; i++) network->lookup.choose(network, j->tokens, j->first + start + i, &rows[i * each]);
    for (int i = 0; j->engine->plan.on_disk && i < tokens * each; i++)
        wn_pages_prefetch(table + rows[i] * row_bytes, row_bytes);
    for (int i = 0; j->out && i < tokens * each; i++)
        memcpy(j->out + (start * each + i) * row_bytes, table + rows[i] * row_bytes, row_bytes);
}

void wn_lookup_gather(const wn_engine *engine, const winnow_token *tokens, int first, int count, uint8_t *out) {
    if (engine->lookup_table && (out || engine->plan.on_disk))
        wn_pool_run(engine->pool, WN_CEIL_DIV(count, TOKENS_A_TASK), gather, &(job){engine, tokens, first, count, out});
}
