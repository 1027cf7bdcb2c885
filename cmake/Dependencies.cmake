# Finds the libraries. One that the system lacks is put in the build directory, without root, so that a compiler
# is all that a build needs: from the system's own packages where there is apt, else from a pinned release.
include(FetchContent)

set(unpacked "${PROJECT_BINARY_DIR}/packages")
list(APPEND CMAKE_PREFIX_PATH "${unpacked}/usr")
find_program(MATMUX_APT_GET apt-get)

# Unpacks a package and those that hold its shared libraries. A failure only leaves the library unfound.
function(matmux_unpack package)
  if(NOT MATMUX_APT_GET)
    return()
  endif()
  message(STATUS "Unpacking ${package} into ${unpacked}")
  set(own_state -o "Dir::State::Lists=${unpacked}/lists" -o "Dir::Cache=${unpacked}/cache" -o Debug::NoLocking=1)
  if(NOT EXISTS "${unpacked}/lists")
    file(MAKE_DIRECTORY "${unpacked}/lists/partial" "${unpacked}/cache")
    execute_process(COMMAND "${MATMUX_APT_GET}" ${own_state} -qq update)
  endif()
  execute_process(COMMAND apt-cache ${own_state} depends --important ${package} OUTPUT_VARIABLE needs)
  string(REGEX MATCHALL "lib(csv|fmt|hwy)[0-9][0-9a-z]*" runtime "${needs}")
  execute_process(COMMAND "${MATMUX_APT_GET}" ${own_state} -qq download ${package} ${runtime}
                  WORKING_DIRECTORY "${unpacked}")
  file(GLOB archives "${unpacked}/*.deb")
  foreach(archive IN LISTS archives)
    execute_process(COMMAND dpkg-deb --extract "${archive}" "${unpacked}")
    file(REMOVE "${archive}")
  endforeach()
endfunction()

function(matmux_fetch name repository commit)
  message(STATUS "Fetching ${repository}")
  FetchContent_Declare(${name} URL "https://github.com/${repository}/archive/${commit}.tar.gz" SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${name})
  set(fetched "${${name}_SOURCE_DIR}" PARENT_SCOPE)
endfunction()

# Defines the target matmux_<name> for a library of which only headers are used.
function(matmux_header_library name header package repository commit)
  set(directory MATMUX_${name}_INCLUDE_DIR)
  find_path(${directory} ${header})
  if(NOT ${directory})
    matmux_unpack(${package})
    find_path(${directory} ${header})
  endif()
  if(NOT ${directory})
    matmux_fetch(${name} ${repository} ${commit})
    find_path(${directory} ${header} PATHS "${fetched}" PATH_SUFFIXES include NO_CMAKE_FIND_ROOT_PATH REQUIRED)
  endif()
  add_library(matmux_${name} INTERFACE)
  target_include_directories(matmux_${name} SYSTEM INTERFACE "${${directory}}")
endfunction()

# Defines the target <name>::<name> for a compiled library.
macro(matmux_library name version package repository commit)
  find_package(${name} ${version} QUIET)
  if(NOT ${name}_FOUND)
    matmux_unpack(${package})
    find_package(${name} ${version} QUIET)
  endif()
  if(NOT ${name}_FOUND)
    matmux_fetch(${name} ${repository} ${commit})
    add_subdirectory("${fetched}" ${name} EXCLUDE_FROM_ALL SYSTEM)
  endif()
  if(NOT TARGET ${name}::${name})
    add_library(${name}::${name} ALIAS ${name})
  endif()
endmacro()

matmux_header_library(cli11 CLI/CLI.hpp libcli11-dev CLIUtils/CLI11 cbd58a3696887b34c70949aef21a71735a0c2ad5) # 2.7.2
matmux_header_library(json nlohmann/json.hpp nlohmann-json3-dev nlohmann/json 55f93686c01528224f448c19128836e7df245f72) # 3.12.0
matmux_header_library(xxhash xxhash.h libxxhash-dev Cyan4973/xxHash c87183a77d67f7d37e3d2d1b7eaac5e7c695e4f0) # 0.8.4

