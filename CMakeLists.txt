cmake_minimum_required(VERSION 3.18)
project(jaxnets LANGUAGES NONE)

option(JAXNETS_SANITIZE "Build for AddressSanitizer, to be run on this machine" OFF)

# The package works without its library; `jaxnets info` prints the note left in its place.
macro(skip_native reason)
  message(WARNING "Skipping the native kernels: ${reason}")
  file(WRITE "${CMAKE_BINARY_DIR}/native_skipped.txt" "${reason}")
  install(FILES "${CMAKE_BINARY_DIR}/native_skipped.txt" DESTINATION jaxnets_kernels)
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # look again next time
  skip_native("no working C++ compiler was found")
endif()
enable_language(CXX)
if(MSVC OR WIN32 OR NOT "cxx_std_17" IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  skip_native("they need GCC or Clang with C++17, on Linux or macOS")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# No -ffast-math, which breaks NaN and infinity, and no -march=native: a wheel must run elsewhere.
add_compile_options(-ffp-contract=fast -fno-math-errno -Wall -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_compile_options(-Wno-uninitialized -Wno-maybe-uninitialized)  # raised by its AVX-512 header
endif()
if(JAXNETS_SANITIZE)
  # Below -O2, GCC needs the last flag to fuse multiply-adds, on which exp's accuracy relies.
  add_compile_options(-fsanitize=address -O1 -g1 -fexpensive-optimizations)
  # Checking each access in a call, not inline, halves the time to compile.
  add_compile_options(--param=asan-instrumentation-with-call-threshold=0)
  add_link_options(-fsanitize=address)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)

add_library(native MODULE kernels/csrc/call.cc kernels/csrc/convolution_chain.cc
                          kernels/csrc/direct.cc kernels/csrc/ffi.cc kernels/csrc/isa.cc
                          kernels/csrc/ngrams.cc)
find_package(Threads REQUIRED)
target_link_libraries(native PRIVATE Threads::Threads)
target_include_directories(native SYSTEM PRIVATE "${jaxlib}/include")
set_target_properties(native PROPERTIES OUTPUT_NAME jaxnets_native SUFFIX .so)

function(add_instruction_set name)
  add_library(${name} OBJECT kernels/csrc/kernels.cc)
  target_compile_definitions(${name} PRIVATE JAXNETS_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(native PRIVATE $<TARGET_OBJECTS:${name}>)
  set_property(SOURCE kernels/csrc/isa.cc APPEND PROPERTY COMPILE_DEFINITIONS JAXNETS_${name})
endfunction()

add_instruction_set(baseline)
include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)
set(bfloat16_only -DJAXNETS_BFLOAT16_ONLY -Wno-unused-function)
check_cxx_symbol_exists(__x86_64__ "" JAXNETS_X86)
if(JAXNETS_X86)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  check_cxx_compiler_flag(-mavxvnni KNOWS_AVXVNNI)
  if(KNOWS_AVXVNNI)
    add_instruction_set(avxvnni -mavx2 -mfma -mf16c -mavxvnni -DJAXNETS_INT8_ONLY)
  endif()
elseif(CMAKE_SYSTEM_NAME STREQUAL Linux AND CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  # On a Mac the baseline has the dot product already.
  add_instruction_set(neondot -march=armv8.2-a+dotprod -DJAXNETS_INT8_ONLY)
  check_cxx_compiler_flag(-march=armv8.2-a+bf16 KNOWS_NEON_BF16)
  if(KNOWS_NEON_BF16)
    add_instruction_set(neonbf16 -march=armv8.2-a+bf16 ${bfloat16_only})
  endif()
endif()
if(JAXNETS_SANITIZE)
  include(CheckCXXSourceRuns)
  check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx512bw\"); }" HAS_AVX512)
  # The dot product of bfloat16 in portable code, with AVX-512's tiles.
  add_instruction_set(pairs -DJAXNETS_LANES=16 ${bfloat16_only})
endif()
if(JAXNETS_SANITIZE AND NOT HAS_AVX512)
  # Portable code with AVX-512's 16 lanes, so that its bounds are checked on any machine.
  add_instruction_set(wide -DJAXNETS_LANES=16)
elseif(JAXNETS_X86)
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512vnni ${avx512} -mavx512vnni -DJAXNETS_INT8_ONLY)
  check_cxx_compiler_flag(-mavx512bf16 KNOWS_AVX512_BF16)
  if(KNOWS_AVX512_BF16)
    add_instruction_set(avx512bf16 ${avx512} -mavx512bf16 ${bfloat16_only})
  endif()
endif()

install(TARGETS native LIBRARY DESTINATION jaxnets_kernels)
