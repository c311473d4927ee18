/* The loops over the whole vocabulary work in fixed blocks with no branch inside, which compilers vectorize. */
#include "engine/sampler.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "base/random.h"

enum { BLOCK = WN_PEAK_BLOCK, LANES = 8, CACHE_LINE = 64 };
enum { PEAKS_SPAN = BLOCK * BLOCK }; /* the logits under a block of peaks */

#define COLDEST 1e-6f /* any temperature below this is greedy */

typedef struct candidate {
    float score;
    winnow_token token;
} candidate;

typedef struct token_history {
    uint32_t generated;
    bool seen, banned;
} token_history;

/* A block's mass from each end of a range of weights, and from its middle. */
typedef struct bracket {
    int start;
    float from_low, from_middle, from_high;
} bracket;

struct wn_sampler {
    winnow_sampling settings;
    int count; /* the ids that can be picked are below this */
    bool penalizes;
    const uint64_t *allowed; /* during a pick; a word a block */

    token_history *history; /* [vocabulary] */
    winnow_token *adjusted; /* the tokens whose score is not their logit */
    int adjusted_count;

    candidate *heap; /* [top_k], the worst first */

    /* What is left to draw from. The weights are padded with zeros to whole blocks. */
    float *weights;
    winnow_token *tokens;

    float *block_bests, *block_weights; /* one a block of the vocabulary */
    bracket *brackets;                  /* likewise */
};

bool wn_sampling_check(const winnow_sampling *sampling, winnow_error *error) {
    const struct {
        const char *name;
        double value, least, most;
    } ranges[] = {
        {"temperature", sampling->temperature, 0, 100},
        {"top_k", sampling->top_k, 0, INT32_MAX},
        {"top_p", sampling->top_p, 0, 1},
        {"min_p", sampling->min_p, 0, 1},
        {"presence_penalty", sampling->presence_penalty, -100, 100},
        {"frequency_penalty", sampling->frequency_penalty, -100, 100},
        {"repeat_penalty", sampling->repeat_penalty, 0.01f, 100},
    };
    for (size_t i = 0; i < WN_COUNT(ranges); i++)
        if (!(ranges[i].value >= ranges[i].least && ranges[i].value <= ranges[i].most))
            return WN_FAIL(error, WINNOW_ERROR_ARGUMENT, "%s is %g, but must be from %g to %g", ranges[i].name,
                           ranges[i].value, ranges[i].least, ranges[i].most);
    return true;
}

wn_sampler *wn_sampler_new(const winnow_sampling *sampling, int vocabulary, winnow_error *error) {
    wn_sampler *sampler = wn_sampling_check(sampling, error) ? wn_calloc(1, sizeof *sampler, error) : NULL;
    if (!sampler) return NULL;
    size_t size = WN_ROUND_UP((size_t)vocabulary, BLOCK), blocks = WN_ROUND_UP(size / BLOCK, BLOCK);
    *sampler = (wn_sampler){
        .settings = *sampling,
        .count = vocabulary,
        .penalizes = sampling->presence_penalty != 0 || sampling->frequency_penalty != 0,
        .history = wn_calloc(size, sizeof *sampler->history, error),
        .adjusted = wn_calloc(size, sizeof *sampler->adjusted, error),
        .heap = wn_calloc((size_t)WN_MIN(sampling->top_k, vocabulary) + 1, sizeof *sampler->heap, error),
        .weights = wn_calloc(size, sizeof *sampler->weights, error),
        .tokens = wn_calloc(size, sizeof *sampler->tokens, error),
        .block_bests = wn_calloc(blocks, sizeof *sampler->block_bests, error),
        .block_weights = wn_calloc(blocks, sizeof *sampler->block_weights, error),
        .brackets = wn_calloc(blocks, sizeof *sampler->brackets, error),
    };
    if (sampler->history && sampler->adjusted && sampler->heap && sampler->weights && sampler->tokens &&
        sampler->block_bests && sampler->block_weights && sampler->brackets)
        return sampler;
    wn_sampler_free(sampler);
    return NULL;
}

