// A loader's statistics as its user reads them, in either language.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ringloader/pipeline/history.hpp"

namespace ringloader::engine {

/// Totals since the loader was made. docs/reference.md explains each under its name.
struct Figures {
  struct Slow {
    double seconds;
    std::string keys;  ///< As they are printed. It is empty for a stream.
  };

  struct BadSample {
    std::string key;
    std::string error;
  };

  std::uint64_t batches = 0;
  std::uint64_t bytes = 0;
  std::uint64_t epochs = 0;
  double wait_seconds = 0;
  double device_busy_seconds = 0;
  double compute_seconds = 0;
  double start_seconds = 0;
  double first_start_seconds = 0;
  double fetch_seconds = 0;
  double collate_seconds = 0;
  double send_seconds = 0;
  double idle_seconds = 0;
  double sampler_seconds = 0;
  double cpu_seconds = 0;
  double starved_seconds = 0;
  std::vector<std::uint64_t> worker_batches;
  std::vector<double> first_fetch_seconds;
  std::vector<Slow> slowest;
  std::vector<Slow> slowest_samples;
  std::uint64_t restarts = 0;
  std::uint64_t prefetch_hits = 0;
  std::uint64_t prefetch_misses = 0;
  std::string pin_route;  ///< It is empty where nothing is pinned.
  std::uint64_t ring_bytes = 0;
  std::uint64_t ring_bytes_in_use = 0;
  bool has_workers = true;

  // The front end fills in the rest.
  std::vector<BadSample> bad_samples;
  std::size_t cores = 1;
  bool is_stream = false;
  bool persistent_workers = false;
  bool times_samples = false;  ///< Samples are loaded, and timed, one by one.

  double work_seconds() const { return fetch_seconds + collate_seconds + send_seconds; }
};

/// The keys of a request as text or, with a place, the one key there.
using NameKeys = std::function<std::string(const Request&, std::optional<std::uint32_t> place)>;

Figures figures_of(const Stats& stats, const NameKeys& name);

/// A row that has no name continues the one above it.
struct TableRow {
  std::string name;
  std::string value;
};

std::vector<TableRow> table_of(const Figures& figures);
std::string to_text(const std::vector<TableRow>& table);
/// Such as "10.13 MiB".
std::string format_size(double bytes);

}  // namespace ringloader::engine
