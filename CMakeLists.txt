cmake_minimum_required(VERSION 4.4)
project(matmux VERSION 0.1.0 LANGUAGES CXX)

option(MATMUX_BUILD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(MATMUX_BUILD_PYTHON "Build the Python package, in python/ of the build directory" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "matmux needs GCC 16 or later, but this is ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer one.")
endif()
# Headers that nvcc or NVRTC reads, which are all the public ones, keep to C++20, since CUDA 13.0 goes no further.
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

include(CMakeDependentOption)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
cmake_dependent_option(MATMUX_WITH_CUDA "Build the CUDA back end; the tests need it" ON "NOT APPLE" OFF)
include(cmake/Dependencies.cmake)
include(cmake/Embed.cmake)
include(cmake/Fused.cmake)
add_compile_options(-Wall -Wextra -Wshadow)

# Plumbing that the library and the programs share.
file(GLOB support_sources CONFIGURE_DEPENDS src/support/*.cpp)
add_library(matmux_support STATIC ${support_sources})
target_include_directories(matmux_support PUBLIC include src)
target_include_directories(matmux_support SYSTEM PUBLIC ${MATMUX_CUDA_INCLUDE_DIRS})
set_property(SOURCE src/support/toolkit.cpp PROPERTY COMPILE_DEFINITIONS MATMUX_CUDA_ROOT="${MATMUX_CUDA_ROOT}"
                                                     MATMUX_SITE_PACKAGES="${MATMUX_SITE_PACKAGES}")
target_link_libraries(matmux_support PUBLIC fmt::fmt OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS} PRIVATE matmux_csv)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/plan/*.cpp src/jit/*.cpp src/backend/*.cpp src/api/*.cpp
     src/comm/*.cpp src/verify/*.cpp src/timing/*.cpp)
if(MATMUX_WITH_CUDA)
  list(FILTER library_sources EXCLUDE REGEX "backend/cuda/absent.cpp$")
else()
  list(FILTER library_sources EXCLUDE REGEX "(backend|comm)/cuda/[^/]*$")
  list(APPEND library_sources src/backend/cuda/absent.cpp src/backend/cuda/source.cpp)
endif()
add_library(matmux SHARED ${library_sources})
add_library(matmux::matmux ALIAS matmux)
matmux_embed(matmux embedded_kernel_sources "${PROJECT_SOURCE_DIR}/include" matmux/device/*.hpp matmux/device/*.cuh)
matmux_embed(matmux embedded_tuning_tables "${PROJECT_SOURCE_DIR}" tuning/*.csv)
target_compile_features(matmux PUBLIC cxx_std_20)
target_compile_definitions(matmux PRIVATE MATMUX_VERSION="${PROJECT_VERSION}")
target_compile_options(matmux PRIVATE -fno-semantic-interposition)
target_include_directories(matmux PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(matmux PRIVATE matmux_support matmux_highway matmux_xxhash)
# These only set things up, and compile sooner with less optimisation.
file(GLOB set_up_sources src/jit/*.cpp src/api/tune.cpp src/api/precompile.cpp src/comm/cuda/mailbox.cpp
     src/comm/cuda/shared_memory.cpp)
set_property(SOURCE ${set_up_sources} APPEND PROPERTY COMPILE_OPTIONS -O1)
if(NOT SKBUILD) # a wheel cannot hold the links
  set_target_properties(matmux PROPERTIES VERSION ${PROJECT_VERSION}
                                          SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

# What the command line and the Python package share beyond the library.
file(GLOB tools_sources CONFIGURE_DEPENDS src/tools/*.cpp)
add_library(matmux_tools STATIC ${tools_sources})
if(MATMUX_HAS_CUBLASLT)
  set_source_files_properties(src/tools/cublaslt.cpp PROPERTIES COMPILE_DEFINITIONS MATMUX_HAS_CUBLASLT)
endif()
target_include_directories(matmux_tools PUBLIC .)
target_link_libraries(matmux_tools PUBLIC matmux matmux_support PRIVATE matmux_json)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(matmux_cli ${cli_sources})
target_link_libraries(matmux_cli PRIVATE matmux_tools matmux_cli11 matmux_json)
# These only parse and print, and optimising their libraries' templates would take a third of the build.
set_source_files_properties(cli/main.cpp src/tools/plan_json.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(cli/safetensors.cpp PROPERTIES COMPILE_OPTIONS -O1)
file(RELATIVE_PATH bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set_target_properties(matmux_cli PROPERTIES OUTPUT_NAME matmux
                      INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${bin_to_lib}")

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/matmux)
write_basic_package_version_file(matmux-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS matmux EXPORT matmux)
install(TARGETS matmux_cli)
install(DIRECTORY include/matmux TYPE INCLUDE)
install(EXPORT matmux NAMESPACE matmux:: FILE matmux-targets.cmake DESTINATION ${package_directory})
install(FILES cmake/matmux-config.cmake cmake/Fused.cmake ${PROJECT_BINARY_DIR}/matmux-config-version.cmake
        DESTINATION ${package_directory})

if(MATMUX_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(MATMUX_BUILD_TESTS)
  enable_testing()
  foreach(benchmark all_reduce latency quantize)
    add_executable(bench_${benchmark} bench/${benchmark}/main.cpp)
    target_link_libraries(bench_${benchmark} PRIVATE matmux_tools)
  endforeach()
  matmux_add_fused_executable(bench_fused bench/fused/main.cu INCLUDES "${PROJECT_SOURCE_DIR}/src" LIBRARIES matmux_tools)
  if(TARGET bench_fused) # It takes as long to compile as the tests of the same kernels.
    set_target_properties(bench_fused PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
