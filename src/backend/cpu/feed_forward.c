/* Gated feed-forward networks: one for all rows, or an expert for each choice. */
#include <string.h>

#include "backend/cpu/multiply.h"

/* Entries that go through the same matrices. An entry is a row of the step, or a place in the choices once they are
 * sorted by expert. */
typedef struct group {
    wn_expert_slot matrices;
    int first, count;
    wn_method method;
} group;

typedef struct network_job {
    const wn_step *step;
    const wn_weight *gate, *up, *down, *valve;
    wn_input input, hidden; /* `hidden` has a row for each entry */
    wn_per_thread work;
    group *groups;
    int group_count, entries, slab;
    int32_t *input_rows, *output_rows; /* [entries]; NULL where they are the entries themselves */
    float *valves;                     /* [entries] */
    wn_ref out;
    bool accumulate;
    float limit;
} network_job;

static void take_memory(wn_step *step, network_job *job, wn_ref x, int entries, int groups) {
    unsigned forms =
        wn_forms_for(step, job->gate) | wn_forms_for(step, job->up) | (job->valve ? wn_forms_for(step, job->valve) : 0);
    job->input = wn_input_take(step, wn_ref_pointer(x), step->rows, job->gate->cols, forms);
    job->hidden = wn_input_take_for(step, job->down, entries);
    job->work = wn_workspaces_take(step, WN_MAX(job->gate->cols, job->down->cols));
    job->groups = wn_scratch_take(step, groups * sizeof(group));
}

static void add_groups(network_job *job, wn_expert_slot matrices, int count, int size) {
    wn_method method = wn_method_for(job->step, count);
    for (int done = 0; done < count; done += size)
        job->groups[job->group_count++] = (group){matrices, job->entries + done, WN_MIN(size, count - done), method};
    job->entries += count;
}

static void hidden_slab(void *context, int item, int thread) {
    const network_job *job = context;
    const wn_cpu *cpu = wn_cpu_of(job->step);
    int slabs = WN_CEIL_DIV(job->gate->rows, job->slab), first = item % slabs * job->slab;
    const group *at = &job->groups[item / slabs];
    wn_workspace *work = wn_per_thread_of(job->work, thread);
    wn_batch batch = {&job->input, at->first, at->count, job->input_rows, at->method, 0, 0};
    wn_slab gate = wn_slab_at(job->gate, at->matrices.gate, first, job->slab);
    wn_slab up = wn_slab_at(job->up, at->matrices.up, first, job->slab);
    wn_multiply(cpu, &gate, &batch, work, work->more_results);
    wn_multiply(cpu, &up, &batch, work, work->results);
    for (int i = 0; job->limit > 0 && i < at->count; i++) {
        cpu->kernels.clamp(-INFINITY, job->limit, up.rows, work->more_results[i]);
        cpu->kernels.clamp(-job->limit, job->limit, up.rows, work->results[i]);
    }
    for (int i = 0; i < at->count; i++)
        cpu->kernels.gate(work->results[i], work->more_results[i], true, up.rows, work->results[i]);
    for (int i = 0; i < at->count; i++)
        wn_input_set(job->step, &job->hidden, at->first + i, first, up.rows, work->results[i]);

    if (!job->valve || first > 0) return;
    wn_slab valve = wn_slab_of(job->valve, 0, 1);
    wn_multiply(cpu, &valve, &batch, work, work->results);
    for (int i = 0; i < at->count; i++) job->valves[at->first + i] = wn_cpu_sigmoid(work->results[i][0]);
}

