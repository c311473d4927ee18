# libwinnow, and what `make install` lays down. The program is linked statically, because it uses internals.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_library(winnow_shared SHARED $<TARGET_OBJECTS:winnow_core>)
target_link_libraries(winnow_shared PRIVATE winnow_kernels PkgConfig::deps)
target_include_directories(winnow_shared INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(winnow_shared PROPERTIES OUTPUT_NAME winnow EXPORT_NAME winnow VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR})
if(NOT APPLE)
  # Hidden visibility does not reach the CUDA runtime or what C++ templates leave behind.
  target_link_options(winnow_shared PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
endif()
# The CUDA toolkit's and Homebrew's libraries are outside the loader's search path.
set_target_properties(winnow winnow_shared PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

# Both descriptions find the prefix from their own place, so an installed tree can be moved.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/winnow.pc.in winnow.pc @ONLY)
write_basic_package_version_file(winnowConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS winnow)
install(TARGETS winnow_shared EXPORT winnow)
install(EXPORT winnow NAMESPACE winnow:: FILE winnowConfig.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/winnow)
install(FILES ${PROJECT_BINARY_DIR}/winnowConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/winnow)
install(FILES ${PROJECT_BINARY_DIR}/winnow.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES include/winnow.h TYPE INCLUDE)
install(DIRECTORY docs examples TYPE DOC)
file(GLOB notices README.md LICENSE NOTICE*)
install(FILES ${notices} TYPE DOC)
