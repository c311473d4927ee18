/* Made by scripts/make_codebooks.py from the gguf Python package (MIT licence). Do not edit. */
0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12,
