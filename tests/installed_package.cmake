# Installs matmux, moves the installation, and builds and runs the example against it as an outside project.
set(work "${BUILD}/installed-package")
file(REMOVE_RECURSE "${work}")

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

run(${CMAKE_COMMAND} --install "${BUILD}" --prefix "${work}/first")
file(RENAME "${work}/first" "${work}/moved")
run("${work}/moved/bin/matmux" info)
run(${CMAKE_COMMAND} -S "${EXAMPLES}" -B "${work}/user" -G Ninja "-DCMAKE_PREFIX_PATH=${work}/moved")
run(${CMAKE_COMMAND} --build "${work}/user" --target linear)
run("${work}/user/linear")
