#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/prefix_router.h"

namespace lanner {

// Refuses a `dp` that is out of range, or that `devices` has too few GPUs for.
void check_replica_count(const EngineConfig& config);

std::vector<OpenWorkers> open_replicas(DType dtype, EngineConfig config);
// Leaves each replica its share of its devices' free memory. Returns whether any device has more than one.
bool share_memory(std::vector<OpenWorkers>& replicas);

// Loads `config.dp` copies of the model, side by side. Those on one device share its memory evenly.
std::vector<LoadedWorkers> start_replicas(const WorkerModel& model, const EngineConfig& config);

// What replicas offer together, though their devices may differ.
struct ReplicaTotals {
  explicit ReplicaTotals(const std::vector<LoadedWorkers>& replicas);

  std::string device;
  int session_len;  // the least
  int max_patches;  // likewise
  int max_sequences = 0;
  int64_t cache_tokens = 0;
};

// Several engines behind the interface of one. Once any has failed, so has the whole: it takes no more
// requests, though the other engines finish theirs.
class Replicas {
 public:
  Replicas(std::vector<LoadedWorkers> loaded, const EngineConfig& config);
  ~Replicas() { stop(); }
  Replicas(const Replicas&) = delete;
  Replicas& operator=(const Replicas&) = delete;

  RequestId submit(Request request, EventSink sink);
  void cancel(RequestId request);
  void load_adapter(const Adapter& adapter, const std::filesystem::path& folder);
  void stop();

  int capacity() const;
  int unfinished() const;
  EngineStats stats() const;
  std::optional<Error> failure() const;

 private:
  uint16_t choose(const PrefixKeys& prompt);

  const int page_tokens_;
  const bool routes_by_prefix_;
  const bool is_on_gpu_;
  std::mutex mutex_;  // guards the router, and lets each choice see the load of the one before
  PrefixRouter router_;
  std::vector<std::unique_ptr<Engine>> engines_;
};

}  // namespace lanner