static void output_slab(void *context, int item, int thread) {
    const network_job *job = context;
    const wn_cpu *cpu = wn_cpu_of(job->step);
    int slabs = WN_CEIL_DIV(job->down->rows, job->slab);
    const group *at = &job->groups[item / slabs];
    wn_workspace *work = wn_per_thread_of(job->work, thread);
    wn_slab down = wn_slab_at(job->down, at->matrices.down, item % slabs * job->slab, job->slab);
    wn_multiply(cpu, &down, &(wn_batch){&job->hidden, at->first, at->count, NULL, at->method, 0, 0}, work,
                work->results);
    for (int i = 0, entry = at->first; i < at->count; i++, entry++) {
        float *out =
            wn_floats(job->out, job->output_rows ? job->output_rows[entry] : entry, job->down->rows) + down.first;
        if (job->valve) cpu->kernels.scale(work->results[i], NULL, job->valves[entry], job->slab, work->results[i]);
        if (job->accumulate)
            cpu->kernels.add_scaled(work->results[i], 1, down.rows, out);
        else
            memcpy(out, work->results[i], down.rows * sizeof *out);
    }
}

static void run_network(network_job *job) {
    if (job->group_count == 0) return;
    const wn_cpu *cpu = wn_cpu_of(job->step);
    size_t area = (size_t)job->slab * WN_CEIL_DIV(job->entries, job->group_count);
    wn_input_quantize(job->step, &job->input);
    wn_cpu_for(cpu, job->group_count * WN_CEIL_DIV(job->gate->rows, job->slab), 2 * area * job->gate->cols, hidden_slab,
               job);
    wn_cpu_for(cpu, job->group_count * WN_CEIL_DIV(job->down->rows, job->slab), area * job->down->cols, output_slab,
               job);
}

void wn_cpu_feed_forward(const wn_step *caller, const wn_feed_forward_op *op) {
    wn_step step = *caller;
    wn_tiling tiling = wn_tiling_of(&step, WN_MIN(op->gate.rows, op->down.rows));
    network_job job = {.step = &step,
                       .gate = &op->gate,
                       .up = &op->up,
                       .down = &op->down,
                       .valve = op->valve.data.buffer ? &op->valve : NULL,
                       .slab = tiling.slab,
                       .out = op->out,
                       .accumulate = op->accumulate,
                       .limit = op->limit};
    take_memory(&step, &job, op->x, step.rows, step.rows);
    job.valves = wn_scratch_take(&step, step.rows * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    wn_expert_slot matrices = {wn_ref_address(op->gate.data), wn_ref_address(op->up.data),
                               wn_ref_address(op->down.data)};
    add_groups(&job, matrices, step.rows, tiling.batch);
    run_network(&job);
}

/* A counting sort of the choices whose experts have slots. */
static void group_by_expert(network_job *job, const wn_experts_op *op, int count) {
    const int32_t *choices = wn_ref_pointer(op->choices);
    const wn_expert_slot *slots = wn_ref_pointer(op->slots);
    int places[WN_MAX_EXPERTS] = {0};
    for (int choice = 0; choice < count; choice++) places[choices[choice]]++;
    for (int expert = 0; expert < op->experts; expert++) {
        int chosen = places[expert];
        places[expert] = job->entries;
        if (chosen > 0 && slots[expert].gate) add_groups(job, slots[expert], chosen, WN_MAX_BATCH);
    }
    for (int choice = 0; choice < count; choice++) {
        if (!slots[choices[choice]].gate) continue;
        int entry = places[choices[choice]]++;
        job->input_rows[entry] = choice / op->used;
        job->output_rows[entry] = choice;
    }
}

void wn_cpu_experts(const wn_step *caller, const wn_experts_op *op) {
    wn_step step = *caller;
    int choices = step.rows * op->used;
    network_job job = {.step = &step,
                       .gate = &op->gate,
                       .up = &op->up,
                       .down = &op->down,
                       .slab = WN_SLAB,
                       .out = op->out,
                       .limit = op->limit};
    take_memory(&step, &job, op->x, choices, op->experts + choices / WN_MAX_BATCH);
    job.input_rows = wn_scratch_take(&step, choices * sizeof(int32_t));
    job.output_rows = wn_scratch_take(&step, choices * sizeof(int32_t));
    if (!wn_step_proceed(&step)) return;
    group_by_expert(&job, op, choices);
    run_network(&job);
}
