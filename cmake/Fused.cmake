# matmux_add_fused_executable(<name> <file.cu> [INCLUDES <directory>...] [LIBRARIES <target>...])
# builds a program whose hooks are __device__
# lambdas. It calls nvcc itself, so that the project need not enable CUDA as a language. One that has
# needs only the same flags. Without nvcc it says so, and makes no target.
function(matmux_add_fused_executable name source)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "INCLUDES;LIBRARIES")
  find_program(MATMUX_NVCC nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT MATMUX_NVCC)
    message(WARNING "nvcc was not found, so ${name} is not built.")
    return()
  endif()
  file(REAL_PATH "${MATMUX_NVCC}" nvcc)
  cmake_path(GET nvcc PARENT_PATH nvcc_directory)
  find_library(MATMUX_CUDART cudart_static HINTS "${nvcc_directory}/.." PATH_SUFFIXES lib64 lib REQUIRED)
  find_package(Threads REQUIRED)

  # sm_100f is B200 and B300 together. It came with CUDA 12.9, as sm_103 did.
  set(targets -gencode arch=compute_90a,code=sm_90a)
  execute_process(COMMAND "${MATMUX_NVCC}" --list-gpu-code OUTPUT_VARIABLE known_targets)
  if(known_targets MATCHES sm_103)
    list(APPEND targets -gencode arch=compute_100f,code=sm_100f)
  endif()

  cmake_path(ABSOLUTE_PATH source)
  set(object "${CMAKE_CURRENT_BINARY_DIR}/${name}.cu.o")
  list(TRANSFORM arg_INCLUDES PREPEND -I)
  add_custom_command(
    OUTPUT "${object}"
    COMMAND "${MATMUX_NVCC}" -std=c++20 -O2 --extended-lambda ${targets}
            "-I$<JOIN:$<TARGET_PROPERTY:matmux::matmux,INTERFACE_INCLUDE_DIRECTORIES>,;-I>" ${arg_INCLUDES}
            -MD -MF "${object}.d" -c "${source}" -o "${object}"
    DEPENDS "${source}"
    DEPFILE "${object}.d"
    COMMAND_EXPAND_LISTS VERBATIM)
  add_executable(${name} "${object}")
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} matmux::matmux "${MATMUX_CUDART}" Threads::Threads ${CMAKE_DL_LIBS} rt)
endfunction()
