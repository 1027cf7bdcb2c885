# Sums over ranks: `ctest -L comm`.
add_library(nccl_stand_in SHARED nccl_stand_in.cpp)
target_include_directories(nccl_stand_in PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(nccl_stand_in PRIVATE matmux_support)
set_target_properties(nccl_stand_in PROPERTIES OUTPUT_NAME nccl SOVERSION 2)

add_executable(comm_tests collectives_test.cpp set_up_test.cpp stress_test.cpp)
target_link_libraries(comm_tests PRIVATE matmux_tools nccl_stand_in GTest::gmock GTest::gtest_main)
foreach(target nccl_stand_in comm_tests)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
gtest_discover_tests(comm_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                     PROPERTIES LABELS comm ENVIRONMENT "${own_cache}")

# These are not named test_*.py, so that they run only here.
if(MATMUX_NVCC)
  add_pytest(comm_multimem tests/comm/check_multimem.py)
  set_property(TEST comm_multimem APPEND PROPERTY ENVIRONMENT "MATMUX_NVCC=${MATMUX_NVCC}")
  set_tests_properties(comm_multimem PROPERTIES LABELS comm)
endif()
if(MATMUX_BUILD_PYTHON)
  add_pytest(comm_processes tests/comm/check_processes.py)
  set_tests_properties(comm_processes PROPERTIES LABELS comm)
endif()

# It checks its results, and on one GPU it is the test of a set-up over the real NCCL.
add_nvidia_test(comm_benchmark bench_all_reduce 1 64)
set_tests_properties(comm_benchmark PROPERTIES LABELS comm)