void wn_sampler_free(wn_sampler *sampler) {
    if (!sampler) return;
    free(sampler->history);
    free(sampler->adjusted);
    free(sampler->heap);
    free(sampler->weights);
    free(sampler->tokens);
    free(sampler->block_bests);
    free(sampler->block_weights);
    free(sampler->brackets);
    free(sampler);
}

/* ---- Bans and penalties ---- */

static token_history *adjust(wn_sampler *sampler, winnow_token token) {
    token_history *history = &sampler->history[token];
    if (!history->seen && !history->banned) sampler->adjusted[sampler->adjusted_count++] = token;
    return history;
}

void wn_sampler_ban(wn_sampler *sampler, winnow_token token) {
    if (token == sampler->count - 1 && token > 0)
        sampler->count--;
    else if (token >= 0 && token < sampler->count)
        adjust(sampler, token)->banned = true;
}

void wn_sampler_note(wn_sampler *sampler, winnow_token token, bool generated) {
    bool matters = sampler->settings.repeat_penalty != 1 || (generated && sampler->penalizes);
    if (!matters || token < 0 || token >= sampler->count) return;
    token_history *history = adjust(sampler, token);
    history->seen = true;
    history->generated += generated;
}

static uint64_t allowed_in(const wn_sampler *sampler, int block) {
    return sampler && sampler->allowed ? sampler->allowed[block] : UINT64_MAX;
}

/* Without a sampler, the logit. */
static float score_of(const wn_sampler *sampler, const float *logits, winnow_token token) {
    float logit = logits[token];
    if (!sampler) return logit;
    if (!(allowed_in(sampler, token / BLOCK) >> token % BLOCK & 1)) return -INFINITY;
    const winnow_sampling *settings = &sampler->settings;
    token_history history = sampler->history[token];
    if (history.banned) return -INFINITY;
    if (history.seen) logit = logit > 0 ? logit / settings->repeat_penalty : logit * settings->repeat_penalty;
    if (history.generated) logit -= settings->presence_penalty + settings->frequency_penalty * (float)history.generated;
    return logit;
}

static void mask_block(float *scores, uint64_t allowed) {
    if (!allowed)
        for (int i = 0; i < BLOCK; i++) scores[i] = -INFINITY;
    else
        for (uint64_t barred = ~allowed; barred; barred &= barred - 1) scores[__builtin_ctzll(barred)] = -INFINITY;
}

/* The row itself, or a copy in `weights`, with no peaks, if any score differs. */
static wn_logit_row score_all(wn_sampler *sampler, wn_logit_row row) {
    if (!sampler->adjusted_count && !sampler->allowed) return row;
    const float *logits = row.logits;
    float *scores = memcpy(sampler->weights, logits, (size_t)sampler->count * sizeof *logits);
    for (int start = 0; sampler->allowed && start < sampler->count; start += BLOCK)
        mask_block(scores + start, sampler->allowed[start / BLOCK]);
    for (int i = 0; i < sampler->adjusted_count; i++)
        scores[sampler->adjusted[i]] = score_of(sampler, logits, sampler->adjusted[i]);
    return (wn_logit_row){scores, NULL};
}

/* ---- Top-k ---- */

static bool is_worse(candidate a, candidate b) {
    return (a.score < b.score) | ((a.score == b.score) & (a.token > b.token));
}

static void sift_down(candidate *heap, int size, int at, candidate moving) {
    for (int child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], moving)) break;
        heap[at] = heap[child];
    }
    heap[at] = moving;
}

static bool block_exceeds(const float *scores, float bar) {
    int any = 0;
    for (int i = 0; i < BLOCK; i++) any |= -(scores[i] > bar);
    return any;
}

static uint64_t first_bits(int count) {
    return count < BLOCK ? (1ull << count) - 1 : UINT64_MAX;
}

/* A bit for each of up to BLOCK values: set where it is above `bar`, and for all if they are fewer. The product gathers
 * eight bytes' low bits. */
