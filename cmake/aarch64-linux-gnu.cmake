# Cross-compiles for 64-bit Arm, to check the NEON kernels under qemu-user: see docs/cpu.md.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
