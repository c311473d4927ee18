# `make package`: a tarball and, on Debian and its kin, a .deb.
set(CPACK_GENERATOR TGZ)
if(EXISTS /etc/debian_version)
  list(APPEND CPACK_GENERATOR DEB)
endif()

string(TOLOWER "${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}" CPACK_SYSTEM_NAME)
if(WINNOW_CUDA)
  string(APPEND CPACK_SYSTEM_NAME -cuda${CUDAToolkit_VERSION_MAJOR})
  set(CPACK_DEBIAN_PACKAGE_RELEASE cuda${CUDAToolkit_VERSION_MAJOR})
endif()
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_PACKAGE_CONTACT "The winnow project")
set(CPACK_STRIP_FILES ON)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The winnow program, and libwinnow with its header, pkg-config and CMake files.")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)       # dependencies come from the binaries
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON) # and ldconfig runs on installation
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
include(CPack)
