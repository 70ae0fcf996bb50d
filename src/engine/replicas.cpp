#include "engine/replicas.h"

#include <unistd.h>

#include <algorithm>
#include <future>
#include <limits>
#include <map>
#include <set>

#include "base/error.h"
#include "base/system.h"
#include "engine/settings.h"

namespace lanner {
namespace {

constexpr int kMaxReplicas = 64;
// A cached prefix is worth joining a batch with this many more sequences.
constexpr double kMaxImbalance = 4;
constexpr int64_t kMaxPrefixEntries = 1 << 20;
// More than the caches hold, since entries displace each other at random.
constexpr int kPrefixEntriesPerPage = 8;

std::string name_of(size_t replica) { return fmt::format("replica {}", replica); }

size_t count_prefix_entries(const std::vector<LoadedWorkers>& replicas) {
  int64_t pages = 0;
  for (const LoadedWorkers& replica : replicas)
    pages += std::min(replica.plan.pages, replica.plan.idle.pages);
  return std::min(pages * kPrefixEntriesPerPage, kMaxPrefixEntries);
}

// A key for each page of a sequence that the prefix cache could hold.
class RoutingKeys {
 public:
  RoutingKeys(const Request& request, int page_tokens) : page_tokens_(page_tokens) {
    keys_.add(request.cache_salt);
    if (request.adapter) add_digest(request.adapter->digest);
    auto piece = request.pieces.begin();
    for (int at = 0; at < std::ssize(request.prompt); ++at) {
      for (; piece != request.pieces.end() && piece->first_token <= at; ++piece) add_digest(piece->digest);
      append(request.prompt[at]);
    }
  }

  // True if it fills a page.
  bool append(TokenId token) {
    page_.push_back(token);
    if (std::ssize(page_) < page_tokens_) return false;
    keys_.add({reinterpret_cast<const char*>(page_.data()), page_.size() * sizeof(TokenId)});
    keys_.mark();
    page_.clear();
    return true;
  }

  const PrefixKeys& keys() const { return keys_; }

 private:
  void add_digest(const Digest& digest) {
    keys_.add({reinterpret_cast<const char*>(digest.data()), digest.size()});
  }

