cmake_minimum_required(VERSION 3.22)
project(matmux VERSION 0.1.0 LANGUAGES CXX)

option(MATMUX_BUILD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
add_compile_options(-Wall -Wextra -Wshadow)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/Embed.cmake)
include(cmake/Fused.cmake)

find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenMP REQUIRED)
find_path(MATMUX_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

# Only headers are used: the driver, NVRTC and cuBLASLt are opened at run time.
find_path(MATMUX_CUDA_INCLUDE_DIR nvrtc.h HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME PATHS /usr/local/cuda
          PATH_SUFFIXES include)
if(NOT MATMUX_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "The CUDA headers were not found. Set CUDA_HOME, or run `make`, which installs them.")
endif()
cmake_path(GET MATMUX_CUDA_INCLUDE_DIR PARENT_PATH cuda_root)

# Plumbing that the library and the programs share.
add_library(matmux_support STATIC src/support/csv.cpp src/support/file.cpp)
target_include_directories(matmux_support PUBLIC include src)
target_include_directories(matmux_support SYSTEM PUBLIC ${MATMUX_CUDA_INCLUDE_DIR})
target_compile_definitions(matmux_support PUBLIC MATMUX_CUDA_ROOT="${cuda_root}")
target_link_libraries(matmux_support PUBLIC fmt::fmt-header-only OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/plan/*.cpp src/jit/*.cpp src/backend/*.cpp src/api/*.cpp)
add_library(matmux SHARED ${library_sources})
add_library(matmux::matmux ALIAS matmux)
matmux_embed(matmux embedded_kernel_sources "${PROJECT_SOURCE_DIR}/include" matmux/device/*.hpp matmux/device/*.cuh)
matmux_embed(matmux embedded_tuning_tables "${PROJECT_SOURCE_DIR}" tuning/*.csv)
target_compile_features(matmux PUBLIC cxx_std_20)
target_compile_definitions(matmux PRIVATE MATMUX_VERSION="${PROJECT_VERSION}")
target_compile_options(matmux PRIVATE -fno-semantic-interposition)
target_include_directories(matmux PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(matmux SYSTEM PRIVATE ${MATMUX_XXHASH_INCLUDE_DIR})
target_link_libraries(matmux PRIVATE matmux_support hwy::hwy)
set_target_properties(matmux PROPERTIES VERSION ${PROJECT_VERSION}
                                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.cpp)
add_library(matmux_bench STATIC ${bench_sources})
target_include_directories(matmux_bench PUBLIC .)
target_link_libraries(matmux_bench PUBLIC matmux matmux_support)

foreach(benchmark latency quantize)
  add_executable(bench_${benchmark} bench/${benchmark}/main.cpp)
  target_link_libraries(bench_${benchmark} PRIVATE matmux_bench)
endforeach()

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(matmux_cli ${cli_sources})
target_link_libraries(matmux_cli PRIVATE matmux_bench CLI11::CLI11 nlohmann_json::nlohmann_json)
file(RELATIVE_PATH bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set_target_properties(matmux_cli PROPERTIES OUTPUT_NAME matmux INSTALL_RPATH "$ORIGIN/${bin_to_lib}")

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/matmux)
write_basic_package_version_file(matmux-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS matmux EXPORT matmux)
install(TARGETS matmux_cli)
install(DIRECTORY include/matmux TYPE INCLUDE)
install(EXPORT matmux NAMESPACE matmux:: FILE matmux-targets.cmake DESTINATION ${package_directory})
install(FILES cmake/matmux-config.cmake cmake/Fused.cmake ${PROJECT_BINARY_DIR}/matmux-config-version.cmake
        DESTINATION ${package_directory})

if(MATMUX_BUILD_TESTS)
  enable_testing()
  matmux_add_fused_executable(bench_fused bench/fused/main.cu INCLUDES "${PROJECT_SOURCE_DIR}" LIBRARIES matmux_bench)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
