// Drives a Pipeline for the Python tests. Usage: probe-pipeline MODEL ENGINE_CONFIG_JSON
// Each line of input is an array of requests, which are submitted together; each line of output has their
// responses and the engine's figures. A request with "encode" only gets its prompt's ids, as token_ids. If
// the first has "infer", all go through Pipeline::infer with its settings. A failure to start is one line on
// standard error.
#include <iostream>
#include <latch>

#include "lanner/pipeline.h"

namespace lanner {
namespace {

template <typename T>
void read(const Json& from, const char* key, T& field) {
  field = from.get<T>(key).value_or(field);
}

template <typename T>
void read(const Json& from, const char* key, std::optional<T>& field) {
  if (from.contains(key)) field = from.get<T>(key);
}

template <typename T>
void read(const Json& from, const char* key, std::vector<T>& field) {
  if (from[key].is_null()) return;
  for (const Json& item : from[key].as_array())
    field.push_back(Json(Json::Object{{key, item}}).require<T>(key));
}

#define READ(field) read(json, #field, config.field)

ImageLimits image_limits(const Json& json) {
  ImageLimits config;
  READ(max_image_pixels), READ(max_images), READ(memory_bytes);
  return config;
}

EngineConfig engine_config(const Json& json) {
  EngineConfig config{.hf_overrides = json["hf_overrides"]};
  READ(device), READ(dtype), READ(load_format), READ(session_len), READ(max_batch_size);
  READ(max_prefill_token_num), READ(cache_max_entry_count), READ(max_cache_tokens), READ(cache_block_seq_len);
  READ(enable_prefix_caching), READ(eager_mode), READ(deterministic), READ(rope_scaling_factor),
      READ(threads);
  READ(model_format), READ(quant_policy), READ(max_waiting_requests), READ(stall_timeout_s);
  READ(language_model_only), READ(grammar_timeout_s), READ(max_stop_strings), READ(max_stop_string_bytes);
  read(json, "speculative_algorithm", config.speculative.algorithm);
  read(json, "speculative_draft_model", config.speculative.draft_model);
  read(json, "speculative_num_draft_tokens", config.speculative.num_draft_tokens);
  READ(task), READ(dp);
  if (json.contains("adapters")) {
    for (const auto& [name, path] : json["adapters"].as_object())
      config.adapters.push_back({name, path.as_string()});
  }
  config.image_limits = image_limits(json);
  config.tp = json.get<int>("tp").value_or(1);
  // One GPU is enough to test on.
  config.devices.assign(size_t{1} * config.tp * config.dp, 0);
  return config;
}

GenerationConfig generation_config(const Json& json) {
  GenerationConfig config{.response_format = json["response_format"]};
  READ(max_new_tokens), READ(min_new_tokens), READ(do_sample), READ(temperature), READ(top_k), READ(top_p);
  READ(min_p), READ(repetition_penalty), READ(presence_penalty), READ(frequency_penalty), READ(random_seed);
  READ(ignore_eos), READ(stop_words), READ(stop_token_ids), READ(bad_words), READ(bad_token_ids);
  READ(repetition_ngram_size), READ(repetition_ngram_threshold), READ(skip_special_tokens);
  READ(include_stop_str_in_output), READ(logprobs), READ(prompt_logprobs), READ(cache_salt);
  READ(adapter_name), READ(embed), READ(dimensions);
  if (json.contains("logit_bias")) {
    for (const auto& [token, bias] : json["logit_bias"].as_object()) {
      config.logit_bias[std::stoi(token)] = static_cast<float>(bias.as_double());
    }
  }
  return config;
}

Chat chat_of(const Json& json) {
  Chat config{.messages = json["messages"], .tools = json["tools"], .image_options = json["image_options"]};
  READ(use_template);
  std::vector<std::string> in_memory;
  read(json, "images", in_memory);
  for (const std::string& source : in_memory)
    config.images.push_back(std::make_shared<Image>(load_image(source)));
  return config;
}

Prompt prompt_of(const Json& request) {
  if (request.contains("messages")) return chat_of(request);
  if (request["prompt"].is_string()) return request["prompt"].as_string();
  std::vector<TokenId> ids;
  read(request, "prompt", ids);
  return ids;
}

Json to_json(const std::vector<PositionLogprobs>& positions) {
  Json::Array list;
  for (const PositionLogprobs& position : positions) {
    Json::Array top;
    for (const TokenLogprob& entry : position.top) top.emplace_back(Json::Array{entry.token, entry.logprob});
    list.emplace_back(Json::Object{
        {"token", position.chosen.token}, {"logprob", position.chosen.logprob}, {"top", std::move(top)}});
  }
  return list;
}

Json to_json(const Response& response) {
  return Json::Object{{"text", response.text},
                      {"token_ids", Json::Array(response.token_ids.begin(), response.token_ids.end())},
                      {"logprobs", to_json(response.logprobs)},
                      {"prompt_logprobs", to_json(response.prompt_logprobs)},
                      {"embedding", Json::Array(response.embedding.begin(), response.embedding.end())},
                      {"input_token_len", response.input_token_len},
                      {"generate_token_len", response.generate_token_len},
                      {"cached_tokens", response.cached_tokens},
                      {"finish_reason", to_string(response.finish_reason.value_or(FinishReason::kError))},
                      {"error", response.error ? Json(response.error->what()) : Json()}};
}

std::vector<Response> infer_all(Pipeline& pipeline, const Json::Array& requests) {
  std::vector<Prompt> prompts;
  for (const Json& request : requests) prompts.push_back(prompt_of(request));
  return pipeline.infer(prompts, generation_config(requests[0]));
}

std::vector<Response> submit_all(Pipeline& pipeline, const Json::Array& requests) {
  std::vector<Response> responses(requests.size());
  std::latch finished(std::ssize(requests));
  for (size_t i = 0; i < requests.size(); ++i) {
    const auto collect = [&, i](Response piece) {
      responses[i].extend(std::move(piece));
      if (responses[i].finish_reason) finished.count_down();
    };
    try {
      if (requests[i].contains("encode")) {
        collect({.token_ids = pipeline.encode(prompt_of(requests[i])), .finish_reason = FinishReason::kStop});
        continue;
      }
      const RequestId id = pipeline.submit(prompt_of(requests[i]), generation_config(requests[i]), collect);
      if (requests[i].contains("cancel")) pipeline.cancel(id);
    } catch (const Error& error) {
      collect({.finish_reason = FinishReason::kError, .error = error});
    }
  }
  finished.wait();
  return responses;
}

Json run_batch(Pipeline& pipeline, const Json::Array& requests) {
  const bool infers = !requests.empty() && requests[0].contains("infer");
  const std::vector<Response> responses =
      infers ? infer_all(pipeline, requests) : submit_all(pipeline, requests);
  Json::Array list;
  for (const Response& response : responses) list.push_back(to_json(response));
  const EngineStats stats = pipeline.stats();
  return Json::Object{{"responses", std::move(list)},
                      {"device", pipeline.info().device},
                      {"session_len", pipeline.info().session_len},
                      {"pages_in_use", stats.pages_in_use},
                      {"preemptions", stats.preemptions},
                      {"draft_tokens", stats.draft_tokens},
                      {"accepted_draft_tokens", stats.accepted_draft_tokens},
                      {"failed", pipeline.failure().has_value()}};
}

}  // namespace
}  // namespace lanner

int main(int argc, char** argv) {
  using lanner::Json;
  if (argc != 3) return 2;
  try {
    lanner::Pipeline pipeline(argv[1], lanner::engine_config(Json::parse(argv[2])));
    for (std::string line; std::getline(std::cin, line);) {
      std::cout << lanner::run_batch(pipeline, Json::parse(line).as_array()).dump() << '\n' << std::flush;
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
