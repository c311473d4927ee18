target_sources(winnow_kernels PRIVATE src/backend/cpu/cpu.c)