static uint64_t bits_above(const float *values, int count, float bar) {
    if (count < BLOCK) return first_bits(count);
    if (!block_exceeds(values, bar)) return 0;
    uint8_t above[BLOCK];
    uint64_t words[BLOCK / 8], bits = 0;
    for (int i = 0; i < BLOCK; i++) above[i] = values[i] > bar;
    memcpy(words, above, sizeof words);
    for (int i = 0; i < BLOCK / 8; i++) bits |= words[i] * 0x0102040810204080 >> 56 << 8 * i;
    return bits;
}

/* Leaves the best `k` in the heap, the worst first. Unless `bar` is -INFINITY, that many must score above it. Only a
 * logit that could be among them is scored, so the penalties of `sampler`, which may be NULL, must raise none. */
static void gather_best(const wn_sampler *sampler, wn_logit_row row, int count, candidate *heap, int k, float bar) {
    const float *logits = row.logits;
    int taken = bar > -INFINITY ? 0 : k, all_blocks = WN_CEIL_DIV(count, BLOCK);
    for (int i = k - 1; i >= 0; i--) sift_down(heap, k, i, (candidate){taken ? score_of(sampler, logits, i) : bar, i});
    for (int first = 0; first < all_blocks; first += BLOCK) {
        int left = all_blocks - first;
        uint64_t blocks = row.peaks ? bits_above(row.peaks + first, left, heap[0].score) : first_bits(left);
        for (; blocks; blocks &= blocks - 1) {
            int block = first + __builtin_ctzll(blocks), start = block * BLOCK;
            if ((row.peaks && row.peaks[block] <= heap[0].score) || !allowed_in(sampler, block)) continue;
            for (uint64_t bits = bits_above(logits + start, count - start, heap[0].score); bits; bits &= bits - 1) {
                int i = start + __builtin_ctzll(bits);
                float score = score_of(sampler, logits, i);
                if (i >= taken && score > heap[0].score) sift_down(heap, k, 0, (candidate){score, i});
            }
        }
    }
}

/* The first of every `step`-th value that equals `wanted`, or else the last of them. */
static int place_of(const float *values, int first, int step, int end, float wanted) {
    while (first + step < end && values[first] != wanted) first += step;
    return first;
}

/* Just under the scores of `k` tokens that are among the best, or nearly: the peaks are dealt into BLOCK piles, and the
 * highest piles each name one. A bar that rose as the row was read would wait for five times as many blocks. */