  int page_tokens_;
  std::vector<TokenId> page_;
  PrefixKeys keys_;
};

void add(EngineStats& sum, const EngineStats& more) {
  sum.running += more.running;
  sum.waiting += more.waiting;
  using S = EngineStats;
  for (const auto count :
       {&S::total_pages, &S::pages_in_use, &S::peak_pages_in_use, &S::preemptions, &S::peak_memory_bytes,
        &S::drafts, &S::draft_tokens, &S::accepted_draft_tokens, &S::step_tokens, &S::total_window_pages,
        &S::window_pages_in_use, &S::total_states, &S::states_in_use}) {
    sum.*count += more.*count;
  }
  const auto add_each = [](auto& sums, const auto& others) {
    std::ranges::transform(sums, others, sums.begin(), std::plus());
  };
  add_each(sum.steps_by_tokens, more.steps_by_tokens);
  add_each(sum.accepted_by_position, more.accepted_by_position);
}

}  // namespace

void check_replica_count(const EngineConfig& config) {
  if (config.dp < 1 || config.dp > kMaxReplicas)
    fail(ErrorKind::kInvalidArgument, "--dp must be from 1 to {}, not {}", kMaxReplicas, config.dp);
  if (!config.devices.empty() && std::ssize(config.devices) < int64_t{config.dp} * config.tp) {
    fail(ErrorKind::kInvalidArgument,
         "--devices names {} of the {} GPUs that --dp and --tp ask for; replicas may share one, if it is "
         "named for each",
         config.devices.size(), config.dp * config.tp);
  }
}

bool share_memory(std::vector<OpenWorkers>& replicas) {
  struct Device {
    int64_t free_bytes = std::numeric_limits<int64_t>::max();
    std::set<const OpenWorkers*> users;
  };
  std::map<std::string, Device> devices;
  for (const OpenWorkers& replica : replicas) {
    for (const DeviceInfo& info : replica.devices) {
      Device& device = devices[info.id];
      device.free_bytes = std::min(device.free_bytes, info.free_bytes);
      device.users.insert(&replica);
    }
  }
  for (OpenWorkers& replica : replicas) {
    for (DeviceInfo& info : replica.devices)
      info.free_bytes = devices[info.id].free_bytes / std::ssize(devices[info.id].users);
  }
  return std::ranges::any_of(devices, [](const auto& device) { return device.second.users.size() > 1; });
}

std::vector<OpenWorkers> open_replicas(DType dtype, EngineConfig config) {
  check_replica_count(config);
  std::vector<OpenWorkers> open;
  if (config.dp == 1) {
    open.push_back(open_workers(dtype, config));
    return open;
  }
  for (int replica = 0; replica < config.dp; ++replica) {
    open.push_back(
        with_context(name_of(replica), [&] { return open_workers(dtype, replica_config(config, replica)); }));
    // A missing GPU must not put a later replica on the CPU.
    config.device = open.front().devices.front().is_gpu ? "cuda" : "cpu";
  }
  return open;
}

std::vector<LoadedWorkers> start_replicas(const WorkerModel& model, const EngineConfig& config) {
  check_replica_count(config);
  std::vector<LoadedWorkers> loaded;
  if (config.dp == 1) {
    loaded.push_back(start_workers(model, config));
    return loaded;
  }
  std::vector<OpenWorkers> open = open_replicas(model.dtype, config);
  const bool is_shared = share_memory(open);
  std::vector<std::future<LoadedWorkers>> loading;
  loading.reserve(config.dp);
  for (int replica = 0; replica < config.dp; ++replica) {
    loading.push_back(std::async(std::launch::async, [&, replica] {
      return load_workers(std::move(open[replica]), model, config, replica);
    }));
  }
  for (int replica = 0; replica < config.dp; ++replica) {
    const std::string subject =
        name_of(replica) +
        (is_shared ? fmt::format(", with its share of the memory (--dp {})", config.dp) : "");
    LoadedWorkers& own = loaded.emplace_back(with_context(subject, [&] { return loading[replica].get(); }));
    // What a shared device has lost says nothing about one replica.
    const MemoryNeeds& needs = own.plan.needs;
    if (is_shared)
      own.device_bytes = needs.weight_bytes + needs.workspace_bytes + own.plan.cache_bytes(needs);
  }
  return loaded;
}

ReplicaTotals::ReplicaTotals(const std::vector<LoadedWorkers>& replicas)
    : device(replicas.front().describe()),
      session_len(replicas.front().plan.limits.session_len),
      max_patches(replicas.front().plan.limits.max_patches) {
  if (replicas.size() > 1) device = fmt::format("{} replicas, the first on {}", replicas.size(), device);
  for (const LoadedWorkers& replica : replicas) {
    const StepLimits& limits = replica.plan.limits;
    session_len = std::min(session_len, limits.session_len);
    max_patches = std::min(max_patches, limits.max_patches);
    max_sequences += limits.max_sequences;
    cache_tokens += int64_t{replica.plan.pages} * limits.page_tokens;
  }
}

Replicas::Replicas(std::vector<LoadedWorkers> loaded, const EngineConfig& config)
    : page_tokens_(loaded.front().plan.limits.page_tokens),
      routes_by_prefix_(loaded.size() > 1 && config.enable_prefix_caching),
      is_on_gpu_(loaded.front().devices.front().is_gpu),
      router_(routes_by_prefix_ ? count_prefix_entries(loaded) : 0, kMaxImbalance) {
  for (int replica = 0; replica < std::ssize(loaded); ++replica)
    engines_.push_back(std::make_unique<Engine>(std::move(loaded[replica]), replica_config(config, replica)));
}

// When all are full, the first is left to refuse the request.
uint16_t Replicas::choose(const PrefixKeys& prompt) {
  std::vector<PrefixRouter::Candidate> candidates;
  for (size_t replica = 0; replica < engines_.size(); ++replica) {
    if (const int load = engines_[replica]->unfinished(); load < engines_[replica]->capacity())
      candidates.push_back({static_cast<uint16_t>(replica + 1), static_cast<double>(load)});
  }
  return candidates.empty() ? 0 : candidates[router_.choose(prompt, candidates).index].id - 1;
}

// A request's id is its engine's id for it, with the replica as the lowest digit.
RequestId Replicas::submit(Request request, EventSink sink) {
  if (engines_.size() == 1) return engines_.front()->submit(std::move(request), std::move(sink));
  if (const auto failed = failure()) throw Error(ErrorKind::kUnavailable, failed->what());
  std::optional<RoutingKeys> pages;
  if (routes_by_prefix_) pages.emplace(request, page_tokens_);
  const std::lock_guard lock(mutex_);
  const uint16_t replica = choose(pages ? pages->keys() : PrefixKeys());
  const auto public_id = [replica, count = engines_.size()](RequestId own) { return own * count + replica; };
  auto listen = [this, replica, public_id, pages = std::move(pages),
                 sink = std::move(sink)](Event event) mutable {
    if (pages && event.token && pages->append(event.token->chosen.token)) {
      const std::lock_guard remembering(mutex_);
      router_.remember(pages->keys().keys().back(), replica + 1, false);
    }
    event.request = public_id(event.request);
    return sink(std::move(event));
  };
  return public_id(engines_[replica]->submit(std::move(request), std::move(listen)));
}

void Replicas::cancel(RequestId request) {
  engines_[request % engines_.size()]->cancel(request / engines_.size());
}

void Replicas::load_adapter(const Adapter& adapter, const std::filesystem::path& folder) {
  for (const auto& engine : engines_) engine->load_adapter(adapter, folder);
}

void Replicas::stop() {
  for (const auto& engine : engines_) engine->stop();
}

int Replicas::capacity() const {
  int64_t sum = 0;
  for (const auto& engine : engines_) sum += engine->capacity();
  return static_cast<int>(std::min<int64_t>(sum, std::numeric_limits<int>::max()));
}

int Replicas::unfinished() const {
  int sum = 0;
  for (const auto& engine : engines_) sum += engine->unfinished();
  return sum;
}

EngineStats Replicas::stats() const {
  EngineStats sum = engines_.front()->stats();
  for (size_t replica = 1; replica < engines_.size(); ++replica) {
    add(sum, engines_[replica]->stats());
    if (!is_on_gpu_) sum.peak_memory_bytes -= peak_resident_bytes(getpid());  // which each has counted
  }
  return sum;
}

std::optional<Error> Replicas::failure() const {
  for (size_t replica = 0; replica < engines_.size(); ++replica) {
    std::optional<Error> failed = engines_[replica]->failure();
    if (!failed) continue;
    if (engines_.size() == 1) return failed;
    return Error(failed->kind(), fmt::format("{}: {}", name_of(replica), failed->what()));
  }
  return std::nullopt;
}

}  // namespace lanner
