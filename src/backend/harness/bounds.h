/* How far a back end may be from the reference, and why. A bound is on the root mean square of the errors, each
 * relative to the root mean square of its line of the output. */
#ifndef WN_BACKEND_HARNESS_BOUNDS_H
#define WN_BACKEND_HARNESS_BOUNDS_H

/* Rounding errors are close to normal and their size is at most the bound, so chance takes no single one this many
 * times further. A fault in a few elements, which the mean would hide, does. */
#define WN_BOUND_ELEMENT_FACTOR 8

/* float32 rounds by 3.4e-8, and a running sum of n terms gathers sqrt(n / 2) of those: 2.4e-6 in the longest rows.
 * With `precise`, no bound is wider than this. */
#define WN_BOUND_FLOAT 1e-5

/* float32 with a fast exponential, reciprocal or sine, each good to about 1e-5 over the range that it meets here. */
#define WN_BOUND_FAST_MATH 1e-4

/* bf16 rounds by 1.7e-3, so a product with both sides rounded is off by 2.4e-3. */
#define WN_BOUND_FLOAT_PRODUCT 5e-3

/* The largest of 32 normal values is about 2.3, so 8-bit activations are off by 2.3 / 127 / sqrt(12) = 5.3e-3. That
 * doubles for types with a minimum if the codes, which are not centred, meet the rounded values alone. */
#define WN_BOUND_PACKED_PRODUCT 1.5e-2

/* A feed-forward adds the errors of gate and up to that of rounding their product, whose tails are long (8.5e-3 in
 * 8 bits): 2.2 times one product's. */
#define WN_BOUND_FEED_FORWARD_FACTOR 2

/* The chunked delta rule chains about five products of bf16 operands: sqrt(5) * 2.4e-3. */
#define WN_BOUND_CHUNKED_DELTA 1e-2

/* A stored value differs from the reference's only where a float32 error tips the rounding. One step of f16 is at most
 * 9.8e-4, and one of int8 is 1 / 64 of a typical code; these allow one step in one value of twenty or so. */
#define WN_BOUND_STORED_F16 3e-4
#define WN_BOUND_STORED_INT8 3e-3
#define WN_TYPICAL_INT8 64

/* f16 rounds by 2.1e-4. Attention may so round the scaled queries and the softmax's terms, and int8 keys and values as
 * it widens them. These two are winnow's promise, for queries that f16 holds exactly; preparing them rounds again. */
#define WN_BOUND_ATTENTION 4.2e-4
#define WN_BOUND_ATTENTION_INT8 8e-4
#define WN_BOUND_PREPARED_FACTOR 1.5

/* On each index score, relative to the row's largest. The first is winnow's promise, for inputs as they are stored.
 * Rounding a query to f16 moves a score by 2.1e-4 of a typical one, which is a third of the largest or less. */
#define WN_BOUND_SCORE 3e-6
#define WN_BOUND_ROUNDED_SCORE 5e-4

/* winnow's promise for FP8 units, whose sums keep about 14 bits. That shows where FP4 groups' scales lie far apart. */
#define WN_BOUND_FP8_SCORE 2e-4

/* The share of a latent row's values that may lie one step of its rounding from the reference's. An error of 1e-5 tips
 * one value in 400 to the next step of bf16, and fewer to the next of FP8 or FP4. */
#define WN_BOUND_TIPPED 2e-3

#endif