static float find_bar(const wn_sampler *sampler, wn_logit_row row, int count, candidate *highest, int k) {
    int blocks = count / PEAKS_SPAN * BLOCK;
    if (!row.peaks || !blocks || k > BLOCK) return -INFINITY;
    float piles[BLOCK], least = INFINITY;
    memcpy(piles, row.peaks, sizeof piles);
    for (const float *peaks = row.peaks + BLOCK; peaks < row.peaks + blocks; peaks += BLOCK)
        for (int i = 0; i < BLOCK; i++) piles[i] = WN_MAX(peaks[i], piles[i]);
    gather_best(NULL, (wn_logit_row){piles, NULL}, BLOCK, highest, k, -INFINITY);
    for (candidate *best = highest; best < highest + k; best++) {
        best->token = BLOCK * place_of(row.peaks, best->token, BLOCK, blocks, best->score);
        for (size_t i = 0; i < BLOCK; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(row.logits + best->token + i);
    }
    for (const candidate *best = highest; best < highest + k; best++) {
        winnow_token token = place_of(row.logits, best->token, 1, best->token + BLOCK, best->score);
        least = fminf(least, score_of(sampler, row.logits, token));
    }
    return least - fmaxf(fabsf(least) * FLT_EPSILON, FLT_MIN); /* a host program may take subnormals for 0 */
}

/* As gather_best, but the best first. */
static void select_best(const wn_sampler *sampler, wn_logit_row row, int count, candidate *heap, int k) {
    gather_best(sampler, row, count, heap, k, find_bar(sampler, row, count, heap, k));
    for (int size = k - 1; size > 0; size--) {
        candidate worst = heap[0];
        sift_down(heap, size, 0, heap[size]);
        heap[size] = worst;
    }
}

winnow_token wn_likeliest(wn_logit_row row, int count) {
    candidate best;
    select_best(NULL, row, count, &best, 1);
    return best.token;
}

winnow_token wn_likeliest_and_share(const float *logits, int count, float *share) {
    candidate best[16];
    int few = WN_MIN((int)WN_COUNT(best), count);
    select_best(NULL, (wn_logit_row){logits, NULL}, count, best, few);
    float total = 1;
    for (int i = 1; i < few; i++) total += expf(best[i].score - best[0].score);
    *share = 1 / total;
    return best[0].token;
}

/* ---- Weights ---- */

/* 2^x for x up to 0, within 3e-7, and 0 below 2^-100. Unlike libm's, it vectorizes and is the same everywhere. */
static inline float power_of_two(float x) {
    float shifted = x + 0x1.8p23f; /* its low bits now hold the nearest integer */
    float f = x - (shifted - 0x1.8p23f);
    float power =
        1 + f * (0.69314718f +
                 f * (0.24022651f + f * (0.05550411f + f * (0.00961813f + f * (0.00133336f + f * 0.00015404f)))));
    uint32_t kept = 0u - (wn_float_bits(-x) << 1 < wn_float_bits(100) << 1);
    return wn_bits_float((wn_float_bits(power) + (wn_float_bits(shifted) << 23)) & kept);
}

static void pad(float *values, int count, float padding) {
    for (int i = count; i % BLOCK; i++) values[i] = padding;
}

/* Weights are never negative, so they are ordered as their bits are. */
static inline float block_mass(const float *weights, int32_t least_bits) {
    float lanes[LANES] = {0}, mass = 0;
    for (int start = 0; start < BLOCK; start += LANES)
        for (int i = 0; i < LANES; i++) {
            uint32_t bits = wn_float_bits(weights[start + i]);
            lanes[i] += wn_bits_float(bits & (0u - ((int32_t)bits >= least_bits)));
        }
    for (int i = 0; i < LANES; i++) mass += lanes[i];
    return mass;
}

/* The best gets 1. Returns the sum. */
__attribute__((always_inline)) static inline double weigh_blocks(const float *scores, float *weights, int blocks,
                                                                 float best, float scale) {
    double total = 0;
    for (; blocks > 0; blocks--, scores += BLOCK, weights += BLOCK) {
        float block[BLOCK];
        for (int i = 0; i < BLOCK; i++) block[i] = power_of_two((scores[i] - best) * scale);
        total += block_mass(block, 0);
        memcpy(weights, block, sizeof block);
    }
    return total;
}

#ifdef __x86_64__
/* Wider vectors give the same bits. */
__attribute__((target("avx2"))) static double weigh_blocks_avx2(const float *scores, float *weights, int blocks,
                                                                float best, float scale) {
    return weigh_blocks(scores, weights, blocks, best, scale);
}
#endif

static double weigh_whole_blocks(const float *scores, float *weights, int blocks, float best, float scale) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return weigh_blocks_avx2(scores, weights, blocks, best, scale);
#endif
    return weigh_blocks(scores, weights, blocks, best, scale);
}

/* Turns scores into weights, in place or not, and returns their sum. */
static double weigh(const float *scores, float *weights, int count, float best, float temperature) {
    int rest = count % BLOCK, whole = count - rest;
    float scale = (float)M_LOG2E / temperature, tail[BLOCK];
    pad(memcpy(tail, scores + whole, rest * sizeof *tail), rest, -INFINITY);
    return weigh_whole_blocks(scores, weights, whole / BLOCK, best, scale) +
           weigh_whole_blocks(tail, weights + whole, rest > 0, best, scale);
}

/* ---- Top-p and min-p ---- */

/* Keeps, in order, the weights above `bar`, and the first `ties` that equal it. With no `tokens`, a weight's is its
 * index. */
