find_path(RINGLOADER_BOOST_INCLUDE_DIR boost/interprocess/mapped_region.hpp
  HINTS ${Boost_ROOT} ENV Boost_ROOT ENV BOOST_ROOT ENV CONDA_PREFIX
  PATH_SUFFIXES include Library/include)
if(NOT RINGLOADER_BOOST_INCLUDE_DIR)
  message(FATAL_ERROR "ringloader needs Boost's headers. Install one of these, or set BOOST_ROOT:\n"
    "  apt install libboost-dev\n  dnf install boost-devel\n"
    "  conda install -c conda-forge libboost-headers\n  vcpkg install boost-interprocess\n")
endif()

if(WIN32)
  set(os src/windows)
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(os src/linux)
else()
  message(FATAL_ERROR "ringloader runs on Linux and Windows, not on ${CMAKE_SYSTEM_NAME}.")
endif()

ringloader_add_library(ipc
  src/mapping.cpp ${os}/child.cpp ${os}/handle_channel.cpp ${os}/doorbell.cpp ${os}/fork.cpp
  ${os}/handle.cpp ${os}/library.cpp ${os}/process.cpp ${os}/segment.cpp ${os}/this_process.cpp
  ${os}/wait.cpp)
target_include_directories(ringloader_ipc PRIVATE src ${os})
target_include_directories(ringloader_ipc SYSTEM PRIVATE ${RINGLOADER_BOOST_INCLUDE_DIR})
target_compile_definitions(ringloader_ipc PRIVATE BOOST_ALL_NO_LIB)
target_link_libraries(ringloader_ipc PUBLIC Threads::Threads PRIVATE ${CMAKE_DL_LIBS})
if(WIN32)
  target_sources(ringloader_ipc PRIVATE ${os}/ctrl_c.cpp)
  target_compile_definitions(ringloader_ipc PRIVATE NOMINMAX WIN32_LEAN_AND_MEAN)
endif()
