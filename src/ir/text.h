#pragma once

#include "ir/graph.h"

namespace hotpass {

/// The text form of docs/ir.md, with the symbols that it needs.
std::string to_string(const Graph& graph);
std::string to_string(const Module& module);

/// The lines that declare the symbols in these expressions.
std::string declare_symbols(const Shape& expressions);
std::string string_literal(std::string_view text);

/// Reads and verifies a module. Bad text gets an `Error` that gives its line.
Module parse_module(std::string_view text);

} // namespace hotpass