static int keep_above(wn_sampler *sampler, const winnow_token *tokens, int count, float bar, double ties) {
    float *weights = sampler->weights, under = ties > 0 ? nextafterf(bar, 0) : bar;
    int kept = 0;
    for (int start = 0; start < count; start += BLOCK) {
        for (uint64_t bits = bits_above(weights + start, BLOCK, under); bits; bits &= bits - 1) {
            int i = start + __builtin_ctzll(bits);
            if (weights[i] == bar && ties-- <= 0) continue;
            weights[kept] = weights[i];
            sampler->tokens[kept++] = tokens ? tokens[i] : i;
        }
    }
    pad(weights, kept, 0);
    return kept;
}

/* The fewest of the heaviest weights that reach `wanted` together. Bisection on the lightest of them needs no sort, and
 * a block is read only while it has weights in the range that is left. */
static int keep_nucleus(wn_sampler *sampler, int count, double wanted) {
    int32_t enough = 0, short_of = (int32_t)wn_float_bits(1) + 1;
    bracket *open = sampler->brackets, *end = open;
    for (int start = 0; start < count; start += BLOCK)
        *end++ = (bracket){start, .from_low = block_mass(sampler->weights + start, enough)};
    double settled = 0; /* the other blocks' mass, from anywhere in the range */
    while (short_of - enough > 1) {
        int32_t middle = enough + (short_of - enough) / 2;
        double mass = settled;
        for (bracket *b = open; b < end; b++) mass += b->from_middle = block_mass(sampler->weights + b->start, middle);
        bool reaches = mass >= wanted;
        *(reaches ? &enough : &short_of) = middle;
        bracket *kept = open;
        for (bracket *b = open; b < end; b++) {
            *(reaches ? &b->from_low : &b->from_high) = b->from_middle;
            if (b->from_low == b->from_high)
                settled += b->from_high;
            else
                *kept++ = *b;
        }
        end = kept;
    }
    if (!enough) return count;
    for (bracket *b = open; b < end; b++) settled += b->from_high;
    float lightest = wn_bits_float(enough);
    return keep_above(sampler, sampler->tokens, count, lightest, WN_MAX(1, ceil((wanted - settled) / lightest)));
}

static int truncate_weights(wn_sampler *sampler, const winnow_token *tokens, int count, double total) {
    double top_p = sampler->settings.top_p;
    /* Weights under this bar add up to less than top-p leaves out, so dropping them first changes nothing. */
    float negligible = (float)((1 - top_p) * total / count / 2);
    float bar = WN_MAX(negligible, nextafterf(sampler->settings.min_p, 0));
    if (bar > 0 || !tokens) count = keep_above(sampler, tokens, count, bar, 0);
    return top_p < 1 ? keep_nucleus(sampler, count, top_p * total) : count;
}

/* ---- The draw ---- */

/* An index with weight, even where rounding carries the draw past the end. */
static int draw(const float *weights, int count, double uniform) {
    double left = 0;
    for (int start = 0; start < count; start += BLOCK) left += block_mass(weights + start, 0);
    left *= uniform;
    int start = 0, chosen = 0;
    for (int next = 0; next < count; next += BLOCK) {
        float mass = block_mass(weights + next, 0);
        if (mass > 0) start = next;
        if (left < mass) break;
        left -= mass;
    }
    for (int i = start; i < start + BLOCK && left >= 0; i++) {
        if (weights[i] > 0) chosen = i;
        left -= weights[i];
    }
    return chosen;
}

/* Unlike peaks, these allow for scores of -INFINITY. */
static const float *find_block_bests(wn_sampler *sampler, const float *scores) {
    int count = sampler->count;
    float *bests = sampler->block_bests, tail[BLOCK];
    for (int block = 0; block < count / BLOCK; block++) bests[block] = wn_block_best(scores + block * BLOCK);
    if (count % BLOCK) {
        memcpy(tail, scores + count - count % BLOCK, (size_t)(count % BLOCK) * sizeof *tail);
        pad(tail, count % BLOCK, -INFINITY);
        bests[count / BLOCK] = wn_block_best(tail);
    }
    return bests;
}

