# Also builds on its own, against an installed matmux: cmake -S examples -B DIR -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 4.4)
project(matmux_examples LANGUAGES CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(NOT TARGET matmux::matmux)
  find_package(matmux 0.1 REQUIRED)
endif()

foreach(example linear greedy_logits)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE matmux::matmux)
endforeach()

matmux_add_fused_executable(kv_cache kv_cache.cu)
