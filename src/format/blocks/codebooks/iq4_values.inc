/* Made by scripts/make_codebooks.py from the gguf Python package (MIT licence). Do not edit. */
-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
