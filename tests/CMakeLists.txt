find_package(GTest REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(matmux_tests ${test_sources})
target_compile_options(matmux_tests PRIVATE -Og)
target_link_libraries(matmux_tests PRIVATE matmux_tools matmux_highway GTest::gmock GTest::gtest_main)

set(own_cache "MATMUX_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache")
gtest_discover_tests(matmux_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES ENVIRONMENT "${own_cache}")

function(add_nvidia_test name program)
  add_test(NAME ${name} COMMAND "${PROJECT_SOURCE_DIR}/tests/with_nvidia_gpu" $<TARGET_FILE:matmux_cli>
                                $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${own_cache}" SKIP_RETURN_CODE 77)
endfunction()

matmux_add_fused_executable(fused_tests fused_test.cu INCLUDES "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/src"
                            LIBRARIES matmux_tools GTest::gmock GTest::gtest_main)
if(TARGET fused_tests)
  gtest_discover_tests(fused_tests DISCOVERY_MODE PRE_TEST PROPERTIES ENVIRONMENT "${own_cache}")
  add_nvidia_test(example_kv_cache kv_cache)
endif()
add_test(NAME example_greedy_logits COMMAND greedy_logits)

function(add_pytest name)
  add_test(NAME ${name} COMMAND Python::Interpreter -m pytest -q -rs --show-capture=stdout ${ARGN}
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(${name} PROPERTIES ENVIRONMENT
                       "MATMUX=$<TARGET_FILE:matmux_cli>;PYTHONPATH=${PROJECT_BINARY_DIR}/python;${own_cache}")
endfunction()

add_pytest(command_line --ignore tests/python --ignore tests/vllm)
if(MATMUX_BUILD_PYTHON)
  add_pytest(python tests/python --ignore tests/python/test_wheel.py)
  add_pytest(wheel tests/python/test_wheel.py)
endif()

add_test(NAME installed_package
         COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLES=${PROJECT_SOURCE_DIR}/examples
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
set_tests_properties(installed_package PROPERTIES ENVIRONMENT "${own_cache}")

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH directory)
  add_subdirectory("${directory}")
endforeach()
