/* Atomics decide which choices share a team, and where that stands. No result depends on either. */
#include "backend/cuda/matrix/thin_deal.cuh"

enum { LEAST_THREADS = 256 };

struct deal_job {
    const int32_t *choices;
    const wn_expert_slot *slots;
    int count, experts;
    struct {
        wn_thin_hand *hands;
        int blocks;
        wn_thin_dealing dealing;
    } launches[2];
};

struct deal_memory {
    int choosers[WN_MAX_EXPERTS];                /* of each expert */
    uint16_t starts[WN_MAX_EXPERTS];             /* of those in `sorted` */
    uint16_t sorted[WN_DEALT_CHOICES + WN_TEAM]; /* choices, by expert */
    uint16_t expert_of[WN_DEALT_CHOICES];        /* each choice's */
    uint16_t teams[WN_TEAM][WN_DEALT_CHOICES];   /* by size less one: where they start in `sorted` */
    int team_counts[WN_TEAM], placed;
};

/* A thread for each choice. `sorted` and `teams` need a further barrier; the counts do not. */
WN_DEVICE void make_teams(const deal_job *job, deal_memory *shared) {
    int choice = threadIdx.x, expert = choice < job->count ? job->choices[choice] : 0;
    bool present = choice < job->count && job->slots[expert].gate;
    int rank = present ? atomicAdd(&shared->choosers[expert], 1) : 0;
    __syncthreads();
    int members = present && rank % WN_TEAM == 0 ? min(shared->choosers[expert] - rank, (int)WN_TEAM) : 0;
    int place = members ? atomicAdd(&shared->team_counts[members - 1], 1) : 0;
    if (present && rank == 0) shared->starts[expert] = atomicAdd(&shared->placed, shared->choosers[expert]);
    __syncthreads();
    if (present) shared->sorted[shared->starts[expert] + rank] = choice, shared->expert_of[choice] = expert;
    if (members) shared->teams[members - 1][place] = shared->starts[expert] + rank;
}

/* The blocks for all teams of each size, if none may cost more than `most` bundles of a lone member. Returns their sum.
 */
WN_DEVICE int count_blocks(const wn_thin_dealing *dealing, const int teams[WN_TEAM], int most, int blocks[WN_TEAM]) {
    int all = 0;
    WN_EACH(i, WN_TEAM) {
        int each = max(min((int)(most * dealing->speeds[i]), dealing->room / (i + 1)), 1);
        all += blocks[i] = teams[i] * wn_quotient(dealing->bundles + each - 1, each);
    }
    return all;
}

/* A block's hand, given the teams of each size and their blocks. The largest teams come first. */
WN_DEVICE wn_thin_hand hand_of(const deal_job *job, const deal_memory *shared, const int teams[WN_TEAM],
                               const int blocks[WN_TEAM], int index) {
    int members = 0, peers = 1, peer_blocks = 1;
    WN_EACH(i, WN_TEAM) {
        int size = WN_TEAM - i;
        if (!members && index < blocks[size - 1])
            members = size, peers = teams[size - 1], peer_blocks = blocks[size - 1];
        if (!members) index -= blocks[size - 1];
    }
    if (!members) return {};
    int fewer = wn_quotient(peer_blocks, peers), longer = peer_blocks - fewer * peers; /* so many teams have one more */
    int pieces = fewer + (index < longer * (fewer + 1));
    if (pieces == fewer) index -= longer;
    int team = wn_quotient(index, pieces), piece = index - team * pieces,
        bundles = job->launches[blockIdx.x].dealing.bundles;
    int each = wn_quotient(bundles, pieces), left = bundles - each * pieces;

    const uint16_t *choices = shared->sorted + shared->teams[members - 1][team];
    const wn_expert_slot *slot = job->slots + shared->expert_of[choices[0]];
    wn_thin_hand hand = {.bases = {blockIdx.x ? slot->down : slot->gate, slot->up},
                         .first_bundle = piece * each + min(piece, left),
                         .bundles = (uint16_t)(each + (piece < left)),
                         .members = (uint16_t)members};
    WN_EACH(i, WN_TEAM) hand.choices |= (uint64_t)choices[i] << 16 * i;
    return hand;
}

/* A block for each of the two launches. Each thread tries a limit on the blocks' cost, and the least that will do is
 * taken. Blocks that are left over go to the smallest teams. */
static __global__ void __launch_bounds__(WN_DEALT_CHOICES) deal_hands(const __grid_constant__ deal_job job) {
    static_assert((int)WN_THIN_MOST_ROOM < LEAST_THREADS, "the plan is sure that the largest limit will do");
    __shared__ deal_memory shared;
    const auto launch = job.launches[blockIdx.x];
    wn_release_next();
    if (!launch.blocks) return;
    for (int i = threadIdx.x; i < job.experts; i += blockDim.x) shared.choosers[i] = 0;
    for (int i = 4 * threadIdx.x; i < job.experts; i += 4 * blockDim.x) wn_prefetch_line(job.slots + i);
    if (8 * threadIdx.x < job.count) wn_prefetch_line(job.choices + 8 * threadIdx.x);
    if (threadIdx.x < WN_TEAM) shared.team_counts[threadIdx.x] = shared.placed = 0;
    __syncthreads();
    wn_await_inputs();
    make_teams(&job, &shared);

    int teams[WN_TEAM], blocks[WN_TEAM];
    WN_EACH(i, WN_TEAM) teams[i] = shared.team_counts[i];
    int most = __syncthreads_count(count_blocks(&launch.dealing, teams, threadIdx.x, blocks) > launch.blocks);
    int spare = launch.blocks - count_blocks(&launch.dealing, teams, most, blocks);
    WN_EACH(i, WN_TEAM) {
        if (teams[i]) blocks[i] += spare, spare = 0;
    }
    for (int block = threadIdx.x; block < launch.blocks; block += blockDim.x)
        launch.hands[block] = hand_of(&job, &shared, teams, blocks, block);
}

void wn_thin_deal(wn_step *step, const wn_experts_op *op, const wn_thin_plan *const plans[2],
                  const wn_thin_hand *hands[2]) {
    deal_job job = {wn_as<int32_t>(op->choices), wn_as<wn_expert_slot>(op->slots), step->rows * op->used, op->experts};
    for (int i = 0; i < 2; i++) {
        const wn_thin_plan *plan = plans[i];
        if (plan->dealing.room)
            job.launches[i] = {(wn_thin_hand *)wn_scratch_take(step, plan->grid * sizeof(wn_thin_hand)), plan->grid,
                               plan->dealing};
        hands[i] = job.launches[i].hands;
    }
    if ((hands[0] || hands[1]) && wn_step_proceed(step))
        WN_LAUNCH(wn_cuda_of(step->backend), wn_grid(2, WN_MAX(WN_ROUND_UP(job.count, WN_WARP), LEAST_THREADS)),
                  deal_hands, job);
}
