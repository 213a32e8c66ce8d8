cmake_minimum_required(VERSION 3.18)
project(flopsx LANGUAGES CXX)

option(FLOPSX_CORE_TESTS "Build the core's tests, which need neither torch nor Python" OFF)
option(FLOPSX_PORTABLE "Build the small library that needs neither torch nor Python" OFF)
set(FLOPSX_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Always NDEBUG: torch's RecordFunction has a member in debug builds that its binaries lack.
add_compile_definitions(NDEBUG)
add_compile_options(-O2 -fno-plt -Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  # GCC clears small structures with `rep stos`, which takes longer to start than they do to fill.
  add_compile_options(-mmemset-strategy=vector_loop:256:noalign,libcall:-1:noalign)
endif()
if(FLOPSX_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${FLOPSX_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${FLOPSX_SANITIZE})
endif()
find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
  csrc/core/*.cpp csrc/device/*.cpp csrc/recording/*.cpp)
if(FLOPSX_CORE_TESTS)
  add_library(core STATIC ${core_sources})
  target_include_directories(core PUBLIC csrc)
  target_link_libraries(core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
  enable_testing()
  add_subdirectory(tests/core)
  return()
endif()

# Reading a trace needs a few of the device's sources, and must work where torch is missing.
if(FLOPSX_PORTABLE)
  add_library(_native MODULE csrc/portable/intervals.cpp
    csrc/device/kernels/kernel_names.cpp csrc/device/kernels/occupancy.cpp)
  target_include_directories(_native PRIVATE csrc)
  target_link_libraries(_native PRIVATE Threads::Threads)
  set_target_properties(_native PROPERTIES UNITY_BUILD ON PREFIX "" SUFFIX ".so")
  return()
endif()

# flopsx/toolchain/compiler.py passes these in. find_package(Torch) would demand a CUDA toolkit for a
# CUDA build of torch, and nothing here needs one.
foreach(variable TORCH_ROOT TORCH_CXX11_ABI PYTHON_INCLUDE)
  if(NOT DEFINED ${variable})
    message(FATAL_ERROR "${variable} is not set. Build the extension with `pip install .`")
  endif()
endforeach()

file(GLOB_RECURSE observer_sources CONFIGURE_DEPENDS csrc/torch/*.cpp csrc/python/*.cpp)
file(GLOB_RECURSE cost_sources CONFIGURE_DEPENDS csrc/cost/*.cpp)
add_library(_native MODULE ${core_sources} ${observer_sources} ${cost_sources})
target_compile_definitions(_native PRIVATE _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
target_include_directories(_native PRIVATE csrc)

# The hot path is one translation unit, so that its small functions can be inlined and torch's
# headers are parsed once. The typed taps take as long to compile as that unit, so they get their own
# unit. Other code is kept out of both, so that it cannot change what the compiler inlines there.
function(compile_together group pattern)
  set(sources ${core_sources} ${observer_sources})
  list(FILTER sources INCLUDE REGEX "/csrc/${pattern}")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endfunction()
compile_together(observer "")
compile_together(typed_taps "torch/taps/typed_taps")
compile_together(rare_taps "torch/.*(collectives|lengths|attention_entry|child_weights)")
compile_together(records "(device/kernels/|recording/(captured_graph|timeline/|steps/))")
compile_together(bindings "python/bindings/")
compile_together(lines "[a-z]*/lines/")
compile_together(frames "python/lines/frames")  # it includes CPython's internal headers
compile_together(memory "[a-z]*/memory/")
compile_together(memory_bindings "python/bindings/memory_bindings")
set_target_properties(_native PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_MODE GROUP PREFIX "" SUFFIX ".so" SKIP_BUILD_RPATH ON)

# pybind11 is the copy among torch's headers. There is no run path: torch is imported first, and the
# extension binds to the libraries that it has loaded.
target_include_directories(_native SYSTEM PRIVATE "${TORCH_ROOT}/include" "${PYTHON_INCLUDE}")
target_link_directories(_native PRIVATE "${TORCH_ROOT}/lib")
target_link_libraries(_native PRIVATE c10 torch_cpu rt Threads::Threads ${CMAKE_DL_LIBS})
