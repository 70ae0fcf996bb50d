#include "engine/settings.h"

#include <algorithm>

#include "base/check_range.h"
#include "base/error.h"
#include "base/math.h"
#include "base/system.h"
#include "engine/feature_store.h"
#include "program/rank.h"

namespace lanner {
namespace {

// Prompt scoring takes a row of logits for each token, so it needs some rows even with a batch of one.
constexpr int kMinSampleRows = 128;
// Keeps the offsets of a pass's pixels within 32 bits.
constexpr int64_t kMaxPatches = 1 << 19;
constexpr int kPatchesPerStepToken = 4;

void validate(const SpeculativeConfig& config) {
  check_range("--speculative-num-draft-tokens", config.num_draft_tokens, 1, kMaxGuessRows);
  const std::string& algorithm = config.algorithm;
  const bool is_own = algorithm == "ngram" || uses_multi_token_head(config);
  if (!algorithm.empty() && !is_own && algorithm != "draft_model" && algorithm != "eagle3") {
    fail(ErrorKind::kUnsupported,
         "--speculative-algorithm {} is not supported; Lanner has ngram, draft_model, eagle3 and mtp",
         algorithm);
  }
  if (!algorithm.empty() && is_own != config.draft_model.empty()) {
    fail(ErrorKind::kInvalidArgument, "--speculative-algorithm {} {} --speculative-draft-model", algorithm,
         is_own ? "takes no" : "needs");
  }
}

}  // namespace

bool uses_multi_token_head(const SpeculativeConfig& config) {
  // The others are LMDeploy's and vLLM's, which name the family too.
  return config.algorithm == "mtp" || config.algorithm.ends_with("_mtp");
}

void validate(const EngineConfig& config) {
  validate(config.speculative);
  parse_cache_format(config.quant_policy);
  check_range("--session-len", config.session_len, 2, kMaxCacheTokens);
  check_range("--max-batch-size", config.max_batch_size, 1, 8192);
  check_range("--max-prefill-token-num", config.max_prefill_token_num, 1, 1 << 17);
  check_range("--cache-block-seq-len", config.cache_block_seq_len, 32, 4096);
  check_range("--max-cache-tokens", config.max_cache_tokens, config.cache_block_seq_len, kMaxCacheTokens);
  check_range("--tp", config.tp, 1, kMaxRanks);
  for (const int gpu : config.devices) check_range("--devices", gpu, 0, 1023);
  if (!config.devices.empty() && std::ssize(config.devices) < config.tp) {
    fail(ErrorKind::kInvalidArgument,
         "--devices names {} of the {} GPUs that --tp asks for; ranks may share one, if it is named for each",
         config.devices.size(), config.tp);
  }
  check_range("--threads", config.threads, 0, 1024);
  check_range("the limit on waiting requests", config.max_waiting_requests, 0, 1 << 30);
  const auto require = [](bool holds, std::string_view rule, const auto& value) {
    if (!holds) fail(ErrorKind::kInvalidArgument, "{}, not {}", rule, value);
  };
  require(config.cache_block_seq_len % 32 == 0, "--cache-block-seq-len must be a multiple of 32",
          config.cache_block_seq_len);
  require(config.cache_max_entry_count > 0 && config.cache_max_entry_count < 1,
          "--cache-max-entry-count is a share of the free memory and must lie between 0 and 1",
          config.cache_max_entry_count);
  require(config.stall_timeout_s > 0, "--stall-timeout must be above 0", config.stall_timeout_s);
  require(config.rope_scaling_factor >= 0, "--rope-scaling-factor must be 0 or more",
          config.rope_scaling_factor);
  require(config.device == "auto" || config.device == "cpu" || config.device == "cuda",
          "--device must be auto, cpu or cuda", config.device);
  require(config.load_format == "auto" || config.load_format == "dummy",
          "--load-format must be auto or dummy", config.load_format);
}

EngineConfig replica_config(const EngineConfig& config, int replica) {
  if (config.dp == 1) return config;
  EngineConfig own = config;
  own.dp = 1;
  own.devices.clear();
  for (int place = replica * config.tp; place < (replica + 1) * config.tp; ++place)
    own.devices.push_back(config.devices.empty() ? place : config.devices.at(place));
  const int threads = config.threads > 0 ? config.threads : usable_cpus();
  own.threads = std::max(1, Rank{replica, config.dp}.share_of(threads).size());
  own.max_waiting_requests = ceil_div(config.max_waiting_requests, config.dp);
  return own;
}

StepLimits choose_limits(const EngineConfig& config, const DeviceInfo& device, int max_positions) {
  const int step_tokens = config.max_prefill_token_num.value_or(device.max_step_tokens);
  const int sequences = config.max_batch_size.value_or(std::min(device.max_sequences, step_tokens));
  const int tokens = std::max(step_tokens, sequences);
  return {.max_sequences = sequences,
          .max_tokens = tokens,
          .max_samples = std::clamp(kMinSampleRows, sequences, tokens),
          .session_len = config.session_len.value_or(std::min(max_positions, kMaxCacheTokens)),
          .page_tokens = config.cache_block_seq_len,
          .guess_rows = config.speculative.is_on() ? kMaxGuessRows : 0};
}

StepLimits with_room_for_images(StepLimits limits, const Program& program) {
  if (!program.vision) return limits;
  const VisionProgram& vision = *program.vision;
  const int per_cell = vision.geometry.patches_per_cell();
  const int64_t largest = std::min<int64_t>(vision.largest_piece, int64_t{limits.session_len} * per_cell + 1);
  int64_t most_patches = kMaxPatches;
  if (sees_spans(program)) {
    const auto span = static_cast<int>(std::min(largest, kMaxPatches) / per_cell);
    limits.max_tokens = std::max(limits.max_tokens, span + limits.max_sequences);
    limits.max_samples = std::max(limits.max_samples, span);  // for a prompt that is scored
    // A request's options may ask for a larger piece, and only a pass's size bounds that.
    const int most_span = limits.max_tokens - limits.max_sequences;
    most_patches = std::min(most_patches, int64_t{most_span + 1} * per_cell - 1);
  }
  limits.max_patches = static_cast<int>(
      std::min(std::max<int64_t>(largest, kPatchesPerStepToken * limits.max_tokens), most_patches));
  // A pass and a step's tokens can be held at once; what is left over remembers recent images.
  limits.feature_rows = round_up(limits.max_patches / per_cell + 2 * limits.max_tokens, kFeatureBlockRows);
  return limits;
}

}  // namespace lanner
