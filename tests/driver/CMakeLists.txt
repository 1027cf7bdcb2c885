# The CUDA back end on the machines that users have, with a mock of NVIDIA's driver: `ctest -L driver`.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()

# Each has the real library's name, in a directory of its own.
function(add_mock target name version)
  add_library(${target} SHARED ${target}.cpp)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(${target} SYSTEM PRIVATE ${MATMUX_CUDA_INCLUDE_DIRS})
  target_compile_options(${target} PRIVATE -O0)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${version}
                                             LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${target}")
endfunction()
add_mock(mock_driver cuda 1)
add_mock(mock_nvrtc nvrtc 12)

# Linked in, the mock is what the library finds, even on a machine with a GPU.
add_executable(driver_tests driver_test.cpp)
target_compile_options(driver_tests PRIVATE -O0)
target_link_libraries(driver_tests PRIVATE matmux_tools mock_driver nccl_stand_in GTest::gmock GTest::gtest_main)
add_test(NAME driver_backend COMMAND driver_tests)
set_tests_properties(driver_backend PROPERTIES LABELS driver ENVIRONMENT "${own_cache}")

# This is not named test_*.py, so that it runs only here.
add_pytest(driver_machines tests/driver/check_machines.py)
set_tests_properties(driver_machines PROPERTIES LABELS driver)
