/* A row's running product, on machines where a group of codes is two vectors. */

typedef floats row_sum;

/* Adds a group's product, each half times its scale. Unless `halved`, the two scales are equal. */
INLINE row_sum add_group(row_sum sum, bytes32 weights, const int8_t *inputs, wn_coding coding, const float *first_scale,
                         const float *second_scale) {
    union {
        bytes32 whole;
        ints halves[2];
    } codes = {weights};
    bool is_signed = coding.top == WN_SIGNED_CODES;
    ints products = dot_lanes((ints){0}, codes.halves[0], load_ints(inputs), is_signed);
    if (coding.halved) {
        sum = multiply_add(__builtin_convertvector(products, floats), splat(*first_scale), sum);
        products = (ints){0};
    }
    products = dot_lanes(products, codes.halves[1], load_ints(inputs + 16), is_signed);
    return multiply_add(__builtin_convertvector(products, floats), splat(*second_scale), sum);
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