foreach(part CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${part} OFF CACHE BOOL "")
endforeach()
# Under C++23, std::format adds seconds to the compilation of each file that uses it, and fmt does not.
matmux_library(fmt 9 libfmt-dev fmtlib/fmt 208219daff58f2a7438f6931cc2ddc358acf33ef) # 12.2.1
matmux_library(hwy 1.0.3 libhwy-dev google/highway 2607d3b5b0113992fe84d3848859eae13b3b52c1) # 1.4.0

# The kernels keep vectors in arrays, which rules out those of unknown length, and use nothing beyond AVX-512.
# Each target costs half a minute to compile, so x86 before AVX2 takes the portable one.
add_library(matmux_highway INTERFACE)
target_link_libraries(matmux_highway INTERFACE hwy::hwy)
target_compile_definitions(matmux_highway INTERFACE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV|HWY_SSSE3|HWY_SSE4|(HWY_AVX3-1))")

# libcsv has no CMake package. It is under the LGPL, so it stays a shared library of its own.
find_library(MATMUX_CSV_LIBRARY csv)
if(NOT MATMUX_CSV_LIBRARY)
  matmux_unpack(libcsv-dev)
  find_library(MATMUX_CSV_LIBRARY csv)
endif()
if(MATMUX_CSV_LIBRARY)
  find_path(MATMUX_CSV_INCLUDE_DIR csv.h REQUIRED)
  file(REAL_PATH "${MATMUX_CSV_LIBRARY}" csv_file)
  add_library(matmux_csv SHARED IMPORTED GLOBAL)
  set_target_properties(matmux_csv PROPERTIES IMPORTED_LOCATION "${csv_file}" IMPORTED_SONAME libcsv.so.3
                                              INTERFACE_INCLUDE_DIRECTORIES "${MATMUX_CSV_INCLUDE_DIR}")
else()
  matmux_fetch(csv rgamble/libcsv b1d5212831842ee5869d99bc208a21837e4037d5) # 3.0.3, with later fixes
  enable_language(C)
  add_library(matmux_csv SHARED "${fetched}/libcsv.c")
  target_include_directories(matmux_csv SYSTEM PUBLIC "${fetched}")
  install(TARGETS matmux_csv)
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)

if(NOT MATMUX_WITH_CUDA)
  return()
endif()

# Only headers are used: the driver, NVRTC and cuBLASLt are opened at run time. Under pip, NVIDIA's wheels have them,
# and each may lie in another environment.
foreach(part CUDA NVRTC)
  string(TOLOWER "${part}.h" header)
  find_path(MATMUX_${part}_INCLUDE_DIR ${header} NO_CMAKE_PATH HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME
            PATHS /usr/local/cuda ${CMAKE_PREFIX_PATH} PATH_SUFFIXES include nvidia/cu13/include)
  if(NOT MATMUX_${part}_INCLUDE_DIR)
    message(FATAL_ERROR "CUDA's ${header} was not found. Set CUDA_HOME, or run `make`, which installs it.")
  endif()
  list(APPEND MATMUX_CUDA_INCLUDE_DIRS "${MATMUX_${part}_INCLUDE_DIR}")
endforeach()

# The wheels that PyTorch brings have this header, but not all that it includes.
include(CheckIncludeFileCXX)
set(CMAKE_REQUIRED_INCLUDES ${MATMUX_CUDA_INCLUDE_DIRS})
check_include_file_cxx(cublasLt.h MATMUX_HAS_CUBLASLT)
if(NOT MATMUX_HAS_CUBLASLT)
  message(STATUS "The CUDA toolkit was not found, so the benchmarks will not time cuBLASLt.")
endif()

# Where NVRTC is looked for last. Not under pip, which builds in a temporary directory that anyone could make again.
if(NOT SKBUILD)
  cmake_path(GET MATMUX_CUDA_INCLUDE_DIR PARENT_PATH MATMUX_CUDA_ROOT)
  if(Python_EXECUTABLE)
    execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sysconfig; print(sysconfig.get_path('purelib'))"
                    OUTPUT_VARIABLE MATMUX_SITE_PACKAGES OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()
endif()
