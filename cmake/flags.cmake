# Compiler flags for every target.
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)

# Without contraction, a sum has the same bytes whichever compiler built it.
set(c_flags -Wall -Wextra -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes -ffp-contract=off)
if(WINNOW_WERROR)
  list(APPEND c_flags -Werror)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xcompiler=-Werror>")
endif()

if(WINNOW_FUZZ)
  if(NOT CMAKE_C_COMPILER_ID MATCHES "Clang")
    message(FATAL_ERROR "WINNOW_FUZZ needs libFuzzer: configure with -DCMAKE_C_COMPILER=clang")
  endif()
  if(NOT WINNOW_SANITIZE)
    set(WINNOW_SANITIZE address,undefined)
  endif()
  list(APPEND c_flags -fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer-no-link)
endif()

if(WINNOW_SANITIZE)
  list(APPEND c_flags -g1 -fno-omit-frame-pointer -fsanitize=${WINNOW_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${WINNOW_SANITIZE})
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")
