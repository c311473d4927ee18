# Each of these files is a program of its own, built under its name and linked to the library's internals.
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

file(GLOB unit_tests CONFIGURE_DEPENDS tests/unit/test_*.c)
foreach(source ${unit_tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE winnow_core PkgConfig::cmocka)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# Drivers through which the Python tests reach internals.
file(GLOB tools CONFIGURE_DEPENDS tests/tools/*.c)
foreach(source ${tools})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE winnow_core)
endforeach()

# Without libFuzzer they are still compiled, so that they cannot rot.
file(GLOB fuzzers CONFIGURE_DEPENDS tests/fuzz/fuzz_*.c)
add_custom_target(fuzzers)
foreach(source ${fuzzers})
  get_filename_component(name ${source} NAME_WE)
  if(WINNOW_FUZZ)
    add_executable(${name} ${source})
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name} OBJECT ${source})
  endif()
  target_link_libraries(${name} PRIVATE winnow_core)
  add_dependencies(fuzzers ${name})
endforeach()
