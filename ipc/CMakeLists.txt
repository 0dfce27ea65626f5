find_path(RINGLOADER_BOOST_INCLUDE_DIR boost/interprocess/mapped_region.hpp
  HINTS ${Boost_ROOT} ENV Boost_ROOT ENV BOOST_ROOT ENV CONDA_PREFIX
  PATH_SUFFIXES include Library/include)
# Where the machine has no Boost, pip's build uses the package that pyproject.toml requires.
find_path(RINGLOADER_BOOST_INCLUDE_DIR boost/interprocess/mapped_region.hpp
  PATH_SUFFIXES libboost_headers/include)
if(NOT RINGLOADER_BOOST_INCLUDE_DIR)
  message(FATAL_ERROR "ringloader needs Boost's headers. Install one of these, or set BOOST_ROOT:\n"
    "  apt install libboost-dev\n  dnf install boost-devel\n"
    "  conda install -c conda-forge libboost-headers\n  vcpkg install boost-interprocess\n")
endif()

if(WIN32)
  set(os src/windows)
else()
  set(os src/linux)
endif()

ringloader_add_library(ipc
  ${os}/available_memory.cpp ${os}/clocks.cpp ${os}/mapped_regions.cpp
  src/mapping.cpp ${os}/child.cpp ${os}/handle_channel.cpp ${os}/doorbell.cpp ${os}/fork.cpp
  ${os}/handle.cpp ${os}/library.cpp ${os}/process.cpp ${os}/segment.cpp ${os}/this_process.cpp
  ${os}/handle_queue.cpp ${os}/open_files.cpp ${os}/file.cpp ${os}/library_opens.cpp
  ${os}/held_inputs.cpp ${os}/signals.cpp ${os}/wait.cpp)
target_include_directories(ringloader_ipc PRIVATE src ${os})
target_include_directories(ringloader_ipc SYSTEM PRIVATE ${RINGLOADER_BOOST_INCLUDE_DIR})
target_compile_definitions(ringloader_ipc PRIVATE BOOST_ALL_NO_LIB)
target_link_libraries(ringloader_ipc PUBLIC Threads::Threads PRIVATE ${CMAKE_DL_LIBS})
if(WIN32)
  target_sources(ringloader_ipc PRIVATE ${os}/ctrl_c.cpp)
  target_link_libraries(ringloader_ipc PRIVATE advapi32)
  target_compile_definitions(ringloader_ipc PRIVATE NOMINMAX WIN32_LEAN_AND_MEAN)
endif()
