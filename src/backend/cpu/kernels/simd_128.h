/* The primitives that are the same wherever a vector is 16 bytes: one block of Q2_0, or half a group of codes. */

/* 16 bytes of each of the blocks that fill a vector. */
INLINE ints load_blocks(const uint8_t *const from[LANES / 4], size_t offset) {
    return load_ints(from[0] + offset);
}

/* The f16 that starts each of those blocks, in all its lanes. */
INLINE floats load_block_scales(const uint8_t *const from[LANES / 4]) {
    return splat(half_to_float(load_u16(from[0])));
}

/* A row's running product. */
typedef floats row_sum;

/* Adds a group's product, each half times its scale. If they differ, the second is WN_SPAN_GROUPS after the first. */
INLINE row_sum add_group(row_sum sum, bytes32 weights, const int8_t *inputs, wn_coding coding, const float *scale) {
    union {
        bytes32 whole;
        ints halves[2];
    } codes = {weights};
    bool is_signed = coding.top == WN_SIGNED_CODES;
    ints products = dot_lanes((ints){0}, codes.halves[0], load_ints(inputs), is_signed);
    if (coding.halved) {
        sum = multiply_add(__builtin_convertvector(products, floats), splat(*scale), sum);
        products = (ints){0};
        scale += WN_SPAN_GROUPS;
    }
    products = dot_lanes(products, codes.halves[1], load_ints(inputs + 16), is_signed);
    return multiply_add(__builtin_convertvector(products, floats), splat(*scale), sum);
}

INLINE row_sum add_products(row_sum sum, floats8 a, const float *b) {
    union {
        floats8 whole;
        floats halves[2];
    } parts = {a};
    return multiply_add(parts.halves[1], load(b + 4), multiply_add(parts.halves[0], load(b), sum));
}

INLINE float row_total(row_sum sum) {
    return sum_lanes(sum);
}
