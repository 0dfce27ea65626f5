#include "ringloader/supervisor/incident.hpp"

#include <sstream>

namespace ringloader::engine {
namespace {

std::string name_of(const Incident& incident) {
  return "worker " + std::to_string(incident.index) + " (pid " +
         std::to_string(incident.worker->id()) + ")";
}

std::string activity(const Incident& incident, const std::string& samples) {
  if (!incident.worker->joined()) return "starting";
  if (!incident.loading) return "not loading a batch";
  return samples.empty() ? "loading a batch" : "loading samples " + samples;
}

}  // namespace

std::string describe_death(const Incident& incident, int exit_code, const std::string& samples) {
  std::string text = "DataLoader " + name_of(incident) + " exited unexpectedly: it " +
                     ipc::describe_exit(exit_code) + ". It was " + activity(incident, samples) +
                     ".";
  if (incident.batch_keeps_killing) {
    text += " This batch has now killed " + std::to_string(kMaxDeathsPerBatch) +
            " workers, so it is not tried again.";
  }
  return text;
}

std::string describe_timeout(const Incident& incident, double seconds, const std::string& samples) {
  std::ostringstream text;
  text << seconds;
  return "DataLoader timed out after " + text.str() + " seconds, waiting for " + name_of(incident) +
         ", which is " + activity(incident, samples) + ".";
}

}  // namespace ringloader::engine
