#include "program/adapter_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <regex>

#include "base/error.h"
#include "base/file.h"
#include "checkpoint/formats.h"
#include "program/adapters.h"

namespace lanner {
namespace {

constexpr std::string_view kWrapper = "base_model.model.";
constexpr std::string_view kShrink = ".lora_A.weight";
constexpr std::string_view kExpand = ".lora_B.weight";
// Matching recurses on each character.
constexpr size_t kLongestName = 512;

bool is_set(const Json& value) {
  if (value.is_array()) return !value.as_array().empty();
  if (value.is_object()) return !value.as_object().empty();
  return !value.is_null() && value != Json(false) && value != Json("none");
}

void require_plain_lora(const Json& config) {
  if (const auto type = config.require<std::string>("peft_type"); type != "LORA") {
    fail(ErrorKind::kUnsupported, "peft_type {} is not supported; Lanner has LORA", type);
  }
  for (const char* key : {"use_dora", "use_qalora", "modules_to_save", "bias", "lora_bias",
                          "layer_replication", "trainable_token_indices", "target_parameters",
                          "alora_invocation_tokens", "arrow_config", "kasa_config", "use_bdlora"}) {
    if (!is_set(config[key])) continue;
    fail(ErrorKind::kUnsupported, "{} {} is not supported; merge the adapter into its model instead", key,
         config[key].dump());
  }
  const Json& start = config["init_lora_weights"];
  // PiSSA, OLoRA, LoftQ and their like rewrite the base, and PEFT keeps adding more.
  constexpr std::array kSparingTheBase{"gaussian", "eva", "orthogonal", "mica", "nora"};
  if (start.is_string() && std::ranges::count(kSparingTheBase, start.as_string()) == 0) {
    fail(ErrorKind::kUnsupported,
         "init_lora_weights {} is not known to leave the base model as it is; have PEFT convert the adapter "
         "to plain LoRA",
         start.dump());
  }
}

// Each module's scale, as PEFT works it out.
class Scales {
 public:
  explicit Scales(const Json& config)
      : alpha_(config.get<double>("lora_alpha").value_or(8)),
        is_rank_stabilized_(config.get<bool>("use_rslora").value_or(false)) {
    if (!is_set(config["alpha_pattern"])) return;
    for (const auto& [key, alpha] : config["alpha_pattern"].as_object()) {
      try {
        if (key.size() > kLongestName) throw std::regex_error(std::regex_constants::error_complexity);
        patterns_.emplace_back(std::regex("(.*\\.)?(" + key + ")"), alpha.as_double());
      } catch (const std::regex_error& error) {
        fail(ErrorKind::kBadFile, "alpha_pattern's key '{}' cannot be used: {}", key, error.what());
      }
    }
  }

  float of(const std::string& module, int rank) const {
    const auto found = std::ranges::find_if(
        patterns_, [&](const auto& pattern) { return std::regex_match(module, pattern.first); });
    return static_cast<float>((found == patterns_.end() ? alpha_ : found->second) /
                              (is_rank_stabilized_ ? std::sqrt(rank) : rank));
  }

 private:
  double alpha_;
  bool is_rank_stabilized_;
  std::vector<std::pair<std::regex, double>> patterns_;
};

std::filesystem::path find_weights(const std::filesystem::path& folder) {
  for (const char* name : {"adapter_model.safetensors", "adapter_model.bin"}) {
    if (std::error_code error; exists(folder / name, error)) return folder / name;
  }
  fail(ErrorKind::kNotFound, "{} has neither adapter_model.safetensors nor adapter_model.bin",
       folder.string());
}

AdaptedModule inspect_pair(const Checkpoint& tensors, const std::string& module) {
  AdaptedModule pair{module + std::string(kShrink), module + std::string(kExpand)};
  const auto shape_of = [&](const std::string& name) {
    const StoredTensor* tensor = tensors.find(name);
    if (tensor == nullptr) fail(ErrorKind::kBadFile, "it lacks the tensor {}", name);
    with_context(name, [&] { floating_type(tensor->type); });
    return tensor->shape;
  };
  const std::vector<int64_t> shrink = shape_of(pair.shrink);
  const std::vector<int64_t> expand = shape_of(pair.expand);
  if (shrink.size() != 2 || expand.size() != 2 || shrink[0] != expand[1] || !std::in_range<int>(shrink[1]) ||
      !std::in_range<int>(expand[0])) {
    fail(ErrorKind::kBadFile, "{}: lora_A of the shape {} does not go with lora_B of {}", module, shrink,
         expand);
  }
  if (shrink[0] < 1 || shrink[0] > kMaxAdapterRank) {
    fail(ErrorKind::kUnsupported, "{} has the rank {}; Lanner takes 1 to {}", module, shrink[0],
         kMaxAdapterRank);
  }
  pair.rank = static_cast<int>(shrink[0]);
  pair.inputs = static_cast<int>(shrink[1]);
  pair.outputs = static_cast<int>(expand[0]);
  return pair;
}

}  // namespace

std::optional<std::string> name_within_decoder(const std::string& module) {
  static constexpr std::array<std::string_view, 3> kWrappers{"base_model.", "model.", "language_model."};
  std::string_view rest = module;
  while (!rest.starts_with("layers.")) {
    const auto* wrapper = std::ranges::find_if(kWrappers, [&](auto name) { return rest.starts_with(name); });
    if (wrapper == kWrappers.end()) return std::nullopt;
    rest.remove_prefix(wrapper->size());
  }
  return std::string(rest);
}

AdapterFiles::AdapterFiles(const std::filesystem::path& folder)
    : config_path_(folder / "adapter_config.json") {
  const Json config = read_json_file(config_path_);
  const Scales scales = with_context(config_path_.string(), [&] {
    require_plain_lora(config);
    return Scales(config);
  });
  weights_path_ = find_weights(folder);
  tensors_ = Checkpoint::of_file(weights_path_);
  with_context(weights_path_.string(), [&] {
    if (tensors_->tensors().empty()) fail(ErrorKind::kBadFile, "it holds no tensors");
    for (const auto& [name, tensor] : tensors_->tensors()) {
      const bool is_lora =
          (name.ends_with(kShrink) || name.ends_with(kExpand)) && name.size() <= kLongestName;
      const std::string module = name.substr(0, name.size() - kShrink.size());
      const std::optional<std::string> key = is_lora ? name_within_decoder(module) : std::nullopt;
      if (!key) {
        fail(ErrorKind::kUnsupported,
             "{} is not supported: Lanner adapts the linear modules of the language model's layers. Merge "
             "the adapter into its model instead",
             name);
      }
      AdaptedModule pair = inspect_pair(*tensors_, module);
      pair.scale = scales.of(module.substr(module.starts_with(kWrapper) ? kWrapper.size() : 0), pair.rank);
      const AdaptedModule& known = modules_.try_emplace(*key, pair).first->second;
      if (known.shrink != pair.shrink)
        fail(ErrorKind::kBadFile, "{} and {} adapt one module", known.shrink, pair.shrink);
    }
  });
}

std::vector<float> AdapterFiles::read(const std::string& tensor) const {
  const StoredTensor& stored = *tensors_->find(tensor);
  std::vector<float> values(count_elements(stored.shape));
  tensors_->read_view(tensor, stored, DType::kFloat32, values.data());
  return values;
}

}  // namespace lanner
