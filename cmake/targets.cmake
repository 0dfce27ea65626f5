include(GNUInstallDirs)

function(ringloader_warn target)
  if(MSVC)
    target_compile_options(${target} PRIVATE /W3 /utf-8 /bigobj)
    # A constexpr mutex crashes on an older msvcp140.dll, which another package may have loaded.
    target_compile_definitions(${target} PRIVATE
      _CRT_SECURE_NO_WARNINGS _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
  else()
    target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  endif()
  if(MINGW) # An unoptimised unity file has more sections than a plain object can hold.
    target_compile_options(${target} PRIVATE -Wa,-mbig-obj)
  endif()
endfunction()

# Gives a Python module its own hidden copy of the C++ runtime. The compiler's may be newer than the
# one that torch has loaded, as conda's is. libgcc stays shared, because glibc ends threads with it.
function(ringloader_embed_runtime target)
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: PyInit_*; local: *; };\n")
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports})
  # Fedora and RHEL package the static runtime apart. Their compilers suit the system's own.
  include(CheckLinkerFlag)
  check_linker_flag(CXX -static-libstdc++ RINGLOADER_HAS_STATIC_RUNTIME)
  if(RINGLOADER_HAS_STATIC_RUNTIME)
    target_link_options(${target} PRIVATE -static-libstdc++)
  endif()
endfunction()

# Adds the static library ringloader::<name>, whose headers are in the caller's include/ folder.
function(ringloader_add_library name)
  set(target ringloader_${name})
  add_library(${target} STATIC ${ARGN})
  add_library(ringloader::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} POSITION_INDEPENDENT_CODE ON)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  ringloader_warn(${target})
  # Without this, position-independent code may not inline a function that another library could replace.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-semantic-interposition>)
  if(NOT SKBUILD)
    install(TARGETS ${target} EXPORT ringloader_${name})
    install(DIRECTORY include/ TYPE INCLUDE)
    install(EXPORT ringloader_${name} NAMESPACE ringloader::
      DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/ringloader)
  endif()
endfunction()

function(ringloader_install_package)
  include(CMakePackageConfigHelpers)
  set(version_file ${PROJECT_BINARY_DIR}/ringloader-config-version.cmake)
  write_basic_package_version_file(${version_file} COMPATIBILITY AnyNewerVersion)
  install(FILES ${PROJECT_SOURCE_DIR}/cmake/ringloader-config.cmake ${version_file}
    DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/ringloader)
endfunction()
