#pragma once

#include <iosfwd>
#include <string>

#include "ringloader/diagnosis/figures.hpp"

namespace ringloader {

/// The figures of Python's `Stats`, under the same names, and what they say about the loader.
struct LoaderStats : engine::Figures {
  std::string verdict;
};

/// Prints a table of the figures, and the verdict.
std::ostream& operator<<(std::ostream& stream, const LoaderStats& stats);

}  // namespace ringloader
