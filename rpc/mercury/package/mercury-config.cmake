get_filename_component(_mercury_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

# One build may read this several times.
if(NOT TARGET mercury)
  add_library(mercury SHARED IMPORTED)
  set_target_properties(mercury PROPERTIES
    IMPORTED_LOCATION "${_mercury_prefix}/lib/libmercury-caloris.so.1"
    IMPORTED_SONAME libmercury-caloris.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_mercury_prefix}/include")
endif()

unset(_mercury_prefix)