/* With no filter, only each block's best needs a weight. Propose a block by that weight and a token of it uniformly,
 * and accept the token by its share of that best. This is exact, and takes at most BLOCK tries on average. */
static winnow_token draw_unfiltered(wn_sampler *sampler, wn_logit_row row, uint64_t seed) {
    int count = sampler->count, blocks = WN_CEIL_DIV(count, BLOCK);
    const float *scores = row.logits, *bests = row.peaks ? row.peaks : find_block_bests(sampler, scores);
    float *weights = sampler->block_weights;
    float best = bests[wn_likeliest((wn_logit_row){bests, NULL}, blocks)], temperature = sampler->settings.temperature;
    if (!isfinite(best)) return wn_likeliest(row, count);
    weigh(bests, weights, blocks, best, temperature);
    for (uint64_t index = 0;; index += 3) {
        int block = draw(weights, blocks, wn_random_uniform(seed, index));
        winnow_token token = block * BLOCK + (int)(wn_random(seed, index + 1) % BLOCK);
        if (token < count && wn_random_uniform(seed, index + 2) <
                                 power_of_two((scores[token] - bests[block]) * (float)M_LOG2E / temperature))
            return token;
    }
}

winnow_token wn_sampler_pick_among(wn_sampler *sampler, wn_logit_row row, const uint64_t *allowed, size_t position) {
    sampler->allowed = allowed;
    const winnow_sampling *settings = &sampler->settings;
    bool greedy = settings->temperature < COLDEST;
    bool limited = greedy || (settings->top_k > 0 && settings->top_k < sampler->count);
    bool rewards = settings->presence_penalty < 0 || settings->frequency_penalty < 0 || settings->repeat_penalty < 1;
    int count = greedy ? 1 : limited ? settings->top_k : sampler->count;
    if (!limited && settings->top_p == 1 && settings->min_p == 0)
        return draw_unfiltered(sampler, score_all(sampler, row), wn_random(settings->seed, position));
    bool lazy = limited && !rewards;
    wn_logit_row scores = lazy ? row : score_all(sampler, row);
    select_best(lazy ? sampler : NULL, scores, sampler->count, sampler->heap, limited ? count : 1);
    candidate best = sampler->heap[0];
    if (greedy || !isfinite(best.score)) return best.token;

    for (int i = 0; limited && i < count; i++) {
        sampler->weights[i] = sampler->heap[i].score;
        sampler->tokens[i] = sampler->heap[i].token;
    }
    double total =
        weigh(limited ? sampler->weights : scores.logits, sampler->weights, count, best.score, settings->temperature);
    count = truncate_weights(sampler, limited ? sampler->tokens : NULL, count, total);
    return sampler->tokens[draw(sampler->weights, count, wn_random_uniform(settings->seed, position))];
}

winnow_token wn_sampler_pick(wn_sampler *sampler, const float *logits, size_t position) {
    return wn_sampler_pick_among(sampler, (wn_logit_row){logits, NULL}, NULL, position);
}

/* ---- Log-probabilities ---- */

void wn_sampler_logprobs(wn_sampler *sampler, const float *logits, winnow_token picked, int alternatives,
                         wn_logprobs *logprobs) {
    int count = sampler->count;
    candidate best[WN_MOST_ALTERNATIVES];
    logprobs->count = WN_MIN(WN_MIN(alternatives, WN_MOST_ALTERNATIVES), count);
    select_best(NULL, (wn_logit_row){logits, NULL}, count, best, WN_MAX(logprobs->count, 1));
    double log_total = best[0].score + log(weigh(logits, sampler->weights, count, best[0].score, 1));
    logprobs->picked = (wn_logprob){picked, (float)(logits[picked] - log_total)};
    for (int i = 0; i < logprobs->count; i++)
        logprobs->likeliest[i] = (wn_logprob){best[i].token, (float)(best[i].score - log_total)};
}
