# The Blackwell back end, without its hardware: `ctest -L sm100`. Its model runs only on a Hopper card.
add_executable(sm100_tests backend_test.cpp)
target_compile_options(sm100_tests PRIVATE -O0)
target_link_libraries(sm100_tests PRIVATE matmux_tools GTest::gmock GTest::gtest_main)
gtest_discover_tests(sm100_tests DISCOVERY_MODE PRE_TEST TEST_PREFIX sm100_
                     PROPERTIES LABELS sm100 ENVIRONMENT "${own_cache}")

if(NOT MATMUX_NVCC)
  message(WARNING "nvcc was not found, so the model of Blackwell is not built.")
  return()
endif()

set(model_ptx "${PROJECT_BINARY_DIR}/sm100_model.ptx")
add_custom_command(
  OUTPUT "${model_ptx}"
  COMMAND "${MATMUX_NVCC}" -std=c++20 -arch=sm_90a -rdc=true -ptx "-I${PROJECT_SOURCE_DIR}"
          "-I${PROJECT_SOURCE_DIR}/include" -MD -MF "${model_ptx}.d" -o "${model_ptx}"
          "${CMAKE_CURRENT_SOURCE_DIR}/model/instructions.cu"
  DEPENDS model/instructions.cu
  DEPFILE "${model_ptx}.d"
  VERBATIM)
add_library(sm100_model MODULE model/preload.cpp "${model_ptx}")
target_compile_options(sm100_model PRIVATE -O0)
target_include_directories(sm100_model PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(sm100_model PRIVATE matmux matmux_support)
set_target_properties(sm100_model PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# It is not named test_*.py, since it needs this environment.
add_test(NAME sm100_model COMMAND Python::Interpreter -m pytest -q -rs tests/sm100/check_model.py
         WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
set_tests_properties(sm100_model PROPERTIES LABELS sm100
                     ENVIRONMENT "MATMUX=$<TARGET_FILE:matmux_cli>;MATMUX_NVCC=${MATMUX_NVCC}")
