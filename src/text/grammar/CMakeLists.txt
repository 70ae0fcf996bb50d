include(${PROJECT_SOURCE_DIR}/cmake/Xgrammar.cmake)
# xgrammar calls these, so they are part of its library.
target_sources(xgrammar PRIVATE xgrammar_messages.cpp)
set_source_files_properties(xgrammar_messages.cpp PROPERTIES
  INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/src")

# What the compiler's process runs, and what both sides share.
lanner_layer(grammar_rules
  SOURCES messages.cpp pattern.cpp schema.cpp schema_merge.cpp schema_numbers.cpp structural_tag.cpp
          vocabulary.cpp
  USES tokenizer
  LIBRARIES xgrammar)
add_executable(lanner-grammar-compiler compiler_main.cpp)
target_link_libraries(lanner-grammar-compiler PRIVATE lanner_grammar_rules xgrammar)
if(LANNER_SANITIZE)
  target_compile_definitions(lanner-grammar-compiler PRIVATE LANNER_ADDRESS_SANITIZER)
endif()

lanner_layer(grammar
  SOURCES compiler_process.cpp grammar_filter.cpp response_formats.cpp
  USES grammar_rules
  LIBRARIES xgrammar)
add_dependencies(lanner_grammar lanner-grammar-compiler)
