# Defines matmux::<function>() in `target`, returning the text of the files that match the globs (relative to
# `base`). The source is written at configure time, and again whenever one of the files changes.
function(matmux_embed target function base)
  list(TRANSFORM ARGN PREPEND "${base}/")
  file(GLOB_RECURSE names RELATIVE "${base}" CONFIGURE_DEPENDS ${ARGN})
  set(entries "")
  foreach(name IN LISTS names)
    file(READ "${base}/${name}" text)
    string(APPEND entries "      {\"${name}\", R\"embedded(${text})embedded\"},\n")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${base}/${name}")
  endforeach()

  set(source "${PROJECT_BINARY_DIR}/generated/${function}.cpp")
  file(WRITE "${source}.new" "#include <vector>

#include \"support/embedded.hpp\"

std::span<const matmux::EmbeddedFile> matmux::${function}() {
  static const std::vector<EmbeddedFile> files = {
${entries}  };
  return files;
}
")
  file(COPY_FILE "${source}.new" "${source}" ONLY_IF_DIFFERENT)
  target_sources(${target} PRIVATE "${source}")
endfunction()
