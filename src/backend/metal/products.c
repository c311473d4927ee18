/* Embeddings, projections, feed-forwards and experts. */
#include "backend/metal/args/routing.h"
#include "backend/metal/multiply.h"

void wn_metal_embed(const wn_step *caller, const wn_embed_op *op) {
    wn_embed_args args = {.out = wn_ref_address(op->out),
                          .table = wn_ref_address(op->table.data),
                          .ids = wn_ref_address(op->ids),
                          .row_bytes = op->table.row_bytes,
                          .cols = op->table.cols,
                          .count = op->count,
                          .copies = op->copies};
    wn_metal_launch launch = {.kernel = "embed",
                              .constants = {wn_metal_kind_of(caller, &op->table)},
                              .threads = WN_EMBED_THREADS,
                              .groups = {WN_CEIL_DIV(args.cols, WN_PIECE * WN_EMBED_THREADS), op->count, caller->rows}};
    WN_METAL_RUN(caller, launch, args);
}

void wn_metal_project(const wn_step *caller, const wn_project_op *op) {
    wn_step step = *caller;
    wn_metal_input x = {.x = wn_ref_address(op->x), .lines = step.rows * WN_MAX(op->groups, 1)};
    for (int i = 0; i < op->count; i++)
        wn_metal_multiply(&step, &x,
                          &(wn_metal_product){.weight = &op->products[i].weight,
                                              .out = wn_ref_address(op->products[i].out),
                                              .groups = op->groups,
                                              .accumulate = op->accumulate,
                                              .independent = i > 0});
}

void wn_metal_feed_forward(const wn_step *caller, const wn_feed_forward_op *op) {
    wn_step step = *caller;
    wn_metal_input x = {.x = wn_ref_address(op->x), .lines = step.rows};
    wn_metal_input hidden = wn_metal_take_lines(&step, step.rows, op->gate.rows);
    wn_address valves = op->valve.data.buffer ? wn_metal_take_lines(&step, step.rows, 1).x : 0;
    wn_metal_multiply(&step, &x,
                      &(wn_metal_product){.weight = &op->gate, .up = &op->up, .out = hidden.x, .limit = op->limit});
    if (op->valve.data.buffer)
        wn_metal_multiply(&step, &x, &(wn_metal_product){.weight = &op->valve, .out = valves, .independent = true});
    wn_metal_multiply(
        &step, &hidden,
        &(wn_metal_product){
            .weight = &op->down, .out = wn_ref_address(op->out), .valves = valves, .accumulate = op->accumulate});
}

void wn_metal_route(const wn_step *caller, const wn_route_op *op) {
    wn_run_shared_expert(caller, op);
    wn_step step = *caller;
    wn_route_args args = {.logits = wn_metal_take_lines(&step, step.rows, op->router.rows).x,
                          .bias = wn_ref_address(op->bias),
                          .table = wn_ref_address(op->table),
                          .tokens = wn_ref_address(op->tokens),
                          .choices = wn_ref_address(op->choices),
                          .shares = wn_ref_address(op->shares),
                          .experts = op->router.rows,
                          .used = op->used,
                          .scale = op->scale};
    wn_metal_multiply(&step, &(wn_metal_input){.x = wn_ref_address(op->x), .lines = step.rows},
                      &(wn_metal_product){.weight = &op->router, .out = args.logits});
    wn_metal_launch launch = {.kernel = "route", .threads = WN_LANE_COUNT, .groups = {step.rows}};
    WN_METAL_RUN(&step, launch, args);
}

void wn_metal_experts(const wn_step *caller, const wn_experts_op *op) {
    wn_step step = *caller;
    wn_metal_choices routed = {.choices = wn_ref_address(op->choices),
                               .slots = wn_ref_address(op->slots),
                               .experts = op->experts,
                               .used = op->used};
    wn_metal_input hidden = wn_metal_take_lines(&step, step.rows * op->used, op->gate.rows);
    wn_metal_multiply(&step, &(wn_metal_input){.x = wn_ref_address(op->x), .lines = step.rows},
                      &(wn_metal_product){
                          .weight = &op->gate, .up = &op->up, .out = hidden.x, .limit = op->limit, .routed = &routed});
    wn_metal_multiply(&step, &hidden,
                      &(wn_metal_product){.weight = &op->down, .out = wn_ref_address(op->out), .routed = &routed});
}

void wn_metal_sum_experts(const wn_step *caller, const wn_sum_experts_op *op) {
    wn_sum_experts_args args = {.outputs = wn_ref_address(op->outputs),
                                .shares = wn_ref_address(op->shares),
                                .y = wn_ref_address(op->y),
                                .used = op->used,
                                .width = op->width};
    wn_metal_launch launch = {.kernel = "sum_experts",
                              .threads = WN_SUM_THREADS,
                              .groups = {WN_CEIL_DIV(op->width, 4 * WN_SUM_THREADS), caller->rows}};
    WN_METAL_RUN(caller, launch, args);
}
