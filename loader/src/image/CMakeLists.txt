# These objects go into ringloader::loader. They are built apart, for the sake of their flags.
add_library(ringloader_image OBJECT
  axes.cpp blend.cpp folder.cpp kernels.cpp plan.cpp planes.cpp portable.cpp recipe.cpp steps.cpp
  target.cpp transform.cpp)
target_sources(ringloader_loader PRIVATE $<TARGET_OBJECTS:ringloader_image>)
set_target_properties(ringloader_image PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(ringloader_image PRIVATE ../../include)
target_link_libraries(ringloader_image PRIVATE ringloader::ipc)
ringloader_warn(ringloader_image)

# A fused multiply-add rounds once where Pillow rounds twice.
if(MSVC)
  target_compile_options(ringloader_image PRIVATE /fp:precise)
else()
  target_compile_options(ringloader_image PRIVATE -fno-fast-math -ffp-contract=off -fno-trapping-math)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(ringloader_image PRIVATE avx2/kernels.cpp)
  target_compile_definitions(ringloader_image PRIVATE RINGLOADER_AVX2)
  set(flags $<IF:$<BOOL:${MSVC}>,/arch:AVX2,-mavx2>)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU") # It does not align the stack for AVX (bug 54412).
    list(APPEND flags -Wa,-muse-unaligned-vector-move)
  endif()
  set_source_files_properties(avx2/kernels.cpp PROPERTIES
    COMPILE_OPTIONS "${flags}" SKIP_UNITY_BUILD_INCLUSION ON)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|ARM64)$")
  target_sources(ringloader_image PRIVATE neon.cpp)
  target_compile_definitions(ringloader_image PRIVATE RINGLOADER_NEON)
endif()

# Only libjpeg-turbo can decode a region. It is loaded at run time, and not linked.
find_package(JPEG QUIET)
if(JPEG_FOUND)
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_INCLUDES ${JPEG_INCLUDE_DIRS})
  check_cxx_source_compiles("#include <cstdio>
    #include <jpeglib.h>
    int main() { return sizeof(&jpeg_crop_scanline) + sizeof(&jpeg_mem_src); }" RINGLOADER_HAS_JPEG_TURBO)
endif()
if(JPEG_FOUND AND RINGLOADER_HAS_JPEG_TURBO)
  target_sources(ringloader_image PRIVATE
    huffman.cpp jpeg.cpp jpeg_library.cpp jpeg_markers.cpp jpeg_scan.cpp jpeg_whole.cpp)
  target_include_directories(ringloader_image SYSTEM PRIVATE ${JPEG_INCLUDE_DIRS})
  # A wheel goes to other machines, so it knows the library only by name.
  set(file "")
  if(NOT SKBUILD AND NOT WIN32)
    list(GET JPEG_LIBRARIES -1 file)
  endif()
  target_compile_definitions(ringloader_image PRIVATE RINGLOADER_JPEG_FILE="${file}")
else()
  message(STATUS "libjpeg-turbo was not found, so ringloader will leave JPEG files to Pillow")
  target_sources(ringloader_image PRIVATE no_jpeg.cpp)
endif()
